"""Async twins. The work is the sync function's, done in a thread."""

__lazy_modules__ = ["asyncio"]

import asyncio
import collections
import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple

from tqlite.disk import threads
from tqlite.disk.calls import Call
from tqlite.engine.engine import Handle
from tqlite.engine.put import Put
from tqlite.tensors import accelerators
from tqlite.values.batch import Batch

_PUTS_A_COMMIT = 512

_lines: "weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Line]" = weakref.WeakKeyDictionary()


def after_callers_streams[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """For another thread, which has other streams: first let this thread's finish their work, or a
    tensor would be copied before it is computed."""
    if not (events := [stream.record_event() for stream in accelerators.own_streams()]):
        return function

    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        for event in events:
            event.synchronize()
        return function(*args, **kwargs)

    return call


async def in_thread[T](work: Callable[[], T], call: Call) -> T:
    """Cancelling this cancels the call, so that it cannot commit over a later one."""
    try:
        return await asyncio.to_thread(call.run, work)
    except BaseException:
        call.cancel()
        raise


async def to_its_end(work: Callable[[], object]) -> None:
    """In a thread, where it goes on if this is cancelled."""
    await asyncio.shield(asyncio.get_running_loop().run_in_executor(None, work))


def twin[**P, T](
    function: Callable[P, T], *, writes: bool = False
) -> Callable[P, Coroutine[Any, Any, T]]:
    async def call(*args: P.args, **kwargs: P.kwargs) -> T:
        work = functools.partial(function, *args, **kwargs)
        if writes:
            return await in_thread(after_callers_streams(work), Call())
        return await asyncio.to_thread(work)

    functools.update_wrapper(call, function)
    owner, dot, name = function.__qualname__.rpartition(".")
    call.__name__, call.__qualname__ = f"async_{name}", f"{owner}{dot}async_{name}"
    call.__doc__ = f"As `{name}`, without blocking the event loop."
    return call


async def put(handle: Handle, prepare: Callable[[], Put], *, small: bool) -> Batch:
    """Small puts that wait at the same time go to one thread, one sync and one commit."""
    prepare, call = after_callers_streams(prepare), Call()
    if not small:
        return await in_thread(lambda: handle.put(prepare()), call)
    loop = asyncio.get_running_loop()
    waiting = _Waiting(handle, prepare, call, loop.create_future())
    try:
        line = _lines.get(loop) or _lines.setdefault(loop, _Line())
        line.waiting.append(waiting)
        loop.call_soon(line.advance, call)  # After the tasks that are ready, which may put too.
        return await waiting.outcome
    except BaseException:
        call.cancel()
        raise


class _Waiting(NamedTuple):
    handle: Handle
    prepare: Callable[[], Put]
    call: Call
    outcome: "asyncio.Future[Batch]"


class _Line:
    """The small puts of one event loop. No task moves it, since a program may cancel any task."""

    def __init__(self) -> None:
        self.waiting: collections.deque[_Waiting] = collections.deque()
        self._draining = threading.Lock()

    def advance(self, newcomer: Call) -> None:
        """Only the last to come starts a thread, which leaves again if another is at work."""
        with contextlib.suppress(IndexError):  # That other has emptied the line.
            if self.waiting[-1].call is newcomer:
                threads.start(self._drain)

    def _drain(self) -> None:
        while self.waiting and self._draining.acquire(blocking=False):
            try:
                group = self._next_group()
                outcomes = _put_many(group)
            finally:
                self._draining.release()
            if group:
                with contextlib.suppress(RuntimeError):  # The loop is closed.
                    group[0].outcome.get_loop().call_soon_threadsafe(_deliver, group, outcomes)

    def _next_group(self) -> list[_Waiting]:
        group: list[_Waiting] = []
        while self.waiting and len(group) < _PUTS_A_COMMIT:
            if group and self.waiting[0].handle is not group[0].handle:
                break
            if not (waiting := self.waiting.popleft()).call.cancelled:
                group.append(waiting)
        return group


def _put_many(group: list[_Waiting]) -> list[Batch | BaseException]:
    prepared: list[Put | BaseException] = []
    for waiting in group:
        try:
            prepared.append(waiting.prepare()._replace(call=waiting.call))
        except BaseException as error:  # Handed to the caller that it belongs to.
            prepared.append(error)
    puts = [put for put in prepared if isinstance(put, Put)]
    try:
        outcomes = iter(group[0].handle.put_many(puts) if puts else ())
    except BaseException as error:  # Such as a closed store: it is every caller's error.
        return [error] * len(group)
    return [next(outcomes) if isinstance(put, Put) else put for put in prepared]


def _deliver(group: list[_Waiting], outcomes: list[Batch | BaseException]) -> None:
    for waiting, outcome in zip(group, outcomes, strict=True):
        if waiting.outcome.done():
            continue
        if isinstance(outcome, BaseException):
            waiting.outcome.set_exception(outcome)
        else:
            waiting.outcome.set_result(outcome)
