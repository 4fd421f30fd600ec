"""Where ranks leave each other messages: the key-value store of their launcher or process group.

Unlike a collective, it needs no GPU, has a timeout, and lets the ranks come at different times.
"""

import atexit
import contextlib
import datetime
import functools
import logging
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist

from tqlite.data import ranks
from tqlite.errors import SnapshotError
from tqlite.private import frameworks

log = logging.getLogger("tqlite")

TIMEOUT = 300.0
QUIET_WAIT = 10.0  # A longer one says what it waits for.
EVERY_RANK_MUST = "Every rank must; to read it all on one rank, pass rank=0, world_size=1"

_QUESTIONS = "tqlite/questions"


def timeout() -> float:
    return float(os.environ.get("TQLITE_RANK_TIMEOUT", TIMEOUT))


def pauses(seconds: float) -> Iterator[float]:
    """Yields the time that has passed: now, and after each of the pauses that fill `seconds`."""
    started, pause = time.monotonic(), 0.001
    yield 0.0
    while time.monotonic() - started < seconds:
        time.sleep(pause)
        pause = min(1.5 * pause, 0.2)
        yield time.monotonic() - started


def wait_for(awaited: Callable[[], str | None], advice: str) -> None:
    """Until `awaited` no longer names anything to wait for."""
    told = False
    for waited in pauses(timeout()):
        if (what := awaited()) is None:
            return
        if waited >= QUIET_WAIT and not told:
            log.warning("tqlite: waiting for %s. %s", what, advice)
            told = True
    raise SnapshotError(f"waited {timeout():.0f} s for {what}. {advice}")


def find(place: ranks.Ranks) -> Any:
    """The store that this job's ranks share, if there are several ranks and they have one."""
    if place.source == "given" or place.world_size == 1:
        return None
    under_torchrun = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if under_torchrun and ranks.from_environment() == (place.rank, place.world_size):
        return _torchrun_board(place.rank, place.world_size, os.getpid())
    return dist.PrefixStore("tqlite", frameworks.group_store()) if ranks.has_group() else None  # type: ignore[attr-defined]


@functools.cache
def _torchrun_board(rank: int, world_size: int, _pid: int) -> Any:
    """torchrun keeps its store through restarts, and has no name for the attempt: its restart
    count differs between nodes. So rank 0 makes a name up, and tells it to those who ask."""
    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    store = dist.TCPStore(*address, timeout=datetime.timedelta(seconds=timeout()))  # type: ignore[attr-defined]
    attempt = _name_attempt(store, world_size) if rank == 0 else _ask_for_attempt(store)
    return dist.PrefixStore(f"tqlite/{attempt}", store)  # type: ignore[attr-defined]


def _name_attempt(store: Any, world_size: int) -> str:
    attempt, exiting = uuid.uuid4().hex, threading.Event()

    def answer() -> None:
        answered = {""}
        with contextlib.suppress(RuntimeError):  # The launcher is gone.
            store.append(_QUESTIONS, ",")
            while store.add(f"tqlite/{attempt}/told", 0) < world_size - 1:
                for question in set(store.get(_QUESTIONS).decode().split(",")) - answered:
                    store.set(f"tqlite/answer/{question}", attempt)
                    answered.add(question)
                if exiting.wait(0.02):
                    return

    thread = threading.Thread(target=answer, name="tqlite-ranks", daemon=True)
    thread.start()
    atexit.register(thread.join)  # A thread that is inside torch as Python ends aborts the process.
    atexit.register(exiting.set)
    return attempt


def _ask_for_attempt(store: Any) -> str:
    """The question is new, so its answer cannot be left over from an earlier attempt."""
    question = uuid.uuid4().hex
    answer = f"tqlite/answer/{question}"
    store.append(_QUESTIONS, f"{question},")
    wait_for(
        lambda: None if store.check([answer]) else "rank 0 to make this dataset", EVERY_RANK_MUST
    )
    attempt = store.get(answer).decode()
    store.add(f"tqlite/{attempt}/told", 1)
    return attempt
