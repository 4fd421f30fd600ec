"""Statements over many rows, within the 999 variables that old SQLite builds allow."""

import functools
import sqlite3
from collections.abc import Sequence
from typing import Any

from tqlite.catalog.connection import Database

_MOST_VARIABLES = 900


@functools.lru_cache(maxsize=1024)
def _statement(sql: str, item: str, count: int) -> str:
    return sql.replace("...", ",".join([item] * count))


def for_many(
    db: Database,
    sql: str,
    shared: Sequence[Any],
    values: Sequence[Any],
    item: str = "(?)",
    width: int = 1,
) -> list[Any]:
    """Run `sql` for all `values`, and return its rows. `...` stands for `item` repeated.

    Each item takes `width` values. `shared` fills the numbered variables, which must all come
    before the first bare one. Counts are powers of two, so that few statements are ever prepared.
    """
    rows: list[Any] = []
    start, most = 0, _MOST_VARIABLES // width
    while left := (len(values) - start) // width:
        count = 1 << (min(left, most).bit_length() - 1)
        part = values[start : start + count * width]
        try:
            rows += db.execute(_statement(sql, item, count), (*shared, *part)).fetchall()
            start += len(part)
        except sqlite3.DataError:  # A joined value would be over SQLite's limit of a gigabyte.
            if not (most := count // 2):
                raise
    return rows
