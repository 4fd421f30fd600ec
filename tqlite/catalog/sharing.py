"""Counting the extents that name the same bytes.

A segment's `live` counts a value once for each extent, and alone decides when the segment is dead.
What is counted here only says how much of that is saved, for compaction and for `info`.
"""

import collections
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tqlite.catalog import reads
from tqlite.catalog.connection import Database, for_many
from tqlite.catalog.tables import KEPT, LIVE
from tqlite.disk.checksums import LARGE
from tqlite.values.batch import Batch

Place = tuple[int, int]  # A segment and an offset.
Uses = collections.Counter[Place]


class Shared(NamedTuple):
    segment: int
    offset: int
    size: int


class Repeat(NamedTuple):
    """A value that a put names again, and the sample for which it was written."""

    value: Shared
    partition: str
    key: str


def is_used(db: Database) -> bool:
    return db.format > 1 and bool(db.execute("SELECT 1 FROM shared LIMIT 1").fetchall())


def places_in(batch: Batch) -> Iterator[Place]:
    """Of the values that are large enough to be shared."""
    for group in batch.groups:
        for field, _, extents in map(group.column, range(len(group.schema.fields))):
            if (large := extents.raw_sizes(field.itemsize) > LARGE).any():
                yield from extents[large].places()


def in_segments(db: Database, segments: Sequence[int]) -> list[Shared]:
    sql = "SELECT segment, offset, size FROM shared WHERE segment IN (...)"
    return [Shared(*row) for row in for_many(db, sql, (), segments)] if db.format > 1 else []


def add(db: Database, values: Iterable[Shared]) -> bool:
    """Values that no extent names yet. Returns whether any was new."""
    return db.executemany("INSERT OR IGNORE INTO shared VALUES (?, ?, ?, 0)", values).rowcount > 0


def add_repeat(db: Database, repeat: Repeat) -> None:
    """Until its first repeat a value has no row, and only its own sample can name it."""
    place = repeat.value[:2]
    if db.execute("SELECT 1 FROM shared WHERE segment = ? AND offset = ?", place).fetchall():
        return
    partition, uses = reads.partition(db, repeat.partition), 0
    for table in (LIVE, KEPT):
        batch = reads.by_keys(db, partition, [repeat.key], table, reads.UNCHECKED)
        uses += list(places_in(batch)).count(place)
    db.execute("INSERT INTO shared VALUES (?, ?, ?, ?)", (*repeat.value, uses))


def count(db: Database, changes: Uses) -> None:
    """Most places are not shared, and have no row to change."""
    sql = "SELECT DISTINCT segment FROM shared WHERE segment IN (...)"
    numbers = list({segment for segment, _ in changes})
    segments = {number for (number,) in for_many(db, sql, (), numbers)}
    rows = [(by, *place) for place, by in changes.items() if by and place[0] in segments]
    db.executemany("UPDATE shared SET uses = uses + ? WHERE segment = ? AND offset = ?", rows)
    sql = (
        "UPDATE segments SET saved = (SELECT sum(shared.size * max(0, uses - 1)) FROM shared"
        " WHERE segment = segments.id) WHERE id IN (...)"
    )
    for_many(db, sql, (), list(segments))


def matches(db: Database, uses: Uses) -> bool:
    """Whether the catalog has these counts, and the savings that follow from them."""
    saved = collections.Counter[int]()
    rows = db.execute("SELECT * FROM shared").fetchall() if db.format > 1 else []
    for segment, offset, size, stored_uses in rows:
        if stored_uses != uses[segment, offset]:
            return False
        saved[segment] += size * max(0, stored_uses - 1)
    return all(segment.saved == saved[segment.id] for segment in reads.segments(db))


def reset(db: Database) -> None:
    db.execute("UPDATE shared SET uses = 0")
    db.execute("UPDATE segments SET saved = 0")
