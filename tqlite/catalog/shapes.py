"""What each partition has seen of its fields. A put or a get touches only its own fields' rows."""

import functools
import json
import os
from collections.abc import Collection

from tqlite.catalog import reads
from tqlite.catalog.connection import Database, for_many
from tqlite.errors import DamagedError
from tqlite.values.batch import Partition
from tqlite.values.names import FieldPath
from tqlite.values.schema import Entry, Seen, combined

SPARE = 1024  # New fields that a partition may see before it forgets those that no sample has.


def _text(path_or_entry: FieldPath | Entry) -> str:
    return json.dumps(path_or_entry, separators=(",", ":"))


def _entry(text: str) -> Entry:
    entry = reads.parse_json(text)
    if type(entry) is not list or not entry:
        raise DamagedError("the catalog is damaged: a field's shapes cannot be read")
    return tuple(entry)


def seen(read: reads.Read, partition: Partition, paths: Collection[FieldPath]) -> Seen:
    known = _known_under(partition.shapes) if partition.shapes else {}
    if missing := [path for path in paths if path not in known]:
        known.update(read(_stored, partition, missing))
    return {path: known[path] for path in paths if path in known}


@functools.lru_cache(maxsize=256)
def _known_under(number: int) -> Seen:
    return {}


def _stored(db: Database, partition: Partition, paths: Collection[FieldPath]) -> Seen:
    if db.format == 1:
        return all_seen(db, partition)
    by_text = dict(zip(map(_text, paths), paths, strict=True))
    sql = "SELECT path, entry FROM shapes WHERE part = ? AND path IN (...)"
    rows = for_many(db, sql, (partition.id,), list(by_text))
    return {by_text[path]: _entry(entry) for path, entry in rows}


def all_seen(db: Database, partition: Partition) -> Seen:
    try:
        if db.format == 1:
            sql = "SELECT shapes FROM partitions WHERE id = ?"
            rows = db.execute(sql, (partition.id,)).fetchall()
            pairs = [pair for (text,) in rows for pair in json.loads(text)]
        else:
            sql = "SELECT path, entry FROM shapes WHERE part = ?"
            rows = db.execute(sql, (partition.id,)).fetchall()
            pairs = [map(json.loads, row) for row in rows]
        return {tuple(path): tuple(entry) for path, entry in pairs}
    except (ValueError, TypeError, RecursionError):
        raise DamagedError("the catalog is damaged: a partition's shapes cannot be read") from None


def write(db: Database, partition: Partition, entries: Seen) -> Partition:
    rows = [(partition.id, _text(path), _text(entry)) for path, entry in entries.items()]
    db.executemany("REPLACE INTO shapes VALUES (?,?,?)", rows)
    number = 1 + int.from_bytes(os.urandom(7), "little")
    db.execute("UPDATE partitions SET shapes = ? WHERE id = ?", (number, partition.id))
    return partition._replace(shapes=number)


def add(db: Database, partition: Partition, new: Seen) -> Partition:
    old = seen(reads.within(db), partition, new)
    merged = {path: combined(old.get(path), entry) for path, entry in new.items()}
    if merged == old:
        return partition
    if len(old) < len(new):
        _make_room(db, partition, len(new) - len(old))
    return write(db, partition, merged)


def _make_room(db: Database, partition: Partition, count: int) -> None:
    """Forgetting takes time for each field in use, so it waits for as many new ones."""
    sql = "UPDATE partitions SET spare = spare - ? WHERE id = ? AND spare >= ?"
    if db.execute(sql, (count, partition.id, count)).rowcount:
        return
    in_use = {path for used in reads.usage(db, partition.id) for path in used.schema.paths}
    unused = [_text(path) for path in all_seen(db, partition) if path not in in_use]
    for_many(db, "DELETE FROM shapes WHERE part = ? AND path IN (...)", (partition.id,), unused)
    db.execute("UPDATE partitions SET spare = ? WHERE id = ?", (SPARE + len(in_use), partition.id))
