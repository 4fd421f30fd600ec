"""Waiting for other processes, by watching the catalog's commit counter and who holds claims."""

__lazy_modules__ = ["asyncio"]

import asyncio
import math
import time
from collections.abc import Awaitable, Callable

from tqlite.catalog import claims, reads
from tqlite.disk import threads
from tqlite.engine import holders
from tqlite.engine.engine import Handle
from tqlite.errors import WaitTimeoutError

_FIRST_POLL, _LAST_POLL = 0.0005, 0.005
_REMOTE_POLL = 0.25
_HOLDERS_POLL = 0.2
_WATCH = 0.25  # Seconds that a helper watches at a time, and so outlasts a waiter that leaves.


class _Wait:
    def __init__(self, handle: Handle, timeout: float | None, what: str) -> None:
        self._handle, self._timeout, self._what = handle, timeout, what
        self._deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        self._seen: tuple[int, int] | None = None
        self._ended, self._next_look_at_holders = 0, time.monotonic() + _HOLDERS_POLL
        self._pause = _FIRST_POLL
        self._polled = 0.0

    def changed(self) -> bool:
        self._polled = time.monotonic()
        if self._polled > self._next_look_at_holders:  # A death makes no commit.
            self._next_look_at_holders = self._polled + _HOLDERS_POLL
            ended = holders.ended(self._handle.path, self._handle.read(claims.every))
            self._ended = sum(each.claim.id for each in ended)
        seen, self._seen = self._seen, (self._handle.read(reads.version), self._ended)
        self._pause = min(2 * self._pause, _LAST_POLL) if seen == self._seen else _FIRST_POLL
        return seen != self._seen

    def rest(self) -> float:
        """The seconds until the next poll."""
        now, host = time.monotonic(), self._handle.engine.host
        if now >= self._deadline:
            raise WaitTimeoutError(
                f"Timeout: timed out after {self._timeout} s waiting for {self._what}"
            )
        # A look that took long earns as long a rest, so that waiters leave the writers room.
        rest = max(self._pause, now - self._polled)
        return min(_REMOTE_POLL if host.shared and not host.writing else rest, self._deadline - now)

    def watch(self) -> bool:
        """Whether it changes soon."""
        end = time.monotonic() + _WATCH
        while time.monotonic() < end:
            time.sleep(self.rest())
            if self.changed():
                return True
        return False


def until[T](handle: Handle, look: Callable[[], T | None], timeout: float | None, what: str) -> T:
    """Call `look` now and after each change, until it returns something."""
    wait = _Wait(handle, timeout, what)
    wait.changed()
    while (result := look()) is None:
        while not threads.start(wait.watch).result():  # Or each poll would wake two threads.
            pass
    return result


async def until_async[T](
    handle: Handle, look: Callable[[], Awaitable[T | None]], timeout: float | None, what: str
) -> T:
    """As `until`. A waiter holds no thread between looks, and stops when it is cancelled."""
    wait = _Wait(handle, timeout, what)
    while True:
        # Reading the counter takes microseconds, unless another thread is in a transaction.
        busy = handle.engine.catalog.busy or handle.engine.host.shared
        changed = await asyncio.to_thread(wait.changed) if busy else wait.changed()
        if changed and (result := await look()) is not None:
            return result
        await asyncio.sleep(wait.rest())
