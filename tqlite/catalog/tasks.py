"""Which samples each task has consumed, at a cost that does not grow with how many it has.

A task has consumed every sample with an id below `seen`, except those in `pending`.
"""

import json
from collections.abc import Collection, Sequence
from typing import NamedTuple

from tqlite.catalog import batches, queries
from tqlite.catalog.changes import Changes
from tqlite.catalog.connection import Database
from tqlite.catalog.tables import ID_MASK, rows_of


class Task(NamedTuple):
    id: int
    part: int
    seen: int


def find(db: Database, part: int, name: str) -> Task:
    sql = "SELECT id, part, seen FROM tasks WHERE part = ? AND name = ?"
    found = db.execute(sql, (part, name)).fetchall()
    return Task(*found[0]) if found else Task(0, part, 0)


def unconsumed(db: Database, task: Task, layouts: Sequence[int] | None, limit: int) -> list[int]:
    """The first ids, or with -1 all, that the task has yet to consume, among those layouts."""
    base, last = rows_of(task.part)
    among = queries.among(layouts)
    sql = (
        f"SELECT row FROM pending CROSS JOIN samples USING (row) WHERE task = ? {among} ORDER BY "
        "row LIMIT ?"
    )
    found = db.execute(sql, (task.id, limit)).fetchall()
    sql = f"SELECT row FROM samples WHERE row BETWEEN ? AND ? {among} ORDER BY row LIMIT ?"
    found += db.execute(sql, (base + task.seen, last, max(-1, limit - len(found)))).fetchall()
    return [row & ID_MASK for (row,) in found]


def ids_and_layouts(db: Database, part: int) -> list[tuple[int, int]]:
    sql = f"SELECT row & {ID_MASK}, layout FROM samples WHERE row BETWEEN ? AND ? ORDER BY row"
    return db.execute(sql, rows_of(part)).fetchall()


def consume(changes: Changes, part: int, name: str, ids: Collection[int]) -> Task:
    """Mark samples that exist as consumed."""
    db, (base, _) = changes.db, rows_of(part)
    changes.note_unsynced()
    task = find(db, part, name)
    if not task.id:
        task = task._replace(
            id=db.execute("INSERT INTO tasks VALUES (NULL, ?, ?, 0)", (part, name)).lastrowid or 0
        )
    done = [base + id for id in ids if id < task.seen]
    if len(done) < len(ids):
        span = (base + task.seen, base + max(ids))
        [(count,)] = db.execute(
            "SELECT count(*) FROM samples WHERE row BETWEEN ? AND ?", span
        ).fetchall()
        if count > len(ids) - len(done):  # Some were passed over.
            sql = "INSERT INTO pending SELECT ?, row FROM samples WHERE row BETWEEN ? AND ?"
            db.execute(sql, (task.id, *span))
            done = [base + id for id in ids]
        db.execute("UPDATE tasks SET seen = ? WHERE id = ?", (max(ids) + 1, task.id))
    batches.run(db, "DELETE FROM pending WHERE task = ?1 AND row IN (...)", (task.id,), done)
    return task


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
        rank: queries.parse_json(ids) for rank, ids in db.execute(sql, (task.id, batch)).fetchall()
    }


def reserved(db: Database, task: Task) -> set[int]:
    """Samples that were set aside for a rank that has yet to ask."""
    found = db.execute("SELECT samples FROM grants WHERE task = ? AND NOT taken", (task.id,))
    return {id for (ids,) in found.fetchall() for id in queries.parse_json(ids)}


def revoke(changes: Changes, task: Task, batch: str, rank: str) -> None:
    changes.db.execute(
        "DELETE FROM grants WHERE task = ? AND batch = ? AND rank = ?", (task.id, batch, rank)
    )


def grant(
    changes: Changes, task: Task, batch: str, rank: str, ids: list[int], *, taken: bool
) -> None:
    row = (task.id, batch, rank, taken, rows_of(task.part)[0] + ids[0], json.dumps(ids))
    changes.db.execute("REPLACE INTO grants VALUES (?, ?, ?, ?, ?, ?)", row)
