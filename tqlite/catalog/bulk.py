"""The reads that speed depends on. SQLite joins each column of many rows into one value.

Fetching row by row makes several objects a row, and releases the GIL for each, which a busy thread
then keeps for milliseconds.
"""

import sqlite3
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tqlite.catalog import batches, queries
from tqlite.catalog.connection import Database
from tqlite.catalog.tables import LIVE, rows_of
from tqlite.disk.memory import Ints
from tqlite.errors import DamagedError
from tqlite.values.layouts import Layout, Table

# Older releases cut a joined value at its first zero byte, so there it goes as hex digits.
JOINS_BYTES = sqlite3.sqlite_version_info >= (3, 40)

_ROWS_A_PAGE = 1 << 14
_KEY = "key || x'ff'"


def _joined(expression: str) -> str:
    if JOINS_BYTES:
        return f"CAST(group_concat({expression}, '') AS BLOB)"
    return f"group_concat(hex({expression}), '')"


def _bytes(joined: Any) -> bytes:
    return bytes.fromhex(joined) if isinstance(joined, str) else joined or b""


def _keys(joined: Any) -> list[str]:
    """Each key ends in the byte 0xFF, which UTF-8 never holds."""
    return _bytes(joined).decode("utf-8", "surrogateescape").split("\udcff")[:-1]


def _layouts(db: Database, part: int, ids: str, count: int) -> list[Layout]:
    first = ids[:21].partition(",")[0]
    try:
        if f"{first}," * count == f"{ids},":
            return queries.resolve(db, part, [int(first)]) * count
        return queries.resolve(db, part, list(map(int, ids.split(","))))
    except ValueError:
        raise DamagedError("the catalog is damaged: a sample's layout is not a number") from None


class Extents(NamedTuple):
    layouts: Sequence[Layout]
    packed: bytes


def extents_by_keys(db: Database, part: int, keys: Sequence[str]) -> Extents:
    """Of the keys that exist, in the order asked."""
    columns = f"count(*), group_concat(layout), {_joined('extents')}"
    found = batches.run(db, f"SELECT {columns} {queries.BY_KEY.format(LIVE)}", (part,), keys)
    layouts: list[Layout] = []
    for count, ids, _ in found:
        layouts += _layouts(db, part, ids or "", count) if count else []
    return Extents(layouts, b"".join([_bytes(packed) for _, _, packed in found]))


def _pages(db: Database, part: int, table: str, columns: str, condition: str = "") -> Iterator[Any]:
    """Each page's keys, and then its `columns`."""
    (first, last), limit = rows_of(part), _ROWS_A_PAGE
    rows = f"FROM {table} WHERE row BETWEEN ? AND ?"
    joining = f"SELECT count(*), {_joined(_KEY)}, {columns} {rows} {condition}"
    while first <= last:
        ends = db.execute(f"SELECT row {rows} ORDER BY row LIMIT 1 OFFSET ?", (first, last, limit))
        [(end,)] = ends.fetchall() or [(last,)]
        try:
            [(count, keys, *rest)] = db.execute(joining, (first, end)).fetchall()
        except sqlite3.DataError:  # A joined value would be over SQLite's limit of a gigabyte.
            if not (limit := limit // 8):
                raise
            continue
        if count:
            if len(names := _keys(keys)) != count:
                raise DamagedError("the catalog is damaged: a key is not text")
            yield names, *rest
        first = end + 1


def keys_and_tags(
    db: Database, part: int, layouts: Sequence[int] | None = None
) -> list[tuple[list[str], str]]:
    """Pages of live keys in first-put order, with their tags' JSON joined by commas."""
    return list(_pages(db, part, LIVE, "group_concat(tag)", queries.among(layouts)))


class Page(NamedTuple):
    numbers: Ints
    keys: Sequence[str]
    tags: str | None  # Joined by commas.
    table: Table


def pages(db: Database, part: int, table: str, *, tags: bool) -> Iterator[Page]:
    """Every row of a partition, in first-put order."""
    wanted = "group_concat(tag)" if tags else "NULL"
    columns = f"group_concat(row), {wanted}, group_concat(layout), {_joined('extents')}"
    for keys, numbers, texts, ids, packed in _pages(db, part, table, columns):
        extents = Table(_layouts(db, part, ids or "", len(keys)), _bytes(packed))
        yield Page(np.fromstring(numbers, np.int64, sep=","), keys, texts, extents)
