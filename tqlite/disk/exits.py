"""Running something as this process exits, and finding out with which status."""

import atexit
import functools
import os
import sys
import threading
import traceback
from collections.abc import Callable

from tqlite.disk import libc

CLEAN, FAILED, INTERRUPTED = 0, 1, 130

_FORKERS = ("multiprocessing.popen_fork", "multiprocessing.forkserver")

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


def in_multiprocessing_child(hook: Callable[[], object], priority: int) -> bool:
    """Such a child may leave without running `atexit`, but it runs its own finalizers."""
    if "multiprocessing" not in sys.modules:
        return False
    import multiprocessing.util

    if not multiprocessing.parent_process():
        return False
    multiprocessing.util.Finalize(None, hook, exitpriority=priority)
    return True


def at_exit(hook: Callable[[int | None], object]) -> None:
    """Once a process. The hook gets None where only `write_status_to` can tell the status."""
    if (entry := (os.getpid(), hook)) not in _registered:
        _registered.add(entry)
        run = functools.partial(_run, *entry)
        if not in_multiprocessing_child(run, 100):  # Before it waits for its own children.
            atexit.register(run)


def _run(pid: int, hook: Callable[[int | None], object]) -> None:
    if pid == os.getpid():
        hook(_known_status())


def _known_status() -> int | None:
    """A child of `multiprocessing` runs its finalizers as its target's exception passes, or from
    Python 3.12.4 on, just before it calls `os._exit(code)`."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__")
        if module == "multiprocessing.process":
            return status_of(sys.exc_info()[1])
        if module in _FORKERS and "code" in frame.f_locals:
            return FAILED if frame.f_locals["code"] else CLEAN
    return None if libc.on_exit else status_of(getattr(sys, "last_exc", None))


def write_status_to(fd: int) -> None:
    """Python tells no exit handler the status. The C library tells its own, after Python has gone,
    so `fputc` is made one of those. The file, and any lock on it, stays open until then."""
    if stream := libc.fdopen(os.dup(fd), b"w"):
        libc.on_exit(libc.fputc, stream)
