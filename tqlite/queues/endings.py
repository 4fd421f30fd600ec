"""Ending claims, and saying so where that is news."""

import logging
from collections.abc import Iterable

from tqlite.catalog import claims, reads, tasks
from tqlite.catalog.changes import Changes
from tqlite.catalog.claims import End, Ended, GivenBack
from tqlite.disk import calls
from tqlite.engine import holders
from tqlite.engine.engine import Handle
from tqlite.errors import KeyNotFoundError, brief, listed

log = logging.getLogger("tqlite")


@calls.shielded
def end_own(handle: Handle, ids: Iterable[int], end: End) -> None:
    for given in handle.write(lambda changes: claims.end(changes, ids, end), freeing=True):
        _report_set_aside(handle, given)


def end_others(handle: Handle, ended: list[Ended]) -> None:
    for given in handle.write(lambda changes: claims.end_all(changes, ended)):
        if given.offered:
            message = (
                "tqlite: process %d left %d samples of task %r unfinished; offering them again"
            )
            log.warning(message, given.pid, len(given.offered), given.task.name)
        _report_set_aside(handle, given)


def _report_set_aside(handle: Handle, given: GivenBack) -> None:
    if given.set_aside:
        task = given.task
        log.error(
            "tqlite: task %r has failed %d times on %d samples of partition %r, so they are set "
            "aside: %s. `tqlite status` counts them, and Store.retry offers them again",
            task.name,
            claims.TRIES,
            len(given.set_aside),
            task.partition.name,
            listed(handle.read(reads.by_ids, task.partition, given.set_aside).keys),
        )


@calls.shielded
def retry(handle: Handle, partition: str, name: str) -> int:
    def change(changes: Changes) -> int:
        task = tasks.find(changes.db, reads.partition(changes.db, partition), name)
        if not task.id:
            raise KeyNotFoundError(f"partition {brief(partition)} has no task {brief(name)}")
        claims.end_all(changes, holders.ended(handle.path, claims.of_task(changes.db, task)))
        return claims.retry(changes, task)

    return handle.write(change)
