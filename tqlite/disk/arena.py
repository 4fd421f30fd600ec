"""Memory for large results, used again once its last tensor is gone.

The first touch of fresh memory costs several times more than the copy into it, and `malloc` returns
large blocks to the kernel at once. What is kept here is bounded, and let go of when it lies idle.
"""

import collections
import contextlib
import mmap
import time

import numpy as np
from numpy.typing import NDArray

from tqlite.disk import forks

SMALLEST = 1 << 18
_MOST_KEPT = 512 << 20
_MOST_BLOCKS = 64
_IDLE = 30.0  # Seconds. A trainer works for a while between its gets.

# Oldest first. No lock: the collector can return a block at any point, and deques are atomic.
_free: collections.deque[mmap.mmap] = collections.deque(maxlen=_MOST_BLOCKS)
_last_used = 0.0


class _Loan:
    """The base of a result's array, and so the last of it to be collected."""

    def __init__(self, block: mmap.mmap, size: int) -> None:
        self._block = block
        self.__array_interface__ = np.frombuffer(block, np.uint8, size).__array_interface__

    def __del__(self, free: "collections.deque[mmap.mmap]" = _free, most: int = _MOST_KEPT) -> None:
        free.append(self._block)
        while sum(map(len, tuple(free))) > most:
            try:
                free.popleft()
            except IndexError:
                break


def borrow(size: int) -> tuple[NDArray[np.uint8], mmap.mmap]:
    """An array of `size` bytes, and the same memory as a file to write to."""
    global _last_used
    _last_used = time.monotonic()
    for block in sorted(_free, key=len):
        if size <= len(block) <= size + size // 2:
            with contextlib.suppress(ValueError):  # Another thread took it.
                _free.remove(block)
                break
    else:
        block = mmap.mmap(-1, size + size // 8, mmap.MAP_PRIVATE)  # So that a like batch fits too.
        if size >= 2 << 20:
            with contextlib.suppress(AttributeError, OSError):
                block.madvise(mmap.MADV_HUGEPAGE)
    block.seek(0)
    return np.asarray(_Loan(block, size)), block


def new_array(size: int) -> NDArray[np.uint8]:
    return np.empty(size, np.uint8) if size < SMALLEST else borrow(size)[0]


def release_if_idle() -> None:
    if time.monotonic() - _last_used > _IDLE:
        _free.clear()


release = _free.clear
forks.in_child[forks.Stage.MEMORY] = release
