"""Copying out of mappings that may fail, as those of a network filesystem do.

A page that cannot be read kills the process that touches it. So the kernel does the copying, with
`process_vm_writev` from this process to itself, and reports such a page as an error.
"""

import functools
import os

import numpy as np

from tqlite.disk import arena, libc
from tqlite.disk.memory import ORIGIN, Located, MappedSegments, Watcher
from tqlite.errors import DamagedError
from tqlite.values.extents import Data, Ints

_MOST_RANGES = 1024  # IOV_MAX


@functools.cache
def is_possible() -> bool:
    """Only Linux has the call, and a sandbox may forbid it."""
    if not libc.process_vm_writev:
        return False
    byte = np.ones(1, np.uint8)
    try:
        return bool(_copy(np.array([byte.ctypes.data]), np.array([1]))[0])
    except DamagedError:
        return False


def _copy(addresses: Ints, sizes: Ints | int) -> Data:
    ranges = np.empty((len(addresses), 2), np.int64)
    ranges[:, 0], ranges[:, 1] = addresses, sizes
    left, pid = int(ranges[:, 1].sum()), os.getpid()
    out = arena.new_array(left)
    end = out.__array_interface__["data"][0] + left
    for start in range(0, len(ranges), _MOST_RANGES):
        some, target = ranges[start : start + _MOST_RANGES], np.array([end - left, left])
        copied = libc.process_vm_writev(pid, some.tobytes(), len(some), target.tobytes(), 1, 0)
        left -= max(0, copied)
    if left:
        raise DamagedError("a mapped page cannot be read")
    return out


class _GuardedRanges(Located):
    def _copy_alike(self, addresses: Ints, size: int) -> Data:
        return _copy(addresses + ORIGIN, size)

    def _copy(self, addresses: Ints, sizes: Ints, watcher: Watcher) -> Data:
        return _copy(addresses + ORIGIN, sizes)


class GuardedSegments(MappedSegments):
    """Their copies raise a `DamagedError` where others would end the process."""

    def _located(self, mappings: list[Data], addresses: Ints) -> Located:
        return _GuardedRanges(mappings, addresses)
