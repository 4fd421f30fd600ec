"""Which thread or asyncio task of this process has which batch of `get_meta`.

A program for TransferQueue never says that it is done with a batch. So its next request for that
task finishes the batch, and so does a clean exit. An uncaught exception gives it back.
"""

__lazy_modules__ = ["asyncio"]

import asyncio
import contextlib
import functools
import logging
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from tqlite.catalog.claims import End
from tqlite.disk import calls, exits, forks, threads
from tqlite.engine import holders
from tqlite.engine.engine import Handle
from tqlite.errors import TqliteError
from tqlite.private import python
from tqlite.queues import endings

log = logging.getLogger("tqlite")

type Consumer = threading.Thread | asyncio.Task[Any]


class _Held(NamedTuple):
    handle: Handle  # It is the claim's holder, and so must not be collected.
    task: str
    consumer: Consumer


_held: dict[int, _Held] = {}  # By the claim's id.
_watched: "weakref.WeakSet[Consumer]" = weakref.WeakSet()

forks.in_child[forks.Stage.CONSUMERS] = _held.clear


def current() -> Consumer:
    with contextlib.suppress(RuntimeError):  # No event loop is running.
        if task := asyncio.current_task():
            return task
    return threading.current_thread()


def watched() -> Consumer:
    """The current one, whose failure from now on gives its batches back."""
    consumer = current()
    if consumer not in _watched:
        if isinstance(consumer, asyncio.Task):
            consumer.add_done_callback(_when_task_is_done)
        elif consumer is threading.main_thread():
            sys.excepthook = functools.partial(_before_hook, sys.excepthook)
        else:
            python.on_uncaught_exception(consumer, _before_hook)
        _watched.add(consumer)
    if not isinstance(consumer, asyncio.Task):
        exits.at_exit(_at_exit)
    return consumer


def remember(id: int, handle: Handle, task: str, consumer: Consumer) -> None:
    _held[id] = _Held(handle, task, consumer)


def forget(ids: Iterable[int]) -> None:
    for id in ids:
        _held.pop(id, None)


def finished_by(consumer: Consumer, handle: Handle, task: str) -> list[int]:
    """What its next request finishes: its own claims, and those of consumers that have ended."""
    return [
        id
        for id, held in list(_held.items())
        if (held.handle.path, held.task) == (handle.path, task)
        and (held.consumer is consumer or _has_ended_well(held.consumer))
    ]


def tasks_of_caller(handle: Handle) -> set[str]:
    """Those of which this thread, or a consumer that has ended in it, has a batch."""
    callers = current(), threading.current_thread()
    return {
        held.task
        for held in list(_held.values())
        if held.handle.path == handle.path
        and (held.consumer in callers or _has_ended_well(held.consumer))
    }


def _has_ended_well(consumer: Consumer) -> bool:
    if isinstance(consumer, asyncio.Task):
        return consumer.done() and _status_of(consumer) == exits.CLEAN
    return consumer not in threading.enumerate()


def _status_of(task: "asyncio.Task[Any]") -> int:
    return exits.INTERRUPTED if task.cancelled() else exits.status_of(task.exception())


def _when_task_is_done(task: "asyncio.Task[Any]") -> None:
    if any(held.consumer is task for held in list(_held.values())) and (status := _status_of(task)):
        threads.start(_give_back, task, status)


def _before_hook(hook: Callable[..., object], *args: Any) -> None:
    """In place of what reports a thread's uncaught exception, which at a prompt ends nothing."""
    error = args[1] if len(args) > 1 else sys.exc_info()[1]
    at_prompt = len(args) > 1 and hasattr(sys, "ps1")
    try:
        if (status := exits.status_of(error)) and not at_prompt:
            _give_back(threading.current_thread(), status)
    finally:
        hook(*args)


def _at_exit(status: int | None) -> None:
    """A child of `multiprocessing` calls no hook, and may yet wait long for its own children."""
    if status:
        _give_back(threading.current_thread(), status)


@calls.shielded
def _give_back(consumer: Consumer, status: int) -> None:
    end = End.FAILED if status == exits.FAILED else End.INTERRUPTED
    for id, held in list(_held.items()):
        if held.consumer is consumer:
            with contextlib.suppress(OSError, TqliteError):  # Then the process's end tells.
                endings.end_own(held.handle, [id], end)
            forget([id])
            if end is End.FAILED and isinstance(consumer, asyncio.Task):
                # asyncio reports only an exception that nobody has looked at, and we have.
                message = "tqlite: %s has raised, so its batch of task %r is offered again"
                log.error(message, consumer.get_name(), held.task, exc_info=consumer.exception())


def before_closing(handle: Handle) -> None:
    """Closing counts as an exit: a clean one, unless an exception is passing."""
    if not exits.is_exiting():  # Then the real status is about to be known.
        _leave(handle, exits.status_of(sys.exc_info()[1]))


@calls.shielded
def _leave(handle: Handle, status: int) -> None:
    ours = {id: held for id, held in list(_held.items()) if held.handle is handle}
    for held in ours.values():  # Those whose callbacks have yet to run.
        if isinstance(task := held.consumer, asyncio.Task) and task.done() and _status_of(task):
            _give_back(task, _status_of(task))
    holders.leave(handle, status)
    forget(ours)
