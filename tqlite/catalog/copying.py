"""Copying a catalog's contents: out to a checkpoint, and from one back into a live catalog."""

import json
import math
import uuid
import weakref
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from tqlite.catalog import reads, shapes
from tqlite.catalog.changes import Changes
from tqlite.catalog.connection import Database, in_sqlite, passing_through, temporary_database
from tqlite.catalog.tables import KEPT, LIVE
from tqlite.values.batch import Batch

T = TypeVar("T")

_SCRATCH = "$TMPDIR"


class Scratch:
    """A temporary database, which vanishes when it is collected."""

    def __init__(self) -> None:
        self._db = in_sqlite(_SCRATCH, temporary_database)
        weakref.finalize(self, in_sqlite, _SCRATCH, self._db.close).atexit = False

    @classmethod
    def copy_of(cls, db: Database) -> "Scratch":
        """The state that `db` sees."""
        copy = cls()
        copy._db.format = db.format
        db.expect_reads(walked=math.inf)
        with passing_through(db):
            copy.run(db.backup)
        return copy

    def run(self, work: Callable[..., T], *args: Any) -> T:
        """Returns `work(db, *args)`."""
        return in_sqlite(_SCRATCH, work, self._db, *args)


def make_independent(changes: Changes) -> None:
    """Turn a copy into the catalog of another store, whose segments are all synced."""
    changes.mark_synced()
    changes.db.execute("DELETE FROM segments WHERE live = 0")
    changes.db.execute("UPDATE state SET store = ?", (uuid.uuid4().hex,))


def replace_all(
    source: Database, changes: Changes, segments: Mapping[int, int], shift: int
) -> None:
    """Replace every sample, task and view by the source's.

    `segments` gives our number for each of its segments, and `shift` is added to its sample ids.
    """
    db = changes.db
    changes.ledger.drop_everything(db)
    for table in (LIVE, KEPT, "partitions", "shapes", "tasks", "pending", "grants"):
        db.execute(f"DELETE FROM {table}")
    db.execute("DELETE FROM notes WHERE kind IN ('view', 'sampler')")
    changes.next_sample = max(changes.next_sample, shift + reads.state(source).next_sample)
    for partition in reads.partitions(source):
        db.execute("INSERT INTO partitions VALUES (?,?,?,?,?,?)", (*partition, shapes.SPARE))
        shapes.write(db, partition, shapes.all_seen(source, partition))
    for old in reads.segments(source):
        if old.id in segments:
            sql = "UPDATE segments SET size = ?, synced = ?, first = ?, last = ? WHERE id = ?"
            ids = old.first + shift, old.last + shift
            db.execute(sql, (old.size, old.size, *ids, segments[old.id]))
    for table, batch in reads.all_pages(reads.within(source), parts=reads.STAMPED):
        moved = batch.edited(lambda column: column.extents.renumber(segments))
        moved.numbers = [number + shift for number in batch.numbers]
        changes.write(table, Batch(batch.partition), moved)
    copies = {
        "tasks VALUES (?,?,?,?)": f"SELECT id, part, name, seen + {shift:d} FROM tasks",
        "pending VALUES (?,?)": f"SELECT task, row + {shift:d} FROM pending",
        "notes VALUES (?,?,?)": "SELECT * FROM notes WHERE kind IN ('view', 'sampler')",
    }
    for target, sql in copies.items():
        db.executemany(f"INSERT INTO {target}", source.execute(sql))
    for *head, row, ids in source.execute("SELECT * FROM grants"):
        shifted = json.dumps([id + shift for id in reads.parse_json(ids)])
        db.execute("INSERT INTO grants VALUES (?,?,?,?,?,?)", (*head, row + shift, shifted))
