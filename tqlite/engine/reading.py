"""Reading the values of a batch, with errors that say which value failed."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tqlite.disk.memory import MappedSegments
from tqlite.disk.reader import Reader
from tqlite.errors import DamagedError, PickleNotAllowedError, brief
from tqlite.values import dtypes, objects, sums
from tqlite.values.batch import Batch, Column
from tqlite.values.dtypes import RawTensor
from tqlite.values.extents import Data, Ints, split_bytes
from tqlite.values.names import shown

type Make[T] = Callable[[Column, Data], T]
type Attempt[T] = Callable[[Column, bool], T]  # At reading some rows, patiently or not.
Failure = DamagedError | PickleNotAllowedError

_FEW = 4  # More objects are parsed sooner as one array.


class ValueReader:
    """`key_of` gives a row's key, for messages. Without `mapped`, it uses `pread`."""

    def __init__(
        self,
        reader: Reader,
        partition: str,
        key_of: Callable[[int], str],
        mapped: MappedSegments | None,
    ) -> None:
        self._reader, self._mapped = reader, mapped
        self._partition, self._key_of = partition, key_of

    @classmethod
    def of(cls, reader: Reader, batch: Batch, *, unmapped: bool) -> "ValueReader":
        mapped = None if unmapped else reader.mapped()
        return cls(reader, batch.partition.name, batch.keys.__getitem__, mapped)

    def read[T](self, column: Column, make: Make[T]) -> T:
        """Read a column's bytes, and return what `make` makes of them."""

        def attempt(part: Column, patient: bool) -> T:
            data = self._reader.read(
                part.extents, part.field.itemsize, self._mapped, patient=patient
            )
            return make(part, data)

        return self._naming_failure(column, attempt)

    def read_parts(self, column: Column, starts: Ints, sizes: Ints) -> Data:
        """One range of bytes from each value. `starts` and `sizes` are by row of the batch."""

        def attempt(part: Column, patient: bool) -> Data:
            parts, itemsize = (starts[part.positions], sizes[part.positions]), part.field.itemsize
            return self._reader.read_parts(
                part.extents, itemsize, parts, self._mapped, patient=patient
            )

        return self._naming_failure(column, attempt)

    def _naming_failure[T](self, column: Column, attempt: Attempt[T]) -> T:
        try:
            return attempt(column, True)
        except (DamagedError, PickleNotAllowedError) as error:
            for row, cause in _failures(column, attempt, patient=False):
                raise type(cause)(self.located(column, row, cause)) from None
            raise type(error)(f"field {shown(column.field.path)!r}: {error}") from None

    def by_row(self, columns: Sequence[Column], count: int, make: Make[list[Any]]) -> list[Any]:
        """One field's value in each row, however their dtypes are mixed, or None for none."""
        if columns and columns[0].rows is None:
            return self.read(columns[0], make)
        values: list[Any] = [None] * count
        for column in columns:
            for row, value in zip(column.positions.tolist(), self.read(column, make), strict=True):
                values[row] = value
        return values

    def damaged(self, column: Column) -> Iterator[tuple[int, Failure]]:
        def attempt(part: Column, patient: bool) -> None:
            self._reader.check_all(part.extents, part.field.itemsize, patient=patient)

        return _failures(column, attempt, patient=True)

    def located(self, column: Column, row: int, cause: Exception) -> str:
        state = "is damaged" if isinstance(cause, DamagedError) else "cannot be read"
        return (
            f"field {brief(shown(column.field.path))} of key {brief(self._key_of(row))} in "
            f"partition {brief(self._partition)} {state}: {cause}"
        )


def _failures(
    column: Column, attempt: Attempt[object], *, patient: bool
) -> Iterator[tuple[int, Failure]]:
    """The rows that cannot be read and why, found by halving."""
    parts = [column]
    while parts:
        part = parts.pop()
        try:
            attempt(part, patient)
        except (DamagedError, PickleNotAllowedError) as error:
            if half := len(part.extents) // 2:
                parts += [part.part(slice(half, None)), part.part(slice(half))]
            else:
                yield int(part.positions[0]), error
        patient = False


def decoded(
    column: Column, data: Data, opened: Callable[[objects.Raw], Any] = lambda raw: raw
) -> list[Any]:
    """The objects of a column. `opened` is as in `objects.decode`."""
    sizes = column.extents.shapes[:, 0]
    if len(sizes) > _FEW and (as_json := objects.decode_json(data, sums.starts_of(sizes))):
        return as_json
    return objects.decode(split_bytes(data.data, sizes.tolist()), opened)


def raw_values(column: Column, data: Data) -> list[Any]:
    """Each row's value without torch, so with tensors, images and pickles left raw."""
    field, extents = column.field, column.extents
    if field.is_object:
        return decoded(column, data)
    sizes = extents.raw_sizes(field.itemsize).tolist()
    rows = zip(extents.shapes.tolist(), split_bytes(data, sizes), strict=True)
    return [RawTensor(field.dtype, field.itemsize, tuple(shape), part) for shape, part in rows]


def elements(column: Column, data: Data) -> dtypes.Array:
    """Those of all rows, back to back and without torch. Complex ones count as their magnitude."""
    array = dtypes.widened(column.field.dtype, column.field.itemsize, data)
    return abs(array) if array.dtype.kind == "c" else array
