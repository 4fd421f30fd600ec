"""Helper threads: for large copies, checksums and syncs, and for the main thread's calls.

A signal handler may interrupt any line here, raise, or call in again. `concurrent.futures` and
`threading.Thread` take locks in Python that would then be left held, so neither is used.
"""

import _thread
import functools
import os
import sys
from collections.abc import Callable, Sequence
from queue import Empty, SimpleQueue
from typing import Any

from tqlite.disk import forks

_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
COUNT = min(_CORES, 8)  # More do not add memory bandwidth.

TICK = 0.1  # Seconds that a wait lasts at most, before it looks whether to go on.
_MOST_IDLE = COUNT + 2

_idle: list["SimpleQueue[Job[Any]]"] = []  # The inboxes of the helpers that have nothing to do.
forks.in_child[forks.Stage.THREADS] = _idle.clear


class Job[T]:
    """Work for another thread, with one thread that waits for it."""

    def __init__(self, work: Callable[[], T]) -> None:
        self._work = [work]
        self._outcome: list[tuple[Any, BaseException | None]] = []
        self._errands: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self.finished = False

    def start(self) -> "Job[T]":
        """In a helper of its own, since it may be what the others are waiting for."""
        if sys.is_finalizing():  # No other thread runs again.
            self.run()
            return self
        try:
            _idle.pop().put(self)
        except IndexError:
            inbox: SimpleQueue[Job[Any]] = SimpleQueue()
            inbox.put(self)
            try:
                _thread.start_new_thread(_serve, (inbox,))
            except RuntimeError:  # The interpreter is exiting, or a limit allows no more threads.
                self.run()
        return self

    def run(self, before_reporting: Callable[[], object] = lambda: None) -> None:
        try:
            self._outcome.append((self._work.pop()(), None))
        except BaseException as error:  # Raised in the thread that waits.
            self._outcome.append((None, error))
        before_reporting()
        self.finished = True
        self._errands.put(None)

    def ask_waiter(self, errand: Callable[[], object]) -> None:
        """Have the thread that waits for this job do something."""
        self._errands.put(errand)

    def result(self, each_tick: Callable[[], object] = lambda: None) -> T:
        """Wait for it, once."""
        while True:
            try:
                errand = self._errands.get(timeout=TICK)
            except Empty:
                errand = each_tick
            if errand is None:
                break
            errand()
        value, error = self._outcome.pop()
        try:
            if error is not None:
                raise error
            return value
        finally:
            del error  # Its traceback holds this frame, and a cycle would keep what both hold.


def _serve(inbox: "SimpleQueue[Job[Any]]") -> None:
    staying = True

    def offer_again() -> None:
        """Before the job's waiter wakes, so that its next job finds this thread, still warm."""
        nonlocal staying
        if staying := len(_idle) < _MOST_IDLE:
            _idle.append(inbox)

    while staying:
        inbox.get().run(offer_again)


def start[T](work: Callable[..., T], *args: Any) -> Job[T]:
    return Job(functools.partial(work, *args)).start()


def share[T](
    work: Callable[[Sequence[Any]], T], jobs: Sequence[Any], count: int = COUNT
) -> list[T]:
    """Run `work` on `count` consecutive shares of `jobs`, the first of them in this thread.

    If that raises, the others finish unwatched, so a share must itself hold the memory it uses.
    """
    step = -(-len(jobs) // count)
    others = [start(work, jobs[at : at + step]) for at in range(step, len(jobs), step)]
    return [work(jobs[:step]), *(other.result() for other in others)]
