"""All locking between processes: byte ranges of one file, which the kernel frees at a death.

`lockf` locks belong to the process, and closing any descriptor of the file drops all of them. So a
process has one `Locks` a store, and remembers itself what its own threads hold.
"""

import errno
import fcntl
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from typing import TypeVar

from tqlite.disk import forks
from tqlite.errors import StoreNotFoundError

T = TypeVar("T")

MARKER = "tqlite.store"

_JOB = 4
_SPAN = 1 << 32
_APPENDING, _PINNED, _ATTACHED = _SPAN, 2 * _SPAN, 3 * _SPAN

_open: dict[tuple[int, int], "Locks"] = {}
_guard = threading.RLock()  # Reentrant: the collector can release a pin at any point.


def identity_of(directory: str) -> tuple[int, int]:
    """No other store gets it while this process holds the marker open."""
    status = os.stat(f"{directory}/{MARKER}")
    return status.st_dev, status.st_ino


def check_identity(directory: str, identity: tuple[int, int]) -> None:
    """Files are reached by path, and those of another store must never be read or removed."""
    try:
        if identity_of(directory) == identity:
            return
    except (FileNotFoundError, NotADirectoryError):
        pass
    raise StoreNotFoundError(
        f"the store at {directory!r} was deleted, moved or replaced while open"
    )


def _take(fd: int, mode: int, start: int, length: int = 1) -> None:
    while True:
        try:
            fcntl.lockf(fd, mode, length, start)
            return
        except OSError as error:
            if error.errno != errno.EDEADLK:  # The kernel takes two threads for one waiter.
                raise
            time.sleep(0.001)


def _try(fd: int, mode: int, start: int, length: int = 1) -> bool:
    try:
        fcntl.lockf(fd, mode | fcntl.LOCK_NB, length, start)
    except (BlockingIOError, PermissionError):
        return False
    return True


class Mutex:
    """One holder among all threads of all processes."""

    def __init__(self, fd: int, byte: int) -> None:
        self._fd, self._byte = fd, byte
        self.threads = threading.Lock()

    def run(self, work: Callable[[], T], *, if_busy: Callable[[], T] | None = None) -> T:
        """Do the work under the lock. With `if_busy`, that runs in place of waiting for it.

        It is no context manager, because Ctrl-C can cut a Python `__exit__` short.
        """
        if if_busy and self.threads.locked():
            return if_busy()
        with self.threads:
            try:
                if if_busy is None:
                    _take(self._fd, fcntl.LOCK_EX, self._byte)
                elif not _try(self._fd, fcntl.LOCK_EX, self._byte):
                    return if_busy()
                return work()
            finally:
                fcntl.lockf(self._fd, fcntl.LOCK_UN, 1, self._byte)


class Locks:
    """This process's locks on one store."""

    def __init__(self, path: str, identity: tuple[int, int]) -> None:
        self.identity = identity
        try:
            self._fd, self.writable = os.open(path, os.O_RDWR), True
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
                raise
            self._fd, self.writable = os.open(path, os.O_RDONLY), False  # Enough for shared locks.
        self._users: weakref.WeakSet[object] = weakref.WeakSet()
        self._start_empty()

    def _start_empty(self) -> None:
        self.commit = Mutex(self._fd, 0)
        self.compaction = Mutex(self._fd, 1)
        self.tasks = Mutex(self._fd, 2)
        self.buffers = Mutex(self._fd, 3)
        self._attached = self._in_job = False
        self._appending: set[int] = set()
        self._pins: dict[object, frozenset[int] | None] = {}

    @classmethod
    def of(cls, directory: str, user: object) -> "Locks":
        """The store's locks, open for as long as `user` lives or until it leaves."""
        path = os.path.join(directory, MARKER)
        identity = identity_of(directory)
        with _guard:
            if identity not in _open:
                _open[identity] = cls(path, identity)
            _open[identity]._users.add(user)
            _close_unused()
            return _open[identity]

    def leave(self, user: object) -> None:
        with _guard:
            self._users.discard(user)
            _close_unused()

    def _others_hold(self, probe: int, start: int, length: int = 1) -> bool:
        if not _try(self._fd, probe, start, length):
            return True
        fcntl.lockf(self._fd, fcntl.LOCK_UN, length, start)
        return False

    def attach(self) -> None:
        """Show that a writer is alive, by a byte of its own that a read-only process can probe."""
        with _guard:
            while not self._attached:
                byte = _ATTACHED + int.from_bytes(os.urandom(4), "little")
                self._attached = _try(self._fd, fcntl.LOCK_EX, byte)

    def detach(self) -> None:
        with _guard:
            self._attached = False
            fcntl.lockf(self._fd, fcntl.LOCK_UN, _SPAN, _ATTACHED)

    def writer_alive(self) -> bool:
        with _guard:
            return self._attached or self._others_hold(fcntl.LOCK_SH, _ATTACHED, _SPAN)

    def join_job(self) -> None:
        """Show that this process depends on the settings of the task queues."""
        if not self._in_job:
            with _guard:
                _take(self._fd, fcntl.LOCK_SH, _JOB)
                self._in_job = True

    def leave_job(self) -> None:
        with _guard:
            self._in_job = False
            fcntl.lockf(self._fd, fcntl.LOCK_UN, 1, _JOB)

    def job_alive(self) -> bool:
        with _guard:
            return self._in_job or self._others_hold(fcntl.LOCK_EX, _JOB)

    def start_appending(self, segment: int) -> None:
        with _guard:
            self._appending.add(segment)
            _take(self._fd, fcntl.LOCK_EX, _APPENDING + segment)

    def stop_appending(self, segment: int) -> None:
        with _guard:
            fcntl.lockf(self._fd, fcntl.LOCK_UN, 1, _APPENDING + segment)
            self._appending.discard(segment)

    def appending(self, segment: int) -> bool:
        """Whether the segment may still grow, or holds a put that is not yet committed."""
        with _guard:
            by_us = segment in self._appending
            return by_us or self._others_hold(fcntl.LOCK_SH, _APPENDING + segment)

    def pinned(self, segment: int) -> bool:
        with _guard:
            by_us = any(pin is None or segment in pin for pin in list(self._pins.values()))
            return by_us or self._others_hold(fcntl.LOCK_EX, _PINNED + segment)

    def _pin(self, token: object, segments: frozenset[int] | None) -> None:
        with _guard:
            self._pins[token] = segments
            _take(self._fd, fcntl.LOCK_SH, _PINNED, _SPAN)
            self._unlock_unpinned()

    def _unpin(self, token: object) -> None:
        with _guard:
            if token in self._pins:
                del self._pins[token]
                self._unlock_unpinned()

    def _unlock_unpinned(self) -> None:
        kept: set[int] = set()
        for pin in list(self._pins.values()):
            if pin is None:
                return
            kept |= pin
        start = 0
        for segment in (*sorted(kept), _SPAN):
            if segment > start:
                fcntl.lockf(self._fd, fcntl.LOCK_UN, segment - start, _PINNED + start)
            start = segment + 1


class Pin:
    """Keeps segments from being unlinked, until it is released or collected or its process dies.

    Pin everything, read the catalog, pin the segments that the rows use, and release the first pin.
    """

    def __init__(self, directory: str, segments: Iterable[int] | None = None) -> None:
        self._locks = Locks.of(directory, self)
        self._token = object()
        self._unpin = weakref.finalize(self, self._locks._unpin, self._token)
        self._locks._pin(
            self._token,
            None if segments is None else frozenset(n for n in segments if 0 <= n < _SPAN),
        )

    def __enter__(self) -> "Pin":
        return self

    def release(self, *_: object) -> None:
        self._unpin()
        self._locks.leave(self)

    __exit__ = release


def _close_unused() -> None:
    for identity, locks in list(_open.items()):
        if not locks._users and _open.get(identity) is locks:
            del _open[identity]
            locks._pins.clear()
            os.close(locks._fd)


def _forget_in_child() -> None:
    global _guard
    _guard = threading.RLock()
    for locks in _open.values():
        locks._start_empty()


forks.in_child[forks.Stage.LOCKS] = _forget_in_child
