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
from tqlite.catalog import reads
from tqlite.catalog.changes import Changes
from tqlite.catalog.reads import SegmentUsage
from tqlite.disk import calls, forms, reserve
from tqlite.disk.appender import Lease
from tqlite.engine import committer
from tqlite.engine.reclaim import reclaim
from tqlite.errors import DamagedError, SegmentMissingError
from tqlite.values.batch import Batch, Column
from tqlite.values.extents import Extents, Ints, slices, split_bytes
from tqlite.values.schema import Field

if TYPE_CHECKING:
    from tqlite.engine.engine import Engine

Progress = Callable[[int, int], object]  # How much is done, and how much there is.

_ROWS_A_COMMIT = 1 << 15
_SEGMENTS_A_STEP = 1024


def candidates(engine: "Engine") -> list[SegmentUsage]:
    """The sealed segments with live values, those that are cheapest to empty first."""
    live = [segment for segment in engine.read(reads.segments) if segment.live]
    sealed = [segment for segment in live if not engine.locks.appending(segment.id)]
    return sorted(sealed, key=lambda segment: (segment.live / max(1, segment.size), segment.id))


def steps(segments: Sequence[SegmentUsage], limit: int) -> Iterator[list[SegmentUsage]]:
    """Group segments so that each group moves at most `limit` bytes, or is one segment."""
    for part in slices(np.array([segment.live for segment in segments], np.int64), limit):
        for at in range(part.start, part.stop, _SEGMENTS_A_STEP):
            yield list(segments[at : min(part.stop, at + _SEGMENTS_A_STEP)])


def compact_all(engine: "Engine", compress: bool, progress: Progress | None) -> None:
    """Rewrite each segment that has dead bytes, and the small ones. Needs the compaction lock."""
    sealed = [_measured(engine, segment) for segment in candidates(engine)]
    wasteful = {segment for segment in sealed if segment.live < segment.size}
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
        done, total = 0, sum(segment.live for segment in segments)
        try:
            for group in steps(segments, self._engine.segment_limit):
                attempt = functools.partial(self._empty, group)
                reserve.spending_if_need_be(self._engine.path, attempt, OSError, self._abandon)
                reclaim(self._engine)
                done += sum(segment.live for segment in group)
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
        victims = np.array([segment.id for segment in group])
        ids = min(segment.first for segment in group), max(segment.last for segment in group)
        for table, page in reads.all_pages(
            self._engine.read, reads.Scope(ids=ids), reads.UNCHECKED
        ):
            old = page.where(page.sum_by_sample(lambda column: column.extents.stored_in(victims)))
            if old:
                self._moved.append((table, old, old.edited(functools.partial(self._copy, victims))))
            if sum(len(old) for _, old, _ in self._moved) >= _ROWS_A_COMMIT:
                self._commit()
        self._commit()

    def _copy(self, victims: Ints, column: Column) -> None:
        moving = np.flatnonzero(column.extents.stored_in(victims))
        for piece in slices(column.extents.sizes[moving], self._engine.segment_limit // 4):
            self._copy_values(column.extents, moving[piece], column.field)

    def _copy_values(self, extents: Extents, moving: Ints, field: Field) -> None:
        """Append those values, and point their extents at the copies. Damage stays where it is."""
        calls.check()
        reader, source = self._engine.reader, extents[moving]
        try:
            if self._compress:
                raw = reader.read(source, field.itemsize, patient=False)
                values = split_bytes(raw.data, source.raw_sizes(field.itemsize).tolist())
                buffers, sizes = forms.compressed(values, with_page_sums=not field.is_object)
            else:  # A checksum moves with its value, so a flipped bit is still found afterwards.
                buffers, sizes = [reader.read_stored(source)], source.sizes.tolist()
        except DamagedError:
            if len(moving) > 1:
                for half in np.array_split(moving, 2):
                    self._copy_values(extents, half, field)
            return
        segment, offset = self._appender.append(buffers, sum(sizes), self._lease, durable=True)
        extents.relocate(moving, segment, offset, np.array(sizes))

    def _commit(self) -> None:
        if not self._moved:
            return
        committer.sync(self._lease)
        crashpoints.reached("compact:copied")

        def change(changes: Changes) -> None:
            committer.record(changes, self._lease, synced=True)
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
        self._appender.release(self._lease)
