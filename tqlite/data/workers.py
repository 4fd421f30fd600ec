"""Keeping a dataset and its copies in `DataLoader` workers in step.

Workers read ahead, so they cannot tell a peek from a pass: only the loader's own process knows what
was consumed, and torch tells a dataset nothing there. So when a loader starts workers, by forking
or by pickling the dataset, its iterator is tapped, and gets a `Link` to each dataset.
"""

import ctypes
import pickle
import weakref
from multiprocessing import sharedctypes
from multiprocessing.reduction import ForkingPickler
from typing import Any

from torch.utils.data import get_worker_info

from tqlite.data import callers
from tqlite.data.passes import Cursor, Start
from tqlite.data.reading import Reading
from tqlite.disk import forks
from tqlite.private import loaders


class _Line(ctypes.Structure):
    """The memory that a link's two ends share."""

    _fields_ = (
        ("passes", ctypes.c_int64),  # How many the loader has begun.
        ("message", ctypes.c_ubyte * (1 << 14)),  # Where the last of them starts.
        ("in_use", ctypes.c_bool),  # From here on, what the workers say about that pass.
        ("restored", ctypes.c_bool),  # torchdata gave them a state.
        ("restored_epoch", ctypes.c_int64),
        ("steps_left", ctypes.c_bool),
        ("waits_for_shuffle", ctypes.c_bool),
    )


# Making the first one would register it, but within a pickling, and so too late for that worker.
ForkingPickler.register(_Line, sharedctypes.reduce_ctype)  # type: ignore[attr-defined]


class WorkersEnd:
    """What a dataset takes along into a worker."""

    def __init__(self, line: _Line, caller: callers.Caller) -> None:
        self._line, self.caller = line, caller
        self._passes_heard = 0

    def news(self) -> tuple[Start, bool, int] | None:
        """Once for each pass: its start, whether the program chose that, and the sample count."""
        if self._passes_heard == self._line.passes:
            return None
        self._passes_heard = self._line.passes
        return pickle.loads(bytes(self._line.message))

    def began(self, *, steps_left: bool) -> None:
        self._line.in_use = True
        if steps_left:
            self._line.steps_left = True

    def waits_for_shuffle(self) -> None:
        self._line.waits_for_shuffle = True

    def restored(self, epoch: int) -> None:
        self._line.restored_epoch, self._line.restored = epoch, True


class Link:
    """Does to a dataset, in the loader's process, what reading it there would have done."""

    def __init__(self, reading: Reading) -> None:
        self.line = sharedctypes.RawValue(_Line)
        self._caller = callers.find(reading)
        reading.workers_end = WorkersEnd(self.line, self._caller)
        self.begin(reading)

    def begin(self, reading: Reading) -> None:
        passes, line = reading.passes, self.line
        self._start, self._serial = passes.upcoming(self._caller.lightning_epoch), passes.serial
        self._cursor: Cursor | None = None
        message = pickle.dumps((self._start, passes.chosen, len(reading.share)))
        line.message[: len(message)] = message
        line.in_use = line.restored = line.steps_left = False
        line.passes += 1

    def _pass(self, reading: Reading) -> Cursor:
        if self._cursor is None:
            passes = reading.passes
            if self.line.restored and self._serial == passes.serial:
                passes.load(Start(self.line.restored_epoch, restored=True))
                self._start, self._serial = passes.next, passes.serial
            self._cursor = passes.current = reading.cursor(self._start, self._caller)
            self._cursor.serial = self._serial
            reader = "Accelerate" if self._caller.accelerate else "DataLoader workers"
            self._cursor.read_ahead_by = reader
        return self._cursor

    def deliver(self, reading: Reading, batches: int) -> None:
        if batches == 1:
            reading.share.meet(workers_have_begun=True)
        if self.line.waits_for_shuffle:
            reading.advise_blocks()
        cursor = self._pass(reading)
        if batches > self._caller.peek:
            reading.passes.count(cursor)

    def end(self, reading: Reading) -> None:
        cursor = self._pass(reading)
        reading.passes.count(cursor)
        if not self._caller.accelerate:
            cursor.read_ahead_by = None
        reading.end(cursor)

    def count_if_restored_at_the_end(self, reading: Reading) -> None:
        """torchdata drops such a pass unread, and begins another."""
        if self.line.restored and not self.line.steps_left:
            reading.passes.count(self._pass(reading))


class _Tap:
    def __init__(self, iterator: Any) -> None:
        self.links: weakref.WeakKeyDictionary[Reading, Link] = weakref.WeakKeyDictionary()
        self._batches = 0
        loaders.watch(iterator, self._begin_again, self._deliver, self._end)

    def _in_use(self) -> list[tuple[Reading, Link]]:
        return [(reading, link) for reading, link in self.links.items() if link.line.in_use]

    def _begin_again(self) -> None:
        self._batches = 0
        for reading, link in list(self.links.items()):
            link.count_if_restored_at_the_end(reading)
            link.begin(reading)

    def _deliver(self) -> None:
        self._batches += 1
        for reading, link in self._in_use():
            link.deliver(reading, self._batches)

    def _end(self) -> None:
        for reading, link in self._in_use():
            link.end(reading)


_readings: "weakref.WeakSet[Reading]" = weakref.WeakSet()
_taps: "weakref.WeakKeyDictionary[Any, _Tap]" = weakref.WeakKeyDictionary()

register = _readings.add


def link(*readings: Reading) -> bool:
    """Link them to the loader that is starting workers, and say whether one is."""
    iterator = None if get_worker_info() or not readings else callers.starting_workers()
    if iterator is None:
        return False
    if iterator not in _taps:
        _taps[iterator] = _Tap(iterator)
    links = _taps[iterator].links
    for reading in readings:
        if reading not in links:
            for earlier in [tap.links[reading] for tap in _taps.values() if reading in tap.links]:
                earlier.count_if_restored_at_the_end(reading)
            links[reading] = Link(reading)
    return True


# All of them, since the loader's dataset may be the user's own, and hold any.
forks.before[forks.Stage.DATASETS] = lambda: link(*_readings)
