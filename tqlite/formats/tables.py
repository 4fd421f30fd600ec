"""Rows of any source, column by column, and the one type that each column has in all of them."""

import abc
import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tqlite.engine.put import ABSENT, MAX_FIELDS, Block, value_blocks
from tqlite.errors import InvalidInputError
from tqlite.values import dtypes, lists, sums
from tqlite.values.dtypes import Array
from tqlite.values.extents import Ints
from tqlite.values.names import FieldPath
from tqlite.values.objects import Encoder
from tqlite.values.schema import Field

_MOST_DIMENSIONS = 32


class Kind(NamedTuple):
    """Tensors of `dtype` and `ndim`. Without a dtype, only empty lists were seen, or nothing."""

    dtype: str | None
    ndim: int = 0
    fits_a_float: bool = True

    @property
    def is_numeric(self) -> bool:
        return self.dtype not in (OBJECTS.dtype, DECLARED.dtype) and self != NOTHING

    def __str__(self) -> str:
        if not self.is_numeric:
            return "text or objects"
        return "lists of " * self.ndim + (self.dtype or "nothing")


NOTHING, OBJECTS = Kind(None), Kind("objects")
DECLARED = Kind("declared")  # Objects by a file's schema, so that numbers elsewhere are a mistake.


def common(first: Kind, second: Kind) -> Kind | None:
    """None if they contradict each other."""
    if first == second or NOTHING in (first, second):
        return first if second == NOTHING else second
    if DECLARED in (first, second):
        other = first if second == DECLARED else second
        return None if other.is_numeric and other.dtype else DECLARED
    if OBJECTS in (first, second):
        return OBJECTS
    if None in (first.dtype, second.dtype):
        empty, other = (first, second) if first.dtype is None else (second, first)
        if other.dtype is None:
            return Kind(None, max(empty.ndim, other.ndim))
        return other if empty.ndim <= other.ndim else OBJECTS
    dtype = np.result_type(first.dtype, second.dtype)
    fits = first.fits_a_float and second.fits_a_float
    is_rounded = dtype.kind == "f" and not fits
    one_is_bool = (first.dtype == "bool") != (second.dtype == "bool")
    if first.ndim != second.ndim or one_is_bool or is_rounded:
        return OBJECTS
    return Kind(dtype.name, first.ndim, fits)


class Numbers(NamedTuple):
    """Of the `rows` that have a value: the lengths of their lists, level by level, and all the
    numbers in the last."""

    rows: Ints
    lengths: list[Ints]
    elements: Array

    def shapes(self, ndim: int) -> Ints | None:
        """None unless each row is rectangular."""
        shapes, counts = np.zeros((len(self.rows), ndim), np.int64), np.ones(len(self.rows), int)
        for depth, lengths in enumerate(self.lengths):
            filled = counts > 0
            shapes[filled, depth] = lengths[sums.starts_of(counts)[filled]]
            if depth and not np.array_equal(lengths, shapes[:, depth].repeat(counts)):
                return None
            counts = counts * shapes[:, depth]
        return shapes

    def kind(self) -> Kind:
        ndim, elements = len(self.lengths), self.elements
        if ndim > 1 and self.shapes(ndim) is None:
            return OBJECTS
        if not len(elements):
            return Kind(None, ndim)
        fits = elements.dtype.kind not in "iu" or lists.fits_a_float(elements)
        return Kind(elements.dtype.name, ndim, fits)

    def block(self, field: Field) -> Block:
        """A `ValueError` if a number would change by more than rounding."""
        is_complex = "complex" in field.dtype  # The two parts are one more level.
        shapes = self.shapes(field.ndim + is_complex)
        if shapes is None or (is_complex and (shapes[shapes.prod(1) > 0, -1] != 2).any()):
            raise ValueError("its lists are not rectangular")
        shapes = shapes[:, : field.ndim]
        counts = shapes.prod(1)
        raw = dtypes.from_real(self.elements, field.dtype, field.itemsize, [int(counts.sum())])
        sizes = (counts * field.itemsize).tolist()
        return Block(field, self.rows.tolist(), shapes.T.tolist(), sizes, [raw.data])


class Column(abc.ABC):
    """A null stands for a value that the row lacks."""

    @abc.abstractmethod
    def __getitem__(self, rows: Any) -> "Column":
        """By a slice, or an array of positions."""

    @abc.abstractmethod
    def numbers(self) -> Numbers | None:
        """None if it holds anything else."""

    @abc.abstractmethod
    def objects(self, kind: Kind = OBJECTS) -> list[Any]:
        """As plain values. `kind` is the column's in the whole source."""

    def keys(self) -> list[Any]:
        return self.objects()

    def counts(self) -> list[Any]:
        """Its whole numbers, or its times in microseconds, with 0 for a null."""
        return [value or 0 for value in self.objects()]

    def kind(self) -> Kind:
        numbers = self.numbers()
        return OBJECTS if numbers is None else numbers.kind()

    def object_blocks(self, path: FieldPath) -> list[Block]:
        values = [ABSENT if value is None else value for value in self.objects()]
        return list(value_blocks(path, values, Encoder()))


class Values(Column):
    """Python's values, as JSON gives them."""

    def __init__(self, values: list[Any]) -> None:
        self._values = values

    def __getitem__(self, rows: Any) -> "Values":
        values = self._values
        return Values(values[rows] if isinstance(rows, slice) else [values[at] for at in rows])

    def objects(self, kind: Kind = OBJECTS) -> list[Any]:
        return self._values

    def numbers(self) -> Numbers | None:
        level, rows, lengths = self._values, np.arange(len(self._values)), list[Ints]()
        if type(None) in (types := set(map(type, level))):
            rows = np.flatnonzero([value is not None for value in level])
            level, types = [level[at] for at in rows], types - {type(None)}
        while types == {list} and len(lengths) < _MOST_DIMENSIONS:
            lengths.append(np.fromiter(map(len, level), np.int64, len(level)))
            level = list(itertools.chain.from_iterable(level))
            types = set(map(type, level))
        if types != {bool} and not types <= {int, float}:
            return None
        if types == {int, float}:
            elements = lists.exact_array(level)
            return None if elements is None else Numbers(rows, lengths, elements)
        try:
            return Numbers(rows, lengths, np.array(level, types.pop() if types else np.int64))
        except OverflowError:
            return None


@dataclasses.dataclass(frozen=True)
class Table:
    """`places` has each row's number in the source, such as that of its line."""

    columns: dict[str, Column]
    source: str
    unit: str
    places: Sequence[int]
    done: int = 0  # Of the source's bytes.

    def __len__(self) -> int:
        return len(self.places)

    def place(self, row: int) -> str:
        return f"{self.unit} {self.places[row]}"

    def part(self, rows: slice) -> "Table":
        columns = {name: column[rows] for name, column in self.columns.items()}
        return Table(columns, self.source, self.unit, self.places[rows], self.done)

    def with_constants(self, constants: dict[str, Any]) -> "Table":
        """A column of its own comes first."""
        added = {name: Values([value] * len(self)) for name, value in constants.items()}
        return dataclasses.replace(self, columns=added | self.columns)


def of_rows(rows: list[dict[str, Any]], *about: Any) -> Table:
    names = dict.fromkeys(itertools.chain.from_iterable(rows))
    if len(names) > MAX_FIELDS:
        raise InvalidInputError(f"{about[0]} has over {MAX_FIELDS} columns")
    return Table({name: Values([row.get(name) for row in rows]) for name in names}, *about)
