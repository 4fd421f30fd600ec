"""Reading the catalog. Each function takes the connection, inside a transaction.

Samples come as a `Batch`, by key, by number or page by page.
"""

import json
import math
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tqlite.catalog import joined
from tqlite.catalog.connection import Database, for_many
from tqlite.catalog.joined import DamagedRow, Parts as Parts, Select
from tqlite.catalog.tables import KEPT, LIVE
from tqlite.disk import threads
from tqlite.errors import DamagedError, KeyNotFoundError, brief, listed
from tqlite.values.batch import ID_MASK, Batch, Partition, in_order_asked
from tqlite.values.names import FieldPath
from tqlite.values.schema import Schema, parse_schema

PAGE = 4096
LARGE_PAGE = 1 << 14


Read = Callable[..., Any]  # `read(query, *args)` returns `query(db, *args)`.


class State(NamedTuple):
    version: int  # Counts commits.
    next_sample: int
    next_segment: int
    unsynced_since: int | None  # The first commit that a power cut could damage.
    compression: str  # JSON.
    keep_cleared: int
    store: str
    attempt: int = 0  # Counts the times that `tqlite run` has started a job.


class Usage(NamedTuple):
    """The samples of one schema in one partition."""

    part: int
    kept: int
    samples: int
    stored: int
    raw: int
    schema: Schema


class SegmentUsage(NamedTuple):
    id: int
    size: int
    synced: int
    live: int
    first: int  # No sample id outside first..last has a value here.
    last: int
    died: float | None
    saved: int = 0  # How much of `live` counts a shared value more than once.

    @property
    def occupied(self) -> int:
        return self.live - self.saved


class SegmentTotals(NamedTuple):
    segments: int
    size: int
    occupied: int
    saved: int


EVERYTHING = Parts()
STAMPED = Parts(stamps=True)
UNCHECKED = Parts(checked=False)
EXTENTS = Parts(numbers=False, keys=False, tags=False)


class Scope(NamedTuple):
    """Which of a partition's samples to walk."""

    tables: tuple[str, ...] = (LIVE,)
    ids: tuple[int, int] = (0, ID_MASK)
    commits: tuple[int, int] | None = None  # Only those that these commits wrote last.
    schemas: Sequence[Schema] | None = None


def tables_for(*, kept: bool) -> tuple[str, ...]:
    return (LIVE, KEPT) if kept else (LIVE,)


def within(db: Database) -> Read:
    """For a walk that stays inside one transaction."""
    return lambda query, *args: query(db, *args)


# Samples.


def _fetch(
    db: Database,
    partition: Partition,
    table: str,
    parts: Parts,
    select: Select,
    asked: Sequence[str] = (),
) -> Batch:
    batch = joined.fetch(db, partition, parts, select, asked)
    if table == KEPT:
        batch.kept = frozenset(batch.numbers)
    return batch


def by_keys(
    db: Database,
    partition: Partition,
    keys: Sequence[str],
    table: str = LIVE,
    parts: Parts = EVERYTHING,
) -> Batch:
    """The samples that exist, in the order asked."""
    db.expect_reads(looked_up=len(keys))
    match = "part = p.id AND key = v.column1"
    if not joined.is_sealed(db, parts):  # The row itself must agree with the index.
        match = (
            f"row IN (SELECT row FROM {table} WHERE {match}) AND +part = p.id AND +key = column1"
        )
    # A CROSS JOIN keeps the order of the values.
    source = f" FROM (SELECT ? AS id) p CROSS JOIN (VALUES ...) v CROSS JOIN {table} ON {match}"

    def select(columns: str) -> list[Any]:
        return for_many(db, columns + source, (partition.id,), keys)

    return _fetch(db, partition, table, parts, select, keys)


def any_by_keys(db: Database, name: str, keys: Sequence[str]) -> Batch:
    """As `by_keys`, in the partition of that name."""
    return by_keys(db, partition(db, name), keys)


def all_by_keys(db: Database, name: str, keys: Sequence[str], parts: Parts = EVERYTHING) -> Batch:
    """As `by_keys`, in the partition of that name, and an error if any key is missing."""
    named = partition(db, name)
    if not named.id:
        raise KeyNotFoundError(
            f"keys {listed(keys)} were not found: there is no partition {brief(name)}"
        )
    batch = by_keys(db, named, keys, LIVE, parts)
    if len(batch) < len(keys):
        raise by_keys(db, named, keys).lacks(keys)
    return batch


def as_asked(
    db: Database,
    partition: Partition,
    keys: Sequence[str],
    tables: Sequence[str],
    parts: Parts = EVERYTHING,
) -> Batch:
    """Each key as often as it is asked. One that was cleared and used again gives each sample."""
    distinct, numbered = list(dict.fromkeys(keys)), parts._replace(numbers=True)
    batch = merged([by_keys(db, partition, distinct, table, numbered) for table in tables])
    return batch if batch.keys == keys else batch.take(in_order_asked(keys, batch.keys))


def _among_numbers(db: Database, numbers: Sequence[int], table: str) -> Select:
    if len(numbers) > 1 and list(numbers) == list(range(numbers[0], numbers[0] + len(numbers))):
        db.expect_reads(walked=len(numbers))  # Walking is twice as fast as looking each up.
        run = f" FROM {table} WHERE row BETWEEN ? AND ?"
        return lambda columns: _in_runs(db, columns + run, numbers[0], numbers[-1])
    db.expect_reads(looked_up=len(numbers))
    source = f" FROM (VALUES ...) CROSS JOIN {table} ON row = column1"
    return lambda columns: for_many(db, columns + source, (), numbers)


def _in_runs(db: Database, sql: str, first: int, last: int) -> list[Any]:
    try:
        return db.execute(sql, (first, last)).fetchall()
    except sqlite3.DataError:  # A joined value would be over SQLite's limit of a gigabyte.
        if first == last:
            raise
    middle = (first + last) // 2
    return _in_runs(db, sql, first, middle) + _in_runs(db, sql, middle + 1, last)


def by_numbers(
    db: Database,
    partition: Partition,
    numbers: Sequence[int],
    table: str = LIVE,
    parts: Parts = EVERYTHING,
) -> Batch:
    """The samples that exist, in the order asked."""
    return _fetch(db, partition, table, parts, _among_numbers(db, numbers, table))


def by_ids(
    db: Database,
    partition: Partition,
    ids: Sequence[int],
    table: str = LIVE,
    parts: Parts = EVERYTHING,
) -> Batch:
    first = partition.first_row
    numbers = [first | id for id in ids if 0 <= id <= ID_MASK]
    return by_numbers(db, partition, numbers, table, parts)


def ids_as_asked(
    db: Database, partition: Partition, ids: Sequence[int], tables: Sequence[str], parts: Parts
) -> Batch:
    """As `as_asked`, by id."""
    distinct = list(dict.fromkeys(ids))
    batch = merged([by_ids(db, partition, distinct, table, parts) for table in tables])
    return batch.take(in_order_asked(ids, batch.ids))


def are_unchanged(db: Database, batch: Batch, since: int) -> bool:
    """Whether its samples are all live, and no later commit has put to them."""
    sums = _among_numbers(db, batch.numbers, LIVE)(f"SELECT total(version <= {since:d})")
    return sum(count for (count,) in sums) == len(batch)


def damaged(db: Database, batch: Batch, table: str) -> list[DamagedRow]:
    """Those of its rows that do not match their seals now."""
    return list(joined.damaged_rows(db, batch.partition, _among_numbers(db, batch.numbers, table)))


def merged(batches: Sequence[Batch]) -> Batch:
    """Live and kept samples together, in first-put order."""
    filled = [batch for batch in batches if batch]
    if len(filled) < 2:
        return (filled or batches)[0]
    whole = Batch.concatenated(filled)
    return whole.take(sorted(range(len(whole)), key=whole.numbers.__getitem__))


def among(schemas: Sequence[Schema] | None) -> str:
    if schemas is None:
        return ""
    return f"AND layout IN ({','.join(f'{schema.id:d}' for schema in schemas)})"


def pages(
    read: Read,
    partition: Partition,
    scope: Scope = Scope(),  # noqa: B008 (a tuple)
    parts: Parts = EVERYTHING,
    size: int = PAGE,
) -> Iterator[Batch]:
    """The one walk through a partition: in first-put order, with a call of `read` for each page."""
    first, last = (partition.first_row | id for id in scope.ids)
    gapless = False
    while first <= last:
        span = (first, min(last, first + size - 1) if gapless else last)
        batch, end = read(_page, partition, scope, parts, span, size)
        # After a page without gaps, the next one's end need not be searched for.
        gapless = len(batch) == end - first + 1
        if batch:
            yield batch
        first = end + 1


def hasty_pages(
    db: Database, partition: Partition, scope: Scope, parts: Parts, size: int
) -> Iterator[Batch]:
    """As `pages`, but each is checked in a helper while SQLite reads the next. So none can be
    trusted before the last is taken, and an error does not name the sample."""
    parts, check = parts._replace(check_later=scope.tables == (LIVE,)), None
    for batch in pages(within(db), partition, scope, parts, size):
        if check:
            check.result()
        yield batch
        check = threads.start(joined.check_seals, batch, parts)
    if check:
        check.result()


def _page(
    db: Database, partition: Partition, scope: Scope, parts: Parts, span: tuple[int, int], size: int
) -> tuple[Batch, int]:
    """At most `size` samples of each table from that span of rows, and the last row looked at."""
    first, end = span
    db.expect_reads(walked=size)
    condition = f"WHERE row BETWEEN ? AND ? {among(scope.schemas)}"
    if scope.commits:
        condition += " AND version BETWEEN {:d} AND {:d}".format(*scope.commits)
    if end - first >= size:
        for table in scope.tables:
            sql = f"SELECT row FROM {table} {condition} ORDER BY row LIMIT 1 OFFSET ?"
            [(end,)] = db.execute(sql, (first, end, size - 1)).fetchall() or [(end,)]
    parts = parts._replace(numbers=parts.numbers or scope.tables != (LIVE,))

    def of_table(table: str) -> Batch:
        def select(columns: str) -> list[Any]:
            return _in_runs(db, f"{columns} FROM {table} {condition}", first, end)

        return _fetch(db, partition, table, parts, select)

    return merged(list(map(of_table, scope.tables))), end


def all_pages(
    read: Read,
    scope: Scope = Scope(),  # noqa: B008
    parts: Parts = EVERYTHING,
) -> Iterator[tuple[str, Batch]]:
    """The live and the kept samples of every partition, with the table that each page is of."""
    for each in read(partitions):
        for table in (LIVE, KEPT):
            for batch in pages(read, each, scope._replace(tables=(table,)), parts):
                yield table, batch


def oldest_kept(db: Database, partition: Partition | None, limit: int) -> list[int]:
    """The row numbers of the kept samples that were first put earliest."""
    span = (0, (1 << 63) - 1) if partition is None else partition.rows
    order = f"row & {ID_MASK}" if partition is None else "row"
    sql = f"SELECT row FROM {KEPT} WHERE row BETWEEN ? AND ? ORDER BY {order} LIMIT ?"
    return [row for (row,) in db.execute(sql, (*span, limit)).fetchall()]


def has_kept(db: Database) -> bool:
    return bool(db.execute(f"SELECT 1 FROM {KEPT} LIMIT 1").fetchall())


def count_before(db: Database, id: int) -> int:
    """How many live samples have a lower id."""
    sql = "SELECT count(*) FROM samples WHERE row >= ? AND row < ?"
    spans = [(each.first_row, each.first_row + id) for each in partitions(db)]
    return sum(db.execute(sql, span).fetchall()[0][0] for span in spans)


# Everything else.


def state(db: Database) -> State:
    rows = db.execute("SELECT * FROM state").fetchall()
    if len(rows) != 1:
        raise DamagedError("the catalog is damaged: its state is missing")
    return State(*rows[0])


def format_of(db: Database) -> int:
    return db.format


def version(db: Database) -> int:
    return state(db).version


def _select_partitions(db: Database) -> str:
    return f"SELECT id, name, listed, removed, {'shapes' if db.format > 1 else 0} FROM partitions"


def partition(db: Database, name: str) -> Partition:
    rows = db.execute(f"{_select_partitions(db)} WHERE name = ?", (name,)).fetchall()
    return Partition(*rows[0]) if rows else Partition(0, name)


def partitions(db: Database) -> list[Partition]:
    rows = db.execute(f"{_select_partitions(db)} ORDER BY id").fetchall()
    return [Partition(*row) for row in rows]


def chosen_partitions(db: Database, name: str | None, *, kept: bool) -> list[Partition]:
    """The one of that name, which must exist, or all. `kept` adds those of only kept samples."""
    there = [each for each in partitions(db) if each.listed or kept]
    chosen = [each for each in there if name in (None, each.name)]
    if name is not None and not chosen:
        names = [each.name for each in there]
        raise KeyNotFoundError(f"partition {brief(name)} was not found; there are: {listed(names)}")
    return chosen


def usage(db: Database, part: int | None = None) -> list[Usage]:
    sql = "SELECT part, cleared, samples, stored, raw, spec FROM layouts"
    condition, values = ("", ()) if part is None else (" WHERE part = ?", (part,))
    rows = db.execute(sql + condition, values).fetchall()
    return [Usage(*row[:-1], parse_schema(row[-1])) for row in rows]  # type: ignore[call-arg]


def live_usage(db: Database, partition: Partition, paths: Sequence[FieldPath] = ()) -> list[Usage]:
    """Of the live samples that have all these fields."""
    live = [used for used in usage(db, partition.id) if used.samples and not used.kept]
    return [used for used in live if used.schema.has(paths)]


def segments(db: Database, condition: str = "1") -> list[SegmentUsage]:
    rows = db.execute(f"SELECT * FROM segments WHERE {condition} ORDER BY id").fetchall()
    return [SegmentUsage(*row) for row in rows]


def segment_totals(db: Database) -> SegmentTotals:
    saved = "saved" if db.format > 1 else "0"
    sql = f"SELECT count(*), total(size), total(live - {saved}), total({saved}) FROM segments"
    return SegmentTotals(*map(int, db.execute(sql).fetchall()[0]))


def notes(db: Database, kind: str) -> dict[str, Any]:
    """Small JSON records by name: views, buffers, settings."""
    rows = db.execute("SELECT name, body FROM notes WHERE kind = ?", (kind,)).fetchall()
    return {name: parse_json(body) for name, body in rows}


def note(db: Database, kind: str, name: str) -> Any:
    sql = "SELECT body FROM notes WHERE kind = ? AND name = ?"
    rows = db.execute(sql, (kind, name)).fetchall()
    return parse_json(rows[0][0]) if rows else None


def parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, TypeError, RecursionError):
        raise DamagedError("the catalog is damaged: a record is not JSON") from None


def _pragma(db: Database, name: str) -> int:
    return int(db.execute(f"PRAGMA {name}").fetchall()[0][0])


def size(db: Database) -> int:
    return _pragma(db, "page_count") * _pragma(db, "page_size")


def free_pages(db: Database) -> int:
    return _pragma(db, "freelist_count")


def integrity(db: Database) -> list[str]:
    db.expect_reads(walked=math.inf)
    return [text for (text,) in db.execute("PRAGMA integrity_check").fetchall() if text != "ok"]
