"""The stores that this process has open: one `Engine` each, however many handles share it."""

import atexit
import logging
import os
import threading
from typing import TYPE_CHECKING

from tqlite.disk import calls, exits, forks, threads
from tqlite.disk.locks import Address, address_of
from tqlite.engine import directory, links
from tqlite.errors import UsageError

if TYPE_CHECKING:
    from tqlite.engine.engine import Engine

log = logging.getLogger("tqlite")

_engines: dict[Address, "Engine"] = {}
_lock = threading.Lock()  # Never held while waiting for a store's writers.
_exit_hook_pid = 0


@calls.shielded
def acquire(path: str, make: "type[Engine]", *, writes: bool, create: bool) -> "Engine":
    with _lock:
        directory.claim(path, create=create)
        if writes:
            links.make_marker_its_own(path)
        engine = _engines.get(address_of(path)) or make(path, create=create)
        _engines[engine.locks.address] = engine
        engine.check_open()  # It may have been moved under a handle that is still open.
        engine.handles += 1
        engine.writers += writes
        return engine


@calls.shielded
def release(engine: "Engine", writes: bool) -> None:
    with _lock:
        engine.writers -= writes
    try:
        if writes and not engine.writers:
            engine.stop_writing()
    finally:
        with _lock:
            engine.handles -= 1
            if not engine.handles:
                del _engines[engine.locks.address]
                engine.close()


def abandon(engine: "Engine", writes: bool) -> None:
    """Release for a handle that was collected, which can happen under any lock."""
    if calls.current():
        threads.start(release, engine, writes)
    else:
        release(engine, writes)


def check_store_is_parents(path: str, creator: int, parent: int) -> None:
    """For a child of `multiprocessing`. It, or its fork server, runs the main module again before
    its target. A store that this has created is one that the parent knows nothing of."""
    if creator != parent and creator in (os.getpid(), os.getppid()):
        raise UsageError(
            f"the store at {path!r} was created when this child process imported the main module, "
            'and is not its parent\'s; open stores under `if __name__ == "__main__":`, and pass '
            "them to the child"
        )


@atexit.register
def _stop_writing() -> None:
    """Handles stay usable, for exit handlers and threads that run after this."""
    for engine in list(_engines.values()):
        try:
            engine.stop_writing()
        except OSError as error:
            log.error("%s: closing failed: %s", engine.path, error)


def close_at_exit() -> None:
    global _exit_hook_pid
    if _exit_hook_pid != os.getpid():
        _exit_hook_pid = os.getpid()
        if exits.multiprocessing_parent():
            exits.at_childs_exit(_stop_writing, -100)


def _start_child() -> None:
    global _lock
    _lock = threading.Lock()
    for engine in _engines.values():
        engine.start_as_reader()


forks.in_child[forks.Stage.ENGINES] = _start_child
