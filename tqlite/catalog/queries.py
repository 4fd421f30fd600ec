"""Reading the catalog. Each function takes the connection, inside a transaction."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tqlite.catalog import batches
from tqlite.catalog.connection import Database
from tqlite.catalog.tables import ID_MASK, KEPT, LIVE, rows_of
from tqlite.errors import DamagedError
from tqlite.values.layouts import Layout, Table, joined, parse_layout

PAGE = 4096
EVER = (0, 1 << 62)

_known_layouts: dict[int, Layout] = {}


class State(NamedTuple):
    version: int  # Counts commits.
    next_sample: int
    next_segment: int
    unsynced_since: int | None  # The first commit that a power cut could damage.
    compression: str  # JSON.
    keep_cleared: int
    store: str


class Partition(NamedTuple):
    id: int
    name: str
    listed: int  # 0 if only cleared samples are left of it.
    removed: int  # How many samples were cleared from it.
    shapes: str  # JSON; see `tqlite.values.shapes`.


class Usage(NamedTuple):
    """The samples of one layout in one partition."""

    part: int
    cleared: int
    samples: int
    stored: int
    raw: int
    layout: Layout


class SegmentUsage(NamedTuple):
    id: int
    size: int
    synced: int
    live: int
    first: int  # No sample id outside first..last has a value here.
    last: int
    died: float | None


class Rows(NamedTuple):
    """Some samples, a sequence for each column of the table."""

    numbers: Sequence[int] = ()
    keys: Sequence[str] = ()
    tags: Sequence[str] = ()
    layouts: Sequence[Layout] = ()
    extents: Sequence[bytes] = ()

    @property
    def ids(self) -> list[int]:
        return [number & ID_MASK for number in self.numbers]

    def take(self, positions: Sequence[int]) -> "Rows":
        return Rows(*([column[at] for at in positions] if column else () for column in self))  # type: ignore[arg-type]

    def table(self) -> Table:
        return Table(self.layouts, joined(self.extents))


def state(db: Database) -> State:
    found = db.execute("SELECT * FROM state").fetchall()
    if len(found) != 1:
        raise DamagedError("the catalog is damaged: its state is missing")
    return State(*found[0])


def version(db: Database) -> int:
    return state(db).version


def partition(db: Database, name: str) -> Partition | None:
    found = db.execute("SELECT * FROM partitions WHERE name = ?", (name,)).fetchall()
    return Partition(*found[0]) if found else None


def partitions(db: Database) -> list[Partition]:
    return [Partition(*row) for row in db.execute("SELECT * FROM partitions ORDER BY id")]


def usage(db: Database, part: int | None = None) -> list[Usage]:
    sql = "SELECT part, cleared, samples, stored, raw, spec FROM layouts"
    found = db.execute(sql) if part is None else db.execute(f"{sql} WHERE part = ?", (part,))
    return [Usage(*row[:-1], parse_layout(row[-1])) for row in found.fetchall()]  # type: ignore[call-arg]


def segments(db: Database) -> list[SegmentUsage]:
    return [SegmentUsage(*row) for row in db.execute("SELECT * FROM segments ORDER BY id")]


def dead_segments(db: Database) -> list[SegmentUsage]:
    return [SegmentUsage(*row) for row in db.execute("SELECT * FROM segments WHERE live = 0")]


def segment_totals(db: Database) -> tuple[int, int, int]:
    """How many segments there are, their bytes, and the live ones among those."""
    [(count, size, live)] = db.execute("SELECT count(*), total(size), total(live) FROM segments")
    return count, int(size), int(live)


def resolve(db: Database, part: int, ids: Sequence[int]) -> list[Layout]:
    """The layouts that rows of a partition name by id."""
    try:
        return list(map(_known_layouts.__getitem__, ids))
    except KeyError:
        own = {used.layout.id: used.layout for used in usage(db, part)}
    if not own.keys() >= set(ids):
        raise DamagedError("the catalog is damaged: a sample's layout is missing")
    if len(_known_layouts) > 1 << 16:
        _known_layouts.clear()
    _known_layouts.update(own)
    return list(map(own.__getitem__, ids))


def as_rows(db: Database, part: int, found: Sequence[Any]) -> Rows:
    """From tuples of row, key, tag, layout and extents."""
    if not found:
        return Rows()
    numbers, keys, tags, layouts, extents = zip(*found, strict=True)
    return Rows(numbers, keys, tags, resolve(db, part, layouts), extents)


# A CROSS JOIN keeps the order of the values. `?1` is named first so that they count from 2.
BY_KEY = (
    "FROM (SELECT ?1 AS id) p CROSS JOIN (VALUES ...) v CROSS JOIN {} ON part = p.id AND key = "
    "v.column1"
)
_BY_ROW = "FROM (VALUES ...) v CROSS JOIN {} ON row = v.column1"
_COLUMNS = "SELECT row, key, tag, layout, extents "


def by_keys(db: Database, part: int, keys: Sequence[str], table: str = LIVE) -> Rows:
    """The rows that exist, in the order asked."""
    return as_rows(db, part, batches.run(db, _COLUMNS + BY_KEY.format(table), (part,), keys))


def named_by_keys(db: Database, name: str, keys: Sequence[str]) -> Rows:
    """As `by_keys`, in the partition of that name, if there is one."""
    found = partition(db, name)
    return by_keys(db, found.id, keys) if found else Rows()


def by_numbers(db: Database, part: int, numbers: Sequence[int], table: str = LIVE) -> Rows:
    return as_rows(db, part, batches.run(db, _COLUMNS + _BY_ROW.format(table), (), numbers))


def by_ids(db: Database, part: int, ids: Sequence[int]) -> Rows:
    base, _ = rows_of(part)
    return by_numbers(db, part, [base | id for id in ids if 0 <= id <= ID_MASK])


def page(
    db: Database, part: int, table: str, first: int = 0, last: int = ID_MASK, limit: int = PAGE
) -> Rows:
    """The first rows of a partition with sample ids from `first` to `last`."""
    base, _ = rows_of(part)
    sql = f"{_COLUMNS} FROM {table} WHERE row BETWEEN ? AND ? ORDER BY row LIMIT ?"
    return as_rows(db, part, db.execute(sql, (base + first, base + last, limit)).fetchall())


def pages(
    db: Database, part: int, table: str, first: int = 0, last: int = ID_MASK
) -> Iterator[Rows]:
    while (rows := page(db, part, table, first, last)).numbers:
        yield rows
        first = (rows.numbers[-1] & ID_MASK) + 1


def all_pages(db: Database) -> Iterator[tuple[Partition, str, Rows]]:
    for found in partitions(db):
        for table in (LIVE, KEPT):
            for rows in pages(db, found.id, table):
                yield found, table, rows


def tag_page(
    db: Database, part: int, table: str, first: int, limit: int, commits: tuple[int, int] = EVER
) -> list[tuple[int, str]]:
    """Row numbers and tags from sample id `first`, of the rows last written in that span of"""
    base, end = rows_of(part)
    sql = (
        f"SELECT row, tag FROM {table} WHERE row BETWEEN ? AND ? AND version BETWEEN ? AND ? "
        "ORDER BY row LIMIT ?"
    )
    return db.execute(sql, (base + first, end, *commits, limit)).fetchall()


def written_since(db: Database, since: int) -> Iterator[Rows]:
    """The live and cleared rows that commit `since` or a later one wrote."""
    for found in partitions(db):
        for table in (LIVE, KEPT):
            sql = (
                f"{_COLUMNS} FROM {table} WHERE row BETWEEN ? AND ? AND version >= ? ORDER BY row "
                "LIMIT ?"
            )
            first, last = rows_of(found.id)
            while some := db.execute(sql, (first, last, since, PAGE)).fetchall():
                yield as_rows(db, found.id, some)
                first = some[-1][0] + 1


def among(layouts: Sequence[int] | None) -> str:
    return "" if layouts is None else f"AND layout IN ({','.join(f'{id:d}' for id in layouts)})"


def oldest_cleared(db: Database, part: int | None, limit: int) -> list[int]:
    """Row numbers of the cleared samples that were first put earliest."""
    span = (0, (1 << 63) - 1) if part is None else rows_of(part)
    sql = f"SELECT row FROM cleared WHERE row BETWEEN ? AND ? ORDER BY row & {ID_MASK} LIMIT ?"
    return [row for (row,) in db.execute(sql, (*span, limit)).fetchall()]


def notes(db: Database, kind: str) -> dict[str, Any]:
    """Small JSON records by name: views, buffers, settings."""
    found = db.execute("SELECT name, body FROM notes WHERE kind = ?", (kind,)).fetchall()
    return {name: parse_json(body) for name, body in found}


def note(db: Database, kind: str, name: str) -> Any:
    sql = "SELECT body FROM notes WHERE kind = ? AND name = ?"
    found = db.execute(sql, (kind, name)).fetchall()
    return parse_json(found[0][0]) if found else None


def parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, TypeError, RecursionError):
        raise DamagedError("the catalog is damaged: a record is not JSON") from None


def size(db: Database) -> int:
    [(count,)], [(each,)] = (
        db.execute(f"PRAGMA page_{name}").fetchall() for name in ("count", "size")
    )
    return int(count * each)


def free_pages(db: Database) -> int:
    return int(db.execute("PRAGMA freelist_count").fetchall()[0][0])


def integrity(db: Database) -> list[str]:
    return [text for (text,) in db.execute("PRAGMA integrity_check").fetchall() if text != "ok"]
