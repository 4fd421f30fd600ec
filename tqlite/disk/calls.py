"""Keeping a call whole, whatever happens to its caller.

Python runs signal handlers in the main thread, between any two steps. So that thread never holds a
lock of ours and never changes what threads share: it hands such work to a helper, and waits. A
handler that uses the store is then one more caller, and one that raises only ends the wait.

A caller that stops waiting cancels its call. That succeeds until the call decides to commit, and
from then on the call runs to its end.
"""

import functools
import itertools
import logging
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tqlite.disk import collector, forks, threads
from tqlite.errors import WaitTimeoutError

log = logging.getLogger("tqlite")

_TIME_TO_TIDY = 1.0  # Seconds that an interrupted caller gives its cancelled call.


class Cancelled(BaseException):
    """Unwinds a call whose caller has gone."""


class _Running(threading.local):
    call: "Call | None" = None


_running = _Running()


class Call:
    """With `patience`, it waits at most that many seconds for other processes' locks."""

    def __init__(self, patience: float = math.inf) -> None:
        self._deadline = time.monotonic() + patience
        self._commits: dict[None, bool] = {}  # `setdefault` settles it, in one step.
        self._begun = False
        self._job: threads.Job[Any] | None = None  # While the main thread waits for it.

    def cancel(self) -> bool:
        """Whether it will now change nothing."""
        return not self._commits.setdefault(None, False)

    def decide_to_commit(self) -> bool:
        """False if it was cancelled first."""
        return self._commits.setdefault(None, True)

    @property
    def cancelled(self) -> bool:
        return not self._commits.get(None, True)

    def run[T](self, work: Callable[[], T]) -> T:
        if _running.call is not None:
            return self._run_here(work)
        run = self._run_in_helper if forks.in_main_thread() else self._run_here
        return forks.stepping_aside(run, work)

    def _run_here[T](self, work: Callable[[], T]) -> T:
        self._begun = True
        if self.cancelled:
            raise Cancelled
        outer, _running.call = _running.call, self
        try:
            if outer is None:
                collector.pause()
            else:
                self._job = outer._job
            return work()
        finally:
            _running.call = outer
            if outer is None:
                collector.resume()

    def _run_in_helper[T](self, work: Callable[[], T]) -> T:
        job = self._job = threads.Job(functools.partial(self._run_here, work))
        try:
            return job.start().result()
        except BaseException:
            # A second interrupt ends this wait too, and the call still ends as was settled.
            deadline = time.monotonic() + (_TIME_TO_TIDY if self.cancel() else math.inf)
            while self._begun and not job.finished and time.monotonic() < deadline:
                time.sleep(0.0002)
            raise


def shielded[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Make a function a call of its own, unless it is part of one."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if _running.call is not None:
            return function(*args, **kwargs)
        return Call().run(functools.partial(function, *args, **kwargs))

    return call


def current() -> Call | None:
    return _running.call


def commit_point() -> None:
    """Before the first change that the caller could see."""
    if _running.call and not _running.call.decide_to_commit():
        raise Cancelled


def check() -> None:
    """Between the steps of long work."""
    collector.catch_up()
    if _running.call and _running.call.cancelled:
        raise Cancelled


def check_patience(awaited: Callable[[], str]) -> None:
    """While waiting for a lock."""
    check()
    if _running.call and time.monotonic() > _running.call._deadline:
        raise WaitTimeoutError(f"Timeout: timed out waiting for {awaited()}")


def _waiting_callers_job() -> threads.Job[Any] | None:
    """None if this is the caller's own thread."""
    return None if _running.call is None or forks.in_main_thread() else _running.call._job


def made_by_caller[T](items: Iterable[T]) -> Iterator[T]:
    """Each item is made in the caller's thread, so no lock may be held meanwhile.

    That is for users' code, which may need the thread's CUDA stream or an import that it is in.
    """
    job, source = _waiting_callers_job(), iter(items)
    if job is None:
        yield from source
        return
    while True:
        errand = threads.Job(lambda: list(itertools.islice(source, 1)))
        job.ask_waiter(errand.run)
        made = errand.result(check)
        if not made:
            return
        yield made.pop()


def _logged_by_caller(record: logging.LogRecord) -> bool:
    """A signal handler's call would wait for good for a log that the main thread is writing to."""
    if job := _waiting_callers_job():
        job.ask_waiter(functools.partial(log.handle, record))
    return job is None


log.addFilter(_logged_by_caller)
