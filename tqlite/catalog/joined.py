"""Fetching samples as a `Batch`, and checking them against their seals.

SQLite joins each column of many rows into one value. Fetching row by row would make several objects
a row, and release the GIL for each, which a busy thread then keeps for milliseconds.
"""

import functools
import json
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tqlite.catalog.connection import Database, for_many
from tqlite.errors import DamagedError, brief
from tqlite.values import seals
from tqlite.values.batch import TAG_SEPARATOR, Batch, Partition
from tqlite.values.schema import Schema, parse_schema
from tqlite.values.stamps import UNKNOWN, Stamps

# Older releases cut a joined value at its first zero byte, so there it goes as hex digits.
JOINS_BYTES = sqlite3.sqlite_version_info >= (3, 40)

Select = Callable[[str], list[Any]]  # Runs the start of a SELECT on the rows in question.

_UNREADABLE = "the catalog is damaged: a sample's row cannot be read"

_known_schemas: dict[int, Schema] = {}


class Parts(NamedTuple):
    """What to read of each sample."""

    numbers: bool = True
    keys: bool = True
    tags: bool = True
    extents: bool = True
    stamps: bool = False
    checked: bool = True  # A damaged sample must still be moved, and cleared.
    check_later: bool = False  # With `check_seals`.


class DamagedRow(NamedTuple):
    number: int
    key: str
    message: str


def is_sealed(db: Database, parts: Parts) -> bool:
    return parts.checked and db.format > 1


def fetch(
    db: Database, partition: Partition, parts: Parts, select: Select, asked: Sequence[str] = ()
) -> Batch:
    """`asked` stands in for the keys, if those are not read and all were found."""
    columns = _columns(parts, JOINS_BYTES, is_sealed(db, parts), parts.stamps and db.format > 1)
    rows = [row for row in select(columns) if row[0]]
    if not rows:
        return Batch(partition)
    counts, numbers, keys, tags, schema_ids, extents, stamps, *seal_sums = zip(*rows, strict=True)
    size = sum(counts)
    try:
        batch = Batch(
            partition,
            size,
            json.loads(f"[{','.join(numbers)}]") if parts.numbers else (),
            _keys(b"".join(map(_bytes, keys)), size) if parts.keys else (),
            TAG_SEPARATOR.join(tags) if parts.tags else (),
            _schemas(db, partition, ",".join(schema_ids), size) if parts.extents else (),
            b"".join(map(_bytes, extents)) if parts.extents else (),
            _stamps(db, stamps, size) if parts.stamps else (),
        )
        if not parts.keys and size == len(asked):
            batch.keys = asked
        if not (seal_sums and batch.keys):
            return batch
        if parts.check_later:
            batch.stored_seals = seal_sums
        if parts.check_later or _matches_seals(batch, parts, *seal_sums):
            return batch
        cause = _UNREADABLE
    except (TypeError, ValueError):
        cause = _UNREADABLE
    except DamagedError as error:
        cause = str(error)
    raise DamagedError(next((row.message for row in damaged_rows(db, partition, select)), cause))


@functools.cache
def _columns(parts: Parts, joins_bytes: bool, sealed: bool, stamped: bool) -> str:
    joined = "CAST(group_concat({}, '') AS BLOB)" if joins_bytes else "group_concat(hex({}), '')"
    columns = [
        (parts.numbers, "group_concat(row)"),
        (parts.keys, joined.format("key || x'ff'")),  # UTF-8 never holds that byte.
        (parts.tags, f"group_concat(tag, '{TAG_SEPARATOR}')"),
        (parts.extents, "group_concat(layout)"),
        (parts.extents, joined.format("extents")),
        (stamped, f"group_concat(printf('%d %d %d %d', {', '.join(Stamps._fields)}))"),
    ]
    if sealed:
        columns += [
            (parts.tags, "sum(tag_seal)"),
            (parts.extents, f"sum(seal - (layout & {seals.SCHEMA_BITS}))"),
        ]
    return "SELECT count(*), " + ", ".join(sql if wanted else "NULL" for wanted, sql in columns)


def _bytes(joined: Any) -> bytes:
    return bytes.fromhex(joined) if isinstance(joined, str) else joined or b""


def _keys(joined: bytes, count: int) -> list[str]:
    keys = joined.decode("utf-8", "surrogateescape").split("\udcff")[:-1]
    if len(keys) != count:
        raise ValueError
    return keys


def _stamps(db: Database, joined: Sequence[str], count: int) -> list[Stamps]:
    if db.format == 1:
        return [UNKNOWN] * count
    texts = ",".join(joined).split(",")  # Those of one put are equal.
    parsed = {text: Stamps(*map(int, text.split())) for text in set(texts)}
    return list(map(parsed.__getitem__, texts))


def _schemas(db: Database, partition: Partition, joined: str, count: int) -> list[Schema]:
    first = joined[:21].partition(",")[0]
    alike = f"{first}," * count == f"{joined},"
    ids = [int(first)] if alike else list(map(int, joined.split(",")))
    schemas = list(map(_known_schemas.get, ids))
    if None in schemas:
        sql = "SELECT spec FROM layouts WHERE part = ? AND cleared IN (0, 1) AND id IN (...)"
        specs = for_many(db, sql, (partition.id,), list(set(ids)))
        stored = {schema.id: schema for schema in (parse_schema(spec) for (spec,) in specs)}
        if len(_known_schemas) > 1 << 12:
            _known_schemas.clear()
        _known_schemas.update(stored)
        schemas = list(map(stored.get, ids))
    if None in schemas or not (alike or len(ids) == count):
        raise DamagedError("the catalog is damaged: a sample's schema is missing")
    return schemas * count if alike else schemas  # type: ignore[return-value]


def check_seals(batch: Batch, parts: Parts) -> None:
    try:
        if not batch.stored_seals or _matches_seals(batch, parts, *batch.stored_seals):
            return
    except (TypeError, ValueError):
        pass
    raise DamagedError(_UNREADABLE)


def _matches_seals(
    batch: Batch, parts: Parts, tag_sums: Sequence[int], extent_sums: Sequence[int]
) -> bool:
    """Each seal covers its own key, so comparing their sums is as good as comparing each."""
    starts = list(batch.seal_starts()) if parts.tags and parts.extents else batch.seal_starts()
    if parts.tags and sum(batch.tag_seals(starts)) != sum(tag_sums):
        return False
    return not parts.extents or sum(batch.extent_seals(starts)) == sum(extent_sums)


def damaged_rows(db: Database, partition: Partition, select: Select) -> Iterator[DamagedRow]:
    if db.format == 1:
        return
    texts = "CAST(key AS BLOB), CAST(tag AS BLOB), CAST(extents AS BLOB)"
    for number, key, tag, extents, schema, *stored in select(
        f"SELECT row, {texts}, layout, tag_seal, seal"
    ):
        of_tag = seals.of_row(partition.name, key, 0, tag)
        of_extents = seals.of_row(partition.name, key, schema, extents)
        if [of_tag, of_extents] != stored:
            name = (key or b"").decode(errors="replace")
            part = "tag" if of_extents == stored[1] else "entry in the catalog"
            message = (
                f"key {brief(name)} in partition {brief(partition.name)} is damaged: its {part} "
                "does not match its checksum"
            )
            yield DamagedRow(number, name, message)
