"""Changing the catalog: the steps of one write transaction."""

import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tqlite.catalog import batches, queries
from tqlite.catalog.connection import Database
from tqlite.catalog.ledger import Ledger
from tqlite.catalog.queries import Partition, Rows
from tqlite.catalog.tables import ID_MASK, KEPT, LIVE, MAX_PARTITION, rows_of
from tqlite.errors import AlreadyExistsError, InvalidInputError, KeyNotFoundError, brief, listed
from tqlite.values import shapes, tags
from tqlite.values.layouts import NO_FIELDS, Layout, merger
from tqlite.values.tags import Tag


@dataclass
class Staged:
    """A put whose values are in segments, and whose rows are ready to be committed."""

    partition: str
    keys: list[str]
    tags: list[Tag]
    tag_texts: list[str]
    layouts: list[Layout]
    extents: list[bytes]
    shapes: shapes.Seen
    ids: Sequence[int] | None = None  # If given, the keys must still be these very samples.
    cleared: bool = False  # Add them as cleared samples, beside any live ones with these keys.
    # The tags that these were made from: names that they have lost are removed. None removes all.
    tags_read: Sequence[str | None] | None = None
    replacing_refused: str | None = None  # If given, no stored field is replaced, and this is why.


class Stored(NamedTuple):
    """The samples as a put left them."""

    rows: Rows
    tags: list[Tag]


OF_PARTITION = "task IN (SELECT id FROM tasks WHERE part = ?1)"
_INSERT = "INSERT OR ROLLBACK INTO {} (part, version, row, key, tag, layout, extents) VALUES ..."
_UPSERT = _INSERT + (
    " ON CONFLICT (row) DO UPDATE SET version = excluded.version, tag = excluded.tag,"
    " layout = excluded.layout, extents = excluded.extents"
)


def stale(partition: str, ids: Sequence[int]) -> KeyNotFoundError:
    return KeyNotFoundError(
        f"samples with indexes {listed(ids)} were not found in partition {brief(partition)}: "
        "they were cleared, so this meta is stale"
    )


class Changes:
    def __init__(self, db: Database, *, durable: bool) -> None:
        self.db, self.durable = db, durable
        self.state = queries.state(db)
        self.version = self.state.version + 1
        self.next_sample, self.next_segment = self.state.next_sample, self.state.next_segment
        self.unsynced_since = self.state.unsynced_since
        self.ledger = Ledger()

    def finish(self) -> None:
        self.ledger.write(self.db, keep_unused=self.unsynced_since is not None)
        self.db.execute(
            "UPDATE state SET version = ?, next_sample = ?, next_segment = ?, unsynced_since = ?",
            (self.version, self.next_sample, self.next_segment, self.unsynced_since),
        )

    def note_unsynced(self) -> None:
        if not self.durable and self.unsynced_since is None:
            self.unsynced_since = self.version

    def partition(self, name: str, *, listed: bool = True) -> Partition:
        found = queries.partition(self.db, name)
        if found is None:
            sql = "INSERT INTO partitions VALUES (NULL, ?, ?, 0, '[]')"
            found = Partition(
                self.db.execute(sql, (name, listed)).lastrowid or 0, name, listed, 0, "[]"
            )
            if found.id > MAX_PARTITION:
                raise InvalidInputError(f"a store holds at most {MAX_PARTITION} partitions")
        elif listed and not found.listed:
            self.db.execute("UPDATE partitions SET listed = 1 WHERE id = ?", (found.id,))
        return found

    def put_all(self, puts: Sequence[Staged]) -> list[Stored]:
        """As one `put` after another, but neighbours on other keys of a partition share
        statements."""
        stored: list[Stored] = []
        while len(stored) < len(puts):
            run = _combinable(puts, len(stored))
            if len(run) == 1:
                stored.append(self.put(run[0]))
                continue
            rows, merged = self.put(_combined(run))
            bounds = itertools.accumulate((len(one.keys) for one in run), initial=0)
            for a, b in itertools.pairwise(bounds):
                stored.append(Stored(Rows(*[column[a:b] for column in rows]), merged[a:b]))  # type: ignore[arg-type]
        return stored

    def put(self, staged: Staged) -> Stored:
        self.note_unsynced()
        partition = self.partition(staged.partition, listed=not staged.cleared)
        if (
            staged.shapes
            and (seen := shapes.updated(partition.shapes, staged.shapes)) != partition.shapes
        ):
            self.db.execute("UPDATE partitions SET shapes = ? WHERE id = ?", (seen, partition.id))
        self.ledger.declare_layouts(self.db)
        old = Rows() if staged.cleared else queries.by_keys(self.db, partition.id, staged.keys)
        if staged.ids is not None and old.ids != list(staged.ids):
            raise stale(staged.partition, sorted(set(staged.ids) - set(old.ids)))
        if staged.replacing_refused and old.keys:
            _check_nothing_replaced(old, staged)
        first = rows_of(partition.id)[0] + self.next_sample
        fresh = range(first, first + len(staged.keys) - len(old.keys))
        self.next_sample += len(fresh)
        rows = Rows(fresh, staged.keys, staged.tag_texts, staged.layouts, staged.extents)
        stored = _merged(old, rows, staged) if old.keys else Stored(rows, staged.tags)
        if old.keys and not self.durable:  # What a power cut would return the rows to.
            sql = (
                "INSERT OR IGNORE INTO undo SELECT * FROM samples WHERE version < ?1 AND row IN "
                "(...)"
            )
            batches.run(self.db, sql, (self.unsynced_since,), old.numbers)
        self.write(partition.id, KEPT if staged.cleared else LIVE, old, stored.rows)
        return stored

    def write(self, part: int, table: str, old: Rows, new: Rows) -> None:
        """Write `new`, of which `old` holds the rows that exist already."""
        ids = [layout.id for layout in new.layouts]
        blobs = map(bytearray, new.extents)  # sqlite3 binds these faster than bytes.
        values = list(
            itertools.chain.from_iterable(
                zip(new.numbers, new.keys, new.tags, ids, blobs, strict=True)
            )
        )
        sql = (_UPSERT if old.keys else _INSERT).format(table)
        batches.run(self.db, sql, (part, self.version), values, "(?1,?2,?,?,?,?,?)")
        self._count(part, table, old, new)

    def _count(self, part: int, table: str, old: Rows, new: Rows) -> None:
        if old.keys and [*old.extents, *old.layouts] == [*new.extents, *new.layouts]:
            return  # Only tags changed.
        self.ledger.count(part, table == KEPT, old.layouts, old.extents, -1)
        self.ledger.count(part, table == KEPT, new.layouts, new.extents, +1)
        self.ledger.used_by(new.numbers)

    def move(self, part: int, table: str, old: Rows, extents: Sequence[bytes]) -> None:
        """Point rows at the same values in another place. They keep their version."""
        sql = f"UPDATE {table} SET extents = ? WHERE row = ?"
        self.db.executemany(sql, zip(extents, old.numbers, strict=True))
        self._count(part, table, old, old._replace(extents=extents))

    def clear(self, part: int, rows: Rows) -> None:
        if self.state.keep_cleared:
            sql = "INSERT INTO cleared SELECT * FROM samples WHERE row IN (...)"
            batches.run(self.db, sql, (), rows.numbers)
            self.ledger.count(part, True, rows.layouts, rows.extents, +1)
        self.delete(part, LIVE, rows)
        sql = "UPDATE partitions SET removed = removed + ? WHERE id = ?"
        self.db.execute(sql, (len(rows.keys), part))
        if self.db.execute("SELECT 1 FROM tasks WHERE part = ? LIMIT 1", (part,)).fetchall():
            for table in ("pending", "grants"):
                sql = f"DELETE FROM {table} WHERE {OF_PARTITION} AND row IN (...)"
                batches.run(self.db, sql, (part,), rows.numbers)

    def delete(self, part: int, table: str, rows: Rows) -> None:
        self.note_unsynced()
        batches.run(self.db, f"DELETE FROM {table} WHERE row IN (...)", (), rows.numbers)
        self.ledger.count(part, table == KEPT, rows.layouts, rows.extents, -1)

    def clear_first(self, part: int, limit: int) -> bool:
        """Clear a partition's first samples, and say whether more may be left."""
        while (
            limit > 0
            and (rows := queries.page(self.db, part, LIVE, limit=min(limit, queries.PAGE))).keys
        ):
            self.clear(part, rows)
            limit -= len(rows.keys)
        return limit <= 0

    def unlist(self, part: int) -> None:
        """Forget an emptied partition and its tasks."""
        self.note_unsynced()
        for table in ("pending", "grants"):
            self.db.execute(f"DELETE FROM {table} WHERE {OF_PARTITION}", (part,))
        self.db.execute("DELETE FROM tasks WHERE part = ?", (part,))
        self.db.execute("UPDATE partitions SET listed = 0, removed = 0 WHERE id = ?", (part,))
        self.drop_if_unused(part)

    def drop_if_unused(self, part: int) -> None:
        self.db.execute(
            "DELETE FROM partitions WHERE id = ?1 AND NOT listed"
            " AND NOT EXISTS (SELECT 1 FROM cleared WHERE part = ?1)",
            (part,),
        )

    def drop_fields(self, part: int, names: frozenset[str]) -> None:
        for rows in queries.pages(self.db, part, LIVE):
            old = rows.take(
                [at for at, own in enumerate(rows.layouts) if own.names.intersection(names)]
            )
            if old.keys:
                plans = [merger(layout, NO_FIELDS, names) for layout in old.layouts]
                extents = [
                    build(row, b"") for (_, build), row in zip(plans, old.extents, strict=True)
                ]
                self.write(
                    part, LIVE, old, old._replace(layouts=[p[0] for p in plans], extents=extents)
                )

    def new_segment(self) -> int:
        number, self.next_segment = self.next_segment, self.next_segment + 1
        self.db.execute("INSERT INTO segments VALUES (?, 0, 0, 0, ?, 0, NULL)", (number, ID_MASK))
        return number

    def forget_segments(self, numbers: Sequence[int]) -> None:
        batches.run(self.db, "DELETE FROM segments WHERE id IN (...)", (), numbers)

    def mark_dead(self, numbers: Sequence[int], now: float) -> None:
        batches.run(self.db, "UPDATE segments SET died = ?1 WHERE id IN (...)", (now,), numbers)

    def mark_synced(self) -> None:
        self.db.execute("UPDATE segments SET synced = size WHERE synced < size AND live > 0")
        self.db.execute("DELETE FROM undo")
        self.db.execute("DELETE FROM layouts WHERE samples = 0")
        self.unsynced_since = None

    def roll_back_unsynced(self) -> None:
        """Undo every put since the last sync. Samples that were cleared since stay cleared."""
        for partition in queries.partitions(self.db):
            for table in (LIVE, KEPT):
                for page in queries.pages(self.db, partition.id, table):
                    sql = f"SELECT row FROM {table} WHERE row BETWEEN ? AND ? AND version >= ?"
                    span = (page.numbers[0], page.numbers[-1], self.unsynced_since)
                    numbers = [row for (row,) in self.db.execute(sql, span).fetchall()]
                    self.delete(
                        partition.id,
                        table,
                        queries.by_numbers(self.db, partition.id, numbers, table),
                    )
                    earlier = batches.run(
                        self.db, "SELECT * FROM undo WHERE row IN (...)", (), numbers
                    )
                    self.db.executemany(f"INSERT INTO {table} VALUES (?,?,?,?,?,?,?)", earlier)
                    layouts = queries.resolve(self.db, partition.id, [row[4] for row in earlier])
                    extents = [row[6] for row in earlier]
                    self.ledger.count(partition.id, table == KEPT, layouts, extents, +1)

    def configure(self, compression: str, keep_cleared: bool) -> None:
        sql = "UPDATE state SET compression = ?, keep_cleared = ?"
        self.db.execute(sql, (compression, keep_cleared))
        self.state = self.state._replace(compression=compression, keep_cleared=keep_cleared)

    def set_note(self, kind: str, name: str, body: Any) -> None:
        """Store a JSON record, or with None delete it."""
        self.note_unsynced()
        if body is None:
            self.db.execute("DELETE FROM notes WHERE kind = ? AND name = ?", (kind, name))
        else:
            self.db.execute("REPLACE INTO notes VALUES (?, ?, ?)", (kind, name, json.dumps(body)))


def _check_nothing_replaced(old: Rows, staged: Staged) -> None:
    new = dict(zip(staged.keys, staged.layouts, strict=True))
    for key, layout in zip(old.keys, old.layouts, strict=True):
        if shared := sorted(layout.names & new[key].names):
            raise AlreadyExistsError(
                f"key {brief(key)} of partition {brief(staged.partition)} has fields "
                f"{listed(shared)} already; {staged.replacing_refused}"
            )


def _combinable(puts: Sequence[Staged], start: int) -> Sequence[Staged]:
    keys: set[str] = set()
    for stop in range(start, len(puts)):
        put = puts[stop]
        plain = put.ids is None and not put.cleared and not put.replacing_refused
        if not plain or put.partition != puts[start].partition or not keys.isdisjoint(put.keys):
            return puts[start : max(stop, start + 1)]
        keys.update(put.keys if stop + 1 < len(puts) else ())
    return puts[start:]


def _combined(puts: Sequence[Staged]) -> Staged:
    whole = Staged(puts[0].partition, [], [], [], [], [], {})
    for put in puts:
        whole.keys += put.keys
        whole.tags += put.tags
        whole.tag_texts += put.tag_texts
        whole.layouts += put.layouts
        whole.extents += put.extents
        shapes.add(whole.shapes, put.shapes)
    return whole


def _merged(old: Rows, new: Rows, staged: Staged) -> Stored:
    """Lay a put over the samples that exist. `new.numbers` holds the numbers for the others."""
    new_tags = staged.tags
    fresh, numbers = iter(new.numbers), []
    merged_tags, texts = list(new_tags), list(new.tags)
    layouts, extents = list(new.layouts), list(new.extents)
    existing = zip(
        old.numbers, old.tags, tags.decode(old.tags), old.layouts, old.extents, strict=True
    )
    found = dict(zip(old.keys, existing, strict=True))
    changed = []
    for at, key in enumerate(new.keys):
        if key not in found:
            numbers.append(next(fresh))
            continue
        number, texts[at], merged_tags[at], layout, packed = found[key]
        numbers.append(number)
        read = tags.EMPTY if staged.tags_read is None else staged.tags_read[at]
        if new_tags[at] or read != tags.EMPTY:
            merged_tags[at] = tags.merged(merged_tags[at], new_tags[at], read)
            changed.append(at)
        layouts[at], build = merger(layout, layouts[at])
        extents[at] = build(packed, extents[at])
    if changed:
        for at, text in zip(changed, tags.encode([merged_tags[at] for at in changed]), strict=True):
            texts[at] = text
    return Stored(Rows(numbers, new.keys, texts, layouts, extents), merged_tags)
