"""Which samples each task has consumed, at a cost that does not grow with how many it has.

A task has consumed every sample with an id below `seen`, except those in `pending`.
"""

import json
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from tqlite.catalog import reads
from tqlite.catalog.changes import Changes
from tqlite.catalog.connection import Database, for_many
from tqlite.errors import DamagedError
from tqlite.values.batch import ID_MASK, Partition
from tqlite.values.names import FieldPath
from tqlite.values.progress import Progress
from tqlite.values.schema import Schema

_LAPSED = 2  # For a grant's `taken`: its holders gave it back, and others may have it now.


class Task(NamedTuple):
    """One that has never asked for anything has the id 0."""

    id: int
    partition: Partition
    name: str
    seen: int


class Needs(NamedTuple):
    """What a task last asked of its samples. `where` is None for a filter that is not JSON."""

    paths: list[FieldPath]
    where: Any = None


def find(db: Database, partition: Partition, name: str) -> Task:
    sql = "SELECT id, seen FROM tasks WHERE part = ? AND name = ?"
    [(id, seen)] = db.execute(sql, (partition.id, name)).fetchall() or [(0, 0)]
    return Task(id, partition, name, seen)


def of(db: Database, partition: Partition) -> list[Task]:
    sql = "SELECT id, name, seen FROM tasks WHERE part = ? ORDER BY id"
    rows = db.execute(sql, (partition.id,)).fetchall()
    return [Task(id, partition, name, seen) for id, name, seen in rows]


def by_id(db: Database, id: int) -> Task:
    sql = "SELECT p.name, t.name FROM tasks t JOIN partitions p ON p.id = part WHERE t.id = ?"
    [(partition, name)] = db.execute(sql, (id,)).fetchall()
    return find(db, reads.partition(db, partition), name)


def register(changes: Changes, task: Task, needs: Needs) -> Task:
    changes.note_unsynced()
    text = json.dumps(needs)
    if task.id:
        sql = "UPDATE tasks SET needs = :needs WHERE id = :id AND needs != :needs"
        changes.db.execute(sql, {"needs": text, "id": task.id})
        return task
    row = task.partition.id, task.name, text, "[]"
    inserted = changes.db.execute("INSERT INTO tasks VALUES (NULL, ?, ?, 0, ?, ?)", row)
    return task._replace(id=inserted.lastrowid or 0)


def _record(db: Database, id: int, column: str) -> list[Any]:
    [(text,)] = db.execute(f"SELECT {column} FROM tasks WHERE id = ?", (id,)).fetchall()
    if type(record := reads.parse_json(text)) is not list:
        raise DamagedError(f"the catalog is damaged: a task's {column} cannot be read")
    return record


def needs(db: Database, task: Task) -> Needs:
    paths, where = _record(db, task.id, "needs")
    return Needs(list(map(tuple, paths)), where)


def progress(db: Database, id: int) -> Progress:
    return Progress(*_record(db, id, "progress"))


def count_finished(changes: Changes, id: int, count: int, span: tuple[int, int]) -> None:
    """`span` is from when until when they were held."""
    after = progress(changes.db, id).after(count, *span)
    changes.db.execute("UPDATE tasks SET progress = ? WHERE id = ?", (json.dumps(after), id))


def unconsumed(
    db: Database, task: Task, schemas: Sequence[Schema] | None, limit: int, start: int = 0
) -> list[int]:
    """The first ids from `start` on, or with -1 all, that the task has yet to consume, among those
    schemas."""
    base, last = task.partition.rows

    def first_ids(rows: str, values: tuple[int, int], limit: int) -> list[int]:
        chosen = f"SELECT row FROM {rows} {reads.among(schemas)} ORDER BY row LIMIT ?"
        sql = f"SELECT group_concat(row & {ID_MASK}) FROM ({chosen})"
        [(ids,)] = db.execute(sql, (*values, limit)).fetchall()
        return json.loads(f"[{ids or ''}]")  # type: ignore[no-any-return]

    pending = "pending CROSS JOIN samples USING (row) WHERE task = ? AND row >= ?"
    ids = first_ids(pending, (task.id, base + start), limit)
    span = base + max(start, task.seen), last
    return ids + first_ids("samples WHERE row BETWEEN ? AND ?", span, max(-1, limit - len(ids)))


def consume(changes: Changes, task: Task, ids: Collection[int]) -> None:
    """Mark distinct samples that exist as consumed, by a task that is registered."""
    db, base = changes.db, task.partition.first_row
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
        f"DELETE FROM claims WHERE task IN ({tasks})",
        f"DELETE FROM failures WHERE task IN ({tasks})",
        f"UPDATE grants SET taken = 1 WHERE task IN ({tasks})",
        f"UPDATE tasks SET seen = 0, progress = '[]' WHERE id IN ({tasks})",
    ):
        changes.db.execute(sql, {"part": part, "name": name})


def grants(db: Database, task: Task, batch: str) -> dict[str, list[int]]:
    """The samples that each rank was given for one batch."""
    sql = "SELECT rank, taken, samples FROM grants WHERE task = ? AND batch = ?"
    granted = {}
    for rank, taken, text in db.execute(sql, (task.id, batch)).fetchall():
        ids = reads.parse_json(text)
        if taken != _LAPSED or len(among_unconsumed(db, task, ids)) == len(ids):
            granted[rank] = ids
    return granted


def lapse(changes: Changes, task: Task, batch: str, rank: str) -> None:
    sql = "UPDATE grants SET taken = ? WHERE task = ? AND batch = ? AND rank = ?"
    changes.db.execute(sql, (_LAPSED, task.id, batch, rank))


def reserved(db: Database, task: Task) -> set[int]:
    """Samples that wait for a rank that has yet to ask."""
    sql = "SELECT samples FROM grants WHERE task = ? AND NOT taken"
    rows = db.execute(sql, (task.id,)).fetchall()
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
