"""Windows: the part of each row of a field that a dataset delivers."""

import operator
from dataclasses import dataclass
from types import EllipsisType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tqlite.errors import InvalidTypeError, brief
from tqlite.values.extents import Ints, uniform

Index = int | slice | list[int]  # Along one dimension.


@dataclass(frozen=True)
class Window:
    """An index for each of a row's first dimensions, and after an ellipsis, for its last ones."""

    parts: tuple[Index | EllipsisType, ...]

    @classmethod
    def checked(cls, name: Any, given: Any) -> "Window":
        try:
            parts = tuple(map(_part, given if isinstance(given, tuple) else (given,)))
            if parts and parts.count(...) <= 1:
                return cls(parts)
        except (TypeError, ValueError):
            pass
        raise InvalidTypeError(
            f"the index of field {name!r} must be an int, a slice, a list of ints, or a tuple of "
            f"those with one for each dimension, not {brief(given)}"
        )

    def __repr__(self) -> str:
        return repr(self.parts[0] if len(self.parts) == 1 else self.parts)

    def as_json(self) -> Any:
        parts = [_part_as_json(part) for part in self.parts]
        return parts[0] if len(parts) == 1 else {"dimensions": parts}

    @classmethod
    def from_json(cls, value: Any) -> "Window":
        several = isinstance(value, dict) and "dimensions" in value
        return cls(tuple(map(_part_from_json, value["dimensions"] if several else [value])))

    def by_dimension(self, ndim: int) -> dict[int, Index] | None:
        """None if a row of that ndim has too few dimensions."""
        indexes = [part for part in self.parts if part is not ...]
        if len(indexes) > ndim:
            return None
        leading = self.parts.index(...) if ... in self.parts else len(indexes)
        dimensions = [*range(leading), *range(ndim - len(indexes) + leading, ndim)]
        return dict(zip(dimensions, indexes, strict=True))  # type: ignore[arg-type]

    def _indexes(self, ndim: int) -> dict[int, Index]:
        indexes = self.by_dimension(ndim)
        assert indexes is not None  # Datasets check their windows as they are made.
        return indexes

    def too_short(self, shapes: Ints) -> NDArray[np.bool_]:
        """For each row, whether it does not fit."""
        short = np.zeros(len(shapes), bool)
        for dimension, index in self._indexes(shapes.shape[1]).items():
            short |= shapes[:, dimension] < _needed(index)
        return short

    def shapes(self, whole: Ints) -> Ints:
        """The shapes of the windows of rows with those shapes."""
        cut, indexes = whole.copy(), self._indexes(whole.shape[1])
        for dimension, index in indexes.items():
            if isinstance(index, slice):
                cut[:, dimension] = _of_each_range(whole[:, dimension], index, len)
            elif isinstance(index, list):
                cut[:, dimension] = len(index)
        return np.delete(cut, [at for at, index in indexes.items() if isinstance(index, int)], 1)

    @property
    def is_one_piece(self) -> bool:
        """Whether its elements follow each other in the row."""
        [index, *others] = self.parts
        plain = isinstance(index, int) or (isinstance(index, slice) and index.step in (None, 1))
        return plain and not others

    def starts(self, whole: Ints) -> Ints:
        """Where along each row's first dimension it starts, if it is one piece."""
        [index] = self.parts
        if isinstance(index, slice):
            return _of_each_range(whole[:, 0], index, operator.attrgetter("start"))
        assert isinstance(index, int)
        return index % whole[:, 0]

    def of(self, row: NDArray[Any]) -> NDArray[Any]:
        """A copy. Each list chooses along its own dimension, whatever the other indexes are."""
        for dimension, index in reversed(self._indexes(row.ndim).items()):
            row = row[(*[slice(None)] * dimension, index, ...)]
        return row.copy()


def _part(index: Any) -> Index | EllipsisType:
    if index is ...:
        return index
    if isinstance(index, slice):
        index.indices(0)
        bounds = (index.start, index.stop, index.step)
        return slice(*(None if n is None else operator.index(n) for n in bounds))
    index = index.tolist() if hasattr(index, "tolist") else index
    if isinstance(index, list | tuple | range):
        return list(map(_position, index))
    return _position(index)


def _position(item: Any) -> int:
    if isinstance(item, bool):
        raise TypeError("a mask is no window")
    return operator.index(item)


def _part_as_json(part: Index | EllipsisType) -> Any:
    if isinstance(part, slice):
        return {"slice": [part.start, part.stop, part.step]}
    return "..." if part is ... else part


def _part_from_json(value: Any) -> Index | EllipsisType:
    if isinstance(value, dict):
        return slice(*value["slice"])
    return ... if value == "..." else value


def _needed(index: Index) -> int:
    """The length that a row must have."""
    if isinstance(index, slice):
        backwards = (index.step or 1) < 0
        start = index.start and (index.start + backwards if index.start > 0 else -index.start)
        return max(start or 0, abs(index.stop or 0))
    positions = index if isinstance(index, list) else [index]
    return max((at + 1 if at >= 0 else -at for at in positions), default=0)


def _of_each_range(lengths: Ints, index: slice, measure: Any) -> Ints:
    if uniform(lengths):
        return np.full(len(lengths), measure(range(lengths[0])[index]))
    distinct, each = np.unique(lengths, return_inverse=True)
    return np.array([measure(range(length)[index]) for length in distinct.tolist()])[each]
