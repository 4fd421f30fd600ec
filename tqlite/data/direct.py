"""A dataset's short way to its rows: one copy out of the mappings, and one sum for each row."""

import mmap

import numpy as np
from numpy.typing import NDArray

from tqlite.disk import checksums, memory
from tqlite.disk.memory import Located, MappedSegments
from tqlite.errors import DamagedError
from tqlite.values.extents import Data, Extents, Ints, uniform

_UNKNOWN = checksums.PRIME  # No folded sum is.


class DirectRows:
    """The sum of a whole value is stored. That of a window is learnt when it is first read the
    long way, which checks it against what is stored."""

    def __init__(
        self, located: Located, sizes: Ints, sums: NDArray[np.uint32], *, learns: bool
    ) -> None:
        self._rows = located.of_equal_size(int(sizes[0])) if uniform(sizes) else located
        self._sums, self._learns = sums, learns

    @classmethod
    def of(
        cls, mapped: MappedSegments, extents: Extents, starts: Ints | None, sizes: Ints
    ) -> "DirectRows | None":
        """`starts` are those of windows. None if the long way is as good."""
        stored = extents.checksums
        if not sizes.any() or (starts is None and stored.min() >= 0):
            return None
        offsets = extents.offsets if starts is None else extents.offsets + starts
        try:
            located = mapped.locate(extents.segments, offsets, sizes)
        except OSError as error:  # The batch with a damaged row will name it.
            if isinstance(error, DamagedError) or error.errno in memory.CANNOT_MAP:
                return None
            raise
        if starts is None:
            sums = np.where(stored < 0, stored, _UNKNOWN).astype(np.uint32)
        else:  # Forked workers share it, so that each epoch's do not learn it anew.
            sums = np.frombuffer(mmap.mmap(-1, 4 * len(sizes)), np.uint32)
            sums.fill(_UNKNOWN)
        return cls(located, sizes, sums, learns=starts is not None)

    def copy(self, positions: Ints, sizes: Ints | None) -> Data | None:
        """None unless every row matches its sum. `sizes` may be None if all rows have one."""
        expected = self._sums.take(positions)
        if self._learns and expected.max() == _UNKNOWN:
            return None
        if isinstance(self._rows, Located):
            assert sizes is not None
            data = self._rows.copy_some(positions, sizes)
            sums = checksums.folded_sums(data, sizes)
        else:
            data = self._rows.copy(positions)
            sums = checksums.folded_sums_of_alike(data, len(positions))
        return data if sums.astype(np.uint32).tobytes() == expected.tobytes() else None

    def learn(self, positions: Ints, sizes: Ints, data: Data) -> None:
        if self._learns:
            self._sums[positions] = checksums.folded_sums(data, sizes)
