"""Bringing all the data of a full shuffle into the page cache, in large pieces."""

import contextlib
import weakref
from collections.abc import Iterator

import numpy as np

from tqlite.catalog import reads
from tqlite.catalog.connection import Database
from tqlite.data import ranks
from tqlite.data.parts import Part
from tqlite.data.views import Query
from tqlite.disk import cache, prefetch
from tqlite.disk.prefetch import Ranges
from tqlite.engine.engine import Handle
from tqlite.values import compact
from tqlite.values.schema import selected

SLACK = 0.1  # The share of bytes that may be read for nothing, to make reads fewer.

_MOST_HOSTS = 8  # Among which a sweep pays: a row read by itself costs as much as thirty in one.
_LONGEST_STREAM = 32  # Pieces.
_MANY = 20_000  # Fewer samples are selected too soon for a head start to matter.


class Sweep:
    """It goes on until it is done, stopped or collected."""

    def __init__(self, directory: str, pieces: Ranges) -> None:
        dense = pieces.are_dense()
        stream = min(_LONGEST_STREAM, len(pieces.sizes) // prefetch.READERS) if dense else 1
        prefetcher = prefetch.Prefetcher(prefetch.Segments(directory, streamed=dense))
        self.stop = weakref.finalize(self, prefetcher.stop)
        self.wait = prefetcher.fetch(pieces, stream).wait


def _room(world_size: int) -> int:
    """The most bytes that are worth sweeping."""
    return cache.room() if world_size <= _MOST_HOSTS * ranks.on_this_host(world_size) else 0


def start(part: Part, world_size: int, among: int) -> Sweep | None:
    """None if the data is not worth sweeping. It shares the cache with `among` parts in all."""
    room, pieces = _room(world_size) // among, []
    for rows in compact.position_runs(len(part)):
        pieces.append(part.ranges(rows).in_pieces(SLACK))
        if (room := room - int(pieces[-1].sizes.sum())) < 0:
            return None
    return Sweep(part.access.directory, Ranges.concatenated(pieces).in_pieces(0))


@contextlib.contextmanager
def head_start(handle: Handle, query: Query, world_size: int) -> Iterator[None]:
    """Sweep for as long as the samples are being selected, if they will be nearly all the store."""
    sweep, whole = None, handle.read(_all_segments, query)
    if whole and whole.sizes.sum() <= _room(world_size):
        pieces = whole.in_pieces(0)
        if prefetch.are_cold(prefetch.Segments(handle.path), pieces):
            sweep = Sweep(handle.path, pieces)
    try:
        yield
    finally:
        if sweep:
            sweep.stop()


def _all_segments(db: Database, query: Query) -> Ranges | None:
    """None unless the query needs nearly all of their bytes."""
    if query.tests or query.keys is not None or any(pick.window for pick in query.picks or ()):
        return None
    asked = None if query.picks is None else [pick.path for pick in query.picks]
    needed = [
        used
        for used in reads.live_usage(db, reads.partition(db, query.partition))
        if len(selected(used.schema.paths, asked)) == len(used.schema.paths)
    ]
    if sum(used.samples for used in needed) < _MANY:
        return None
    segments = reads.segments(db, "live > 0")
    whole = np.array([(each.id, 0, each.size) for each in segments], np.int64).reshape(-1, 3)
    ranges = Ranges(*whole.T)
    return ranges if ranges.sizes.sum() <= (1 + SLACK) * sum(u.stored for u in needed) else None
