"""The stores that this process has open: one `Engine` each, however many handles share it.

SQLite's connections must not cross a `fork`. The child would inherit its table of locks without the
locks, and lose commits. So every connection is closed before a fork, and reopened when next used.
"""

import atexit
import logging
import os
import sys
import threading
from typing import TYPE_CHECKING

from tqlite.disk import forks
from tqlite.disk.locks import identity_of
from tqlite.engine import directory

if TYPE_CHECKING:
    from tqlite.engine.engine import Engine

log = logging.getLogger("tqlite")

_engines: dict[tuple[int, int], "Engine"] = {}
_lock = threading.Lock()
_exit_hook_pid = 0
_held_over_fork: list[threading.Lock] = []


def acquire(path: str, make: "type[Engine]", *, create: bool) -> "Engine":
    with _lock:
        directory.claim(path, create=create)
        identity = identity_of(path)
        if identity not in _engines:
            _engines[identity] = make(path, create=create)
        engine = _engines[identity]
        engine.check_open()  # It may have been moved under a handle that is still open.
        engine.handles += 1
        return engine


def release(engine: "Engine") -> None:
    with _lock:
        _release(engine)


def _release(engine: "Engine") -> None:
    engine.handles -= 1
    if not engine.handles and _engines.get(engine.locks.identity) is engine:
        del _engines[engine.locks.identity]
        engine.close()


def abandon(engine: "Engine") -> None:
    """Release for a handle that was collected, which can happen in any thread, under any lock."""
    if threading.current_thread() is not engine.upkeep.thread and _lock.acquire(blocking=False):
        try:
            _release(engine)
        finally:
            _lock.release()
    else:
        threading.Thread(target=release, args=(engine,), name="tqlite-close").start()


@atexit.register
def _close_all() -> None:
    """Handles stay usable, for exit handlers and threads that run after this."""
    with _lock:
        for engine in _engines.values():
            try:
                engine.close(for_good=False)
            except OSError as error:
                log.error("%s: closing failed: %s", engine.path, error)


def close_at_exit() -> None:
    """A child of `multiprocessing` leaves without running `atexit`, but runs its own finalizers."""
    global _exit_hook_pid
    if _exit_hook_pid != os.getpid():
        _exit_hook_pid = os.getpid()
        if "multiprocessing" in sys.modules:
            import multiprocessing.util

            if multiprocessing.parent_process():
                multiprocessing.util.Finalize(None, _close_all, exitpriority=-100)


def _hold(lock: threading.Lock) -> None:
    lock.acquire()
    _held_over_fork.append(lock)


def _before_fork() -> None:
    _hold(_lock)
    for engine in _engines.values():
        _hold(engine.locks.commit.threads)
        _hold(engine.catalog.lock)
        engine.catalog.disconnect()


def _after_fork() -> None:
    """The process's own lock goes last, since it guards the list."""
    for lock in [_held_over_fork.pop() for _ in range(len(_held_over_fork))]:
        lock.release()


def _after_fork_in_child() -> None:
    _after_fork()
    for engine in _engines.values():
        engine.start_as_reader()


forks.before[forks.Stage.ENGINES] = _before_fork
forks.in_parent[forks.Stage.ENGINES] = _after_fork
forks.in_child[forks.Stage.ENGINES] = _after_fork_in_child
