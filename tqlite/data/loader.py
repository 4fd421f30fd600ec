"""`Loader`: threads that read ahead, and figures that say which side waits."""

import asyncio
import atexit
import contextlib
import inspect
import logging
import os
import queue
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from tqlite.data.containers import size_of
from tqlite.data.dataset import Dataset
from tqlite.data.devices import Mover, check_device
from tqlite.data.stats import Histogram, LoaderStats, Totals
from tqlite.errors import InvalidTypeError
from tqlite.values.names import check_count

log = logging.getLogger("tqlite")

Callback = Callable[[LoaderStats], object]

_PATIENCE_AT_EXIT = 5.0  # Seconds for a thread to finish its item. A source may block for good.


class _Entry(NamedTuple):
    item: Any
    size: int
    ready_at: float


class _Lane:
    """One producer thread, and its bounded queue, which ends with None."""

    def __init__(self, source: Iterable[Any], mover: Mover, prefetch: int) -> None:
        self._mover = mover
        self._entries: queue.SimpleQueue[_Entry | None] = queue.SimpleQueue()
        self._started: list[_Entry | None] = []  # The next one, once its copy has begun.
        # One for each item that may be queued: the pinned buffer for it, if any.
        self._room: queue.SimpleQueue[torch.Tensor | None] = queue.SimpleQueue()
        for _ in range(prefetch):
            self._room.put(None)
        self.waits = Histogram()
        self.error: BaseException | None = None
        self._stopped = False
        self.thread = threading.Thread(
            target=self._produce, args=(source,), name="tqlite-loader", daemon=True
        )
        self.thread.start()

    def _produce(self, source: Iterable[Any]) -> None:
        try:
            self._mover.enter_thread()
            for item in source:
                size, started = size_of(item), time.perf_counter()
                buffer = self._room.get()
                if self._stopped:
                    return
                self.waits.record(time.perf_counter() - started)
                self._entries.put(
                    _Entry(self._mover.stage(item, buffer), size, time.perf_counter())
                )
        except BaseException as error:  # Raised in the consumer, after the items before it.
            self.error = error
        finally:
            self._entries.put(None)

    def _start(self) -> _Entry | None:
        entry = self._entries.get()
        return entry and _Entry(self._mover.start(entry.item), entry.size, entry.ready_at)

    def start_early(self) -> None:
        """Begin the next item's copy, if it is ready, so that it overlaps the consumer's step."""
        if not self._started and not self._entries.empty():
            self._started.append(self._start())

    def take(self) -> _Entry | None:
        entry = self._started.pop() if self._started else self._start()
        if entry is not None:
            self._mover.finish(entry.item)
            self._room.put(self._mover.new_buffer())
        return entry

    def stop(self) -> None:
        self._stopped = True
        self._room.put(None)


class _Run:
    """One iteration: its lanes, and the thread that reports on it."""

    def __init__(self, lanes: list[_Lane]) -> None:
        self.lanes, self._waits = lanes, Histogram()
        self._started = time.perf_counter()
        self._ended: float | None = None if lanes else self._started
        self._count = self._size = 0
        self._empty = 0.0  # Seconds in which the next item was not ready.
        self._over = threading.Event()
        self._threads = [lane.thread for lane in lanes]
        self._pid = os.getpid()

    def totals(self) -> Totals:
        elapsed = (self._ended or time.perf_counter()) - self._started
        producers = Histogram.sum(lane.waits for lane in self.lanes)
        consumer = Histogram.sum([self._waits])
        return Totals(elapsed, self._count, self._size, self._empty, producers, consumer)

    def items(self, *, start_early: bool) -> Iterator[Any]:
        taken = self._started
        while True:
            lane = self.lanes[self._count % len(self.lanes)]
            asked = time.perf_counter()
            if (entry := lane.take()) is None:
                if lane.error:
                    raise lane.error
                return
            self._empty += max(0.0, entry.ready_at - taken)
            taken = time.perf_counter()
            self._waits.record(taken - asked)
            self._count += 1
            self._size += entry.size
            if start_early:
                self.lanes[self._count % len(self.lanes)].start_early()
            yield entry.item

    def start_reporting(
        self, interval: float | None, on_interval: Callback, on_final: Callback
    ) -> None:
        def report() -> None:
            earlier = _Run([]).totals()
            with contextlib.closing(asyncio.Runner()) as runner:
                while not self._over.wait(interval):
                    now = self.totals()
                    _call(runner, on_interval, now.since(earlier).stats())
                    earlier = now
                _call(runner, on_final, self.totals().stats())

        self._threads.append(threading.Thread(target=report, name="tqlite-stats", daemon=True))
        self._threads[-1].start()
        _running.add(self)

    def stop(self, patience: float | None = None) -> None:
        if self._ended is not None or self._pid != os.getpid():
            return
        self._ended = time.perf_counter()
        _running.discard(self)
        self._over.set()
        for lane in self.lanes:
            lane.stop()
        for thread in self._threads:
            # The collector can run this in any thread, and at exit, when none runs again.
            if thread is not threading.current_thread() and not sys.is_finalizing():
                thread.join(patience)


_running: set[_Run] = set()


@atexit.register
def _stop_at_exit() -> None:
    """A thread that is inside torch as Python ends aborts the process."""
    for run in list(_running):
        run.stop(_PATIENCE_AT_EXIT)


def _call(runner: asyncio.Runner, callback: Callback, stats: LoaderStats) -> None:
    """The runner makes its event loop only if a callback is async."""
    try:
        result = callback(stats)
        if inspect.isawaitable(result):
            runner.get_loop().run_until_complete(result)
    except Exception:  # A broken report must not stop the training.
        log.exception("tqlite: a loader's callback failed")


def _log_stats(stats: LoaderStats) -> None:
    log.info("tqlite loader: %s", stats)


class Loader:
    """Iterate a dataset in background threads, each at most `prefetch` items ahead.

    With `device`, tensors arrive on it. Every `interval` seconds, `on_interval` gets the statistics
    of that interval, and `on_final` gets those of each whole iteration. Both run in a thread of
    their own, may be async, and by default log.
    More `threads` help when a transform or a slow disk releases the GIL, and keep the order.
    """

    def __init__(
        self,
        dataset: Iterable[Any],
        *,
        prefetch: int = 2,
        device: torch.device | str | int | None = None,
        interval: float | None = None,
        on_interval: Callback | None = None,
        on_final: Callback | None = None,
        pin_memory: bool | None = None,
        threads: int = 1,
    ) -> None:
        self.dataset = dataset
        self._prefetch = check_count("prefetch", prefetch, 1)
        self._threads = check_count("threads", threads, 1)
        if threads > 1:
            self._tqlite_dataset("more than one thread")
        if device is not None:
            check_device(device)
        self._device, self._pin_memory = device, pin_memory
        self._interval = interval if interval is not None and interval > 0 else None
        self._on_interval, self._on_final = on_interval or _log_stats, on_final or _log_stats
        self._run = _Run([])
        self._iterator: Iterator[Any] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_run": None, "_iterator": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _run=_Run([]))

    def _tqlite_dataset(self, what: str) -> Dataset:
        if not isinstance(self.dataset, Dataset):
            raise InvalidTypeError(
                f"{what} needs a dataset from Store.dataset, not a {type(self.dataset).__name__}"
            )
        return self.dataset

    def __len__(self) -> int:
        return len(self.dataset)  # type: ignore[arg-type]

    @property
    def stats(self) -> LoaderStats:
        """Of the iteration that is running, or else of the last one."""
        return self._run.totals().stats()

    def set_epoch(self, epoch: int) -> None:
        """As `Dataset.set_epoch`."""
        self._tqlite_dataset("set_epoch").set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position after the items that were consumed. Any rank's state serves all ranks."""
        return self._tqlite_dataset("state_dict").state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume at the next iteration, under this or another world size."""
        self._tqlite_dataset("load_state_dict").load_state_dict(state)

    def __iter__(self) -> Iterator[Any]:
        if not isinstance(self.dataset, Dataset):
            yield from self._read([self.dataset])
            return
        reading, threads = self.dataset._reading, self._threads
        cursor, caller = reading.begin()
        sources = [reading.items(cursor, caller, lane, threads) for lane in range(threads)]
        with contextlib.closing(self._read(sources)) as items:
            yield from reading.consumed(items, cursor, caller)

    def _read(self, sources: Sequence[Iterable[Any]]) -> Generator[Any, None, None]:
        mover = Mover(self._device, self._pin_memory)
        run = self._run = _Run([_Lane(source, mover, self._prefetch) for source in sources])
        try:
            run.start_reporting(self._interval, self._on_interval, self._on_final)
            yield from run.items(start_early=mover.copies_async)
        finally:
            run.stop()

    def __next__(self) -> Any:
        if isinstance(self.dataset, Dataset) and self.dataset._reading.passes.current is None:
            self.close()  # A state was loaded, or another epoch chosen.
        self._iterator = self._iterator or iter(self)
        try:
            return next(self._iterator)
        except BaseException:
            self._iterator = None
            raise

    def close(self) -> None:
        """Stop an iteration that `next(loader)` started. A `for` loop stops its own."""
        self._iterator = None

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
