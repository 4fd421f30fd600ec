"""The catalog's tables."""

import sqlite3
import uuid

from tqlite.errors import DamagedError, FormatError
from tqlite.values.batch import ID_BITS

FORMAT = 1
APPLICATION = int.from_bytes(b"tqlt", "big")

MAX_PARTITION = (1 << (63 - ID_BITS)) - 2

# On disk, kept samples are called "cleared" and schemas "layouts".
LIVE, KEPT = "samples", "cleared"

_ROWS = """(row INTEGER PRIMARY KEY, part INTEGER, key TEXT, version INTEGER,
    layout INTEGER, tag TEXT, extents BLOB)"""

STATEMENTS = (
    """CREATE TABLE state (version INTEGER, next_sample INTEGER, next_segment INTEGER,
    unsynced_since INTEGER, compression TEXT, keep_cleared INTEGER, store TEXT)""",
    """CREATE TABLE partitions (id INTEGER PRIMARY KEY, name TEXT UNIQUE, listed INTEGER,
    removed INTEGER, shapes TEXT)""",
    f"CREATE TABLE samples {_ROWS}",
    "CREATE UNIQUE INDEX sample_keys ON samples (part, key)",
    f"CREATE TABLE cleared {_ROWS}",
    "CREATE INDEX cleared_keys ON cleared (part, key)",
    f"CREATE TABLE undo {_ROWS}",
    """CREATE TABLE layouts (id INTEGER, part INTEGER, cleared INTEGER, samples INTEGER,
    stored INTEGER, raw INTEGER, spec TEXT, PRIMARY KEY (part, cleared, id)) WITHOUT ROWID""",
    """CREATE TABLE segments (id INTEGER PRIMARY KEY, size INTEGER, synced INTEGER, live INTEGER,
    first INTEGER, last INTEGER, died REAL)""",
    "CREATE TABLE notes (kind TEXT, name TEXT, body TEXT, PRIMARY KEY (kind, name))",
    """CREATE TABLE tasks (id INTEGER PRIMARY KEY, part INTEGER, name TEXT, seen INTEGER,
    UNIQUE (part, name))""",
    "CREATE TABLE pending (task INTEGER, row INTEGER, PRIMARY KEY (task, row)) WITHOUT ROWID",
    """CREATE TABLE grants (task INTEGER, batch TEXT, rank TEXT, taken INTEGER, row INTEGER,
    samples TEXT, PRIMARY KEY (task, batch, rank))""",
    "CREATE INDEX waiting_grants ON grants (task) WHERE NOT taken",
)


def create(db: sqlite3.Connection) -> None:
    db.execute("PRAGMA auto_vacuum = INCREMENTAL")
    db.execute("BEGIN")
    db.execute(f"PRAGMA application_id = {APPLICATION}")
    db.execute(f"PRAGMA user_version = {FORMAT}")
    for statement in STATEMENTS:
        db.execute(statement)
    db.execute("INSERT INTO state VALUES (0, 0, 1, NULL, 'false', 0, ?)", (uuid.uuid4().hex,))
    db.execute("COMMIT")


def check(db: sqlite3.Connection, path: str) -> None:
    """Refuse anything but our own tables: a trigger or a view would be stored code that runs."""
    [(application,)] = db.execute("PRAGMA application_id").fetchall()
    [(version,)] = db.execute("PRAGMA user_version").fetchall()
    if application == APPLICATION and version > FORMAT:
        raise FormatError(
            f"{path} has format {version}, which is newer than this tqlite reads ({FORMAT}); "
            "upgrade tqlite"
        )
    rows = db.execute("SELECT sql FROM sqlite_master WHERE sql NOT NULL").fetchall()
    statements = {sql for (sql,) in rows if not sql.startswith("CREATE TABLE sqlite_stat")}
    if (application, version, statements) != (APPLICATION, FORMAT, set(STATEMENTS)):
        raise DamagedError(f"the catalog {path} is damaged: its tables are not tqlite's")
