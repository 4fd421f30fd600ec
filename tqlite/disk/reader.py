"""Reading values out of segment files."""

import contextlib
import errno
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tqlite.disk import forms, guarded, memory, prefetch, threads
from tqlite.disk.files import Descriptor, segment_path
from tqlite.disk.guarded import GuardedSegments
from tqlite.disk.memory import MappedSegments
from tqlite.errors import DamagedError, SegmentMissingError
from tqlite.values.extents import Data, Extents, Ints, split_bytes

_MAX_MAPPINGS = 256
_MAX_DESCRIPTORS = 32
_FEW = 8
_FILE_BITS = 40  # No segment is this large, so a file's index and an offset fit one number.
_OFFSET_MASK = (1 << _FILE_BITS) - 1
_SLACK = 8  # What lies between the values of a field is mostly the other fields, which are next.
_REMOTE_PAUSES = (0.0, 0.05, 0.3, 1.0)  # Another host's appends show once cached attributes expire.


class Reader:
    """Reads extents, through a bounded cache of mappings and descriptors.

    Threads share it without a lock: eviction only drops references.
    """

    def __init__(self, directory: str, *, local: bool) -> None:
        self.directory, self.local = directory, local
        self._mappings: dict[int, Data] = {}
        self._descriptors: dict[int, Descriptor] = {}

    def mapped(self, *, lasting: bool = False) -> MappedSegments | None:
        """For reads that belong together, and so need to measure each file only once.

        Mapping a file of a shared disk takes round trips, so only `lasting` readers do that.
        """
        if self.local:
            return MappedSegments(self._map)
        return GuardedSegments(self._map) if lasting and guarded.is_possible() else None

    def read(
        self,
        extents: Extents,
        itemsize: int,
        mapped: MappedSegments | None = None,
        *,
        patient: bool = True,
    ) -> Data:
        """The raw bytes of the values, checked, back to back in a new array.

        They are copied from `mapped`, or where that is None or fails, read with `pread`.
        A `patient` read of a shared disk waits a moment for bytes that seem to be missing.
        """
        return self._with_copier(forms.whole_values, extents, (itemsize,), mapped, patient)

    def read_parts(
        self,
        extents: Extents,
        itemsize: int,
        parts: tuple[Ints, Ints],
        mapped: MappedSegments | None = None,
        *,
        patient: bool = True,
    ) -> Data:
        """As `read`, for one range of each value, given by `parts`: their starts and sizes."""
        return self._with_copier(
            forms.parts_of_values, extents, (itemsize, *parts), mapped, patient
        )

    def check_all(self, extents: Extents, itemsize: int, *, patient: bool = True) -> None:
        """The values, and the page sums that only windows use."""
        self.read(extents, itemsize, patient=patient)
        paged = extents[forms.has_page_sums(extents, itemsize)]
        if len(paged):
            sizes = paged.raw_sizes(itemsize)
            self.read_parts(paged, itemsize, (0 * sizes, sizes), patient=patient)

    def _with_copier(
        self,
        read: Callable[..., Data],
        extents: Extents,
        args: tuple[Any, ...],
        mapped: MappedSegments | None,
        patient: bool,
    ) -> Data:
        if mapped is not None:
            try:
                return read(mapped, extents, *args)
            except OSError as error:
                if self.local and error.errno not in memory.CANNOT_MAP:
                    raise
        pauses = _REMOTE_PAUSES if patient and not self.local else ()
        for pause in pauses:
            try:
                return read(self, extents, *args)
            except SegmentMissingError:
                raise
            except DamagedError:
                time.sleep(pause)
                self._reopen(extents)
        return read(self, extents, *args)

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
            length = max(2 * size, 1 << 20)  # So that a growing segment is seldom mapped again.
            try:
                memory.check_room(length)
                mapping = memory.map_file(path, length)
            except OSError as error:
                raise self._explained(error, segment) from None
            _remember(self._mappings, segment, mapping, _MAX_MAPPINGS)
        return mapping, size, path

    def read_stored(self, extents: Extents) -> Data:
        """The values as they are stored, unchecked."""
        return self.copy(extents.segments, extents.offsets, extents.sizes)

    def copy(
        self, segments: Ints, offsets: Ints, sizes: Ints, watcher: memory.Watcher = None
    ) -> Data:
        """As `MappedSegments.copy`, by `pread`, and not in chunks."""
        filled = sizes != 0
        segments, offsets, sizes = segments[filled], offsets[filled], sizes[filled]
        distinct, indexes = np.unique(segments, return_inverse=True)
        # Before anything is allocated, so that a damaged size cannot ask for more than is on disk.
        room = np.array(self.for_each(self.size, distinct.tolist()), np.int64)[indexes] - offsets
        outside = (offsets < 0) | (sizes < 0) | (sizes > room)
        if outside.any():
            raise self._truncated(int(segments[outside.argmax()]))
        if not self.local:
            self._fetch_if_cold(prefetch.Ranges(segments, offsets, sizes))
        out = np.empty(int(sizes.sum()), np.uint8)
        starts, sizes = memory.runs(offsets | (indexes << _FILE_BITS), sizes)
        reads = zip(
            distinct[starts >> _FILE_BITS].tolist(),
            (starts & _OFFSET_MASK).tolist(),
            split_bytes(out.data, sizes.tolist()),
            strict=True,
        )
        if len(distinct) <= _MAX_DESCRIPTORS:
            for read in reads:
                self._pread(*read)
        else:  # Each file is opened once.
            self.for_each(lambda read: self._pread(*read), sorted(reads, key=lambda read: read[0]))
        return out

    def for_each[T](self, work: Callable[[Any], T], jobs: Sequence[Any]) -> list[T]:
        """For work that opens or measures files, each of which is a round trip on a shared disk."""
        if self.local or len(jobs) <= _FEW:
            return list(map(work, jobs))
        shares = threads.share(lambda some: list(map(work, some)), jobs, prefetch.READERS)
        return [result for share in shares for result in share]

    def _fetch_if_cold(self, ranges: prefetch.Ranges) -> None:
        if len(ranges.sizes) < _FEW:
            if ranges.sizes.sum() < 2 * prefetch.PIECE:
                return
            ranges = ranges.in_pieces(0)
        if prefetch.are_cold(self._descriptor, ranges, _FEW):
            prefetch.fetch_now(self._descriptor, ranges, _SLACK)

    def _descriptor(self, segment: int) -> Descriptor:
        file = self._descriptors.get(segment)
        if file is None:
            file = Descriptor(segment_path(self.directory, segment))
            _remember(self._descriptors, segment, file, _MAX_DESCRIPTORS)
        return file

    def _pread(self, segment: int, offset: int, target: memoryview) -> None:
        try:
            file = self._descriptor(segment)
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
