"""A dataset's short way to its rows: one copy out of the mappings, and one sum for each row."""

import mmap
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from tqlite.disk import checksums, memory
from tqlite.disk.memory import Located, MappedSegments
from tqlite.errors import DamagedError
from tqlite.values.compact import Array
from tqlite.values.extents import NARROW_SUM, Data, Extents, Ints
from tqlite.values.sums import NARROW

_UNKNOWN = 1 << 40  # No checksum is as large.


class Parts(NamedTuple):
    """The bytes of some values that are delivered."""

    starts: Ints | None  # None if they are whole.
    sizes: Ints


class DirectRows:
    """The checksum of a whole value is stored. That of a window is learnt when it is first read
    the long way, which checks it against what is stored."""

    def __init__(self, located: Located, size: int, stored_sums: list[Array]) -> None:
        """`size` is that of the rows, if they have one. With no `stored_sums`, they are windows."""
        self._located, self._size, self._learns = located, size, not stored_sums
        self._narrow = {sums.dtype for sums in stored_sums} == {NARROW}
        if self._learns:  # Forked workers share this, so that each epoch's do not learn anew.
            self._sums: Array = np.frombuffer(mmap.mmap(-1, 8 * len(located)), np.int64)
            self._sums.fill(_UNKNOWN)
        else:
            whole = stored_sums if self._narrow else list(map(_widened, stored_sums))
            self._sums = np.concatenate(whole)

    @classmethod
    def of(
        cls,
        mapped: MappedSegments,
        runs: Iterable[tuple[Extents, Parts]],
        count: int,
        itemsize: int,
    ) -> "DirectRows | None":
        """None if any of the `count` rows is compressed, or they cannot be mapped."""
        located, done, stored_sums = mapped.room_for(count), 0, []
        for extents, (starts, sizes) in runs:
            if (extents.sizes < extents.raw_sizes(itemsize)).any():
                return None
            offsets = extents.offsets if starts is None else extents.offsets + starts
            try:
                located.fill(done, mapped.locate(extents.segments, offsets, sizes))
            except OSError as error:  # The batch with a damaged row will name it.
                if isinstance(error, DamagedError) or error.errno in memory.CANNOT_MAP:
                    return None
                raise
            done += len(extents)
            if starts is None:
                stored_sums.append(_narrowed(extents.checksums))
        return cls(located, int(sizes[0]), stored_sums)

    def copy(self, positions: Ints, sizes: Ints | None) -> Data | None:
        """None unless every row matches its checksum. `sizes` may be None if all rows have one."""
        expected, each = self._sums.take(positions), self._size if sizes is None else sizes
        try:
            if self._narrow:
                data = self._located.copy_some(positions, each, None)
                return data if checksums.match_narrow_sums(data, sizes, expected) else None
            if expected[0] == _UNKNOWN:
                return None
            check = checksums.Check(expected, sizes)
            data = self._located.copy_some(positions, each, check.watching)
            return data if check.passes(data) else None
        except DamagedError:
            return None

    def learn(self, positions: Ints, sizes: Ints, data: Data) -> None:
        if self._learns:
            self._sums[positions] = checksums.of_values([data], sizes.tolist())


def _narrowed(stored: Ints) -> Array:
    """Narrow sums alone take half the memory, and are compared sooner."""
    return stored.astype(NARROW) if checksums.are_narrow(stored) else stored


def _widened(sums: Array) -> Ints:
    return sums.astype(np.int64) | NARROW_SUM if sums.dtype == NARROW else sums
