"""`Loader`: threads that read ahead, and figures that say which side waits."""

import contextlib
import dataclasses
import logging
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from tqlite.data.dataset import Cursor, Dataset
from tqlite.data.devices import Mover, size_of
from tqlite.data.order import check_count
from tqlite.data.stats import Histogram, LoaderStats, Waits
from tqlite.errors import InvalidTypeError

log = logging.getLogger("tqlite")

Callback = Callable[[LoaderStats], object]

_END = object()


class _Lane:
    """One producer thread, and its bounded queue."""

    def __init__(self, source: Iterable[Any], mover: Mover, prefetch: int) -> None:
        self.items: queue.SimpleQueue[tuple[Any, int, float]] = queue.SimpleQueue()
        self.room: queue.SimpleQueue[bool] = queue.SimpleQueue()
        for _ in range(prefetch):
            self.room.put(True)
        self.waits = Histogram()
        self.error: BaseException | None = None
        self.stopped = False
        self.thread = threading.Thread(
            target=self._produce, args=(source, mover), name="tqlite-loader", daemon=True
        )
        self.thread.start()

    def _produce(self, source: Iterable[Any], mover: Mover) -> None:
        try:
            for item in source:
                size, item = size_of(item), mover.send(item)
                started = time.perf_counter()
                self.room.get()
                if self.stopped:
                    return
                now = time.perf_counter()
                self.waits.record(now - started)
                self.items.put((item, size, now))
        except BaseException as error:  # Raised in the consumer, after the items before it.
            self.error = error
        finally:
            self.items.put((_END, 0, 0.0))

    def stop(self) -> None:
        self.stopped = True
        self.room.put(False)


class _Run:
    """One iteration."""

    def __init__(self, lanes: list[_Lane]) -> None:
        self.lanes, self.waits = lanes, Histogram()
        self.started = time.perf_counter()
        self.ended: float | None = None
        self.count = self.size = 0
        self.empty = 0.0  # Seconds in which the next item was not ready.
        self.over = threading.Event()

    def stats(self) -> LoaderStats:
        elapsed = (self.ended or time.perf_counter()) - self.started
        producers = Waits.of(lane.waits for lane in self.lanes)
        occupancy = max(0.0, 1 - self.empty / elapsed) if self.count else 0.0
        return LoaderStats(
            elapsed, self.count, self.size, producers, Waits.of([self.waits]), occupancy
        )


def _log_stats(stats: LoaderStats) -> None:
    log.info("tqlite loader: %s", stats)


class Loader:
    """Iterate a dataset in background threads, each at most `prefetch` items ahead.

    With `device`, tensors arrive on it. `on_interval` gets the statistics every `interval` seconds
    and `on_final` at the end of each iteration, both in a thread of their own; by default they log.
    More `threads` help when a transform or a slow disk releases the GIL, and keep the order.
    """

    def __init__(
        self,
        dataset: Iterable[Any],
        *,
        prefetch: int = 2,
        device: Any = None,
        interval: float | None = None,
        on_interval: Callback | None = None,
        on_final: Callback | None = None,
        pin_memory: bool | None = None,
        threads: int = 1,
    ) -> None:
        self.dataset = dataset
        self._prefetch, self._threads = (
            check_count("prefetch", prefetch, 1),
            check_count("threads", threads, 1),
        )
        if threads > 1:
            self._own("more than one thread")
        self._mover = Mover(device, pin_memory)
        self._interval = interval if interval is not None and interval > 0 else None
        self._on_interval, self._on_final = on_interval or _log_stats, on_final or _log_stats
        self._run = _Run([])
        self._run.ended = self._run.started
        self._cursor: Cursor | None = None
        self._iterator: Iterator[Any] | None = None

    def _own(self, what: str) -> Dataset:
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
        return self._run.stats()

    def set_epoch(self, epoch: int) -> None:
        self._own("set_epoch").set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position after the items that were consumed. Any rank's state serves all ranks."""
        return self._own("state_dict").state_at(self._cursor)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume at the next iteration, under this or another world size."""
        self._own("load_state_dict").load_state_dict(state)
        self._cursor = None

    def __iter__(self) -> Iterator[Any]:
        sources: list[Iterable[Any]] = [self.dataset]
        cursor = Cursor(0)
        if isinstance(self.dataset, Dataset):
            cursor = self._cursor = dataclasses.replace(self.dataset.begin())
            sources = [
                self.dataset.stream(cursor.share(n, self._threads)) for n in range(self._threads)
            ]
        run = self._run = _Run([_Lane(source, self._mover, self._prefetch) for source in sources])
        monitor = threading.Thread(
            target=self._monitor, args=(run,), name="tqlite-stats", daemon=True
        )
        monitor.start()
        try:
            yield from self._consume(run, cursor)
        finally:
            run.ended = time.perf_counter()
            run.over.set()
            for lane in run.lanes:
                lane.stop()
            for thread in (*(lane.thread for lane in run.lanes), monitor):
                # The collector can run this in any thread, and at exit, when none runs again.
                if thread is not threading.current_thread() and not sys.is_finalizing():
                    thread.join()

    def _consume(self, run: _Run, cursor: Cursor) -> Iterator[Any]:
        taken = run.started
        while True:
            lane = run.lanes[run.count % len(run.lanes)]
            asked = time.perf_counter()
            item, size, ready = lane.items.get()
            if item is _END:
                if lane.error:
                    raise lane.error
                return
            lane.room.put(True)
            run.empty += max(0.0, ready - taken)
            taken = time.perf_counter()
            run.waits.record(taken - asked)
            run.count, run.size, cursor.step = run.count + 1, run.size + size, cursor.step + 1
            yield self._mover.receive(item)

    def __next__(self) -> Any:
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

    def _monitor(self, run: _Run) -> None:
        while not run.over.wait(self._interval):
            with _logging_errors():
                self._on_interval(run.stats())
        with _logging_errors():
            self._on_final(run.stats())


@contextlib.contextmanager
def _logging_errors() -> Iterator[None]:
    try:
        yield
    except Exception:  # A broken report must not stop the training.
        log.exception("tqlite: a loader's callback failed")
