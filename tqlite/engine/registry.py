"""The stores that this process has open: one `Engine` each, however many handles share it.

SQLite's connections must not cross a `fork`. The child would inherit its table of locks without the
locks, and lose commits. So every connection is closed before a fork, and reopened when next used.
"""

import atexit
import logging
import os
import sys
import threading

from tqlite.disk.locks import identity_of
from tqlite.engine import directory
from tqlite.engine.commits import Committer
from tqlite.engine.core import Core
from tqlite.engine.upkeep import Upkeep

log = logging.getLogger("tqlite")


class Engine:
    def __init__(self, path: str, *, create: bool) -> None:
        self.core = Core(path, create=create)
        self.handles = 0
        self.start_threadless()

    def start_threadless(self) -> None:
        self.committer = Committer(self.core)
        self.upkeep = Upkeep(self.core)

    def close(self, *, for_good: bool = True) -> None:
        self.upkeep.stop()
        try:
            self.core.appender.seal()
            if self.core.host.writing:
                self.upkeep.tidy()
                self.upkeep.shrink_catalog()
        except OSError as error:
            log.debug("%s: tidying up at closing failed: %s", self.core.path, error)
        finally:
            self.core.close(for_good=for_good)


_engines: dict[tuple[int, int], Engine] = {}
_lock = threading.Lock()
_exit_hook_pid = 0


def acquire(path: str, *, create: bool) -> Engine:
    with _lock:
        directory.claim(path, create=create)
        identity = identity_of(path)
        if identity not in _engines:
            _engines[identity] = Engine(path, create=create)
        engine = _engines[identity]
        engine.core.check_open()  # It may have been moved under a handle that is still open.
        engine.handles += 1
        return engine


def release(engine: Engine) -> None:
    with _lock:
        _release(engine)


def _release(engine: Engine) -> None:
    engine.handles -= 1
    if not engine.handles and _engines.get(engine.core.locks.identity) is engine:
        del _engines[engine.core.locks.identity]
        engine.close()


def abandon(engine: Engine) -> None:
    """Release for a handle that was collected, which can happen in any thread, under any lock."""
    if threading.current_thread() is not engine.upkeep.thread and _lock.acquire(blocking=False):
        try:
            _release(engine)
        finally:
            _lock.release()
    else:
        threading.Thread(target=release, args=(engine,), name="tqlite-close").start()


def close_all() -> None:
    """At exit. Handles stay usable, for exit handlers and threads that run after this."""
    with _lock:
        for engine in _engines.values():
            try:
                engine.close(for_good=False)
            except OSError as error:
                log.error("%s: closing failed: %s", engine.core.path, error)


def close_at_exit() -> None:
    """A child of `multiprocessing` leaves without running `atexit`, but runs its own finalizers."""
    global _exit_hook_pid
    if _exit_hook_pid != os.getpid():
        _exit_hook_pid = os.getpid()
        if "multiprocessing" in sys.modules:
            import multiprocessing.util

            if multiprocessing.parent_process():
                multiprocessing.util.Finalize(None, close_all, exitpriority=-100)


_held_over_fork: list[threading.Lock] = []


def _before_fork() -> None:
    _lock.acquire()
    for engine in _engines.values():
        for lock in (engine.core.locks.commit.threads, engine.core.catalog.lock):
            lock.acquire()
            _held_over_fork.append(lock)
        engine.core.catalog.disconnect()


def _after_fork() -> None:
    while _held_over_fork:
        _held_over_fork.pop().release()
    _lock.release()


def _after_fork_in_child() -> None:
    for engine in _engines.values():
        engine.core.start_as_reader()
        engine.start_threadless()
    _after_fork()


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child
)
atexit.register(close_all)
