"""Reading values out of segment files."""

import contextlib
import errno
import itertools
import math
import os
import time
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from tqlite.disk import compression, memory
from tqlite.disk.files import Bytes, Descriptor
from tqlite.disk.memory import Data, Ints, Mapping
from tqlite.errors import DamagedError, SegmentMissingError

# An extent is a row of int64: the segment and the CRC-32 of the raw value in one word, the offset,
# the stored size, and then the shape.
HEAD, OFFSET, SIZE, SHAPE = 0, 1, 2, 3
CHECKSUM_MASK = 0xFFFFFFFF

_MAX_MAPPINGS = 256
_MAX_DESCRIPTORS = 32
_FEW = 8  # Up to here, Python's loops beat NumPy's call overhead.
_FILE_SPAN = 1 << 40  # Larger than any segment, so segment and offset fit one number.
_REMOTE_PAUSES = (0.0, 0.05, 0.3, 1.0)  # Another host's appends show once cached attributes expire.

Mapped = dict[int, tuple[Mapping, int]]


def segment_path(directory: str, segment: int) -> str:
    return f"{directory}/segments/{segment:08d}.seg"


def segment_files(directory: str) -> list[int]:
    stems = (name.removesuffix(".seg") for name in os.listdir(f"{directory}/segments"))
    return [int(stem) for stem in stems if stem.isdecimal()]


def raw_sizes(extents: Ints, itemsize: int) -> Ints:
    sizes = np.full(len(extents), itemsize) if extents.shape[1] == SHAPE else itemsize
    for dimension in range(SHAPE, extents.shape[1]):
        sizes = sizes * extents[:, dimension]
    return sizes  # type: ignore[return-value]


def split(data: Bytes, sizes: Iterable[int]) -> list[memoryview]:
    """Views of the values that lie back to back in `data`."""
    view = memoryview(data)
    return [view[a:b] for a, b in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


class Reader:
    """Reads extents, through a bounded cache of mappings and descriptors.

    Threads share it without a lock: eviction only drops references.
    """

    def __init__(self, directory: str, *, local: bool) -> None:
        self.directory, self.local = directory, local
        self._mappings: dict[int, Mapping] = {}
        self._descriptors: dict[int, Descriptor] = {}

    def read(
        self,
        extents: Ints,
        itemsize: int,
        *,
        verify: bool = False,
        checksums: bool = False,
        mapped: Mapped | None = None,
        patient: bool = True,
    ) -> Data:
        """The raw bytes of the values, back to back in a new array.

        `verify` reads with `pread` and checks checksums, as every read of a shared disk does.
        `checksums` checks them on a mapped read. Reads that pass one `mapped` measure each file
        once. A `patient` read of a shared disk waits a moment for bytes that seem to be missing.
        """
        if verify or not self.local:
            return self._read_checked(extents, itemsize, patient)
        mapped = {} if mapped is None else mapped
        if len(extents) <= _FEW:
            stored, plain = self._copy_few(extents.tolist(), itemsize, mapped)
        else:
            sizes = extents[:, SIZE]
            stored = memory.gather(self.addresses(extents, mapped), sizes)
            plain = raw_sizes(extents, itemsize).tobytes() == sizes.tobytes()
        return stored if plain and not checksums else _restore(stored, extents, itemsize)

    def _copy_few(self, rows: list[list[int]], itemsize: int, mapped: Mapped) -> tuple[Data, bool]:
        starts, ends, total, plain = [], [], 0, True
        for head, offset, size, *shape in rows:
            plain = plain and size == math.prod(shape) * itemsize
            if size:
                mapping, file_size = mapped.get(head >> 32) or self._map(head >> 32, mapped)
                if not 0 <= offset < offset + size <= file_size:
                    raise self._truncated(head >> 32)
                starts.append(mapping.address + offset)
                ends.append(mapping.address + offset + size)
                total += size
        return memory.join(starts, ends, total), plain

    def addresses(self, extents: Ints, mapped: Mapped) -> Ints:
        """Where the values lie in memory, for as long as `mapped` is kept."""
        segments, offsets, sizes = extents[:, HEAD] >> 32, extents[:, OFFSET], extents[:, SIZE]
        if not sizes.all():  # An empty value does not keep its segment alive.
            found, filled = np.zeros(len(extents), np.int64), sizes != 0
            if filled.any():
                found[filled] = self.addresses(extents[filled], mapped)
            return found
        bases: Any
        limits: Any
        if memory.uniform(segments):
            first = int(segments[0])
            mapping, limits = mapped.get(first) or self._map(first, mapped)
            bases = mapping.address
        else:
            distinct = sorted(set(segments.tolist()))
            files = [mapped.get(segment) or self._map(segment, mapped) for segment in distinct]
            table = np.array([(mapping.address, size) for mapping, size in files])
            bases, limits = table.take(np.searchsorted(distinct, segments), 0).T
        room = limits - offsets
        outside = offsets | sizes | room | (room - sizes)  # Negative if any of them is.
        if outside.min() < 0:
            raise self._truncated(int(segments[outside.argmin()]))
        return bases + offsets  # type: ignore[no-any-return]

    def size(self, segment: int) -> int:
        try:
            return os.stat(segment_path(self.directory, segment)).st_size
        except OSError as error:
            raise self._explained(error, segment) from None

    def _map(self, segment: int, mapped: Mapped) -> tuple[Mapping, int]:
        # Measured for every read: touching a mapped page past the end of a file is a bus error.
        size = self.size(segment)
        mapping = self._mappings.get(segment)
        if mapping is None or len(mapping) < size:
            try:  # Twice the size, so that a growing segment is seldom mapped again.
                mapping = Mapping(segment_path(self.directory, segment), max(2 * size, 1 << 20))
            except OSError as error:
                raise self._explained(error, segment) from None
            _remember(self._mappings, segment, mapping, _MAX_MAPPINGS)
        mapped[segment] = mapping, size
        return mapping, size

    def _read_checked(self, extents: Ints, itemsize: int, patient: bool) -> Data:
        for pause in _REMOTE_PAUSES if patient and not self.local else ():
            try:
                return _restore(self.read_stored(extents), extents, itemsize)
            except SegmentMissingError:
                raise
            except DamagedError:
                time.sleep(pause)
                for segment in set((extents[:, HEAD] >> 32).tolist()):
                    self.forget([segment])
                    with contextlib.suppress(OSError):  # NFS shows others' appends after an open.
                        Descriptor(segment_path(self.directory, segment))
        return _restore(self.read_stored(extents), extents, itemsize)

    def read_stored(self, extents: Ints) -> Data:
        """The values' bytes as they are stored, unchecked, by `pread`."""
        extents = extents[extents[:, SIZE] != 0]
        segments, offsets, sizes = extents[:, HEAD] >> 32, extents[:, OFFSET], extents[:, SIZE]
        # Before anything is allocated, so that a damaged size cannot ask for more than is on disk.
        files = {segment: self.size(segment) for segment in set(segments.tolist())}
        places = list(zip(segments.tolist(), offsets.tolist(), sizes.tolist(), strict=True))
        for segment, offset, size in places:
            if not 0 <= offset < offset + size <= files[segment]:
                raise self._truncated(segment)
        out = np.empty(int(sizes.sum()), np.uint8)
        numbers = list(files)
        index = {segment: at * _FILE_SPAN for at, segment in enumerate(numbers)}
        starts = np.array([index[segment] + offset for segment, offset, _ in places], np.int64)
        view, at = out.data, 0
        for start, end in zip(*memory.runs(starts, sizes), strict=True) if places else ():
            self._pread(
                numbers[start // _FILE_SPAN], start % _FILE_SPAN, view[at : at + end - start]
            )
            at += end - start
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
        return DamagedError(f"segment {segment_path(self.directory, segment)} is truncated")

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


def _restore(stored: Data, extents: Ints, itemsize: int) -> Data:
    """Decompress what is compressed, and check every checksum."""
    sizes, raw = extents[:, SIZE].tolist(), raw_sizes(extents, itemsize).tolist()
    data = stored if sizes == raw else compression.inflate(split(stored, sizes), raw)
    if list(map(zlib.crc32, split(data, raw))) != (extents[:, HEAD] & CHECKSUM_MASK).tolist():
        raise DamagedError("its checksum does not match")
    return data


def slices(sizes: Ints, limit: int = 16 << 20) -> Iterator[slice]:
    """Cut a run of values into parts of at most `limit` bytes, or of one value where it is
    larger."""
    ends, start = sizes.cumsum(), 0
    while start < len(sizes):
        stop = max(start + 1, int(ends.searchsorted(ends[start] - sizes[start] + limit, "right")))
        yield slice(start, stop)
        start = stop
