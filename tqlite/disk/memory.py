"""Mapped files, and copying scattered bytes out of them.

Copies go by address, so that rows from any number of segments are gathered in one call. The caller
keeps each `Mapping` alive, and has checked every range against the size of its file.
"""

import ctypes
import functools
import mmap
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tqlite.disk import arena, files, threads

Ints = NDArray[np.int64]
Data = NDArray[np.uint8]

# `mmap.mmap` holds a descriptor for each mapping before Python 3.13; the C call holds none.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]

_ORIGIN = mmap.PAGESIZE  # Addresses count from here, because a buffer cannot start at NULL.
_SPACE = memoryview((ctypes.c_char * (1 << 48)).from_address(_ORIGIN)).cast("B").toreadonly()
_WIDEST_WINDOW = 1 << 14
_CACHED = 96 << 10
_LARGE = 4 << 20  # From here threads pay.


class Mapping:
    """A mapped file. It is unmapped with its last reference, never under a reader."""

    _length = 0

    def __init__(self, path: str, length: int, access: int = mmap.ACCESS_READ) -> None:
        file = files.Descriptor(path, os.O_RDWR if access == mmap.ACCESS_WRITE else os.O_RDONLY)
        protection = mmap.PROT_READ | (0 if access == mmap.ACCESS_READ else mmap.PROT_WRITE)
        sharing = mmap.MAP_PRIVATE if access == mmap.ACCESS_COPY else mmap.MAP_SHARED
        pointer = _libc.mmap(None, length, protection, sharing, file.fd, 0)
        if pointer == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), path)
        self._pointer, self._length = pointer, length
        self.address: int = pointer - _ORIGIN

    def __len__(self) -> int:
        return self._length

    def array(self) -> Data:
        """The mapped bytes themselves, as an array that keeps the mapping alive."""
        exposed: Any = (ctypes.c_char * self._length).from_address(self._pointer)
        exposed.mapping = self
        return np.frombuffer(exposed, np.uint8)

    def __del__(self, unmap: Any = _libc.munmap) -> None:
        if self._length:
            unmap(self._pointer, self._length)


def uniform(values: NDArray[Any]) -> bool:
    """Whether all rows are equal. Comparing bytes is several times faster than NumPy's
    reductions."""
    packed = values.tobytes()
    return packed == packed[: len(packed) // len(values)] * len(values)


@functools.lru_cache(maxsize=256)
def _windows(size: int) -> NDArray[np.void]:
    """Item `i` is the `size` bytes at address `i`. Never name it: a debugger would print it."""
    return np.ndarray((len(_SPACE) - size,), f"V{size}", _SPACE, strides=(1,))


def gather_equal(addresses: Ints, size: int) -> Data:
    """Copy `size` bytes from each address into one new array."""
    if 0 < size <= _WIDEST_WINDOW and (size < 512 or size * len(addresses) < _LARGE):
        return _windows(size)[addresses].view(np.uint8)
    return _gather_runs(addresses, np.full(len(addresses), size))


def gather(addresses: Ints, sizes: Ints) -> Data:
    """Copy each range into one new array, in order."""
    if uniform(sizes):
        return gather_equal(addresses, int(sizes[0]))
    return _gather_runs(addresses, sizes)


def gather_scattered(addresses: Ints, sizes: Ints) -> Data:
    """As `gather`, for ranges that are unlikely to follow each other."""
    return join(addresses.tolist(), (addresses + sizes).tolist(), int(sizes.sum()))


def runs(starts: Ints, sizes: Ints) -> tuple[list[int], list[int]]:
    """Merge the ranges that follow each other, and return the starts and ends."""
    ends = starts + sizes
    apart = np.ones(len(starts) + 1, bool)
    np.not_equal(starts[1:], ends[:-1], out=apart[1:-1])
    return starts[apart[:-1]].tolist(), ends[apart[1:]].tolist()


def _gather_runs(addresses: Ints, sizes: Ints) -> Data:
    return join(*runs(addresses, sizes), int(sizes.sum()))


def join(starts: list[int], ends: list[int], total: int) -> Data:
    """Copy the ranges, of `total` bytes together, into one new array."""
    if total < arena.SMALLEST:
        return np.frombuffer(_joined(starts, ends), np.uint8)
    out, block = arena.borrow(total)
    if total < _LARGE or total < _WIDEST_WINDOW * len(starts):  # Threads would fight over the GIL.
        step = max(1, _CACHED * len(starts) // total)
        for at in range(0, len(starts), step):
            # A join overlaps its rows' cache misses, which pays for copying the result again.
            part = starts[at : at + step], ends[at : at + step]
            block.write(_joined(*part) if step > 1 else _SPACE[starts[at] : ends[at]])
        return out
    target, moves = out.ctypes.data, []
    for start, end in zip(starts, ends, strict=True):
        for at in range(start, end, _LARGE // 2):
            moves.append((target + at - start, at + _ORIGIN, min(_LARGE // 2, end - at)))
        target += end - start
    threads.share(_move, moves)
    return out


def _joined(starts: list[int], ends: list[int]) -> bytearray:
    return bytearray().join([_SPACE[a:b] for a, b in zip(starts, ends, strict=True)])


def _move(moves: Sequence[tuple[int, int, int]]) -> None:
    for move in moves:
        ctypes.memmove(*move)
