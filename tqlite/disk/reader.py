"""Reading values out of segment files. Only `Reader.read` checks and decompresses them."""

import contextlib
import errno
import os
import time
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from tqlite.disk import compression, memory
from tqlite.disk.files import Descriptor, segment_path
from tqlite.disk.memory import FILE_BITS, OFFSET_MASK, MappedSegments
from tqlite.errors import DamagedError, SegmentMissingError
from tqlite.values.extents import Data, Extents, split_bytes

_MAX_MAPPINGS = 256
_MAX_DESCRIPTORS = 32
_REMOTE_PAUSES = (0.0, 0.05, 0.3, 1.0)  # Another host's appends show once cached attributes expire.


class Reader:
    """Reads extents, through a bounded cache of mappings and descriptors.

    Threads share it without a lock: eviction only drops references.
    """

    def __init__(self, directory: str, *, local: bool) -> None:
        self.directory, self.local = directory, local
        self._mappings: dict[int, Data] = {}
        self._descriptors: dict[int, Descriptor] = {}

    def mapped(self) -> MappedSegments:
        """For reads that belong together, and so need to measure each file only once."""
        return MappedSegments(self._map)

    def read(
        self,
        extents: Extents,
        itemsize: int,
        mapped: MappedSegments | None = None,
        *,
        checksums: bool = False,
        patient: bool = True,
    ) -> Data:
        """The raw bytes of the values, back to back in a new array.

        They are copied from `mapped`, and checked if `checksums` or compressed. Without `mapped`,
        and on a shared disk, they are read with `pread` and always checked. A `patient` read of a
        shared disk waits a moment for bytes that seem to be missing.
        """
        if mapped is not None and self.local:
            stored, plain = mapped.copy(extents, itemsize)
            return stored if plain and not checksums else _restored(stored, extents, itemsize)
        pauses = _REMOTE_PAUSES if patient and not self.local else ()
        for pause in pauses:
            try:
                return _restored(self.read_stored(extents), extents, itemsize)
            except SegmentMissingError:
                raise
            except DamagedError:
                time.sleep(pause)
                self._reopen(extents)
        return _restored(self.read_stored(extents), extents, itemsize)

    def _reopen(self, extents: Extents) -> None:
        """NFS shows what others have appended only after an open."""
        for segment in set(extents.segments.tolist()):
            self.forget([segment])
            with contextlib.suppress(OSError):
                Descriptor(segment_path(self.directory, segment))

    def size(self, segment: int) -> int:
        try:
            return os.stat(segment_path(self.directory, segment)).st_size
        except OSError as error:
            raise self._explained(error, segment) from None

    def _map(self, segment: int) -> tuple[Data, int, str]:
        size, path = self.size(segment), segment_path(self.directory, segment)
        mapping = self._mappings.get(segment)
        if mapping is None or len(mapping) < size:
            try:  # Twice the size, so that a growing segment is seldom mapped again.
                mapping = memory.map_file(path, max(2 * size, 1 << 20))
            except OSError as error:
                raise self._explained(error, segment) from None
            _remember(self._mappings, segment, mapping, _MAX_MAPPINGS)
        return mapping, size, path

    def read_stored(self, extents: Extents) -> Data:
        """The values' bytes as they are stored, unchecked, by `pread`."""
        extents = extents[extents.sizes != 0]
        segments, indexes = np.unique(extents.segments, return_inverse=True)
        # Before anything is allocated, so that a damaged size cannot ask for more than is on disk.
        room = (
            np.array(list(map(self.size, segments.tolist())), np.int64)[indexes] - extents.offsets
        )
        outside = (extents.offsets < 0) | (extents.sizes < 0) | (extents.sizes > room)
        if outside.any():
            raise self._truncated(int(extents.segments[outside.argmax()]))
        out = np.empty(int(extents.sizes.sum()), np.uint8)
        starts, sizes = memory.runs(extents.offsets | (indexes << FILE_BITS), extents.sizes)
        for start, target in zip(
            starts.tolist(), split_bytes(out.data, sizes.tolist()), strict=True
        ):
            self._pread(int(segments[start >> FILE_BITS]), start & OFFSET_MASK, target)
        return out

    def _pread(self, segment: int, offset: int, target: memoryview) -> None:
        try:
            file = self._descriptors.get(segment)
            if file is None:
                file = Descriptor(segment_path(self.directory, segment))
                _remember(self._descriptors, segment, file, _MAX_DESCRIPTORS)
            while count := os.preadv(file.fd, [target], offset):
                if count == len(target):
                    return
                target, offset = target[count:], offset + count
        except OSError as error:
            raise self._explained(error, segment) from None
        raise self._truncated(segment)

    def _truncated(self, segment: int) -> DamagedError:
        return memory.truncated(segment_path(self.directory, segment))

    def _explained(self, error: OSError, segment: int) -> OSError:
        if error.errno not in (errno.ENOENT, errno.ESTALE):
            return error
        self.forget([segment])
        return SegmentMissingError(f"segment {segment_path(self.directory, segment)} is missing")

    def forget(self, segments: Sequence[int] | None = None) -> None:
        for segment in [*self._mappings, *self._descriptors] if segments is None else segments:
            self._mappings.pop(segment, None)
            self._descriptors.pop(segment, None)

    def forget_deleted(self) -> None:
        """Let go of what other processes unlinked: a mapped file keeps its disk space."""
        for segment in {*self._mappings, *self._descriptors}:
            with contextlib.suppress(SegmentMissingError):
                self.size(segment)


def _remember(cache: dict[int, Any], segment: int, entry: object, limit: int) -> None:
    cache[segment] = entry
    for oldest in list(cache)[:-limit]:
        cache.pop(oldest, None)


def _restored(stored: Data, extents: Extents, itemsize: int) -> Data:
    """Decompress what is compressed, and check every checksum."""
    sizes, raw_sizes = extents.sizes.tolist(), extents.raw_sizes(itemsize).tolist()
    data = stored
    if sizes != raw_sizes:
        data = compression.inflate(split_bytes(stored.data, sizes), raw_sizes)
    if list(map(zlib.crc32, split_bytes(data.data, raw_sizes))) != extents.checksums.tolist():
        raise DamagedError("its checksum does not match")
    return data
