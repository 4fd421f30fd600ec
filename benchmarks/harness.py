"""Timing contenders in turn, and what a result is."""

import contextlib
import functools
import gc
import importlib.util
import multiprocessing
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

OURS, DISK = "tqlite", "a plain synced write"

_SUSTAINED = 300e6  # Bytes a second that a cloud's disk takes without being throttled.
_LONGEST_REST = 3  # Seconds. A write that would need more is throttled whatever came before it.


@dataclass
class Result:
    """`ratio` is how many times better we are than `versus`. `target` is the least it may be."""

    work: str
    ours: float
    versus: str = ""
    theirs: float | None = None
    target: float | None = None
    note: str = ""
    unit: str = "s"  # Less is better in every unit.

    @property
    def ratio(self) -> float | None:
        return None if self.theirs is None else self.theirs / max(self.ours, 1e-12)

    @property
    def missed(self) -> bool:
        return self.ratio is not None and self.target is not None and self.ratio < self.target


def shown(value: float | None, unit: str = "s") -> str:
    if value is None:
        return ""
    if unit == "s" and value < 1:
        value, unit = (value * 1e3, "ms") if value >= 1e-3 else (value * 1e6, "µs")
    return f"{value:.3g} {unit}" if value < 999.5 else f"{value:,.0f} {unit}"


def installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


class Contender(NamedTuple):
    """`before` runs, untimed, ahead of each call. Every call must return what is `expected`."""

    call: Callable[[], Any]
    before: Callable[[], Any] = lambda: None
    expected: Any = None

    def turn(self, repeat: int) -> list[float]:
        """The seconds that each call took."""
        times = []
        gc.collect(1)
        for _ in range(repeat):
            self.before()
            started = time.perf_counter()
            result = self.call()
            times.append(time.perf_counter() - started)
            if self.expected is not None and result != self.expected:
                raise RuntimeError(f"{self.call} returned {result}, and not {self.expected}")
            del result
        return times


def race(
    contenders: Mapping[str, Any],
    rounds: int,
    *,
    repeat: int = 1,
    before: Callable[[str], Any] = lambda name: None,
    after_turn: Callable[[str], Any] = lambda name: None,
    expected: Any = None,
    warm_up: bool = True,
) -> dict[str, float]:
    """Each contender's median seconds a call. They take turns of `repeat` calls, after one
    unmeasured turn. A plain function becomes a `Contender` with `before` and `expected`."""
    contenders = {
        name: Contender(each, functools.partial(before, name), expected) if callable(each) else each
        for name, each in contenders.items()
    }
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(-warm_up, rounds):
        for name, contender in contenders.items():
            taken = contender.turn(repeat)
            if turn >= 0:
                times[name] += taken
            after_turn(name)
    return {name: statistics.median(each) for name, each in times.items()}


def against_best(
    work: str, times: Mapping[str, float], target: float | None, limits: tuple[str, ...] = ()
) -> Result:
    """Compare with the fastest peer. `limits` name contenders that are only noted."""
    peers = {
        name: seconds for name, seconds in times.items() if name != OURS and name not in limits
    }
    best = min(peers, key=peers.__getitem__, default="")
    note = "; ".join(
        f"{name} {shown(seconds)}" for name, seconds in times.items() if name not in (OURS, best)
    )
    return Result(work, times[OURS], best, peers.get(best), target, note)


@contextlib.contextmanager
def scratch(parent: str | None = None) -> Iterator[str]:
    """A directory on the disk that is measured, which `TMPDIR` chooses by default."""
    folder = tempfile.mkdtemp(prefix="tqlite-benchmark-", dir=parent)
    try:
        yield folder
    finally:
        shutil.rmtree(folder)
        os.sync()


def rest_disk(written: int) -> None:
    """A disk that is throttled after a burst would charge the next contender for these bytes."""
    time.sleep(min(written / _SUSTAINED, _LONGEST_REST))


def drop_caches(folder: str) -> None:
    gc.collect()  # Pages that are mapped would stay.
    os.sync()
    for path in filter(Path.is_file, Path(folder).rglob("*")):
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _send_result(work: Callable[[], Any], sender: Any) -> None:
    torch.set_num_threads(1)  # As under torchrun. OpenMP's threads do not survive a fork.
    sender.send(work())


def in_processes(*works: Callable[[], Any]) -> list[Any]:
    """Their results. They are forked, and run side by side."""
    context, running = multiprocessing.get_context("fork"), []
    for work in works:
        results, sender = context.Pipe(duplex=False)
        process = context.Process(target=_send_result, args=(work, sender))
        process.start()
        sender.close()
        running.append((process, results))
    try:
        return [results.recv() for _, results in running]
    finally:
        for process, _ in running:
            process.join()


class PlainWriter:
    """The disk's limit for a put: its bytes appended and synced, then one page of a log synced."""

    def __init__(self, folder: str, size: int, writes_held: int = 1) -> None:
        self._most = max(64 << 20, size * writes_held)
        self._data, self._log = (
            os.open(f"{folder}/plain-{name}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
            for name in "ab"
        )
        self._block, self._size = memoryview(os.urandom(min(size, 64 << 20))), size

    def __call__(self) -> None:
        for done in range(0, self._size, len(self._block) or 1):
            os.write(self._data, self._block[: self._size - done])
        os.fdatasync(self._data)
        os.pwrite(self._log, bytes(4096), 0)
        os.fdatasync(self._log)

    def rewind(self) -> None:
        """Keep the file from growing beyond what a store holds."""
        if os.fstat(self._data).st_size >= self._most:
            os.ftruncate(self._data, 0)
            os.lseek(self._data, 0, os.SEEK_SET)
            os.fsync(self._data)

    def __del__(self, close: Any = os.close) -> None:
        close(self._data)
        close(self._log)
