"""Copying a catalog's contents: out to a checkpoint, and from one back into a live catalog."""

import json
import sqlite3
import uuid
from collections.abc import Mapping

import numpy as np

from tqlite.catalog import queries
from tqlite.catalog.changes import Changes
from tqlite.catalog.connection import Database
from tqlite.catalog.queries import Rows
from tqlite.catalog.tables import KEPT, LIVE
from tqlite.disk.segments import CHECKSUM_MASK, HEAD


def detached_copy(db: Database) -> Database:
    """The state that `db` sees, in a temporary database that vanishes when closed."""
    copy = sqlite3.connect("", isolation_level=None, check_same_thread=False)
    db.backup(copy)
    return copy


def make_independent(changes: Changes) -> None:
    """Turn a copy into the catalog of another store, whose segments are all synced."""
    changes.mark_synced()
    changes.db.execute("DELETE FROM segments WHERE live = 0")
    changes.db.execute("UPDATE state SET store = ?", (uuid.uuid4().hex,))


def replace_all(
    changes: Changes, source: Database, segments: Mapping[int, int], shift: int
) -> None:
    """Replace every sample, task and view by the source's.

    `segments` gives our number for each of its segments, and `shift` is added to its sample ids.
    """
    db = changes.db
    changes.ledger.drop_everything(db)
    for table in (LIVE, KEPT, "partitions", "tasks", "pending", "grants"):
        db.execute(f"DELETE FROM {table}")
    db.execute("DELETE FROM notes WHERE kind IN ('view', 'sampler')")
    changes.next_sample = max(changes.next_sample, shift + queries.state(source).next_sample)
    db.executemany("INSERT INTO partitions VALUES (?,?,?,?,?)", queries.partitions(source))
    for old in queries.segments(source):
        if old.id in segments:
            sql = "UPDATE segments SET size = ?1, synced = ?1, first = ?2, last = ?3 WHERE id = ?4"
            db.execute(sql, (old.size, old.first + shift, old.last + shift, segments[old.id]))
    for partition, table, rows in queries.all_pages(source):
        numbers = [number + shift for number in rows.numbers]
        moved = rows._replace(numbers=numbers, extents=_renumbered(rows, segments))
        changes.write(partition.id, table, Rows(), moved)
    copies = {
        "tasks VALUES (?,?,?,?)": f"SELECT id, part, name, seen + {shift:d} FROM tasks",
        "pending VALUES (?,?)": f"SELECT task, row + {shift:d} FROM pending",
        "notes VALUES (?,?,?)": "SELECT * FROM notes WHERE kind IN ('view', 'sampler')",
    }
    for target, sql in copies.items():
        db.executemany(f"INSERT INTO {target}", source.execute(sql))
    for *head, row, ids in source.execute("SELECT * FROM grants"):
        shifted = json.dumps([id + shift for id in queries.parse_json(ids)])
        db.execute("INSERT INTO grants VALUES (?,?,?,?,?,?)", (*head, row + shift, shifted))


def _renumbered(rows: Rows, segments: Mapping[int, int]) -> list[bytes]:
    packed = list(rows.extents)
    for layout, positions, original in rows.table().groups:
        matrix = original.copy()
        heads = matrix[:, layout.starts + HEAD]
        old, at = np.unique(heads >> 32, return_inverse=True)
        # Only an empty value names a segment that is gone.
        new = np.array([segments.get(number, 0) for number in old.tolist()], np.int64)
        matrix[:, layout.starts + HEAD] = (heads & CHECKSUM_MASK) | (
            new[at].reshape(heads.shape) << 32
        )
        places = range(len(packed)) if positions is None else positions.tolist()
        for place, row in zip(places, layout.repack(matrix), strict=True):
            packed[place] = row
    return packed
