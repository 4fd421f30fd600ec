"""Running something as this process exits, and finding out with which status."""

import atexit
import functools
import os
import sys
import threading
from collections.abc import Callable

from tqlite.disk import libc
from tqlite.private import python

CLEAN, FAILED, INTERRUPTED = 0, 1, 130

_registered: set[tuple[int, object]] = set()


def status_of(error: BaseException | None) -> int:
    """The exit status that this would lead to."""
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return CLEAN
    return FAILED if isinstance(error, Exception | SystemExit) else INTERRUPTED


def is_exiting() -> bool:
    """Whether this is an exit handler."""
    main = threading.main_thread()
    return threading.get_ident() == main.ident and not main.is_alive()


def multiprocessing_parent() -> int | None:
    """Its process id, if `multiprocessing` has started this process and its target has begun."""
    multiprocessing = sys.modules.get("multiprocessing")
    parent = multiprocessing and multiprocessing.parent_process()
    return parent.pid if parent else None


def at_childs_exit(hook: Callable[[], object], priority: int) -> None:
    """A child of `multiprocessing` may leave without running `atexit`, but runs its finalizers."""
    from multiprocessing.util import Finalize

    Finalize(None, hook, exitpriority=priority)


def at_exit(hook: Callable[[int | None], object]) -> None:
    """Once a process. The hook gets None where only `write_status_to` can tell the status."""
    if (entry := (os.getpid(), hook)) not in _registered:
        run = functools.partial(_run, *entry)
        if multiprocessing_parent():
            python.check_exit_code_is_seen()
            at_childs_exit(run, 100)  # Before it waits for its own children.
        else:
            atexit.register(run)
        _registered.add(entry)


def _run(pid: int, hook: Callable[[int | None], object]) -> None:
    if pid == os.getpid():
        hook(_known_status())


def _known_status() -> int | None:
    if ending := python.child_exit():
        return status_of(ending)
    return None if libc.on_exit else status_of(getattr(sys, "last_exc", None))


def write_status_to(fd: int) -> None:
    """Python tells no exit handler the status. The C library tells its own, after Python has gone,
    so `fputc` is made one of those. The file, and any lock on it, stays open until then."""
    if stream := libc.fdopen(os.dup(fd), b"w"):
        libc.on_exit(libc.fputc, stream)
