"""Tables of whole numbers with a row for each of millions of samples, in few bytes."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

RUN = 1 << 14  # Rows that are worked on at once, so that no temporary array is large.


def runs(count: int, size: int = RUN) -> Iterator[slice]:
    return (slice(start, min(count, start + size)) for start in range(0, count, size))


def position_runs(count: int, size: int = RUN) -> Iterator[Array]:
    return (np.arange(rows.start, rows.stop) for rows in runs(count, size))


def spans(starts: Array, sizes: Array) -> Array:
    """The positions in each of those spans, back to back."""
    positions = (starts - (sizes.cumsum() - sizes)).repeat(sizes)
    positions += np.arange(len(positions))
    return positions


def index_type(most: int) -> type[np.signedinteger[Any]]:
    return np.int32 if most < 1 << 31 else np.int64


class Compact(NamedTuple):
    """Only the columns that vary are held, as each row's excess over the column's least."""

    size: int
    least: Array  # Of each column, in the table's own dtype.
    most: Array
    excess: dict[int, Array]  # By column.

    @classmethod
    def of(cls, table: Array) -> "Compact":
        columns = np.ascontiguousarray(table.T)
        least, most = columns.min(1), columns.max(1)
        excess = {
            at: (columns[at] - least[at]).astype(dtype) for at, dtype in _varying(least, most)
        }
        return cls(len(table), least, most, excess)

    @classmethod
    def joined(cls, tables: Iterable[Array]) -> "Compact":
        return cls.concatenated(list(map(cls.of, tables)))

    @classmethod
    def concatenated(cls, parts: Sequence["Compact"]) -> "Compact":
        if len(parts) == 1:
            return parts[0]
        least = np.min([part.least for part in parts], 0)
        most = np.max([part.most for part in parts], 0)
        size = sum(part.size for part in parts)
        excess = {at: np.empty(size, dtype) for at, dtype in _varying(least, most)}
        end = 0
        for part in parts:
            start, end = end, end + part.size
            for at, column in excess.items():
                column[start:end] = (part.least - least).astype(column.dtype)[at]
                if at in part.excess:
                    column[start:end] += part.excess[at]
        return cls(size, least, most, excess)

    @property
    def alike(self) -> bool:
        """Whether all rows are equal."""
        return not self.excess

    def at(self, rows: Array | slice) -> Array:
        """Those rows of the table. A slice must be one of `runs`."""
        count = rows.stop - rows.start if isinstance(rows, slice) else len(rows)
        table = self.least[None].repeat(count, 0)
        for at, excess in self.excess.items():
            column = table[:, at]
            np.add(column, excess[rows], column, casting="unsafe")
        return table

    def runs(self) -> Iterator[Array]:
        return map(self.at, runs(self.size))


def _varying(least: Array, most: Array) -> list[tuple[int, np.dtype[Any]]]:
    """Those columns, with the type that holds their excess. The widest wraps, and wraps back."""
    spans = [high - low for low, high in zip(least.tolist(), most.tolist(), strict=True)]
    return [(at, _type_for(span)) for at, span in enumerate(spans) if span]


def _type_for(span: int) -> np.dtype[Any]:
    """NumPy would add uint64 to int64 in floats."""
    return np.min_scalar_type(span) if span < 1 << 32 else np.dtype(np.int64)
