"""All locking between processes: byte ranges of a store's marker file.

A process has one `Locks` a store, with one descriptor, and remembers itself what its threads hold.
"""

import collections
import contextlib
import errno
import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterable

from tqlite.disk import byte_locks, calls, forks, mutex
from tqlite.disk.byte_locks import EXCLUSIVE, SHARED
from tqlite.disk.files import Descriptor
from tqlite.disk.mutex import Mutex
from tqlite.errors import StoreNotFoundError

MARKER = "tqlite.store"
UNDER_RUN = "TQLITE_RUN"  # A variable that all descendants of `tqlite run` have.

_COMMIT, _COMPACTION, _TASKS, _BUFFERS, _JOB = (n * mutex.ROOM for n in range(5))
_ATTEMPT = _JOB + 1
_SPAN = 1 << 32
_APPENDING, _PINNED, _ATTACHED, _PRESENT = (n * _SPAN for n in range(1, 5))

Identity = tuple[int, int]
Address = tuple[int, Identity]

_open: dict[Address, "Locks"] = {}
_guard = threading.RLock()  # Reentrant: a pin is released wherever its last reference goes.


def identity_of(directory: str) -> Identity:
    """No new store gets it while this process holds the marker open."""
    status = os.stat(f"{directory}/{MARKER}")
    return status.st_dev, status.st_ino


def address_of(directory: str) -> Address:
    """It tells open stores apart, even those whose markers are links to one file."""
    return os.stat(directory).st_ino, identity_of(directory)


def check_identity(directory: str, identity: Identity) -> None:
    """Files are reached by path, and those of another store must never be read or removed."""
    try:
        if identity_of(directory) == identity:
            return
    except (FileNotFoundError, NotADirectoryError):
        pass
    raise StoreNotFoundError(
        f"the store at {directory!r} was deleted, moved or replaced while open"
    )


def _guarded[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    @calls.shielded
    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        with _guard:
            return function(*args, **kwargs)

    return call


class Locks:
    """This process's locks on one store. Unless they are `supported`, nobody seems to hold any."""

    def __init__(self, directory: str) -> None:
        self._directory = directory
        self.address = address_of(directory)
        self.identity = self.address[1]
        self._presence = _PRESENT + self.address[0] % _SPAN
        self.writable = self.supported = True
        self._users: weakref.WeakSet[object] = weakref.WeakSet()
        self._start_empty()
        self._file()

    def _start_empty(self) -> None:
        def named(start: int, name: str) -> Mutex:
            return Mutex(self._file, start, f"the {name} lock of {self._directory}")

        self._opened: Descriptor | None = None
        self.commit = named(_COMMIT, "commit")
        self.compaction = named(_COMPACTION, "compaction")
        self.tasks = named(_TASKS, "task queues'")
        self.buffers = named(_BUFFERS, "buffers'")
        self._attached = self._in_job = False
        self._appending: set[int] = set()
        self._reclaiming = collections.Counter[int]()
        self._pins: dict[weakref.ref[_Token], frozenset[int] | None] = {}

    def _file(self) -> Descriptor:
        return self._opened or self._open_file()

    @_guarded
    def _open_file(self) -> Descriptor:
        if self._opened:
            return self._opened
        check_identity(self._directory, self.identity)
        path = f"{self._directory}/{MARKER}"
        try:
            file = Descriptor(path, os.O_RDWR)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
                raise
            file, self.writable = Descriptor(path), False  # Enough for shared locks.
        try:
            byte_locks.take(file.fd, SHARED, self._presence)
        except OSError as error:
            if error.errno not in byte_locks.UNSUPPORTED:
                raise
            self.supported = False
        self._opened = file
        return file

    @classmethod
    @_guarded
    def of(cls, directory: str, user: object) -> "Locks":
        """The store's locks, open for as long as `user` lives or until it leaves."""
        while (address := address_of(directory)) not in _open:
            with contextlib.suppress(StoreNotFoundError):  # Its marker was just made its own.
                locks = cls(directory)
                _open[locks.address] = locks
        _open[address]._users.add(user)
        _close_unused()
        return _open[address]

    @_guarded
    def leave(self, user: object) -> None:
        self._users.discard(user)
        _close_unused()

    def _others_hold(self, excluding: int, start: int, length: int = 1) -> bool:
        """Whether they hold what excludes a lock of that kind."""
        if not self.supported:
            return False
        return byte_locks.held_by_others(self._file().fd, excluding, start, length) is not None

    def _release(self, start: int, length: int = 1) -> None:
        if self._opened and self.supported:
            byte_locks.release(self._opened.fd, start, length)

    @_guarded
    def if_sole_user(self, work: Callable[[], object]) -> None:
        """Do the work if nothing else has this directory open, and keep others out meanwhile."""
        file = self._file()
        if len(self._users) == 1 and byte_locks.try_to_take(file.fd, EXCLUSIVE, self._presence):
            try:
                work()
            finally:
                byte_locks.take(file.fd, SHARED, self._presence)

    @_guarded
    def used_for_another_directory(self) -> bool:
        after = self._presence + 1
        ranges = [(_PRESENT - 1, after - _PRESENT), (after, _SPAN)]
        return any(self._others_hold(EXCLUSIVE, *each) for each in ranges)

    @_guarded
    def older_pin(self) -> byte_locks.Held | None:
        """An older tqlite's locks belong to its process, and so come with its pid."""
        held = byte_locks.held_by_others(self._file().fd, EXCLUSIVE, _PINNED, _SPAN)
        return held if held and held.pid > 0 and byte_locks.belong_to_files() else None

    @_guarded
    def attach(self) -> None:
        """Show that a writer is alive, by a byte of its own that a read-only process can probe."""
        while not self._attached:
            byte = _ATTACHED + int.from_bytes(os.urandom(4), "little")
            self._attached = byte_locks.try_to_take(self._file().fd, EXCLUSIVE, byte)
        if UNDER_RUN in os.environ:
            byte_locks.take(self._file().fd, SHARED, _ATTEMPT)

    @_guarded
    def detach(self) -> None:
        self._attached = False
        self._release(_ATTACHED, _SPAN)
        self._release(_ATTEMPT)

    @_guarded
    def writer_alive(self) -> bool:
        return self._attached or self._others_hold(SHARED, _ATTACHED, _SPAN)

    def join_job(self) -> None:
        """Show that this process depends on the settings of the task queues."""
        if not self._in_job:
            self._join_job()

    @_guarded
    def _join_job(self) -> None:
        byte_locks.take(self._file().fd, SHARED, _JOB)
        self._in_job = True

    @_guarded
    def leave_job(self) -> None:
        self._in_job = False
        self._release(_JOB)

    @_guarded
    def job_alive(self) -> bool:
        return self._in_job or self._others_hold(EXCLUSIVE, _JOB)

    @_guarded
    def attempt_alive(self) -> bool:
        """Whether `tqlite run`, a writer under it, or any other job is at work."""
        return self._others_hold(EXCLUSIVE, _JOB, 2)

    @_guarded
    def start_appending(self, segment: int) -> None:
        self._appending.add(segment)
        byte_locks.take(self._file().fd, EXCLUSIVE, _APPENDING + segment)

    @_guarded
    def resume_appending(self, segment: int) -> bool:
        """For its writer, to name one of its values again. False while it is being reclaimed."""
        byte = _APPENDING + segment
        if self._reclaiming[segment]:
            return False
        if not byte_locks.try_to_take(self._file().fd, EXCLUSIVE, byte):
            return False
        self._appending.add(segment)
        return True

    @_guarded
    def start_reclaiming(self, segment: int) -> bool:
        """Keep it from gaining a value. False if it is not sealed."""
        byte = _APPENDING + segment
        if segment in self._appending or not byte_locks.try_to_take(self._file().fd, SHARED, byte):
            return False
        self._reclaiming[segment] += 1
        return True

    @_guarded
    def stop_reclaiming(self, segment: int) -> None:
        self._reclaiming[segment] -= 1
        if self._reclaiming[segment] <= 0:
            del self._reclaiming[segment]
            self._release(_APPENDING + segment)

    @_guarded
    def stop_appending(self, segment: int) -> None:
        self._release(_APPENDING + segment)
        self._appending.discard(segment)

    @_guarded
    def appending(self, segment: int) -> bool:
        """Whether the segment may still grow, or holds a put that is not yet committed."""
        return segment in self._appending or self._others_hold(SHARED, _APPENDING + segment)

    @_guarded
    def pinned(self, segment: int) -> bool:
        self.drop_released_pins()
        by_us = any(pin is None or segment in pin for pin in list(self._pins.values()))
        return by_us or self._others_hold(EXCLUSIVE, _PINNED + segment)

    @_guarded
    def _pin(self, token: "_Token", segments: frozenset[int] | None) -> None:
        if self.supported:
            self._pins[weakref.ref(token)] = segments
            byte_locks.take(self._file().fd, SHARED, _PINNED, _SPAN)
            self._unlock_unpinned()

    @_guarded
    def drop_released_pins(self) -> None:
        """Their finalizers call this, and so does upkeep, since Ctrl-C can end a finalizer."""
        if released := [token for token in list(self._pins) if token() is None]:
            for token in released:
                self._pins.pop(token, None)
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
                self._release(_PINNED + start, segment - start)
            start = segment + 1


class AttemptLock:
    """A program that inherits its descriptor holds it too, also once its launcher is killed."""

    def __init__(self, directory: str) -> None:
        self._file = Descriptor(f"{directory}/{MARKER}")
        os.set_inheritable(self._file.fd, True)

    def take(self) -> None:
        byte_locks.take(self._file.fd, SHARED, _ATTEMPT)

    def close(self) -> None:
        """For all that have inherited it."""
        byte_locks.release(self._file.fd, _ATTEMPT)
        self._file.close()


class _Token:
    """A pin holds for as long as its token lives."""


class Pin:
    """Keeps segments from being unlinked, until it is released or collected or its process dies.

    Pin everything, read the catalog, pin the segments that the rows use, and release the first pin.
    """

    @calls.shielded
    def __init__(self, directory: str, segments: Iterable[int] | None = None) -> None:
        self._locks = Locks.of(directory, self)
        token = _Token()
        self._token: _Token | None = token
        numbers = None if segments is None else frozenset(n for n in segments if 0 <= n < _SPAN)
        self._locks._pin(token, numbers)
        weakref.finalize(token, self._locks.drop_released_pins).atexit = False

    def __enter__(self) -> "Pin":
        return self

    @calls.shielded
    def release(self, *_: object) -> None:
        self._token = None
        self._locks.leave(self)

    __exit__ = release


def _close_unused() -> None:
    for address, locks in list(_open.items()):
        if not locks._users and _open.get(address) is locks:
            del _open[address]
            locks._pins.clear()
            with contextlib.suppress(OSError):  # A child that is starting may share the file.
                locks._release(0, 0)
            locks._opened = None


def _forget_in_child() -> None:
    """It shares its parent's open files, and with them locks that must end with the parent."""
    global _guard
    _guard = threading.RLock()
    for locks in _open.values():
        if locks._opened:
            locks._opened.close()
        locks._start_empty()


forks.in_child[forks.Stage.LOCKS] = _forget_in_child
