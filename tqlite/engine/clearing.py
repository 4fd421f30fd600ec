"""Removing samples, live or kept. All of it works on a full disk, in smaller commits."""

import errno
import functools
import itertools
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tqlite.catalog import reads
from tqlite.catalog.changes import Changes
from tqlite.catalog.connection import Database
from tqlite.catalog.tables import KEPT, LIVE
from tqlite.disk import calls
from tqlite.engine import lookups
from tqlite.engine.engine import Handle
from tqlite.errors import DamagedError, DiskError
from tqlite.values.batch import ID_BITS, Batch, Partition
from tqlite.values.expressions import Expression

# `reads.by_keys` or `reads.by_ids`.
Find = Callable[[Database, Partition, Any, str, reads.Parts], Batch]


def remove[T](handle: Handle, removal: Callable[[Changes, reads.Parts], T]) -> T:
    """`removal` reads those parts of the rows that it removes.

    A damaged row may misstate its values, so that a segment that others use would seem dead.
    """

    def remove_and_recount(changes: Changes) -> T:
        result = removal(changes, reads.UNCHECKED)
        changes.recount()
        return result

    try:
        return handle.write(lambda changes: removal(changes, reads.EVERYTHING), freeing=True)
    except DamagedError:
        return handle.write(remove_and_recount, freeing=True)


def _remove_in_steps(handle: Handle, removal: Callable[..., int], items: Any) -> int:
    """Remove all the items at once, or halves of them if the disk is too full."""
    try:
        return remove(handle, functools.partial(removal, items))
    except DiskError as error:
        if error.errno != errno.ENOSPC or len(items) < 2:
            raise
    half = len(items) // 2
    return sum(_remove_in_steps(handle, removal, part) for part in (items[:half], items[half:]))


@calls.shielded
def clear(
    handle: Handle, name: str, find: Find, wanted: Sequence[Any], unchanged_since: int | None = None
) -> int:
    """Clear the samples that `find` gives for distinct keys or ids, and count them.

    Those that a commit after `unchanged_since` has written stay.
    """

    def change(some: Sequence[Any], changes: Changes, parts: reads.Parts) -> int:
        partition, count = reads.partition(changes.db, name), 0
        for page in itertools.batched(some, reads.PAGE):
            batch = find(changes.db, partition, page, LIVE, parts)
            if unchanged_since is not None:
                changed = changes.written_after(unchanged_since, batch.numbers)
                batch = batch.where(number not in changed for number in batch.numbers)
            changes.clear(batch)
            count += len(batch)
        return count

    return _remove_in_steps(handle, change, wanted)


@calls.shielded
def clear_by_ids(
    handle: Handle, ids: Mapping[str, Sequence[int]], unchanged_since: int | None = None
) -> int:
    """As `clear`, in several partitions."""
    return sum(
        clear(handle, name, reads.by_ids, each, unchanged_since) for name, each in ids.items()
    )


@calls.shielded
def clear_partition(handle: Handle, name: str) -> None:
    def change(changes: Changes, parts: reads.Parts) -> None:
        changes.clear_partition(reads.partition(changes.db, name), parts)

    try:
        return remove(handle, change)
    except DiskError as error:
        if error.errno != errno.ENOSPC:
            raise
    partition = handle.read(reads.partition, name)
    for batch in reads.pages(handle.read, partition, parts=reads.UNCHECKED):
        clear(handle, name, reads.by_ids, batch.ids)
    remove(handle, change)


def _kept_by_numbers(db: Database, numbers: Sequence[int], parts: reads.Parts) -> Iterator[Batch]:
    partitions = {partition.id: partition for partition in reads.partitions(db)}
    for part, run in itertools.groupby(numbers, lambda number: number >> ID_BITS):
        if part in partitions:
            yield reads.by_numbers(db, partitions[part], list(run), KEPT, parts)


def _drop_kept(numbers: Sequence[int], changes: Changes, parts: reads.Parts) -> int:
    for batch in _kept_by_numbers(changes.db, numbers, parts):
        changes.delete(KEPT, batch)
        changes.drop_if_unused(batch.partition)
    return len(numbers)


def matching_kept(
    handle: Handle, partitions: Sequence[Partition], where: Expression | None
) -> list[Sequence[int]]:
    """Their row numbers, page by page. A filter is users' code, so this is no part of a call."""
    parts = reads.UNCHECKED if where is None else reads.STAMPED

    def look() -> list[Sequence[int]]:
        return [
            array("q", matching.numbers)
            for partition in partitions
            for batch in reads.pages(handle.read, partition, reads.Scope((KEPT,)), parts)
            if (matching := lookups.matching(handle.engine.reader, batch, where))
        ]

    return lookups.despite_compaction(handle, look)


@calls.shielded
def drop_kept(
    handle: Handle, pages: list[Sequence[int]], partition: Partition | None, max_bytes: int | None
) -> None:
    """Forget those kept samples, and then the oldest beyond `max_bytes`."""
    for numbers in pages:
        _remove_in_steps(handle, _drop_kept, numbers)
    if max_bytes is not None:
        _trim_kept(handle, partition, max_bytes)


def _trim_kept(handle: Handle, partition: Partition | None, max_bytes: int) -> None:
    def oldest(db: Database) -> list[int]:
        usage = reads.usage(db, partition.id if partition else None)
        excess = sum(used.stored for used in usage if used.kept) - max_bytes
        if excess <= 0 and max_bytes:
            return []
        numbers = reads.oldest_kept(db, partition, 16 * reads.PAGE)
        if not max_bytes:
            return numbers
        batches = _kept_by_numbers(db, numbers, reads.UNCHECKED)
        sizes = [batch.sum_by_sample(lambda column: column.extents.sizes) for batch in batches]
        return numbers[: int(np.concatenate(sizes).cumsum().searchsorted(excess)) + 1]

    while numbers := handle.read(oldest):
        _remove_in_steps(handle, _drop_kept, numbers)
