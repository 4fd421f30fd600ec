"""The batches that processes hold, and the samples whose holders have failed.

A sample counts as consumed from the moment it is claimed. Finishing a claim only deletes its row,
and giving it back makes its samples pending again.
"""

import enum
import json
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tqlite.catalog import reads, tasks
from tqlite.catalog.changes import Changes
from tqlite.catalog.connection import Database, for_many
from tqlite.catalog.tasks import Task
from tqlite.values.batch import ID_MASK

TRIES = 3  # A sample that was in this many failed claims is set aside.


class End(enum.Enum):
    FINISHED = enum.auto()
    INTERRUPTED = enum.auto()  # It is given back, and nothing is held against its samples.
    FAILED = enum.auto()


class Claim(NamedTuple):
    id: int  # Random, so that its holder knows it before the commit.
    task: int
    holder: int
    pid: int
    since: int
    until_next: int  # Whether it is of `get_meta`, and so is finished by a clean exit too.
    batch: str | None  # With `rank`, the grant that it was made for, which others may hold too.
    rank: str | None
    size: int


class Ended(NamedTuple):
    claim: Claim
    end: End
    when: int


_SELECT = f"SELECT {', '.join(Claim._fields)} FROM claims"
_OF_GRANT = "task = :task AND batch = :batch AND rank = :rank"


def add(changes: Changes, claim: Claim, ids: Sequence[int]) -> None:
    changes.db.execute("INSERT INTO claims VALUES (?,?,?,?,?,?,?,?,?,?)", (*claim, json.dumps(ids)))


def of_task(db: Database, task: Task) -> list[Claim]:
    return _where(db, "task = ?", task.id)


def every(db: Database) -> list[Claim]:
    return _where(db, "1")


def find(db: Database, id: int) -> Claim | None:
    return next(iter(_where(db, "id = ?", id)), None)


def _where(db: Database, condition: str, *values: int) -> list[Claim]:
    if db.format == 1:
        return []
    return [Claim(*row) for row in db.execute(f"{_SELECT} WHERE {condition}", values).fetchall()]


def of_grant(db: Database, task: Task, batch: str, rank: str) -> list[int]:
    """The samples that any process holds for that batch of that rank."""
    sql = f"SELECT samples FROM claims WHERE {_OF_GRANT} LIMIT 1"
    rows = db.execute(sql, {"task": task.id, "batch": batch, "rank": rank}).fetchall()
    return reads.parse_json(rows[0][0]) if rows else []


def samples(db: Database, task: Task, claim: Claim) -> list[int]:
    """The ids of those that have not been cleared."""
    [(ids,)] = db.execute("SELECT samples FROM claims WHERE id = ?", (claim.id,)).fetchall()
    rows = [task.partition.first_row + id for id in reads.parse_json(ids)]
    sql = "SELECT row FROM samples WHERE row IN (...)"
    return [row & ID_MASK for (row,) in for_many(db, sql, (), rows)]


def _finish(changes: Changes, claim: Claim, when: int) -> None:
    changes.note_unsynced()
    sql = "DELETE FROM claims WHERE id = :id"
    if claim.rank is not None:
        sql += f" OR {_OF_GRANT}"
    if changes.db.execute(sql, claim._asdict()).rowcount:
        tasks.count_finished(changes, claim.task, claim.size, (claim.since, when))


class GivenBack(NamedTuple):
    task: Task
    pid: int
    offered: list[int]
    set_aside: list[int]


def _give_back(changes: Changes, claim: Claim, *, failed: bool) -> GivenBack | None:
    """None if it is gone, or if another process of its rank holds the same samples."""
    db = changes.db
    if not find(db, claim.id):
        return None
    changes.note_unsynced()
    task = tasks.by_id(db, claim.task)
    ids = samples(db, task, claim)
    db.execute("DELETE FROM claims WHERE id = ?", (claim.id,))
    if claim.batch is not None and claim.rank is not None:
        if of_grant(db, task, claim.batch, claim.rank):
            return None
        tasks.lapse(changes, task, claim.batch, claim.rank)
    set_aside = on_last_try(db, task, ids) if failed else set()
    if failed:
        sql = (
            "INSERT INTO failures SELECT ?, column1, 1 FROM (VALUES ...) WHERE 1"
            " ON CONFLICT (task, row) DO UPDATE SET tries = tries + 1"
        )
        for_many(db, sql, (task.id,), [task.partition.first_row + id for id in ids])
    offered = [id for id in ids if id not in set_aside]
    tasks.give_back(changes, task, offered)
    if cleared := claim.size - len(ids):
        tasks.count_finished(changes, task.id, cleared, (claim.since, changes.now))
    return GivenBack(task, claim.pid, offered, sorted(set_aside))


def on_last_try(db: Database, task: Task, ids: Iterable[int]) -> set[int]:
    sql = "SELECT row FROM failures WHERE task = ? AND tries >= ? AND row IN (...)"
    rows = [task.partition.first_row + id for id in ids]
    return {row & ID_MASK for (row,) in for_many(db, sql, (task.id, TRIES - 1), rows)}


def set_aside(db: Database, task: Task) -> list[int]:
    sql = "SELECT row FROM failures WHERE task = ? AND tries >= ? ORDER BY row"
    return [row & ID_MASK for (row,) in db.execute(sql, (task.id, TRIES)).fetchall()]


def retry(changes: Changes, task: Task) -> int:
    """Offer again what was set aside, and count it."""
    ids = set_aside(changes.db, task)
    tasks.give_back(changes, task, ids)
    changes.db.execute("DELETE FROM failures WHERE task = ? AND tries >= ?", (task.id, TRIES))
    return len(ids)


def end_all(changes: Changes, ended: Iterable[Ended]) -> list[GivenBack]:
    """Finishing comes first, since it holds for all the claims on one grant."""
    given_back = []
    for claim, end, when in sorted(ended, key=lambda each: each.end is not End.FINISHED):
        if end is End.FINISHED:
            _finish(changes, claim, when)
        elif given := _give_back(changes, claim, failed=end is End.FAILED):
            given_back.append(given)
    return given_back


def end(changes: Changes, ids: Iterable[int], how: End) -> list[GivenBack]:
    """A claim may be gone with its partition, or by a reset or a checkpoint."""
    held = (find(changes.db, id) for id in ids)
    return end_all(changes, [Ended(claim, how, changes.now) for claim in held if claim])
