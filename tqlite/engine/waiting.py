"""Waiting for other processes, by watching the catalog's commit counter."""

import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from tqlite.catalog import reads
from tqlite.engine.engine import Handle
from tqlite.errors import WaitTimeoutError

T = TypeVar("T")

_FIRST_POLL, _LAST_POLL = 0.0005, 0.004
_REMOTE_POLL = 0.25


def _pace(handle: Handle, timeout: float | None, what: str) -> Iterator[float]:
    """Yields 0 when the store has changed, and otherwise the seconds to sleep."""
    deadline = None if timeout is None else time.monotonic() + timeout
    seen, pause = None, _FIRST_POLL
    while True:
        started = time.monotonic()
        if (version := handle.read(reads.version)) != seen:
            seen, pause = version, _FIRST_POLL
            yield 0.0
        now = time.monotonic()
        if deadline is not None and now >= deadline:
            raise WaitTimeoutError(f"Timeout: timed out after {timeout} s waiting for {what}")
        remote = handle.engine.host.shared and not handle.engine.host.writing
        # A look that took long earns as long a rest, so that waiters leave the writers room.
        rest = _REMOTE_POLL if remote else max(pause, now - started)
        yield rest if deadline is None else min(rest, deadline - now)
        pause = min(2 * pause, _LAST_POLL)


def until(handle: Handle, look: Callable[[], T | None], timeout: float | None, what: str) -> T:
    """Call `look` now and after each change, until it returns something."""
    pace = _pace(handle, timeout, what)
    while True:
        if pause := next(pace):
            time.sleep(pause)
        elif (result := look()) is not None:
            return result


async def until_async(
    handle: Handle, look: Callable[[], T | None], timeout: float | None, what: str
) -> T:
    """As `until`. A waiter holds no thread between looks, and stops when it is cancelled."""
    import asyncio

    pace = _pace(handle, timeout, what)
    while True:
        # Reading the counter takes microseconds, unless another thread is in a transaction.
        busy = handle.engine.catalog.lock.locked() or handle.engine.host.shared
        if pause := await asyncio.to_thread(next, pace) if busy else next(pace):
            await asyncio.sleep(pause)
        elif (result := await asyncio.to_thread(look)) is not None:
            return result
