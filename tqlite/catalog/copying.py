"""Copying a catalog's contents, for a scan or a checkpoint."""

import contextlib
import math
import uuid
import weakref
from collections.abc import Callable
from typing import Any

from tqlite.catalog import migration, reads, tables
from tqlite.catalog.changes import Changes
from tqlite.catalog.connection import Database, in_sqlite, passing_through, temporary_database
from tqlite.catalog.tables import KEPT

_SCRATCH = "$TMPDIR"


class Scratch:
    """A temporary database, which vanishes when it is collected."""

    def __init__(self) -> None:
        self._db = in_sqlite(_SCRATCH, temporary_database)
        weakref.finalize(self, in_sqlite, _SCRATCH, self._db.close).atexit = False

    @classmethod
    def copy_of(cls, db: Database) -> "Scratch":
        """The state that `db` sees."""
        copy = cls()
        copy._db.format = db.format
        db.expect_reads(walked=math.inf)
        with passing_through(db):
            copy.run(db.backup)
        return copy

    @classmethod
    def without_kept(cls, db: Database) -> "Scratch":
        """In a time that does not grow with the kept samples, which its totals still count."""
        if not reads.has_kept(db):
            return cls.copy_of(db)
        copy = cls()
        copy._db.format = db.format
        copy.run(_copy_tables, db, {KEPT, "undo"})
        return copy

    def run[T](self, work: Callable[..., T], *args: Any) -> T:
        """Returns `work(db, *args)`."""
        return in_sqlite(_SCRATCH, work, self._db, *args)

    def change(self, work: Callable[[Changes], object]) -> None:
        """Of a copy of a catalog, which is first moved to the current format."""

        def transaction(db: Database) -> None:
            db.execute("BEGIN")
            migration.upgrade(db)
            work(changes := Changes(db, durable=True))
            changes.finish()
            db.execute("COMMIT")

        self.run(transaction)


def _copy_tables(target: Database, source: Database, left_empty: set[str]) -> None:
    target.execute("PRAGMA auto_vacuum = INCREMENTAL")
    target.execute("BEGIN")
    tables.stamp(target, source.format)
    for name, statement in tables.FORMATS[source.format].items():
        target.execute(statement)
        if statement.startswith("CREATE TABLE") and name not in left_empty:
            width = len(source.execute(f"PRAGMA table_info({name})").fetchall())
            sql = f"INSERT INTO {name} VALUES (?{',?' * (width - 1)})"
            with contextlib.closing(source.execute(f"SELECT * FROM {name}")) as rows:
                target.executemany(sql, rows)
    target.execute("COMMIT")


def make_independent(changes: Changes) -> None:
    """Turn a copy into the catalog of another store, whose segments are all synced."""
    changes.mark_synced()
    changes.forget_segments([each.id for each in reads.segments(changes.db, "live = 0")])
    changes.db.execute("UPDATE state SET store = ?", (uuid.uuid4().hex,))
