"""Bringing ranges of files into the page cache, with many reads at once.

It is only advice. Nothing that is read here is kept, and an error is left for the read that needs
those bytes to find. The page cache is what lets the processes of a host share the result.
"""

import collections
import contextlib
import ctypes
import functools
import itertools
import os
import resource
import time
from collections.abc import Callable, Iterable
from queue import Empty, SimpleQueue
from typing import NamedTuple

import numpy as np

from tqlite.disk import cache, libc, threads
from tqlite.disk.files import Descriptor, segment_path
from tqlite.values import compact, sums
from tqlite.values.extents import Ints

READERS = 16  # They wait for the disk, and need no core.
PIECE = 1 << 20
PROBES = 32

_PAGE, _PAGE_BITS = 4096, 28  # A file's number and a page's fit one number.
_WIDEST_GAP = 32  # Pages, which cost about as much as a request of their own.
_PIECES_A_TASK = 4  # Of one file, which so need not be opened for each.
_SLOW = 25_000  # Nanoseconds. A cached byte takes two thousand, and no disk is as fast.

Opener = Callable[[int], Descriptor]


class Ranges(NamedTuple):
    files: Ints
    offsets: Ints
    sizes: Ints

    @classmethod
    def concatenated(cls, parts: Iterable["Ranges"]) -> "Ranges":
        nothing = cls(*np.zeros((3, 0), np.int64))
        return cls(*map(np.concatenate, zip(nothing, *parts, strict=True)))

    def part(self, chosen: Ints | slice) -> "Ranges":
        return Ranges(self.files[chosen], self.offsets[chosen], self.sizes[chosen])

    def are_dense(self) -> bool:
        """Of pieces: whether they are mostly whole ones, and so lie in long runs."""
        return bool(4 * self.sizes.sum() > 3 * PIECE * len(self.sizes))

    def each(self) -> list[tuple[int, int, int]]:
        return list(zip(*(column.tolist() for column in self), strict=True))

    def in_pieces(self, slack: float) -> "Ranges":
        """The pages that hold them, as few reads of at most `PIECE`, in the order of the files.

        The narrowest gaps are read too, up to `slack` times the size of those pages.
        """
        files, offsets, sizes = self.part(np.flatnonzero(self.sizes > 0))
        if not len(files):
            return Ranges(files, offsets, sizes)
        starts = files << _PAGE_BITS | offsets // _PAGE
        ends = files << _PAGE_BITS | (offsets + sizes + _PAGE - 1) // _PAGE
        order = starts.argsort(kind="stable")
        starts, ends = starts[order], np.maximum.accumulate(ends[order])
        starts, ends = _bridged(starts, ends, starts[1:] <= ends[:-1])
        gaps = starts[1:] - ends[:-1]
        narrowest = gaps.argsort(kind="stable")[: np.count_nonzero(gaps <= _WIDEST_GAP)]
        affordable = np.zeros(len(gaps), bool)
        affordable[narrowest] = gaps[narrowest].cumsum() <= slack * (ends - starts).sum()
        starts, ends = _bridged(starts, ends, affordable)
        sizes, counts = sums.cut((ends - starts) * _PAGE, PIECE)
        before = compact.spans(np.zeros_like(counts), counts)
        offsets = (starts % (1 << _PAGE_BITS) * _PAGE).repeat(counts) + before * PIECE
        return Ranges((starts >> _PAGE_BITS).repeat(counts), offsets, sizes)


def _bridged(starts: Ints, ends: Ints, bridges: compact.Array) -> tuple[Ints, Ints]:
    apart = ~np.concatenate([[False], bridges, [False]])
    return starts[apart[:-1]], ends[apart[1:]]


class Segments:
    """Opens them for reads that the kernel must not lengthen, unless they are `streamed`.

    The kernel reads ahead of a stream in larger pages, which are cheaper to fill and to map.
    """

    def __init__(self, directory: str, *, streamed: bool = False) -> None:
        self._directory, self._streamed = directory, streamed
        self._kept: dict[int, Descriptor] = {}
        self._highest = min(1024, resource.getrlimit(resource.RLIMIT_NOFILE)[0]) // 2

    def __call__(self, segment: int) -> Descriptor:
        file = self._kept.get(segment)
        if file is None:
            file = Descriptor(segment_path(self._directory, segment))
            if not self._streamed and hasattr(os, "posix_fadvise"):
                os.posix_fadvise(file.fd, 0, 0, os.POSIX_FADV_RANDOM)
            if file.fd < self._highest:  # Numbers are reused, so this bounds the whole process.
                self._kept[segment] = file
        return file


def are_cold(open_file: Opener, ranges: Ranges, probes: int = PROBES) -> bool:
    """Whether some of them are slow to read. Linux tells only a file's writers what is cached."""
    byte, slow = ctypes.create_string_buffer(1), 0
    step = max(1, len(ranges.sizes) // probes)
    with contextlib.suppress(OSError):
        for file, offset, size in ranges.part(slice(0, None, step)).each():
            if size > 0:
                opened = open_file(file)
                started = time.perf_counter_ns()
                # Or a busy thread could make a quick read look slow.
                libc.pread_keeping_the_gil(opened.fd, byte, 1, offset + size // 2)
                slow += time.perf_counter_ns() - started > _SLOW
            if slow > 1:  # One may have been preempted, or have renewed cached attributes.
                break
    return slow > 1


class Fetch:
    """Some pieces that are being read, with one thread that may wait for them."""

    def __init__(self, prefetcher: "Prefetcher", tasks: int, size: int) -> None:
        self.size, self.finished = size, not tasks
        self._prefetcher, self._tasks, self._done = prefetcher, tasks, 0
        self._counter = itertools.count(1)  # Unlike `+=`, it is atomic.
        self._over: SimpleQueue[None] = SimpleQueue()
        self._started, self._pid = time.monotonic(), os.getpid()

    def count_task(self) -> None:
        self._done = done = next(self._counter)
        if done == self._tasks:
            self.finished = True
            self._over.put(None)

    def _seconds_left(self) -> float:
        elapsed = time.monotonic() - self._started
        return 0.0 if elapsed < threads.TICK else elapsed * (self._tasks / max(1, self._done) - 1)

    def wait(self, patience: float = float("inf")) -> bool:
        """Unless it seems to need longer than `patience` seconds. Says whether it has finished."""
        while not self.finished and self._pid == os.getpid() and self._seconds_left() <= patience:
            try:
                self._over.get(timeout=threads.TICK)
            except Empty:
                self._prefetcher.start_readers()  # One may have left just as there was more to do.
        return self.finished


class Prefetcher:
    """Reads what it is asked for, in that order, until it is stopped."""

    def __init__(self, open_file: Opener) -> None:
        self._open_file, self._stopped = open_file, False
        self._tasks: collections.deque[tuple[Fetch, int, tuple[tuple[int, int, int], ...]]]
        self._tasks = collections.deque()
        self._readers: list[threads.Job[None]] = []
        self._scratch = np.empty(PIECE, np.uint8).data  # All readers write to it, and none reads.

    def fetch(self, pieces: Ranges, in_a_row: int = 1) -> Fetch:
        """`pieces` are as `in_pieces` gives them. A reader takes at least `in_a_row` of them."""
        few_or_large = len(pieces.sizes) < 4 * READERS or pieces.sizes.mean() > PIECE / 16
        most = max(in_a_row, 1 if few_or_large else _PIECES_A_TASK)
        tasks = []
        for file, of_file in itertools.groupby(pieces.each(), lambda piece: piece[0]):
            tasks += [(file, task) for task in itertools.batched(of_file, most)]
        fetch = Fetch(self, len(tasks), int(pieces.sizes.sum()))
        self._tasks.extend([(fetch, *task) for task in tasks])
        self.start_readers()
        return fetch

    def start_readers(self) -> None:
        self._readers = [reader for reader in self._readers if not reader.finished]
        for _ in range(min(len(self._tasks), READERS - len(self._readers))):
            self._readers.append(threads.start(self._read))

    def _read(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                fetch, file, pieces = self._tasks.popleft()
                try:
                    opened = self._open_file(file)
                    for _, offset, size in pieces:
                        if self._stopped:
                            break
                        os.preadv(opened.fd, [self._scratch[:size]], offset)
                except OSError:
                    pass
                finally:
                    fetch.count_task()

    def stop(self) -> None:
        self._stopped = True
        self._tasks.clear()


def fetch_now(open_file: Opener, ranges: Ranges, slack: float) -> None:
    prefetcher = Prefetcher(open_file)
    try:
        prefetcher.fetch(ranges.in_pieces(slack)).wait()
    finally:
        prefetcher.stop()


class WholeFile:
    """A file that another library reads page by page, such as a catalog on a shared disk.

    All of it is fetched once the reads that are expected would take as long as that.
    """

    def __init__(self, path: str) -> None:
        self._path, self._size, self._expected = path, os.stat(path).st_size, 0.0

    def expect(self, cost: float) -> None:
        """Reads that take as long as fetching `cost` bytes in large pieces."""
        self._expected += cost
        if self._expected < max(self._size, PIECE):
            return
        self._expected = 0
        pieces = Ranges(*np.array([[0], [0], [self._size]])).in_pieces(0)
        opened = functools.cache(lambda _: Descriptor(self._path))
        if are_cold(opened, pieces) and self._size < cache.room():
            fetch_now(opened, pieces, 0)
