"""Changing the catalog: the steps of one write transaction."""

import itertools
import json
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from tqlite.catalog import reads, shapes, sharing
from tqlite.catalog.connection import Database, for_many
from tqlite.catalog.ledger import Ledger
from tqlite.catalog.tables import KEPT, LIVE, MAX_PARTITION, OF_TASKS
from tqlite.errors import AlreadyExistsError, InvalidInputError, KeyNotFoundError, brief, listed
from tqlite.values import stamps, tags
from tqlite.values.batch import ID_MASK, Batch, Partition
from tqlite.values.schema import NO_FIELDS, Seen, merger
from tqlite.values.seals import SCHEMA_BITS
from tqlite.values.stamps import Stamps

_OF_PARTITION = "task IN (SELECT id FROM tasks WHERE part = ?)"
_SAVE_FOR_UNDO = (
    "INSERT OR IGNORE INTO undo SELECT * FROM samples WHERE version < ? AND row IN (...)"
)
_INSERT = (
    "INSERT OR ROLLBACK INTO {} (part, version, attempt, put_at, written_at, cleared_at,"
    " row, key, tag, layout, extents, seal, tag_seal)"
    " SELECT ?, ?, {}, column1, column2, column3, column4, column5,"
    f" column6 + (column4 & {SCHEMA_BITS}), column7 FROM (VALUES ...)"
)
_UPSERT = _INSERT + (
    " WHERE 1 ON CONFLICT (row) DO UPDATE SET version = excluded.version, tag = excluded.tag,"
    " layout = excluded.layout, extents = excluded.extents, seal = excluded.seal,"
    " tag_seal = excluded.tag_seal, attempt = excluded.attempt, written_at = excluded.put_at"
)
_CLEARED_COPY = (
    "INSERT INTO {} SELECT row, part, key, version, layout, tag, extents, seal, tag_seal,"
    " attempt, put_at, written_at, ? FROM {}"
)
_OF_ROWS = " WHERE row IN (...)"


class Terms(NamedTuple):
    """How a put is laid over the samples that have its keys, where that is not the usual way."""

    ids: Sequence[int] | None = None  # The keys must still be these very samples.
    # The tags that the put's were made from. Names that they have lost go; after None, all do.
    tags_read: Sequence[str | None] | None = None
    replacing_refused: str | None = None  # No stored field is replaced, and this is the advice.
    counts_replaced: bool = False  # In `Changes.replaced`. A changed tag is then replaced too.
    only_existing: bool = False  # The keys that have no sample are left out.
    kept: bool = False  # They are added as kept samples, beside any live ones with their keys.
    stamps: Sequence[Stamps] = ()  # Those that they had in another store.
    repeats: Sequence[sharing.Repeat] = ()  # The values that were not written again.


USUAL = Terms()


def stale(partition: str, ids: Sequence[int]) -> KeyNotFoundError:
    return KeyNotFoundError(
        f"samples with indexes {listed(ids)} were not found in partition {brief(partition)}: "
        "they were cleared, so this meta is stale"
    )


class Changes:
    def __init__(self, db: Database, *, durable: bool) -> None:
        self.db, self.durable = db, durable
        self.state = reads.state(db)
        self.version, self.now = self.state.version + 1, stamps.now()
        self.next_sample = self.state.next_sample
        self.next_segment = self.state.next_segment
        self.unsynced_since = self.state.unsynced_since
        self.ledger = self._new_ledger()
        self.replaced = 0

    def _new_ledger(self) -> Ledger:
        return Ledger(self.version, counts_sharing=sharing.is_used(self.db))

    def finish(self) -> None:
        self.ledger.write(self.db, self.unsynced_since)
        self.db.execute(
            "UPDATE state SET version = ?, next_sample = ?, next_segment = ?, unsynced_since = ?",
            (self.version, self.next_sample, self.next_segment, self.unsynced_since),
        )

    def note_unsynced(self) -> None:
        if not self.durable and self.unsynced_since is None:
            self.unsynced_since = self.version

    def partition_for(self, name: str, *, is_listed: bool) -> Partition:
        """The partition as it must be to take a put."""
        partition = reads.partition(self.db, name)
        if not partition.id:
            sql = "INSERT INTO partitions VALUES (NULL, ?, 0, 0, 0, ?)"
            partition = Partition(self.db.execute(sql, (name, shapes.SPARE)).lastrowid or 0, name)
            if partition.id > MAX_PARTITION:
                raise InvalidInputError(f"a store holds at most {MAX_PARTITION} partitions")
        if is_listed and not partition.listed:
            self.db.execute("UPDATE partitions SET listed = 1 WHERE id = ?", (partition.id,))
            return partition._replace(listed=1)
        return partition

    def put(self, batch: Batch, seen: Seen, terms: Terms = USUAL) -> Batch:
        """Lay a batch whose values are in segments over the samples that exist, and return those
        samples as they now are. `seen` is what the put has seen of their shapes."""
        self.note_unsynced()
        partition = self.partition_for(batch.partition.name, is_listed=not terms.kept)
        self.ledger.declare_schemas(self.db)
        partition = shapes.add(self.db, partition, seen)
        old = Batch(partition) if terms.kept else reads.by_keys(self.db, partition, batch.keys)
        self.replaced += _check_terms(old, batch, terms)
        if terms.only_existing:
            batch = batch.where(map(set(old.keys).__contains__, batch.keys))
            if not batch:
                return batch
        if terms.repeats:
            self.ledger.repeat(self.db, terms.repeats)
        first = partition.first_row + self.next_sample
        batch.partition, batch.numbers = partition, range(first, first + len(batch) - len(old))
        self.next_sample += len(batch.numbers)
        batch.stamps = terms.stamps
        new = _merged(old, batch, terms) if old else batch
        if old and not self.durable:  # What a power cut would return the rows to.
            for_many(self.db, _SAVE_FOR_UNDO, (self.unsynced_since,), old.numbers)
        self.write(KEPT if terms.kept else LIVE, old, new)
        return new

    def write(self, table: str, old: Batch, new: Batch) -> None:
        """Write `new`, of which `old` holds the rows that exist already. Rows that bring no
        stamps get those of this commit."""
        schema_ids = [schema.id for schema in new.schemas]
        blobs = map(bytearray, new.packed_rows)  # sqlite3 binds these faster than bytes.
        starts = list(new.seal_starts())
        seals = new.extent_seals(starts), new.tag_seals(starts)
        columns = [new.numbers, new.keys, new.tag_texts, schema_ids, blobs, *seals]
        shared = [new.partition.id, self.version]
        if new.stamps:
            columns += zip(*new.stamps, strict=True)
            stamped_by = "column8, column9, column10, column11"
        else:
            shared += self.state.attempt, self.now, 0, self._cleared_at(table)
            stamped_by = "?, ?, ?, ?"
        values = list(itertools.chain.from_iterable(zip(*columns, strict=True)))
        sql, width = (_UPSERT if old else _INSERT).format(table, stamped_by), len(columns)
        for_many(self.db, sql, shared, values, f"(?{',?' * (width - 1)})", width)
        self._count(table, old, new)

    def _cleared_at(self, table: str) -> int:
        return self.now if table == KEPT else 0

    def _count(self, table: str, old: Batch, new: Batch) -> None:
        if old and old.packed == new.packed and old.schemas == new.schemas:
            return  # Only tags changed.
        if old:
            self.ledger.count(table, old, -1)
        self.ledger.count(table, new, +1)
        self.ledger.used_by(new.numbers)

    def move(self, table: str, old: Batch, extents: Sequence[bytes]) -> None:
        """Point rows at the same values in another place. They keep their version, and their seals
        change only by as much as the move changes them, so that damage is still found."""
        new, starts = old.with_extents(old.schemas, extents), list(old.seal_starts())
        differences = map(operator.sub, new.extent_seals(starts), old.extent_seals(starts))
        sql = f"UPDATE {table} SET extents = ?, seal = seal + ? WHERE row = ?"
        self.db.executemany(sql, zip(extents, differences, old.numbers, strict=True))
        self._count(table, old, new)

    def clear(self, batch: Batch, *, keep: bool = False) -> None:
        part = batch.partition.id
        if keep or self.state.keep_cleared:
            sql = _CLEARED_COPY.format(KEPT, LIVE) + _OF_ROWS
            for_many(self.db, sql, (self.now,), batch.numbers)
            self.ledger.count(KEPT, batch, +1)
        self.delete(LIVE, batch)
        sql = "UPDATE partitions SET removed = removed + ? WHERE id = ?"
        self.db.execute(sql, (len(batch), part))
        if self.db.execute("SELECT 1 FROM tasks WHERE part = ? LIMIT 1", (part,)).fetchall():
            for table in ("pending", "grants", "failures"):
                sql = f"DELETE FROM {table} WHERE {_OF_PARTITION} AND row IN (...)"
                for_many(self.db, sql, (part,), batch.numbers)

    def keep_all(self) -> None:
        """Copy the live rows to the kept ones. The totals must then be counted anew."""
        self.db.execute(_CLEARED_COPY.format(KEPT, LIVE), (self.now,))

    def written_after(self, version: int, numbers: Sequence[int]) -> set[int]:
        sql = "SELECT row FROM samples WHERE version > ? AND row IN (...)"
        return {row for (row,) in for_many(self.db, sql, (version,), numbers)}

    def delete(self, table: str, batch: Batch) -> None:
        self.note_unsynced()
        for_many(self.db, f"DELETE FROM {table} WHERE row IN (...)", (), batch.numbers)
        self.ledger.count(table, batch, -1)

    def recount(self) -> None:
        """Make the totals anew from the rows."""
        self.ledger.declare_schemas(self.db)
        self.ledger = self._new_ledger()
        self.ledger.emptied = True
        self.db.execute("UPDATE layouts SET samples = 0, stored = 0, raw = 0")
        self.db.execute("UPDATE segments SET live = 0")
        sharing.reset(self.db)
        for table, batch in reads.all_pages(reads.within(self.db), parts=reads.UNCHECKED):
            self.ledger.count(table, batch, +1)
        if self.unsynced_since is None:  # Or an undo row may need one that is counted nowhere.
            self.db.execute("DELETE FROM layouts")
            self.ledger.declare_schemas(self.db)

    def clear_partition(
        self, partition: Partition, parts: reads.Parts, *, keep: bool = False
    ) -> int:
        """Forget a partition and its tasks, and count its samples, of which it reads `parts`."""
        self.note_unsynced()
        count = 0
        for batch in reads.pages(reads.within(self.db), partition, parts=parts):
            self.clear(batch, keep=keep)
            count += len(batch)
        for sql in (
            *(f"DELETE FROM {table} WHERE {_OF_PARTITION}" for table in OF_TASKS),
            "DELETE FROM tasks WHERE part = ?",
            "UPDATE partitions SET listed = 0, removed = 0 WHERE id = ?",
        ):
            self.db.execute(sql, (partition.id,))
        self.drop_if_unused(partition)
        return count

    def drop_if_unused(self, partition: Partition) -> None:
        sql = (
            "DELETE FROM partitions WHERE id = ? AND NOT listed"
            f" AND NOT EXISTS (SELECT 1 FROM {KEPT} WHERE part = partitions.id)"
        )
        if self.db.execute(sql, (partition.id,)).rowcount:
            self.db.execute("DELETE FROM shapes WHERE part = ?", (partition.id,))

    def drop_fields(self, name: str, fields: frozenset[str]) -> None:
        for page in reads.pages(reads.within(self.db), reads.partition(self.db, name)):
            old = page.where(schema.names & fields for schema in page.schemas)
            mergers = [merger(schema, NO_FIELDS, fields) for schema in old.schemas]
            rows = [join(row, b"") for (_, join), row in zip(mergers, old.packed_rows, strict=True)]
            if old:
                self.write(LIVE, old, old.with_extents([schema for schema, _ in mergers], rows))

    def new_segment(self) -> int:
        number = self.next_segment
        self.next_segment += 1
        sql = "INSERT INTO segments VALUES (?, 0, 0, 0, ?, 0, NULL, 0)"
        self.db.execute(sql, (number, ID_MASK))
        return number

    def forget_segments(self, numbers: Sequence[int]) -> None:
        for_many(self.db, "DELETE FROM segments WHERE id IN (...)", (), numbers)
        for_many(self.db, "DELETE FROM shared WHERE segment IN (...)", (), numbers)

    def mark_dead(self, numbers: Sequence[int], now: float) -> None:
        for_many(self.db, "UPDATE segments SET died = ? WHERE id IN (...)", (now,), numbers)

    def mark_synced(self) -> None:
        self.db.execute("UPDATE segments SET synced = size WHERE synced < size AND live > 0")
        self.db.execute("DELETE FROM undo")
        self.db.execute("DELETE FROM layouts WHERE samples = 0")
        self.unsynced_since = None

    def roll_back_unsynced(self) -> None:
        """Undo every put since the last sync. Samples that were cleared since stay cleared."""
        unsynced = reads.Scope(commits=(self.unsynced_since or self.version, self.version))
        for table, batch in reads.all_pages(reads.within(self.db), unsynced, reads.UNCHECKED):
            self.delete(table, batch)
            sql = _CLEARED_COPY.format(table, "undo") + _OF_ROWS
            for_many(self.db, sql, (self._cleared_at(table),), batch.numbers)
            earlier = reads.by_numbers(
                self.db, batch.partition, batch.numbers, table, reads.UNCHECKED
            )
            self.ledger.count(table, earlier, +1)
        self.mark_synced()

    def configure(self, compression: str, keep_cleared: bool) -> None:
        sql = "UPDATE state SET compression = ?, keep_cleared = ?"
        self.db.execute(sql, (compression, keep_cleared))
        self.state = self.state._replace(compression=compression, keep_cleared=keep_cleared)

    def set_attempt(self, attempt: int) -> None:
        self.db.execute("UPDATE state SET attempt = ?", (attempt,))
        self.state = self.state._replace(attempt=attempt)

    def delete_notes(self, kind: str) -> None:
        self.db.execute("DELETE FROM notes WHERE kind = ?", (kind,))

    def set_note(self, kind: str, name: str, body: Any) -> None:
        """Store a JSON record, or with None delete it."""
        self.note_unsynced()
        if body is None:
            self.db.execute("DELETE FROM notes WHERE kind = ? AND name = ?", (kind, name))
        else:
            self.db.execute("REPLACE INTO notes VALUES (?, ?, ?)", (kind, name, json.dumps(body)))


def _check_terms(old: Batch, new: Batch, terms: Terms) -> int:
    """Returns how many samples lose something, if that is to be counted."""
    name = old.partition.name
    if terms.ids is not None and old.ids != list(terms.ids):
        raise stale(name, sorted(set(terms.ids) - set(old.ids)))
    if not old or not (terms.replacing_refused or terms.counts_replaced):
        return 0
    new_rows, count = dict(zip(new.keys, zip(new.schemas, new.tags, strict=True), strict=True)), 0
    for key, schema, tag in zip(old.keys, old.schemas, old.tags, strict=True):
        new_schema, new_tag = new_rows[key]
        what, lost = "fields", sorted(schema.names & new_schema.names)
        if terms.counts_replaced and not lost:
            shared = sorted(tag.keys() & new_tag.keys())
            what, lost = (
                "other values of the tags",
                [n for n in shared if repr(tag[n]) != repr(new_tag[n])],
            )
        if lost and terms.replacing_refused:
            raise AlreadyExistsError(
                f"key {brief(key)} of partition {brief(name)} has {what} {listed(lost)} already; "
                f"{terms.replacing_refused}"
            )
        count += bool(lost)
    return count


def _merged(old: Batch, new: Batch, terms: Terms) -> Batch:
    """Lay a put over the samples that exist. `new.numbers` holds the numbers for the others."""
    fresh_numbers, numbers, retagged = iter(new.numbers), [], []
    merged_tags, texts = list(new.tags), list(new.tag_texts)
    schemas, rows = list(new.schemas), list(new.packed_rows)
    stored = zip(old.numbers, old.tag_texts, old.tags, old.schemas, old.packed_rows, strict=True)
    existing = dict(zip(old.keys, stored, strict=True))
    for at, key in enumerate(new.keys):
        if key not in existing:
            numbers.append(next(fresh_numbers))
            continue
        new_tag = merged_tags[at]
        number, texts[at], merged_tags[at], old_schema, old_row = existing[key]
        numbers.append(number)
        tag_read = tags.EMPTY if terms.tags_read is None else terms.tags_read[at]
        if new_tag or tag_read != tags.EMPTY:
            merged_tags[at] = tags.merged(merged_tags[at], new_tag, tag_read)
            retagged.append(at)
        schemas[at], join = merger(old_schema, schemas[at])
        rows[at] = join(old_row, rows[at])
    for at, text in zip(retagged, tags.encode([merged_tags[at] for at in retagged]), strict=True):
        texts[at] = text
    return Batch(new.partition, len(new), numbers, new.keys, texts, schemas, rows, tags=merged_tags)
