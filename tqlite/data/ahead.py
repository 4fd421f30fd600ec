"""Reading ahead of a dataset's consumer, where the values are not in the page cache.

Under a full shuffle, all of the data is swept into the cache in large pieces, if it fits and this
host will use enough of it. Otherwise the coming rows are fetched, and of blocks, the coming blocks.
"""

import collections
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from tqlite.data import blocks, ranks, sweeps
from tqlite.data.batching import Batcher
from tqlite.data.parts import Part
from tqlite.disk import cache, prefetch
from tqlite.disk.prefetch import Fetch, Prefetcher
from tqlite.values import compact
from tqlite.values.extents import Ints

STRETCH_BYTES, STRETCH_ROWS = 8 << 20, 4096

_MOST_AHEAD = blocks.WINDOW_BYTES
_MOST_MAPPED = 1 << 15  # Pieces, each of which may take 4 kB of page tables.
_SWEEP_PATIENCE = 2.0  # Seconds. Beside a longer sweep, the coming rows are fetched.
_STRETCHES_A_PROBE = 8
_PROBES_OF_NEIGHBOURS = 6  # Rows that lie together are mostly cached together.
_LONG_WAIT = 5.0  # Seconds.


class Stretch(NamedTuple):
    """The rows of some items that follow each other in a reader's pass."""

    rows: Ints
    sizes: Ints
    samples: Ints  # Those that the rows are made of.


class Manner(NamedTuple):
    """How a dataset is read."""

    shuffled: bool  # Fully, so that any rows are a fair sample of all.
    world_size: int = 1
    readers: int = 1  # Workers or threads of this rank.
    block_size: int = 0
    unread: compact.Array | None = None  # By blocks, which samples the rank has yet to fetch.
    start: int = 0  # Of the part's positions, among those of a mix.
    parts: int = 1  # They share the cache.


class ReadAhead:
    """For one reader. `on_long_waits` is told if a full shuffle is what keeps it waiting."""

    def __init__(
        self, part: Part, manner: Manner, on_long_waits: Callable[[], None] = lambda: None
    ) -> None:
        self._part, self._manner, self._on_long_waits = part, manner, on_long_waits
        self._open = prefetch.Segments(part.access.directory)
        self._coming = Prefetcher(self._open)
        self._streams = Prefetcher(prefetch.Segments(part.access.directory, streamed=True))
        for prefetcher in (self._coming, self._streams):
            weakref.finalize(self, prefetcher.stop)
        self._stretch = part.rows_in(STRETCH_BYTES, STRETCH_ROWS)
        self._cold, self._rows_until_probe, self._cold_rows = False, 0, 0
        self._sweep: sweeps.Sweep | None = None
        self._may_sweep = manner.shuffled
        self._most_ahead, self._pieces_mapped = _MOST_AHEAD, 0
        self._started, self._waited = time.monotonic(), 0.0

    def through(self, stretches: Iterable[Stretch]) -> Iterator[Stretch]:
        """Each stretch once its rows are cached, while those of the next ones are being read."""
        coming: collections.deque[tuple[Stretch, Fetch | None]] = collections.deque()
        rows_ahead = bytes_ahead = 0  # Of those after the first.
        for stretch in stretches:
            fetch = self._fetch(self._in_part(stretch.samples))
            if coming:
                rows_ahead += len(stretch.samples)
                bytes_ahead += fetch.size if fetch else 0
            coming.append((stretch, fetch))
            while coming and self._is_far_enough(rows_ahead, bytes_ahead):
                yield self._once_cached(*coming.popleft())
                if coming:
                    stretch, fetch = coming[0]
                    rows_ahead -= len(stretch.samples)
                    bytes_ahead -= fetch.size if fetch else 0
        yield from (self._once_cached(*each) for each in coming)

    def fetch_now(self, rows: Ints) -> None:
        """For a reader that does not know its order."""
        if fetch := self._fetch(rows):
            fetch.wait()

    def _in_part(self, samples: Ints) -> Ints:
        if self._manner.parts == 1:
            return samples
        in_part = samples - self._manner.start
        return in_part[(in_part >= 0) & (in_part < len(self._part))]

    def _is_far_enough(self, rows: int, size: int) -> bool:
        most_rows = self._part.rows_in(self._most_ahead, 256 * STRETCH_ROWS)
        return not self._cold or size >= self._most_ahead or rows >= most_rows

    def _once_cached(self, stretch: Stretch, fetch: Fetch | None) -> Stretch:
        if fetch and not fetch.finished:
            asked = time.monotonic()
            fetch.wait()
            self._waited += (now := time.monotonic()) - asked
            by_rows = self._manner.shuffled and self._sweep is None
            if by_rows and self._waited > max(_LONG_WAIT, (now - self._started) / 4):
                self._on_long_waits()
        return stretch

    def _fetch(self, rows: Ints) -> Fetch | None:
        if self._manner.unread is not None:
            rows = self._unread_blocks_of(rows, self._manner.unread)
        if not len(rows) or not self._are_cold(rows) or self._are_swept(rows):
            return None
        # In order, the rows between this reader's are those of the host's other readers.
        in_order = not self._manner.shuffled and self._manner.unread is None
        slack = sweeps.SLACK + (self._readers_here() - 1 if in_order else 0)
        pieces = self._part.ranges(rows).in_pieces(slack)
        self._count_mapped(len(pieces.sizes))
        if in_order and pieces.are_dense():
            return self._streams.fetch(pieces, STRETCH_BYTES // prefetch.PIECE)
        return self._coming.fetch(pieces)

    def _count_mapped(self, pieces: int) -> None:
        self._pieces_mapped += pieces
        mapped = self._part.access.lasting_mappings()
        if mapped and self._pieces_mapped > _MOST_MAPPED:
            self._pieces_mapped = 0
            mapped.free_page_tables()

    def _readers_here(self) -> int:
        return self._manner.readers * ranks.on_this_host(self._manner.world_size)

    def _unread_blocks_of(self, rows: Ints, unread: compact.Array) -> Ints:
        size = self._manner.block_size
        rows = blocks.members(np.unique(rows[unread[rows]] // size), size, len(unread))
        rows = rows[unread[rows]]
        unread[rows] = False
        return rows

    def _are_cold(self, rows: Ints) -> bool:
        """In order, a cached stretch says nothing of the next. Other findings hold for a while."""
        if self._rows_until_probe <= 0:
            probes = prefetch.PROBES if self._manner.shuffled else _PROBES_OF_NEIGHBOURS
            was_cold, probed = self._cold, rows[:: -(-len(rows) // probes)]
            self._cold = prefetch.are_cold(self._open, self._part.ranges(probed))
            if self._cold or self._manner.shuffled:
                self._rows_until_probe = _STRETCHES_A_PROBE * min(self._stretch, 128 * len(rows))
            if self._cold and not was_cold:
                if not self._may_sweep:
                    self._part.access.stop_reading_around()
                most = min(_MOST_AHEAD, cache.room() // (4 * self._readers_here()))
                self._most_ahead = most // self._manner.parts
        self._rows_until_probe -= len(rows)
        return self._cold

    def _are_swept(self, rows: Ints) -> bool:
        """Whether a sweep has just brought in everything. A look at a few rows starts none."""
        self._cold_rows += len(rows)
        if self._may_sweep and self._cold_rows >= self._stretch // 2:
            self._may_sweep = False
            self._sweep = sweeps.start(self._part, self._manner.world_size, self._manner.parts)
            if self._sweep is None:
                self._part.access.stop_reading_around()
        if self._sweep and self._sweep.wait(_SWEEP_PATIENCE):
            self._sweep, self._cold, self._rows_until_probe = None, False, 0
            return True
        return False


def of_parts(
    batcher: Batcher,
    manner: Manner,
    on_long_waits: Callable[[], None],
    stretches: Iterator[Stretch],
) -> Iterator[Stretch]:
    """Each stretch once it is cached, in all the parts of a mix."""
    for part, start in zip(batcher.parts, batcher.bounds.tolist(), strict=False):
        unread = None if manner.unread is None else manner.unread[start : start + len(part)]
        of_part = manner._replace(unread=unread, start=start, parts=len(batcher.parts))
        stretches = ReadAhead(part, of_part, on_long_waits).through(stretches)
    return stretches
