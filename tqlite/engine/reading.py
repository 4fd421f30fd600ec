"""Reading the values of a batch, with errors that say which value failed."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from tqlite.disk.memory import MappedSegments
from tqlite.disk.reader import Reader
from tqlite.errors import DamagedError, PickleNotAllowedError, brief
from tqlite.values import objects
from tqlite.values.batch import Batch, Column
from tqlite.values.dtypes import RawTensor
from tqlite.values.extents import Data, split_bytes
from tqlite.values.names import shown

T = TypeVar("T")
Make = Callable[[Column, Data], T]
Failure = DamagedError | PickleNotAllowedError


class ValueReader:
    """`key_of` gives a row's key, for messages. Without `mapped`, every value is checked."""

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
    def of(cls, reader: Reader, batch: Batch, *, verify: bool) -> "ValueReader":
        mapped = None if verify else reader.mapped()
        return cls(reader, batch.partition.name, batch.keys.__getitem__, mapped)

    def read(self, column: Column, make: Make[T]) -> T:
        """Read a column's bytes, and return what `make` makes of them."""
        try:
            return make(column, self._bytes(column))
        except (DamagedError, PickleNotAllowedError) as error:
            for row, cause in self.failures(column, make, first_only=True):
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

    def _bytes(self, column: Column, *, patient: bool = True) -> Data:
        field, _, extents = column
        check = field.is_object  # That is cheap beside decoding, and keeps damage from the decoder.
        return self._reader.read(
            extents, field.itemsize, self._mapped, checksums=check, patient=patient
        )

    def failures(
        self, column: Column, make: Make[object], *, first_only: bool = False
    ) -> list[tuple[int, Failure]]:
        """The rows that cannot be read and why, found by halving."""
        failed: list[tuple[int, Failure]] = []
        parts, patient = [column], not first_only
        while parts and not (failed and first_only):
            part = parts.pop()
            try:
                make(part, self._bytes(part, patient=patient))
            except (DamagedError, PickleNotAllowedError) as error:
                if half := len(part.extents) // 2:
                    parts += [part.part(slice(half, None)), part.part(slice(half))]
                else:
                    failed.append((int(part.positions[0]), error))
            patient = False
        return failed

    def located(self, column: Column, row: int, cause: Exception) -> str:
        state = "is damaged" if isinstance(cause, DamagedError) else "cannot be read"
        return (
            f"field {brief(shown(column.field.path))} of key {brief(self._key_of(row))} in "
            f"partition {brief(self._partition)} {state}: {cause}"
        )


def raw_values(column: Column, data: Data) -> list[Any]:
    """Each row's value without torch, so with tensors, images and pickles left raw."""
    field, extents = column.field, column.extents
    sizes = extents.raw_sizes(field.itemsize).tolist()
    if field.is_object:
        return objects.decode(split_bytes(data.data, sizes))
    rows = zip(extents.shapes.tolist(), split_bytes(data, sizes), strict=True)
    return [RawTensor(field.dtype, field.itemsize, tuple(shape), part) for shape, part in rows]
