"""Reading values for rows of the catalog, with errors that say which value failed."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from tqlite.disk.memory import Data
from tqlite.disk.segments import Mapped, Reader
from tqlite.errors import DamagedError, PickleNotAllowedError, brief
from tqlite.values.layouts import OBJECT, Column
from tqlite.values.names import shown

T = TypeVar("T")


class ValueReader:
    """Reads the columns of one batch. `key_of` gives the key of a row, for messages."""

    def __init__(
        self,
        reader: Reader,
        partition: str,
        key_of: Callable[[int], str],
        *,
        verify: bool,
        mapped: Mapped | None = None,
    ) -> None:
        self._reader, self._partition, self._key_of = reader, partition, key_of
        self._verify, self._mapped = verify, {} if mapped is None else mapped

    def read(self, column: Column, make: Callable[[Column, Data], T]) -> T:
        """Read a column's bytes, and return what `make` makes of them."""
        try:
            return make(column, self._bytes(column))
        except (DamagedError, PickleNotAllowedError) as error:
            for row, cause in self.failures(column, make, first_only=True):
                raise type(cause)(self.located(column, row, cause)) from None
            raise type(error)(f"field {shown(column.field.path)!r}: {error}") from None

    def _bytes(self, column: Column, *, patient: bool = True) -> Data:
        field = column.field
        return self._reader.read(
            column.extents,
            field.itemsize,
            verify=self._verify,
            checksums=field.dtype
            == OBJECT,  # Cheap beside decoding, and keeps damage from the decoder.
            mapped=self._mapped,
            patient=patient,
        )

    def failures(
        self, column: Column, make: Callable[[Column, Data], object], *, first_only: bool = False
    ) -> Sequence[tuple[int, DamagedError | PickleNotAllowedError]]:
        """The rows that cannot be read and why, found by halving."""
        found: list[tuple[int, DamagedError | PickleNotAllowedError]] = []
        spans = [(0, len(column.extents))]
        while spans and not (found and first_only):
            start, stop = spans.pop()
            part = column._replace(extents=column.extents[start:stop])
            try:
                make(
                    part,
                    self._bytes(
                        part, patient=stop - start == len(column.extents) and not first_only
                    ),
                )
            except (DamagedError, PickleNotAllowedError) as error:
                if stop - start > 1:
                    spans += [((start + stop) // 2, stop), (start, (start + stop) // 2)]
                else:
                    found.append((start if column.rows is None else int(column.rows[start]), error))
        return found

    def located(self, column: Column, row: int, cause: Exception) -> str:
        state = "is damaged" if isinstance(cause, DamagedError) else "cannot be read"
        return (
            f"field {brief(shown(column.field.path))} of key {brief(self._key_of(row))} in "
            f"partition {brief(self._partition)} {state}: {cause}"
        )
