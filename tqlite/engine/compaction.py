"""Moving live values out of segments, so that those die and can be unlinked.

A value is copied first. Its row is pointed at the copy only if it still names the original, so a
put or a clear in between wins, and a kill at any moment leaves only an unused copy.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from tqlite import crashpoints
from tqlite.catalog import reads, sharing
from tqlite.catalog.changes import Changes
from tqlite.catalog.reads import SegmentUsage
from tqlite.disk import reserve
from tqlite.disk.appender import Lease
from tqlite.engine import committer
from tqlite.engine.moving import Mover
from tqlite.engine.reclaim import reclaim
from tqlite.errors import SegmentMissingError
from tqlite.values.batch import Batch
from tqlite.values.extents import Bytes, slices

if TYPE_CHECKING:
    from tqlite.engine.engine import Engine

Progress = Callable[[int, int], object]  # How much is done, and how much there is.

_ROWS_A_COMMIT = 1 << 15
_SEGMENTS_A_STEP = 1024


def candidates(engine: "Engine") -> list[SegmentUsage]:
    """The sealed segments with live values, those that are cheapest to empty first."""
    live = [segment for segment in engine.read(reads.segments) if segment.live]
    sealed = [segment for segment in live if not engine.locks.appending(segment.id)]
    return sorted(sealed, key=lambda segment: (segment.occupied / max(1, segment.size), segment.id))


def steps(segments: Sequence[SegmentUsage], limit: int) -> Iterator[list[SegmentUsage]]:
    """Group segments so that each group moves at most `limit` bytes, or is one segment."""
    for part in slices(np.array([segment.occupied for segment in segments], np.int64), limit):
        for at in range(part.start, part.stop, _SEGMENTS_A_STEP):
            yield list(segments[at : min(part.stop, at + _SEGMENTS_A_STEP)])


def compact_all(engine: "Engine", compress: bool, progress: Progress | None) -> None:
    """Rewrite each segment that has dead bytes, and the small ones. Needs the compaction lock."""
    sealed = [_measured(engine, segment) for segment in candidates(engine)]
    wasteful = {segment for segment in sealed if segment.occupied < segment.size}
    small = {segment for segment in sealed if 2 * segment.size < engine.segment_limit}
    worth_it = wasteful | small if len(wasteful | small) > 1 else wasteful
    chosen = [segment for segment in sealed if compress or segment in worth_it]
    Compactor(engine, compress=compress).run(chosen, progress)


def _measured(engine: "Engine", segment: SegmentUsage) -> SegmentUsage:
    """With what a killed writer appended and never committed."""
    try:
        return segment._replace(size=max(segment.size, engine.reader.size(segment.id)))
    except SegmentMissingError:
        return segment


class Compactor:
    """Runs under the compaction lock. It has its own segment, apart from short-lived new puts."""

    def __init__(self, engine: "Engine", *, compress: bool = False) -> None:
        self._engine, self._compress = engine, compress
        self._appender = engine.new_appender()
        self._lease: Lease = {}
        self._moved: list[tuple[str, Batch, Batch]] = []  # A table, and rows before and after.

    def run(self, segments: Sequence[SegmentUsage], progress: Progress | None = None) -> None:
        done, total = 0, sum(segment.occupied for segment in segments)
        try:
            for group in steps(segments, self._engine.segment_limit):
                attempt = functools.partial(self._empty, group)
                reserve.spending_if_need_be(self._engine.path, attempt, OSError, self._abandon)
                reclaim(self._engine)
                done += sum(segment.occupied for segment in group)
                if progress:
                    progress(done, total)
        finally:
            self._abandon()

    def _abandon(self) -> None:
        """Free what was copied and not committed."""
        self._moved = []
        self._appender.seal()
        self._appender.release(self._lease)
        with contextlib.suppress(OSError):
            reclaim(self._engine)

    def _empty(self, group: list[SegmentUsage]) -> None:
        engine, victims = self._engine, [segment.id for segment in group]
        mover = Mover(
            engine.reader,
            self._append,
            victims,
            engine.read(sharing.in_segments, victims),
            piece=engine.segment_limit // 4,
            compress=self._compress,
        )
        ids = min(segment.first for segment in group), max(segment.last for segment in group)
        for table, page in reads.all_pages(engine.read, reads.Scope(ids=ids), reads.UNCHECKED):
            old, new = mover.moved(page)
            if old:
                self._moved.append((table, old, new))
            if sum(len(old) for _, old, _ in self._moved) >= _ROWS_A_COMMIT:
                self._commit(mover)
        self._commit(mover)
        self._appender.release(self._lease)  # Until now, a later row could name an earlier copy.

    def _append(self, buffers: Sequence[Bytes], size: int) -> sharing.Place:
        segment, offset = self._appender.append(buffers, size, self._lease, durable=True)
        return segment.number, offset

    def _commit(self, mover: Mover) -> None:
        if not self._moved:
            return
        committer.sync(self._lease)
        crashpoints.reached("compact:copied")

        def change(changes: Changes) -> None:
            committer.record(changes, self._lease, synced=True)
            changes.ledger.share(changes.db, mover.copies.values())
            for table, old, new in self._moved:
                copied = dict(zip(old.numbers, old.packed_rows, strict=True))
                copies = dict(zip(new.numbers, new.packed_rows, strict=True))
                now = reads.by_numbers(
                    changes.db, old.partition, old.numbers, table, reads.UNCHECKED
                )
                rows_now = zip(now.numbers, now.packed_rows, strict=True)
                if same := now.where(row == copied[number] for number, row in rows_now):
                    changes.move(table, same, [copies[number] for number in same.numbers])

        self._engine.commit(change, freeing=True)
        self._moved = []
