"""Replacing a live catalog's state by a checkpoint's, in one transaction.

The store's kept samples stay. Each state of a sample is there once: one that the checkpoint has too
gives way to that, and one that has changed since gets a new id, beside the one that comes back.
"""

import collections
import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence

from tqlite.catalog import reads, shapes, sharing, tasks
from tqlite.catalog.changes import Changes
from tqlite.catalog.connection import Database, for_many
from tqlite.catalog.tables import KEPT, LIVE, OF_TASKS, SAMPLER_STATE
from tqlite.values.batch import ID_MASK, Batch, Partition

_NOTES = ("view", SAMPLER_STATE)
_STAMPED_UNCHECKED = reads.Parts(stamps=True, checked=False)


def restore(
    source: Database, changes: Changes, segments: Mapping[int, int], shift: int, *, exact: bool
) -> None:
    """`segments` gives our number for each of the source's, and `shift` is added to its sample ids.
    An `exact` copy keeps nothing of ours."""
    db = changes.db
    changes.next_sample = max(changes.next_sample, shift + reads.state(source).next_sample)
    _empty(source, changes, exact=exact)
    _add_segments(source, changes, segments, shift)
    for theirs in reads.partitions(source):
        ours = _partition_for(source, changes, theirs)
        offset = ours.first_row - theirs.first_row + shift
        for table in (LIVE, KEPT):
            scope = reads.Scope((table,))
            for batch in reads.pages(reads.within(source), theirs, scope, reads.STAMPED):
                moved = batch.edited(lambda column: column.extents.renumber(segments))
                moved.partition, moved.numbers = ours, [each + offset for each in batch.numbers]
                _renumber_kept(changes, ours, moved.numbers)
                changes.write(table, Batch(ours), moved)
        for task in tasks.of(source, theirs):
            _copy_task(source, db, task.id, ours.id, shift, offset)
    for kind in _NOTES:
        changes.delete_notes(kind)
        for name, body in reads.notes(source, kind).items():
            changes.set_note(kind, name, body)


def _empty(source: Database, changes: Changes, *, exact: bool) -> None:
    """No row is read unless it is to be kept, so that a checkpoint can replace a damaged state."""
    db = changes.db
    if changes.state.keep_cleared and not exact:
        changes.keep_all()
    for table in (LIVE, "tasks", *OF_TASKS, *([KEPT] if exact else [])):
        db.execute(f"DELETE FROM {table}")
    _drop_kept_duplicates(source, db)
    db.execute("UPDATE partitions SET listed = 0, removed = 0")
    for partition in reads.partitions(db):
        changes.drop_if_unused(partition)
    changes.recount()


def _states(batch: Batch) -> Iterator[bytes]:
    """For each sample, a digest of all but where it lies and when it was cleared."""
    contents = batch.edited(lambda column: column.extents.forget_places()).packed_rows
    rows = zip(batch.keys, batch.tag_texts, batch.schemas, batch.stamps, contents, strict=True)
    for key, tag, schema, stamps, content in rows:
        facts = repr((key, tag, schema.id, stamps.put_at, stamps.written_at))
        yield hashlib.blake2b(facts.encode() + content, digest_size=16).digest()


def _drop_kept_duplicates(source: Database, db: Database) -> None:
    for theirs in reads.partitions(source):
        ours = reads.partition(db, theirs.name)
        if not reads.oldest_kept(db, ours, 1):
            continue
        keys, states = set[str](), collections.Counter[bytes]()
        everything = reads.Scope((LIVE, KEPT))
        for batch in reads.pages(reads.within(source), theirs, everything, reads.STAMPED):
            keys.update(batch.keys)
            states.update(_states(batch))
        for page in reads.pages(reads.within(db), ours, reads.Scope((KEPT,)), _STAMPED_UNCHECKED):
            batch, duplicates = page.where(map(keys.__contains__, page.keys)), []
            for number, state in zip(batch.numbers, _states(batch), strict=True):
                if states[state] > 0:
                    states[state] -= 1
                    duplicates.append(number)
            for_many(db, f"DELETE FROM {KEPT} WHERE row IN (...)", (), duplicates)


def _renumber_kept(changes: Changes, partition: Partition, needed: Sequence[int]) -> None:
    db = changes.db
    rows = for_many(db, f"SELECT row FROM {KEPT} WHERE row IN (...)", (), needed)
    if old := sorted(row for (row,) in rows):
        first = partition.first_row + changes.next_sample
        changes.next_sample += len(old)
        db.executemany(f"UPDATE {KEPT} SET row = ? WHERE row = ?", enumerate(old, first))
        sql = "UPDATE segments SET last = ? WHERE first <= ? AND last >= ?"
        db.execute(sql, (changes.next_sample - 1, old[-1] & ID_MASK, old[0] & ID_MASK))


def _add_segments(
    source: Database, changes: Changes, segments: Mapping[int, int], shift: int
) -> None:
    for old in reads.segments(source):
        if old.id in segments:
            sql = "UPDATE segments SET size = ?, synced = ?, first = ?, last = ? WHERE id = ?"
            ids = old.first + shift, old.last + shift
            changes.db.execute(sql, (old.size, old.size, *ids, segments[old.id]))
    shared = sharing.in_segments(source, list(segments))
    changes.ledger.share(
        changes.db, [each._replace(segment=segments[each.segment]) for each in shared]
    )


def _partition_for(source: Database, changes: Changes, theirs: Partition) -> Partition:
    """Ours of that name. A new one gets their id, if that is free."""
    db = changes.db
    sql = "INSERT OR IGNORE INTO partitions VALUES (?, ?, 0, 0, 0, ?)"
    db.execute(sql, (theirs.id, theirs.name, shapes.SPARE))
    ours = changes.partition_for(theirs.name, is_listed=bool(theirs.listed))
    db.execute("UPDATE partitions SET removed = ? WHERE id = ?", (theirs.removed, ours.id))
    changes.ledger.declare_schemas(db)
    return shapes.add(db, ours, shapes.all_seen(source, theirs))


def _copy_task(source: Database, db: Database, id: int, part: int, shift: int, offset: int) -> None:
    """`shift` is added to sample ids, and `offset` to row numbers."""

    def copy(table: str, columns: list[str], condition: str = "task = ?") -> None:
        rows = source.execute(f"SELECT {', '.join(columns)} FROM {table} WHERE {condition}", (id,))
        db.executemany(f"INSERT INTO {table} VALUES (?{',?' * (len(columns) - 1)})", rows)

    copy("tasks", ["id", f"{part:d}", "name", f"seen + {shift:d}", "needs", "progress"], "id = ?")
    copy("pending", ["task", f"row + {offset:d}"])
    copy("failures", ["task", f"row + {offset:d}", "tries"])
    for *head, row, ids in source.execute("SELECT * FROM grants WHERE task = ?", (id,)).fetchall():
        shifted = json.dumps([each + shift for each in reads.parse_json(ids)])
        db.execute("INSERT INTO grants VALUES (?,?,?,?,?,?)", (*head, row + offset, shifted))
