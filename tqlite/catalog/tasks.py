"""Which samples each task has consumed, at a cost that does not grow with how many it has.

A task has consumed every sample with an id below `seen`, except those in `pending`.
"""

import json
from collections.abc import Collection, Sequence
from typing import NamedTuple

from tqlite.catalog import reads
from tqlite.catalog.changes import Changes
from tqlite.catalog.connection import Database, for_many
from tqlite.values.batch import ID_MASK, Partition
from tqlite.values.schema import Schema


class Task(NamedTuple):
    id: int
    partition: Partition
    seen: int


def find(db: Database, partition: Partition, name: str) -> Task:
    sql = "SELECT id, seen FROM tasks WHERE part = ? AND name = ?"
    [(id, seen)] = db.execute(sql, (partition.id, name)).fetchall() or [(0, 0)]
    return Task(id, partition, seen)


def unconsumed(db: Database, task: Task, schemas: Sequence[Schema] | None, limit: int) -> list[int]:
    """The first ids, or with -1 all, that the task has yet to consume, among those schemas."""
    base, last = task.partition.rows
    first_rows = f"{reads.among(schemas)} ORDER BY row LIMIT ?"
    sql = f"SELECT row FROM pending CROSS JOIN samples USING (row) WHERE task = ? {first_rows}"
    rows = db.execute(sql, (task.id, limit)).fetchall()
    sql = f"SELECT row FROM samples WHERE row BETWEEN ? AND ? {first_rows}"
    rows += db.execute(sql, (base + task.seen, last, max(-1, limit - len(rows)))).fetchall()
    return [row & ID_MASK for (row,) in rows]


def consume(changes: Changes, partition: Partition, name: str, ids: Collection[int]) -> Task:
    """Mark samples that exist as consumed."""
    db, base = changes.db, partition.first_row
    changes.note_unsynced()
    task = find(db, partition, name)
    if not task.id:
        inserted = db.execute("INSERT INTO tasks VALUES (NULL, ?, ?, 0)", (partition.id, name))
        task = task._replace(id=inserted.lastrowid or 0)
    done = [base + id for id in ids if id < task.seen]
    if len(done) < len(ids):
        span = (base + task.seen, base + max(ids))
        sql = "SELECT count(*) FROM samples WHERE row BETWEEN ? AND ?"
        [(count,)] = db.execute(sql, span).fetchall()
        if count > len(ids) - len(done):  # Some were passed over.
            sql = "INSERT INTO pending SELECT ?, row FROM samples WHERE row BETWEEN ? AND ?"
            db.execute(sql, (task.id, *span))
            done = [base + id for id in ids]
        db.execute("UPDATE tasks SET seen = ? WHERE id = ?", (max(ids) + 1, task.id))
    for_many(db, "DELETE FROM pending WHERE task = ? AND row IN (...)", (task.id,), done)
    return task


def among_unconsumed(db: Database, task: Task, ids: Collection[int]) -> list[int]:
    base = task.partition.first_row
    sql = "SELECT row FROM pending WHERE task = ? AND row IN (...)"
    pending = for_many(db, sql, (task.id,), [base + id for id in ids if id < task.seen])
    return [row & ID_MASK for (row,) in pending] + [id for id in ids if id >= task.seen]


def give_back(changes: Changes, task: Task, ids: Collection[int]) -> None:
    """Undo `consume`, for the samples that still exist."""
    changes.note_unsynced()
    rows = [task.partition.first_row + id for id in ids if id < task.seen]
    sql = "INSERT OR IGNORE INTO pending SELECT ?, row FROM samples WHERE row IN (...)"
    for_many(changes.db, sql, (task.id,), rows)


def reset(changes: Changes, part: int, name: str | None) -> None:
    """Grants stay, so that each rank is given its own batches again, but they reserve nothing."""
    changes.note_unsynced()
    tasks = "SELECT id FROM tasks WHERE part = :part AND (:name IS NULL OR name = :name)"
    for sql in (
        f"DELETE FROM pending WHERE task IN ({tasks})",
        f"UPDATE grants SET taken = 1 WHERE task IN ({tasks})",
        f"UPDATE tasks SET seen = 0 WHERE id IN ({tasks})",
    ):
        changes.db.execute(sql, {"part": part, "name": name})


def grants(db: Database, task: Task, batch: str) -> dict[str, list[int]]:
    """The samples that each rank was given for one batch."""
    sql = "SELECT rank, samples FROM grants WHERE task = ? AND batch = ?"
    return {
        rank: reads.parse_json(ids) for rank, ids in db.execute(sql, (task.id, batch)).fetchall()
    }


def reserved(db: Database, task: Task) -> set[int]:
    """Samples that were set aside for a rank that has yet to ask."""
    rows = db.execute(
        "SELECT samples FROM grants WHERE task = ? AND NOT taken", (task.id,)
    ).fetchall()
    return {id for (ids,) in rows for id in reads.parse_json(ids)}


def revoke(changes: Changes, task: Task, batch: str, rank: str) -> None:
    changes.db.execute(
        "DELETE FROM grants WHERE task = ? AND batch = ? AND rank = ?", (task.id, batch, rank)
    )


def grant(
    changes: Changes, task: Task, batch: str, rank: str, ids: list[int], *, taken: bool
) -> None:
    row = (task.id, batch, rank, taken, task.partition.first_row + ids[0], json.dumps(ids))
    changes.db.execute("REPLACE INTO grants VALUES (?, ?, ?, ?, ?, ?)", row)
