"""Counting the live bytes of segments and the samples of layouts, as rows come and go."""

from collections.abc import Sequence

import numpy as np

from tqlite.catalog.connection import Database
from tqlite.catalog.tables import ID_MASK
from tqlite.disk.memory import uniform
from tqlite.disk.segments import HEAD, SIZE
from tqlite.errors import DiskError
from tqlite.values.layouts import Layout, joined

_HELD_ROWS = 1 << 14


class Ledger:
    """The sum of one transaction's changes. Every row that is written or deleted passes here."""

    def __init__(self) -> None:
        self._waiting: dict[tuple[int, bool, Layout, int], list[bytes]] = {}
        self._held = 0
        self._declared: set[tuple[int, bool, Layout]] = set()
        self._ids = ID_MASK, 0
        self.layouts: dict[tuple[int, bool, Layout], list[int]] = {}  # Samples, stored, raw.
        self.live: dict[int, int] = {}
        self.emptied = False  # Whether `write` left a segment with nothing live.
        self._ends: dict[int, tuple[int, int]] = {}

    def count(
        self,
        part: int,
        cleared: bool,
        layouts: Sequence[Layout],
        extents: Sequence[bytes],
        sign: int,
    ) -> None:
        if layouts and layouts.count(layouts[0]) == len(layouts):
            self._waiting.setdefault((part, cleared, layouts[0], sign), []).extend(extents)
        else:
            for layout, packed in zip(layouts, extents, strict=True):
                self._waiting.setdefault((part, cleared, layout, sign), []).append(packed)
        self._held += len(extents)
        if self._held > _HELD_ROWS:
            self.add_up()

    def drop_everything(self, db: Database) -> None:
        """Start from nothing, for a transaction that deletes all rows."""
        db.execute("DELETE FROM layouts")
        db.execute("UPDATE segments SET live = 0")

    def appended(self, segment: int, end: int, *, synced: bool) -> None:
        size, safe = self._ends.get(segment, (0, 0))
        self._ends[segment] = max(size, end), max(safe, end if synced else 0)

    def used_by(self, numbers: Sequence[int]) -> None:
        """The rows, all of one partition, that were given values in the segments appended to."""
        first, last = self._ids
        self._ids = min(first, min(numbers) & ID_MASK), max(last, max(numbers) & ID_MASK)

    def add_up(self) -> None:
        live = self.live
        for (part, cleared, layout, sign), packed in self._waiting.items():
            total = self.layouts.setdefault((part, cleared, layout), [0, 0, 0])
            total[0] += sign * len(packed)
            if not layout.fields:
                continue
            total[2] += sign * layout.raw_bytes(
                matrix := layout.unpack(joined(packed), len(packed))
            )
            heads, sizes = (
                matrix.take(layout.starts + HEAD, 1),
                matrix.take(layout.starts + SIZE, 1),
            )
            segments = heads.ravel() >> 32
            if uniform(segments):
                sums = [(int(segments[0]), int(sizes.sum()))]
            else:
                distinct, positions = np.unique(segments, return_inverse=True)
                weights = np.bincount(positions, sizes.ravel()).astype(np.int64)
                sums = list(zip(distinct.tolist(), weights.tolist(), strict=True))
            for segment, size in sums:
                live[segment] = live.get(segment, 0) + sign * size
                total[1] += sign * size
        self._waiting, self._held = {}, 0

    @property
    def freed(self) -> int:
        return -sum(change for change in self.live.values() if change < 0)

    def declare_layouts(self, db: Database) -> None:
        """Let this transaction read back the rows that it has written so far."""
        counted = {*self.layouts, *(entry[:3] for entry in self._waiting)}
        for part, cleared, layout in counted - self._declared:
            db.execute(_INSERT_LAYOUT, (0, 0, 0, part, cleared, layout.id, layout.spec))
        self._declared = counted

    def write(self, db: Database, *, keep_unused: bool) -> None:
        """Apply the sums. With `keep_unused`, layouts outlast their samples: undo rows name
        them."""
        self.add_up()
        for (part, cleared, layout), total in self.layouts.items():
            row = (part, cleared, layout.id)
            if any(total) and not db.execute(_UPDATE_LAYOUT, (*total, *row)).rowcount:
                db.execute(_INSERT_LAYOUT, (*total, *row, layout.spec))
            if total[0] <= 0 and not keep_unused:
                db.execute(f"DELETE FROM layouts WHERE {_LAYOUT} AND samples = 0", row)
        for segment, ends in self._ends.items():
            values = (self.live.get(segment, 0), *ends, *self._ids, segment)
            if not db.execute(_UPDATE_APPENDED, values).rowcount:
                raise DiskError(
                    f"segment {segment} was reclaimed while this process wrote to it, so its locks "
                    "were lost; never open or copy a store's files in a process that writes to it"
                )
        for segment, change in self.live.items():
            if change and segment not in self._ends:
                db.execute("UPDATE segments SET live = live + ? WHERE id = ?", (change, segment))
            if change < 0 and not self.emptied:
                sql = "SELECT 1 FROM segments WHERE id = ? AND live = 0"
                self.emptied = bool(db.execute(sql, (segment,)).fetchall())


_LAYOUT = "part = ? AND cleared = ? AND id = ?"
_UPDATE_LAYOUT = (
    f"UPDATE layouts SET samples = samples + ?, stored = stored + ?, raw = raw + ? WHERE {_LAYOUT}"
)
_INSERT_LAYOUT = (
    "INSERT OR IGNORE INTO layouts (samples, stored, raw, part, cleared, id, spec) VALUES "
    "(?,?,?,?,?,?,?)"
)
_UPDATE_APPENDED = """UPDATE segments SET live = live + ?, size = max(size, ?),
    synced = max(synced, ?), first = min(first, ?), last = max(last, ?), died = NULL WHERE id = ?"""
