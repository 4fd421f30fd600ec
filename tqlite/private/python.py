"""The inside of Python's `multiprocessing` and `threading`."""

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

from tqlite.private import self_test, stack, unsupported

_FORKERS = ("multiprocessing.popen_fork", "multiprocessing.forkserver")


def _settings(*, of_a_child: bool = False) -> dict[str, Any]:
    import multiprocessing  # Most programs that open a store never need it.

    process: Any = multiprocessing.Process() if of_a_child else multiprocessing.current_process()
    return process._config


@self_test
def _can_hand_down() -> bool:
    return _settings(of_a_child=True)["authkey"] is _settings()["authkey"]


def hand_down(value: object) -> None:
    """Have this pickled for each child that is not forked from this process. The public route is
    the environment, and a fork server's children get that of the moment when the server started."""
    if not _can_hand_down():
        raise unsupported(
            "Python", "child processes could attach to the wrong store", "use tqlite.open"
        )
    _settings()["tqlite"] = value


@self_test
def _can_see_exit_code() -> bool:
    from multiprocessing import forkserver, popen_fork

    forkers = popen_fork.Popen._launch, forkserver.main  # type: ignore[attr-defined]
    return all("code" in function.__code__.co_varnames for function in forkers)


def check_exit_code_is_seen() -> None:
    """For a child of `multiprocessing` that will need `child_exit`."""
    if not _can_see_exit_code():
        raise unsupported(
            "Python",
            "a child process cannot tell whether it ends well, which finishes its batches",
            "start it with subprocess",
        )


def child_exit() -> BaseException | None:
    """In a finalizer of a forked child of `multiprocessing`, which `os._exit` is about to end: a
    `SystemExit` with its code, or another exception that ends it. In any other process, None."""
    for module, frame in stack.frames():
        if module == "multiprocessing.process":  # Before Python 3.12.4.
            return sys.exception() or SystemExit()
        if module in _FORKERS and "code" in frame.f_locals:
            return SystemExit(frame.f_locals["code"])
    return None


def _wrap_reporter(thread: Any, wrapper: Callable[..., object]) -> None:
    thread._invoke_excepthook = functools.partial(wrapper, thread._invoke_excepthook)


@self_test
def _can_wrap_reporter() -> bool:
    called = []
    thread = threading.Thread(target=sys.exit)
    _wrap_reporter(thread, lambda *_: called.append(sys.exception()))
    thread.start()
    thread.join()
    return [type(error) for error in called] == [SystemExit]


def on_uncaught_exception(thread: threading.Thread, wrapper: Callable[..., object]) -> None:
    """If an exception ends the thread, it calls `wrapper(report, thread)` in place of
    `report(thread)`. The public `threading.excepthook` is the whole process's, and any later code
    may replace it: a failed thread's batch would then count as finished."""
    if not _can_wrap_reporter():
        raise unsupported(
            "Python",
            "a thread cannot tell whether it ends well, which finishes its batches",
            "use Store.claim, or call get_meta in the main thread",
        )
    if hasattr(thread, "_invoke_excepthook"):  # Unless C has started it.
        _wrap_reporter(thread, wrapper)
