"""Copying the values that lie in some segments to another place, each shared one once."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from tqlite.catalog.sharing import Place, Shared
from tqlite.disk import calls, forms
from tqlite.disk.reader import Reader
from tqlite.errors import DamagedError
from tqlite.values.batch import Batch, Column
from tqlite.values.extents import Bytes, Extents, Ints, slices, split_bytes
from tqlite.values.schema import Field

Append = Callable[[Sequence[Bytes], int], Place]  # Given buffers and their size.


class Mover:
    """`shared` are the values in the `victims` that several extents may name."""

    def __init__(
        self,
        reader: Reader,
        append: Append,
        victims: Sequence[int],
        shared: Iterable[Shared],
        *,
        piece: int,
        compress: bool = False,
    ) -> None:
        self._reader, self._append, self._victims = reader, append, np.array(victims)
        self._piece, self._compress = piece, compress
        self._shared = {value[:2] for value in shared}
        self.copies: dict[Place, Shared] = {}  # Of those that it has come to.

    def moved(self, page: Batch) -> tuple[Batch, Batch]:
        """Its samples that had values there, and the same with the extents of the copies."""
        old = page.where(page.sum_by_sample(lambda column: column.extents.stored_in(self._victims)))
        return old, old.edited(self._copy) if old else old

    def _copy(self, column: Column) -> None:
        extents = column.extents
        moving = np.flatnonzero(extents.stored_in(self._victims))
        repeats: list[tuple[int, Place]] = []
        firsts: dict[Place, int] = {}
        if self._shared:
            for row, place in zip(moving.tolist(), extents[moving].places(), strict=True):
                if place in self.copies or place in firsts:
                    repeats.append((row, place))
                elif place in self._shared:
                    firsts[place] = row
            moving = np.setdiff1d(moving, [row for row, _ in repeats]).astype(np.int64)
        for piece in slices(extents.sizes[moving], self._piece):
            self._copy_values(extents, moving[piece], column.field)
        for place, row in firsts.items():
            [copy] = extents[row : row + 1].places()
            self.copies[place] = Shared(*copy, int(extents.sizes[row]))
        for row, place in repeats:
            segment, offset, size = self.copies[place]
            extents.relocate(np.array([row]), segment, offset, np.array([size]))

    def _copy_values(self, extents: Extents, moving: Ints, field: Field) -> None:
        """Append those values, and point their extents at the copies. Damage stays where it is."""
        calls.check()
        reader, source = self._reader, extents[moving]
        try:
            if self._compress:
                raw = reader.read(source, field.itemsize, patient=False)
                values = split_bytes(raw.data, source.raw_sizes(field.itemsize).tolist())
                buffers, sizes = forms.compressed(values, with_page_sums=not field.is_object)
            else:  # A checksum moves with its value, so a flipped bit is still found afterwards.
                buffers, sizes = [reader.read_stored(source)], source.sizes.tolist()
        except DamagedError:
            if len(moving) > 1:
                for half in np.array_split(moving, 2):
                    self._copy_values(extents, half, field)
            return
        extents.relocate(moving, *self._append(buffers, sum(sizes)), np.array(sizes))
