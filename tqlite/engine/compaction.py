"""Moving live values out of segments, so that those die and can be unlinked.

A value is copied first. Its row is pointed at the copy only if it still names the original, so a
put or a clear in between wins, and a kill at any moment leaves only an unused copy.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tqlite import crashpoints
from tqlite.catalog import queries
from tqlite.catalog.changes import Changes
from tqlite.catalog.queries import Rows, SegmentUsage
from tqlite.catalog.tables import KEPT, LIVE
from tqlite.disk import compression, reserve
from tqlite.disk.appender import Appender, Lease
from tqlite.disk.memory import Ints
from tqlite.disk.segments import CHECKSUM_MASK, HEAD, OFFSET, SIZE, raw_sizes, slices, split
from tqlite.engine import commits
from tqlite.engine.core import Core
from tqlite.engine.reclaim import reclaim
from tqlite.errors import DamagedError

_ROWS_A_COMMIT = 1 << 15
_SEGMENTS_A_STEP = 1024


class _Moved(NamedTuple):
    part: int
    table: str
    old: Rows
    extents: list[bytes]


def candidates(core: Core) -> list[SegmentUsage]:
    """The sealed segments with live values, those that are cheapest to empty first."""
    found = [s for s in core.read(queries.segments) if s.live and not core.locks.appending(s.id)]
    return sorted(found, key=lambda segment: (segment.live / max(1, segment.size), segment.id))


def steps(segments: Sequence[SegmentUsage], limit: int) -> Iterator[list[SegmentUsage]]:
    """Group segments so that each group moves at most `limit` bytes, or is one segment."""
    for part in slices(np.array([segment.live for segment in segments], np.int64), limit):
        for at in range(part.start, part.stop, _SEGMENTS_A_STEP):
            yield list(segments[at : min(part.stop, at + _SEGMENTS_A_STEP)])


class Compactor:
    """Runs under the compaction lock. It has its own segment, apart from short-lived new puts."""

    def __init__(self, core: Core, *, compress: bool = False) -> None:
        self._core, self._compress = core, compress
        self._appender: Appender = core.new_appender()
        self._lease: Lease = {}
        self._moved: list[_Moved] = []

    def run(
        self, segments: Sequence[SegmentUsage], progress: Callable[[int], object] | None = None
    ) -> None:
        try:
            for group in steps(segments, self._appender.limit):
                try:
                    self._empty(group)
                except OSError:  # Likely a full disk: free what the attempt took, and the reserve.
                    self._abandon()
                    reclaim(self._core)
                    reserve.spend(self._core.path)
                    self._empty(group)
                reclaim(self._core)
                if progress:
                    progress(sum(segment.live for segment in group))
        finally:
            self._abandon()
            with contextlib.suppress(OSError):
                reclaim(self._core)

    def _abandon(self) -> None:
        self._moved = []
        self._appender.seal()
        self._appender.release(self._lease)

    def _empty(self, group: list[SegmentUsage]) -> None:
        core, victims = self._core, np.array([segment.id for segment in group])
        lowest, last = min(s.first for s in group), max(s.last for s in group)
        tables = {(used.part, KEPT if used.cleared else LIVE) for used in core.read(queries.usage)}
        for part, table in sorted(tables):
            first = lowest
            while (rows := core.read(queries.page, part, table, first, last)).keys:
                first = rows.ids[-1] + 1
                self._copy(part, table, rows, victims)
                if sum(len(moved.extents) for moved in self._moved) >= _ROWS_A_COMMIT:
                    self._commit()
        self._commit()

    def _copy(self, part: int, table: str, rows: Rows, victims: Ints) -> None:
        for layout, positions, original in rows.table().groups:
            hits = np.isin(original[:, layout.starts + HEAD] >> 32, victims)
            hits &= original[:, layout.starts + SIZE] > 0
            touched = np.flatnonzero(hits.any(1))
            matrix, hits = original[touched], hits[touched]
            for column, (field, place) in enumerate(layout.places.values()):
                chosen = np.flatnonzero(hits[:, column])
                for piece in slices(matrix[chosen, place.start + SIZE], self._appender.limit // 4):
                    self._copy_values(matrix[:, place], chosen[piece], field.itemsize)
            if len(touched):
                old = rows.take((touched if positions is None else positions[touched]).tolist())
                self._moved.append(_Moved(part, table, old, layout.repack(matrix)))

    def _copy_values(self, extents: Ints, chosen: Ints, itemsize: int) -> None:
        """Append the chosen values, and point their extents at the copies. Damage stays
        where it"""
        reader, source = self._core.reader, extents[chosen]
        try:
            if self._compress:
                raw = reader.read(source, itemsize, verify=True, patient=False)
                buffers = compression.deflate(split(raw, raw_sizes(source, itemsize).tolist()))
                sizes = np.array(list(map(len, buffers)))
            else:  # A checksum moves with its value, so a flipped bit is still found afterwards.
                buffers, sizes = [reader.read_stored(source)], source[:, SIZE]
        except DamagedError:
            for half in np.array_split(chosen, 2) if len(chosen) > 1 else ():
                self._copy_values(extents, half, itemsize)
            return
        segment, offset = self._appender.append(
            buffers, int(sizes.sum()), self._lease, durable=True
        )
        extents[chosen, HEAD] = (source[:, HEAD] & CHECKSUM_MASK) | (segment << 32)
        extents[chosen, OFFSET] = offset + sizes.cumsum() - sizes
        extents[chosen, SIZE] = sizes

    def _commit(self) -> None:
        if not self._moved:
            return
        commits.sync(self._lease)
        crashpoints.reached("compact:copied")

        def change(changes: Changes) -> None:
            commits.record(changes, self._lease, synced=True)
            for part, table, old, extents in self._moved:
                now = queries.by_numbers(changes.db, part, old.numbers, table)
                plans = dict(zip(old.numbers, zip(old.extents, extents, strict=True), strict=True))
                same = now.take(
                    [at for at, n in enumerate(now.numbers) if now.extents[at] == plans[n][0]]
                )
                if same.keys:
                    changes.move(part, table, same, [plans[number][1] for number in same.numbers])

        self._core.write(change, freeing=True)
        self._moved = []
        self._appender.release(self._lease)
