"""Async twins. The work is the sync function's, done in a thread."""

import asyncio
import functools
import sys
import weakref
from collections.abc import Callable, Coroutine
from typing import Any, ParamSpec, TypeVar

from tqlite.engine.engine import Handle
from tqlite.engine.put import Put
from tqlite.values.batch import Batch

P = ParamSpec("P")
T = TypeVar("T")

_PUTS_A_COMMIT = 512

_Waiting = list[tuple[Handle, Callable[[], Put], "asyncio.Future[Batch]"]]
_waiting: "weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Waiting]" = (
    weakref.WeakKeyDictionary()
)
_running: set["asyncio.Task[None]"] = set()  # A loop holds its tasks only weakly.


def after_callers_streams(function: Callable[P, T]) -> Callable[P, T]:
    """For another thread, which has other CUDA streams: first let this thread's finish their work,
    or a tensor would be copied before it is computed. The default stream is the same in all."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return function
    current = map(torch.cuda.current_stream, range(torch.cuda.device_count()))
    events = [
        stream.record_event()
        for stream in current
        if stream != torch.cuda.default_stream(stream.device)
    ]

    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        for event in events:
            event.synchronize()
        return function(*args, **kwargs)

    return call


def twin(function: Callable[P, T], *, puts: bool = False) -> Callable[P, Coroutine[Any, Any, T]]:
    async def call(*args: P.args, **kwargs: P.kwargs) -> T:
        work = after_callers_streams(function) if puts else function
        return await asyncio.to_thread(work, *args, **kwargs)

    functools.update_wrapper(call, function)
    owner, dot, name = function.__qualname__.rpartition(".")
    call.__name__, call.__qualname__ = f"async_{name}", f"{owner}{dot}async_{name}"
    call.__doc__ = f"As `{name}`, without blocking the event loop."
    return call


async def put(handle: Handle, prepare: Callable[[], Put], *, small: bool) -> Batch:
    """Small puts that wait at the same time go to one thread, one sync and one commit."""
    prepare = after_callers_streams(prepare)
    if not small:
        return await asyncio.to_thread(lambda: handle.put(prepare()))
    loop = asyncio.get_running_loop()
    if loop not in _waiting:
        _waiting[loop] = []
        task = loop.create_task(_drain(loop))
        _running.add(task)
        task.add_done_callback(_running.discard)
    done: asyncio.Future[Batch] = loop.create_future()
    _waiting[loop].append((handle, prepare, done))
    return await done


def _put_many(handle: Handle, prepares: list[Callable[[], Put]]) -> list[Batch | BaseException]:
    prepared: list[Put | Exception] = []
    for prepare in prepares:
        try:
            prepared.append(prepare())
        except Exception as error:  # Handed to the caller that it belongs to.
            prepared.append(error)
    outcomes = iter(handle.put_many([put for put in prepared if isinstance(put, Put)]))
    return [next(outcomes) if isinstance(put, Put) else put for put in prepared]


async def _drain(loop: asyncio.AbstractEventLoop) -> None:
    waiting, group = _waiting[loop], _Waiting()
    try:
        while waiting:
            handle, count = waiting[0][0], 1
            while count < min(len(waiting), _PUTS_A_COMMIT) and waiting[count][0] is handle:
                count += 1
            group = [entry for entry in waiting[:count] if not entry[2].done()]
            del waiting[:count]
            prepares = [prepare for _, prepare, _ in group]
            try:
                outcomes = await loop.run_in_executor(None, _put_many, handle, prepares)
            except Exception as error:  # Such as a closed store: it is every caller's error.
                outcomes = [error] * len(group)
            for (_, _, done), outcome in zip(group, outcomes, strict=True):
                if done.done():
                    continue
                if isinstance(outcome, BaseException):
                    done.set_exception(outcome)
                else:
                    done.set_result(outcome)
    finally:
        for _, _, done in [*group, *_waiting.pop(loop)]:
            done.cancel()
