"""The one fork hook. Its steps run in a fixed order, and each runs whatever the others raise.

SQLite must not cross a fork. The child would inherit its mutexes as other threads held them, and
hang, and its table of file locks without the locks, and lose commits. So a fork waits until no
thread is in SQLite, and closes every connection to a catalog.
"""

import enum
import logging
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

log = logging.getLogger("tqlite")

_PAUSE = 0.0005


class Stage(enum.IntEnum):
    """The steps in a child run in this order."""

    THREADS = enum.auto()
    COLLECTOR = enum.auto()
    LOCKS = enum.auto()
    MEMORY = enum.auto()
    ENGINES = enum.auto()
    HOLDERS = enum.auto()
    CONSUMERS = enum.auto()
    CURRENT_STORE = enum.auto()
    DATASETS = enum.auto()


before: dict[Stage, Callable[[], object]] = {}
in_child: dict[Stage, Callable[[], object]] = {}
disconnectors: list[Callable[[], object]] = []

# Sets and not locks, because an interrupted step must be safe to take again.
_Fork = tuple[int, int]  # A thread, and its frame.
_forks: set[_Fork] = set()
_in_sqlite: set[int] = set()  # Threads.

_pid, _main = os.getpid(), threading.main_thread().ident


def in_main_thread() -> bool:
    if _pid != os.getpid():  # A handler has run before the hook, or has cut it short.
        _start_child()
    return threading.get_ident() == _main


def using_sqlite[T](work: Callable[..., T], *args: Any) -> T:
    """`work` must not wait for a thread that has yet to come through here."""
    thread = threading.get_ident()
    if thread in _in_sqlite:
        return work(*args)
    try:
        _enter_sqlite(thread)
        result = work(*args)
        _in_sqlite.discard(thread)  # Twice, since an interrupt can skip either.
        return result
    finally:
        _in_sqlite.discard(thread)


def is_another_in_sqlite(thread: int) -> bool:
    return thread in _in_sqlite and thread != threading.get_ident()


def _enter_sqlite(thread: int) -> None:
    _in_sqlite.add(thread)
    while _forks and not _forks_of(thread):
        _in_sqlite.discard(thread)
        time.sleep(_PAUSE)
        _in_sqlite.add(thread)


def _forks_of(thread: int) -> set[_Fork]:
    return {fork for fork in list(_forks) if fork[0] == thread}


def stepping_aside[T](work: Callable[..., T], *args: Any) -> T:
    """For a handler or a finalizer, which may have interrupted this thread's own read or fork."""
    thread = threading.get_ident()
    reading = thread in _in_sqlite
    if not (_forks or reading):
        return work(*args)
    own_forks = _forks_of(thread)
    try:
        _forks.difference_update(own_forks)
        _in_sqlite.discard(thread)
        return work(*args)
    finally:
        if own_forks:
            _forks.update(own_forks)
            _stop_sqlite()
        if reading:
            _enter_sqlite(thread)


def _this_fork() -> _Fork:
    """For a hook. The frame that called `fork` tells a handler's from the one it interrupted."""
    return threading.get_ident(), id(sys._getframe(1).f_back)


def _before_fork() -> None:
    _forks.add(_this_fork())
    _stop_sqlite()


def _after_fork() -> None:
    _in_sqlite.discard(threading.get_ident())
    _forks.discard(_this_fork())


def _stop_sqlite() -> None:
    thread = threading.get_ident()
    _in_sqlite.add(thread)
    while len(_in_sqlite) > 1:
        _in_sqlite.discard(thread)  # The other may be forking too, and waiting for this one.
        time.sleep(_PAUSE)
        _in_sqlite.add(thread)
    for disconnect in disconnectors:
        disconnect()
    _in_sqlite.discard(thread)


def _start_child() -> None:
    global _pid, _main
    if _pid != os.getpid():
        _main = threading.get_ident()
        _forks.clear()
        _in_sqlite.clear()
        _run(in_child)
        _pid = os.getpid()


def _run(steps: dict[Stage, Callable[[], object]]) -> None:
    for stage in sorted(steps):
        try:
            steps[stage]()
        except Exception:
            log.exception("tqlite: the step %s of a fork failed", stage.name)


for _ in range(2):  # Ctrl-C can cut a hook short, and Python forks all the same.
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_start_child
    )
os.register_at_fork(before=lambda: _run(before))
