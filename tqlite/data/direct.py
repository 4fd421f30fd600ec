"""A dataset's short way to its rows: one copy out of the mappings, and one sum for each row."""

import mmap

import numpy as np

from tqlite.disk import checksums, memory
from tqlite.disk.memory import Located, MappedSegments
from tqlite.errors import DamagedError
from tqlite.values.extents import Data, Extents, Ints, uniform
from tqlite.values.sums import NARROW

_UNKNOWN = 1 << 40  # No checksum is as large.
_SHORT = 16 << 10  # Longer rows are copied in threads, and are best checked there.


class DirectRows:
    """The checksum of a whole value is stored. That of a window is learnt when it is first read
    the long way, which checks it against what is stored."""

    def __init__(self, located: Located, sizes: Ints, extents: Extents | None) -> None:
        """With no `extents`, the rows are windows."""
        self._rows = located.of_equal_size(int(sizes[0])) if uniform(sizes) else located
        self._extents = extents
        self._narrow_sums = None  # An array of their own is read sooner.
        if extents is None:  # Forked workers share this, so that each epoch's do not learn anew.
            self._learnt = np.frombuffer(mmap.mmap(-1, 8 * len(sizes)), np.int64)
            self._learnt.fill(_UNKNOWN)
        elif sizes.max() <= _SHORT and checksums.are_narrow(stored := extents.checksums):
            self._narrow_sums = stored.astype(NARROW)

    @classmethod
    def of(
        cls, mapped: MappedSegments, extents: Extents, starts: Ints | None, sizes: Ints
    ) -> "DirectRows | None":
        """`starts` are those of windows. None if the rows cannot be mapped."""
        offsets = extents.offsets if starts is None else extents.offsets + starts
        try:
            located = mapped.locate(extents.segments, offsets, sizes)
        except OSError as error:  # The batch with a damaged row will name it.
            if isinstance(error, DamagedError) or error.errno in memory.CANNOT_MAP:
                return None
            raise
        return cls(located, sizes, extents if starts is None else None)

    def copy(self, positions: Ints, sizes: Ints | None) -> Data | None:
        """None unless every row matches its checksum. `sizes` may be None if all rows have one."""
        if self._narrow_sums is not None:
            data, sums = self._copy(positions, sizes, None), self._narrow_sums.take(positions)
            return data if checksums.match_narrow_sums(data, sizes, sums) else None
        if self._extents is not None:
            expected = self._extents.checksums_at(positions)
        elif (expected := self._learnt.take(positions))[0] == _UNKNOWN:
            return None
        check = checksums.Check(expected, sizes)
        data = self._copy(positions, sizes, check.watching)
        return data if check.passes(data) else None

    def _copy(self, positions: Ints, sizes: Ints | None, watcher: memory.Watcher) -> Data:
        if isinstance(self._rows, Located):
            assert sizes is not None
            return self._rows.copy_some(positions, sizes, watcher)
        return self._rows.copy(positions, watcher)

    def learn(self, positions: Ints, sizes: Ints, data: Data) -> None:
        if self._extents is None:
            self._learnt[positions] = checksums.of_values([data], sizes.tolist())
