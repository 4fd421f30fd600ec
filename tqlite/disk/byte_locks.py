"""Locks on ranges of a file's bytes, which the kernel frees when their holder dies.

On Linux they belong to the open file. Elsewhere they belong to the process, which then loses them
all when it closes any descriptor of that file. The two kinds exclude each other.
"""

import errno
import fcntl
import functools
import os
import struct
import sys
import time
from typing import NamedTuple

SHARED, EXCLUSIVE, _FREE = fcntl.F_RDLCK, fcntl.F_WRLCK, fcntl.F_UNLCK
UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)

_LINUX = sys.platform == "linux"
_FLOCK = struct.Struct("hhqqi4x" if _LINUX else "qqihh")


class Held(NamedTuple):
    length: int
    pid: int  # Not positive if the lock belongs to an open file.


class _Commands(NamedTuple):
    ask: int
    take: int
    wait: int


_OF_PROCESS = _Commands(fcntl.F_GETLK, fcntl.F_SETLK, fcntl.F_SETLKW)
_OF_FILE = _Commands(36, 37, 38)  # Linux's F_OFD_ ones, which conda's Python has no names for.


def _request(kind: int, start: int, length: int) -> bytes:
    if _LINUX:
        return _FLOCK.pack(kind, os.SEEK_SET, start, length, 0)
    return _FLOCK.pack(start, length, 0, kind, os.SEEK_SET)


@functools.cache
def _commands() -> _Commands:
    if not _LINUX:
        return _OF_PROCESS
    with open(os.devnull, "rb") as file:
        try:
            fcntl.fcntl(file, _OF_FILE.ask, _request(SHARED, 0, 1))
        except OSError as error:
            if error.errno == errno.EINVAL:  # Some sandboxes' kernels lack them.
                return _OF_PROCESS
    return _OF_FILE


def belong_to_files() -> bool:
    return _commands() != _OF_PROCESS


def try_to_take(fd: int, kind: int, start: int, length: int = 1, *, fragile: bool = False) -> bool:
    """A `fragile` lock is of the process's kind, as SQLite's are."""
    commands = _OF_PROCESS if fragile else _commands()
    try:
        fcntl.fcntl(fd, commands.take, _request(kind, start, length))
    except (BlockingIOError, PermissionError):
        return False
    return True


def take(fd: int, kind: int, start: int, length: int = 1) -> None:
    while True:
        try:
            fcntl.fcntl(fd, _commands().wait, _request(kind, start, length))
            return
        except OSError as error:
            if error.errno != errno.EDEADLK:  # The kernel takes two threads for one waiter.
                raise
            time.sleep(0.001)


def release(fd: int, start: int, length: int = 1) -> None:
    """A `length` of 0 reaches to the end."""
    fcntl.fcntl(fd, _commands().take, _request(_FREE, start, length))


def held_by_others(fd: int, kind: int, start: int, length: int = 1) -> Held | None:
    """A lock that is in the way of one of that kind."""
    answer = _FLOCK.unpack(fcntl.fcntl(fd, _commands().ask, _request(kind, start, length)))
    if _LINUX:
        kind, _, _, length, pid = answer
    else:
        _, length, pid, kind, _ = answer
    return None if kind == _FREE else Held(length, pid)
