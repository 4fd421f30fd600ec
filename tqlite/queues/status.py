"""How each task stands. A claim whose holder is gone counts as the next request will find it."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple, TypedDict

from tqlite.catalog import claims, reads, tasks
from tqlite.catalog.claims import Claim, End
from tqlite.catalog.connection import Database
from tqlite.catalog.copying import Scratch
from tqlite.catalog.tasks import Task
from tqlite.engine import holders, lookups
from tqlite.engine.engine import Handle
from tqlite.errors import InvalidInputError
from tqlite.values import stamps
from tqlite.values.expressions import compile_where

_KEYS_SHOWN = 100
_STAMPS = reads.Parts(keys=False, tags=False, extents=False, stamps=True)


class TaskStatus(TypedDict):
    """What `Store.tasks` returns for each task. Counts are of samples, and times in seconds."""

    partition: str
    task: str
    waiting: int
    held: int
    finished: int
    set_aside: int
    rate: float | None
    oldest_wait: float | None
    oldest_hold: float | None
    holders: list[int]
    set_aside_keys: list[str]


class Standing(NamedTuple):
    """What becomes of a task's claims."""

    live: list[Claim]
    held: set[int]
    offered_again: set[int]
    set_aside: set[int]
    finished: list[tuple[int, int, int]]  # How many, and from when until when they were held.


def standing(db: Database, directory: str, task: Task) -> Standing:
    all_claims = claims.of_task(db, task)
    ended = {each.claim.id: each for each in holders.ended(directory, all_claims)}
    live = [claim for claim in all_claims if claim.id not in ended]
    done = [each for each in ended.values() if each.end is End.FINISHED]
    others = [each for each in ended.values() if each.end is not End.FINISHED]
    result, grants = Standing(live, set(), set(), set(), []), set()
    # Of the claims on one grant, a finished one counts, or else a live one.
    for claim, end, when in [*done, *((claim, None, stamps.now()) for claim in live), *others]:
        if claim.rank is not None and (claim.batch, claim.rank) in grants:
            continue
        grants.add((claim.batch, claim.rank))
        ids = [] if end is End.FINISHED else claims.samples(db, task, claim)
        if count := claim.size - len(ids):
            result.finished.append((count, claim.since, when))
        last_tries = claims.on_last_try(db, task, ids) if end is End.FAILED else set()
        result.set_aside.update(last_tries)
        (result.offered_again if end else result.held).update(set(ids) - last_tries)
    return result


def offered_again(db: Database, directory: str, task: Task) -> set[int]:
    """The samples that seem consumed, and whose holders are gone."""
    if holders.ended(directory, claims.of_task(db, task)):
        return standing(db, directory, task).offered_again
    return set()


def of_all(handle: Handle, partition: str | None) -> list[TaskStatus]:
    def read(db: Database) -> list[TaskStatus]:
        chosen = reads.chosen_partitions(db, partition, kept=partition is not None)
        return [_of_task(db, handle, task) for each in chosen for task in tasks.of(db, each)]

    if handle.read(reads.format_of) > 1:
        return lookups.despite_compaction(handle, lambda: handle.read(read))
    copy = handle.read(Scratch.copy_of)
    copy.change(lambda changes: None)
    return copy.run(read)


def _of_task(db: Database, handle: Handle, task: Task) -> TaskStatus:
    claimed, now = standing(db, handle.path, task), stamps.now()
    waiting = list(_waiting_since(db, handle, task, claimed.offered_again))
    set_aside = sorted(claimed.set_aside.union(claims.set_aside(db, task)))
    progress = tasks.progress(db, task.id)
    for batch in claimed.finished:
        progress = progress.after(*batch)
    held_since = [claim.since for claim in claimed.live] if claimed.held else []
    return {
        "partition": task.partition.name,
        "task": task.name,
        "waiting": len(waiting),
        "held": len(claimed.held),
        "finished": progress.finished,
        "set_aside": len(set_aside),
        "rate": progress.rate(now if waiting or claimed.held else progress.finished_at),
        "oldest_wait": _age(now, waiting),
        "oldest_hold": _age(now, held_since),
        "holders": sorted({claim.pid for claim in claimed.live}) if claimed.held else [],
        "set_aside_keys": list(reads.by_ids(db, task.partition, set_aside[:_KEYS_SHOWN]).keys),
    }


def _waiting_since(
    db: Database, handle: Handle, task: Task, offered_again: set[int]
) -> Iterator[int]:
    """For each sample that is ready for the task, when it was last written."""
    needs = tasks.needs(db, task)
    test = compile_where(needs.where)
    schemas = [used.schema for used in reads.live_usage(db, task.partition, needs.paths)]
    ids = [*offered_again, *tasks.unconsumed(db, task, schemas, -1)]
    parts = lookups.parts_for(db, task.partition, [test], _STAMPS._replace(keys=bool(test)))
    for page in itertools.batched(ids, reads.PAGE):
        batch = reads.by_ids(db, task.partition, page, parts=parts)
        try:
            batch = lookups.matching(handle.engine.reader, batch, test)
        except InvalidInputError:  # The task's own claims raise this, and get nothing.
            return
        yield from (each.written_at or each.put_at for each in batch.stamps)


def _age(now: int, moments: list[int]) -> float | None:
    oldest = min(filter(None, moments), default=None)
    return None if oldest is None else stamps.in_seconds(max(0, now - oldest))
