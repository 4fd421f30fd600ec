"""Statements over many rows, within the 999 variables that old SQLite builds allow."""

import functools
from collections.abc import Sequence
from typing import Any

from tqlite.catalog.connection import Database


@functools.lru_cache(maxsize=1024)
def _statement(sql: str, item: str, count: int) -> str:
    return sql.replace("...", ",".join([item] * count))


def run(
    db: Database, sql: str, shared: Sequence[Any], values: Sequence[Any], item: str = "(?)"
) -> list[Any]:
    """Run `sql` with `...` replaced by `item` repeated to take all `values`, and return its rows.

    `shared` fills the numbered variables, which must all come before the first bare one. Counts are
    powers of two, so that few statements are ever prepared.
    """
    width = item.count("?,") + item.count("?)")
    left, at, found = len(values) // width, 0, []
    while left:
        count = 1 << (min(left, 900 // width).bit_length() - 1)
        part = values[at : at + count * width]
        found += db.execute(_statement(sql, item, count), (*shared, *part)).fetchall()
        left, at = left - count, at + count * width
    return found
