"""From format 1 to format 2, in the caller's transaction. No value is read or moved."""

from tqlite.catalog import reads, shapes, tables
from tqlite.catalog.connection import Database
from tqlite.values import seals
from tqlite.values.batch import ID_BITS

_ROW_TABLES = (tables.LIVE, tables.KEPT, "undo")
_CHANGED = (*_ROW_TABLES, "state", "partitions", "layouts", "segments", "tasks")
_INDEXES = ("sample_keys", "cleared_keys")
_CONSUMED = f"""(
    SELECT count(*) FROM samples
    WHERE row >= t.part << {ID_BITS} AND row < (t.part << {ID_BITS}) + seen
) - (SELECT count(*) FROM pending WHERE task = t.id)"""
_TASKS = f"INSERT INTO tasks SELECT *, '[[], null]', printf('[%d]', {_CONSUMED}) FROM old_tasks t"


def upgrade(db: Database) -> None:
    """Changed tables are made anew, so that their text is just what `tables.check` expects."""
    if db.format == tables.FORMAT:
        return
    seen = {partition: shapes.all_seen(db, partition) for partition in reads.partitions(db)}
    for index in _INDEXES:
        db.execute(f"DROP INDEX {index}")
    for table in _CHANGED:
        db.execute(f"ALTER TABLE {table} RENAME TO old_{table}")
    for table in (*_CHANGED, *tables.NEW):
        db.execute(tables.CURRENT[table])
    sql = "INSERT INTO partitions SELECT id, name, listed, removed, 0, ? FROM old_partitions"
    db.execute(sql, (shapes.SPARE,))
    for table in ("state", "layouts", "segments"):
        db.execute(f"INSERT INTO {table} SELECT *, 0 FROM old_{table}")
    for partition, entries in seen.items():
        shapes.write(db, partition, entries)
    names = {partition.id: partition.name for partition in seen}
    db.create_function("seal", 4, lambda part, *row: seals.of_row(names.get(part, ""), *row))
    for table in _ROW_TABLES:
        db.execute(
            f"INSERT INTO {table} SELECT *, "
            "seal(part, CAST(key AS BLOB), layout, CAST(extents AS BLOB)), "
            f"seal(part, CAST(key AS BLOB), 0, CAST(tag AS BLOB)), 0, 0, 0, 0 FROM old_{table}"
        )
    db.execute(_TASKS)
    for table in _CHANGED:
        db.execute(f"DROP TABLE old_{table}")
    for index in _INDEXES:
        db.execute(tables.CURRENT[index])
    tables.stamp(db, tables.FORMAT)
    db.format = tables.FORMAT
