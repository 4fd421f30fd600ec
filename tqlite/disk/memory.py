"""Mapped files, and copying scattered values out of them. Only `guarded` sees addresses too."""

import contextlib
import ctypes
import errno
import functools
import mmap
import os
import resource
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tqlite.disk import arena, files, libc, threads
from tqlite.errors import DamagedError
from tqlite.values.extents import Bytes, Data, Ints, uniform

ORIGIN = mmap.PAGESIZE  # Addresses count from here, because a buffer cannot start at NULL.
_SPACE = memoryview((ctypes.c_char * (1 << 48)).from_address(ORIGIN)).cast("B").toreadonly()
_SHORT, _WIDEST_WINDOW = 512, 1 << 14
_MAY_MOVE, _FIXED = 1, 2  # Flags of `mremap`.
_CACHED = 96 << 10
_LARGE = 4 << 20  # From here on, threads pay.

# A large copy goes chunk by chunk. A watcher is given its target, and may return a function, which
# is called with the number of each chunk that is done.
CHUNK = 512 << 10
AfterChunk = Callable[[int], None]
Watcher = Callable[[Data], AfterChunk | None] | None

CANNOT_MAP = (errno.ENOMEM, errno.ENODEV)  # Reading by `pread` still works.


class MappedFile:
    """It is unmapped with its last reference, and so never under a reader."""

    __slots__ = ("__array_interface__", "__del__", "_pointer")  # As in `files.Descriptor`.

    def __init__(self, path: str, length: int, access: int = mmap.ACCESS_READ) -> None:
        file = files.Descriptor(path, os.O_RDWR if access == mmap.ACCESS_WRITE else os.O_RDONLY)
        protection = mmap.PROT_READ | (0 if access == mmap.ACCESS_READ else mmap.PROT_WRITE)
        sharing = mmap.MAP_PRIVATE if access == mmap.ACCESS_COPY else mmap.MAP_SHARED
        pointer = libc.mmap(None, length, protection, sharing, file.fd, 0)
        if pointer == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), path)
        self._pointer, self.__del__ = pointer, functools.partial(libc.munmap, pointer, length)
        self.__array_interface__ = {"shape": (length,), "typestr": "|u1", "data": (pointer, False)}


def check_room(length: int) -> None:
    """Under `ulimit -v`, mappings count, so they stop while half of what is allowed is left."""
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    if limit != resource.RLIM_INFINITY and sys.platform == "linux":
        with open("/proc/self/statm") as file:
            used = int(file.read().split()[0]) * mmap.PAGESIZE
        if used + length > limit // 2:
            raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))


def return_free_memory() -> None:
    """glibc keeps small blocks that were freed, and for the thread that made them alone."""
    if libc.malloc_trim:
        libc.malloc_trim(0)


def map_file(path: str, length: int, access: int = mmap.ACCESS_READ) -> Data:
    """The file's bytes, as an array that keeps them mapped."""
    return np.asarray(MappedFile(path, length, access))


class MappedSegments:
    """The segments of one read or one dataset. Each is measured once, as it is first needed, and
    every range is checked against that: touching a page past the end of a file is a bus error."""

    def __init__(self, open_segment: Callable[[int], tuple[Data, int, str]]) -> None:
        """`open_segment` gives a segment's mapping, its size and its path."""
        self._open_segment = open_segment
        self._files: dict[int, tuple[Data, int, str]] = {}

    def _file(self, segment: int) -> tuple[Data, int, str]:
        file = self._files.get(segment)
        if file is None:
            file = self._files[segment] = self._open_segment(segment)
        return file

    def try_to_open(self, segment: int) -> None:
        with contextlib.suppress(OSError):  # The read that needs it will say why.
            self._file(segment)

    def copy(self, segments: Ints, offsets: Ints, sizes: Ints, watcher: Watcher = None) -> Data:
        """Those ranges, back to back in a new array."""
        return self.locate(segments, offsets, sizes).copy_all(sizes, watcher)

    def view(self, segment: int, offset: int, size: int) -> memoryview:
        if not size:
            return memoryview(b"")
        mapping, file_size, path = self._file(segment)
        if not 0 <= offset < offset + size <= file_size:
            raise truncated(path)
        return mapping.data[offset : offset + size]

    def room_for(self, count: int) -> "Located":
        """For that many ranges, which it must be filled with."""
        return self._located([], np.zeros(count, np.int64))

    def _located(self, mappings: list[Data], addresses: Ints) -> "Located":
        return Located(mappings, addresses)

    def stop_reading_around(self) -> None:
        """Keep the kernel from reading around a page that is missing. It then also stops favouring
        the pages that were used over those that were fetched ahead, and are yet to be."""
        for mapping, _, _ in list(self._files.values()):
            libc.madvise(_address(mapping), len(mapping), mmap.MADV_RANDOM)

    def free_page_tables(self) -> None:
        """They take 0.2% of all that was ever read, until a new mapping replaces the old one."""
        if not libc.mremap:
            return
        for mapping, _, _ in list(self._files.values()):
            address, length = _address(mapping), len(mapping)
            twin = libc.mremap(address, 0, length, _MAY_MOVE, None)
            if twin != -1 and libc.mremap(twin, length, length, _MAY_MOVE | _FIXED, address) == -1:
                libc.munmap(twin, length)

    def locate(self, segments: Ints, offsets: Ints, sizes: Ints) -> "Located":
        if np.count_nonzero(sizes) < len(sizes):  # An empty value does not keep its segment alive.
            filled = sizes != 0
            if not filled.any():
                return self.room_for(len(sizes))
            segments = np.where(filled, segments, segments[filled.argmax()])
            offsets = offsets * filled
        if uniform(segments):
            opened = [self._file(int(segments[0]))]
            limits: Any = opened[0][1]
            starts: Any = _address(opened[0][0]) - ORIGIN
        else:
            distinct = sorted(set(segments.tolist()))
            opened = list(map(self._file, distinct))
            indexes = np.searchsorted(distinct, segments)
            starts = np.array([_address(each) - ORIGIN for each, _, _ in opened]).take(indexes)
            limits = np.array([size for _, size, _ in opened]).take(indexes)
        room = limits - offsets
        outside = offsets | sizes | room | (room - sizes)  # Negative if any of them is.
        if outside.min() < 0:
            raise truncated(self._file(int(segments[outside.argmin()]))[2])
        return self._located([mapping for mapping, _, _ in opened], starts + offsets)


def truncated(path: str) -> DamagedError:
    return DamagedError(f"segment {path} is truncated")


class Located:
    """Checked ranges of mappings that it holds. Callers give the sizes that were checked."""

    def __init__(self, mappings: list[Data], addresses: Ints) -> None:
        self._mappings, self._addresses = mappings, addresses

    def __len__(self) -> int:
        return len(self._addresses)

    def fill(self, start: int, part: "Located") -> None:
        """Take over the ranges of another, as those from `start` on."""
        self._mappings = list({id(each): each for each in self._mappings + part._mappings}.values())
        self._addresses[start : start + len(part)] = part._addresses

    def copy_all(self, sizes: Ints, watcher: Watcher = None) -> Data:
        """Those that follow each other are copied as one."""
        if _suits_windows(int(sizes[0]), len(sizes)) and uniform(sizes):
            return self._copy_alike(self._addresses, int(sizes[0]))
        return self._copy(*runs(self._addresses, sizes), watcher)

    def copy_some(self, positions: Ints, sizes: Ints | int, watcher: Watcher) -> Data:
        addresses = self._addresses.take(positions)
        if not isinstance(sizes, int):
            return self._copy(addresses, sizes, watcher)
        if _suits_windows(sizes, len(addresses)):
            return self._copy_alike(addresses, sizes)
        return self._copy(addresses, np.full(len(addresses), sizes), watcher)

    def _copy_alike(self, addresses: Ints, size: int) -> Data:
        """Short rows of one size are copied in one NumPy call, which is over twice as fast as
        joining them."""
        return _all_memory(size)[addresses].view(np.uint8)

    def _copy(self, addresses: Ints, sizes: Ints, watcher: Watcher) -> Data:
        spans = zip(addresses.tolist(), (addresses + sizes).tolist(), strict=True)
        parts = [_SPACE[start:end] for start, end in spans]
        return joined(parts, int(sizes.sum()), watcher, self._mappings)


def _address(data: Data) -> int:
    return data.base._pointer if type(data.base) is MappedFile else data.ctypes.data  # type: ignore[comparison-overlap]


def are_equal(first: Bytes, second: Bytes) -> bool:
    ours, theirs = np.frombuffer(first, np.uint8), np.frombuffer(second, np.uint8)
    if len(ours) != len(theirs) or _address(ours) == _address(theirs):
        return len(ours) == len(theirs)

    def match(starts: Sequence[int]) -> bool:
        part = slice(starts[0], starts[-1] + CHUNK)
        return not libc.memcmp(_address(ours[part]), _address(theirs[part]), len(ours[part]))

    chunks = range(0, len(ours), CHUNK)
    return match(chunks) if len(ours) < _LARGE else all(threads.share(match, chunks))


def cut_out(data: Data, starts: Ints, sizes: Ints) -> Data:
    """Ranges that lie inside an array, back to back in a new one."""
    return Located([data], starts + (_address(data) - ORIGIN)).copy_all(sizes)


def _suits_windows(size: int, count: int) -> bool:
    return 0 < size <= _WIDEST_WINDOW and (size < _SHORT or size * count < _LARGE)


@functools.lru_cache(maxsize=256)
def _all_memory(size: int) -> NDArray[np.void]:
    """Item `i` is the `size` bytes at address `i`. Never name it: a debugger would print it."""
    return np.ndarray((len(_SPACE) - size,), f"V{size}", _SPACE, strides=(1,))


def runs(starts: Ints, sizes: Ints) -> tuple[Ints, Ints]:
    """The starts and sizes, after the ranges that follow each other are merged."""
    ends = starts + sizes
    apart = np.ones(len(starts) + 1, bool)
    np.not_equal(starts[1:], ends[:-1], out=apart[1:-1])
    merged_starts = starts[apart[:-1]]
    return merged_starts, ends[apart[1:]] - merged_starts


def joined(
    parts: list[memoryview], total: int, watcher: Watcher = None, owners: object = None
) -> Data:
    """Copy the parts, of `total` bytes together, into one new array. The `owners` of their memory
    are kept for as long as a thread may be copying."""
    if total < arena.SMALLEST:
        return np.frombuffer(bytearray().join(parts), np.uint8)
    out, block = arena.borrow(total)
    if total < _LARGE or total < _CACHED * len(parts):  # Threads would fight over the GIL.
        step = max(1, _CACHED * len(parts) // total)
        for at in range(0, len(parts), step):
            # A join overlaps its rows' cache misses, which pays for copying the result again.
            block.write(bytearray().join(parts[at : at + step]) if step > 1 else parts[at])
        return out
    after_chunk = watcher(out) if watcher else None

    def copy_chunks(chunks: Sequence[tuple[int, list[memoryview]]], _: object = owners) -> None:
        for number, pieces in chunks:
            end = number * CHUNK
            for piece in pieces:
                start, end = end, end + len(piece)
                np.copyto(out[start:end], np.frombuffer(piece, np.uint8))
            if after_chunk:
                after_chunk(number)

    threads.share(copy_chunks, list(enumerate(_in_chunks(parts))))
    return out


def _in_chunks(parts: list[memoryview]) -> list[list[memoryview]]:
    chunks: list[list[memoryview]] = []
    room = 0
    for part in parts:
        while len(part) > room:
            if room:
                chunks[-1].append(part[:room])
            chunks.append([])
            part, room = part[room:], CHUNK
        if len(part):
            chunks[-1].append(part)
            room -= len(part)
    return chunks
