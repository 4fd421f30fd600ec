"""Attempts: each start of a job by `tqlite run`, which finds the queue empty unless it is kept."""

import contextlib
import logging
import os
import time
from collections.abc import Iterator

from tqlite.catalog import reads
from tqlite.catalog.changes import Changes
from tqlite.catalog.tables import SAMPLER_STATE
from tqlite.disk import calls
from tqlite.disk.locks import MARKER, AttemptLock
from tqlite.engine import clearing
from tqlite.engine.engine import Handle
from tqlite.errors import AlreadyExistsError, WriterConflictError

log = logging.getLogger("tqlite")

_FIRST_SAMPLE = "attempts", "first_sample"  # A note, of the first id that was given out in one.
_TIME_TO_DIE = 3.0  # Seconds. The processes of a job that was killed do not all end at once.


@contextlib.contextmanager
def running(handle: Handle, *, keep_queue: bool) -> Iterator[None]:
    """Start the next attempt, or with `keep_queue` join one that lives."""
    with contextlib.closing(AttemptLock(handle.path)) as lock:
        _start(handle, lock, keep_queue)
        yield


@calls.shielded
def _start(handle: Handle, lock: AttemptLock, keep_queue: bool) -> None:
    locks, deadline = handle.writer().locks, time.monotonic() + _TIME_TO_DIE

    def start_unless_alive() -> bool:
        is_alive = locks.attempt_alive()
        if not is_alive:
            _begin(handle, keep_queue)
        elif not keep_queue:
            return False
        lock.take()
        return True

    while not locks.tasks.run(start_unless_alive):
        if time.monotonic() > deadline:
            raise WriterConflictError(
                f"an earlier job still runs on {handle.path!r}; stop its processes, which "
                f"`fuser {os.path.join(handle.path, MARKER)}` lists, or run beside them with "
                "--keep-queue (keep_queue=True in Python)"
            )
        calls.check()
        time.sleep(0.05)


def _begin(handle: Handle, keep_queue: bool) -> None:
    def change(changes: Changes, parts: reads.Parts) -> tuple[int, int]:
        if reads.note(changes.db, *_FIRST_SAMPLE) is None:
            changes.set_note(*_FIRST_SAMPLE, changes.next_sample)
        left = 0 if keep_queue else _empty_queue(handle.path, changes, parts)
        changes.set_attempt(changes.state.attempt + 1)
        return changes.state.attempt, left

    attempt, left = clearing.remove(handle, change)
    if left:
        log.warning(
            "tqlite: attempt %d starts with an empty queue; the %d samples that were left in it "
            "are kept, and --cleared shows them",
            attempt,
            left,
        )


def _empty_queue(path: str, changes: Changes, parts: reads.Parts) -> int:
    if count := reads.count_before(changes.db, reads.note(changes.db, *_FIRST_SAMPLE)):
        raise AlreadyExistsError(
            f"{path} holds {count:,} samples from before its first `tqlite run`; to run with "
            "them, pass --keep-queue (keep_queue=True in Python), or --fresh to move it aside"
        )
    partitions = [each for each in reads.partitions(changes.db) if each.listed]
    changes.delete_notes(SAMPLER_STATE)
    return sum(changes.clear_partition(each, parts, keep=True) for each in partitions)
