"""A lock with one holder among all threads of all processes."""

import logging
import os
import threading
import time
from collections.abc import Callable

from tqlite.disk import byte_locks, calls, threads
from tqlite.disk.byte_locks import EXCLUSIVE
from tqlite.disk.files import Descriptor
from tqlite.errors import UsageError

log = logging.getLogger("tqlite")

ROOM = 1 << 24  # Bytes for each. Its holder locks as many of them as its pid, to say who it is.
QUIET_WAIT = 10.0  # A longer one says what it waits for.


class Mutex:
    def __init__(self, file: Callable[[], Descriptor], start: int, name: str) -> None:
        self._file, self._start, self._name = file, start, name
        self._threads = threading.Lock()
        self._holder: int | None = None

    @calls.shielded
    def run[T](self, work: Callable[[], T], *, if_busy: Callable[[], T] | None = None) -> T:
        """Do the work under the lock. With `if_busy`, that runs in place of waiting for it."""
        file = self._file()
        if not self._try(file):
            if if_busy:
                return if_busy()
            self._wait(file)
        try:
            self._holder = threading.get_ident()
            return work()
        finally:
            self._holder = None
            self._release(file)

    def _try(self, file: Descriptor) -> bool:
        if not self._threads.acquire(blocking=False):
            return False
        taken = False
        try:
            taken = byte_locks.try_to_take(file.fd, EXCLUSIVE, self._start, os.getpid())
        finally:
            if not taken:
                self._threads.release()
        return taken

    def _wait(self, file: Descriptor) -> None:
        """The kernel's wait is fair and prompt, but has no end, so another thread does that."""
        if self._holder == threading.get_ident():
            raise UsageError(
                f"a sampler, a claim's filter or a progress function runs under {self._name}, "
                "and so cannot make a call that needs it"
            )
        each_tick = _watch(lambda: f"{self._name}, which {self._who_holds(file)} holds")
        while not self._threads.acquire(timeout=threads.TICK):
            each_tick()
        request = threads.start(byte_locks.take, file.fd, EXCLUSIVE, self._start, os.getpid())
        try:
            request.result(each_tick)
        except BaseException:
            threads.start(self._release_once_granted, file, request)
            raise

    def _release_once_granted(self, file: Descriptor, request: threads.Job[None]) -> None:
        while not request.finished:
            time.sleep(0.01)
        self._release(file)

    def _release(self, file: Descriptor) -> None:
        try:
            byte_locks.release(file.fd, self._start, ROOM)
        finally:
            self._threads.release()

    def _who_holds(self, file: Descriptor) -> str:
        held = byte_locks.held_by_others(file.fd, EXCLUSIVE, self._start)
        if held is None:
            return "another thread"
        return f"process {held.pid if held.pid > 0 else held.length}"


def _watch(awaited: Callable[[], str]) -> Callable[[], None]:
    """What to do at each tick of a wait. It is logged ever more seldom."""
    started, quiet = time.monotonic(), QUIET_WAIT

    def each_tick() -> None:
        nonlocal quiet
        calls.check_patience(awaited)
        if (waited := time.monotonic() - started) > quiet:
            message = "tqlite: waited %.0f s for %s; if it is stopped, resume or end it"
            log.warning(message, waited, awaited())
            quiet *= 4

    return each_tick
