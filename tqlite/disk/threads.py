"""The threads that share large copies, checksums and syncs."""

import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from tqlite.disk import forks

T = TypeVar("T")

_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
COUNT = min(_CORES, 8)  # More do not add memory bandwidth.


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(COUNT + 2, "tqlite-io")


forks.in_child[forks.Stage.THREADS] = _pool.cache_clear  # An inherited pool has no threads.


def start(work: Callable[..., T], *args: Any) -> "Future[T]":
    try:
        return _pool().submit(work, *args)
    except RuntimeError:  # The interpreter is exiting, and an exit handler still uses the store.
        done: Future[T] = Future()
        done.set_result(work(*args))
        return done


def share(work: Callable[[Sequence[Any]], T], jobs: Sequence[Any]) -> list[T]:
    """Run `work` on consecutive shares of `jobs`, the first of them in this thread."""
    step = -(-len(jobs) // COUNT)
    others = [start(work, jobs[at : at + step]) for at in range(step, len(jobs), step)]
    try:
        first = work(jobs[:step])
    finally:
        rest = [other.result() for other in others]
    return [first, *rest]
