"""The catalog's tables."""

import sqlite3
import uuid
from collections.abc import Iterable

from tqlite.errors import DamagedError, FormatError
from tqlite.values.batch import ID_BITS

FORMAT = 2
APPLICATION = int.from_bytes(b"tqlt", "big")

MAX_PARTITION = (1 << (63 - ID_BITS)) - 2

# On disk, kept samples are called "cleared" and schemas "layouts".
LIVE, KEPT = "samples", "cleared"
SAMPLER_STATE = "sampler"  # A kind of note.

_ROW = """row INTEGER PRIMARY KEY, part INTEGER, key TEXT, version INTEGER,
    layout INTEGER, tag TEXT, extents BLOB"""
_SEALED_ROW = f"""{_ROW}, seal INTEGER, tag_seal INTEGER,
    attempt INTEGER, put_at INTEGER, written_at INTEGER, cleared_at INTEGER"""

# Each statement is compared with the catalog's, word by word.
CURRENT = {
    "state": """CREATE TABLE state (version INTEGER, next_sample INTEGER, next_segment INTEGER,
    unsynced_since INTEGER, compression TEXT, keep_cleared INTEGER, store TEXT,
    attempt INTEGER)""",
    "partitions": """CREATE TABLE partitions (id INTEGER PRIMARY KEY, name TEXT UNIQUE,
    listed INTEGER, removed INTEGER, shapes INTEGER, spare INTEGER)""",
    "shapes": """CREATE TABLE shapes (part INTEGER, path TEXT, entry TEXT,
    PRIMARY KEY (part, path)) WITHOUT ROWID""",
    "samples": f"CREATE TABLE samples ({_SEALED_ROW})",
    "sample_keys": "CREATE UNIQUE INDEX sample_keys ON samples (part, key)",
    "cleared": f"CREATE TABLE cleared ({_SEALED_ROW})",
    "cleared_keys": "CREATE INDEX cleared_keys ON cleared (part, key)",
    "undo": f"CREATE TABLE undo ({_SEALED_ROW})",
    "layouts": """CREATE TABLE layouts (id INTEGER, part INTEGER, cleared INTEGER, samples INTEGER,
    stored INTEGER, raw INTEGER, spec TEXT, version INTEGER,
    PRIMARY KEY (part, cleared, id)) WITHOUT ROWID""",
    "segments": """CREATE TABLE segments (id INTEGER PRIMARY KEY, size INTEGER, synced INTEGER,
    live INTEGER, first INTEGER, last INTEGER, died REAL, saved INTEGER)""",
    "shared": """CREATE TABLE shared (segment INTEGER, offset INTEGER, size INTEGER, uses INTEGER,
    PRIMARY KEY (segment, offset)) WITHOUT ROWID""",
    "notes": "CREATE TABLE notes (kind TEXT, name TEXT, body TEXT, PRIMARY KEY (kind, name))",
    "tasks": """CREATE TABLE tasks (id INTEGER PRIMARY KEY, part INTEGER, name TEXT, seen INTEGER,
    needs TEXT, progress TEXT, UNIQUE (part, name))""",
    "pending": (
        "CREATE TABLE pending (task INTEGER, row INTEGER, PRIMARY KEY (task, row)) WITHOUT ROWID"
    ),
    "grants": """CREATE TABLE grants (task INTEGER, batch TEXT, rank TEXT, taken INTEGER,
    row INTEGER, samples TEXT, PRIMARY KEY (task, batch, rank))""",
    "waiting_grants": "CREATE INDEX waiting_grants ON grants (task) WHERE NOT taken",
    "claims": """CREATE TABLE claims (id INTEGER PRIMARY KEY, task INTEGER, holder INTEGER,
    pid INTEGER, since INTEGER, until_next INTEGER, batch TEXT, rank TEXT, size INTEGER,
    samples TEXT)""",
    "failures": """CREATE TABLE failures (task INTEGER, row INTEGER, tries INTEGER,
    PRIMARY KEY (task, row)) WITHOUT ROWID""",
}

NEW = ("shapes", "shared", "claims", "failures")  # Since format 1.
OF_TASKS = ("pending", "grants", "claims", "failures")

_FORMAT_1 = {name: sql for name, sql in CURRENT.items() if name not in NEW} | {
    "segments": """CREATE TABLE segments (id INTEGER PRIMARY KEY, size INTEGER, synced INTEGER,
    live INTEGER, first INTEGER, last INTEGER, died REAL)""",
    "tasks": """CREATE TABLE tasks (id INTEGER PRIMARY KEY, part INTEGER, name TEXT, seen INTEGER,
    UNIQUE (part, name))""",
    "state": """CREATE TABLE state (version INTEGER, next_sample INTEGER, next_segment INTEGER,
    unsynced_since INTEGER, compression TEXT, keep_cleared INTEGER, store TEXT)""",
    "partitions": """CREATE TABLE partitions (id INTEGER PRIMARY KEY, name TEXT UNIQUE,
    listed INTEGER, removed INTEGER, shapes TEXT)""",
    **{name: f"CREATE TABLE {name} ({_ROW})" for name in (LIVE, KEPT, "undo")},
    "layouts": """CREATE TABLE layouts (id INTEGER, part INTEGER, cleared INTEGER, samples INTEGER,
    stored INTEGER, raw INTEGER, spec TEXT, PRIMARY KEY (part, cleared, id)) WITHOUT ROWID""",
}
FORMATS = {1: _FORMAT_1, FORMAT: CURRENT}


def stamp(db: sqlite3.Connection, format: int) -> None:
    db.execute(f"PRAGMA application_id = {APPLICATION}")
    db.execute(f"PRAGMA user_version = {format}")


def create(db: sqlite3.Connection) -> None:
    db.execute("PRAGMA auto_vacuum = INCREMENTAL")
    db.execute("BEGIN")
    stamp(db, FORMAT)
    for statement in CURRENT.values():
        db.execute(statement)
    db.execute("INSERT INTO state VALUES (0, 0, 1, NULL, 'false', 0, ?, 0)", (uuid.uuid4().hex,))
    db.execute("COMMIT")


def check(db: sqlite3.Connection, path: str) -> int:
    """Returns its format. Only our tables pass: a trigger or a view would be stored code."""
    [(application,)] = db.execute("PRAGMA application_id").fetchall()
    [(version,)] = db.execute("PRAGMA user_version").fetchall()
    if application == APPLICATION and version > FORMAT:
        raise FormatError(
            f"{path} has format {version}, which is newer than this tqlite reads ({FORMAT}); "
            "upgrade tqlite"
        )
    rows = db.execute("SELECT sql FROM sqlite_master WHERE sql NOT NULL").fetchall()
    statements = {sql for (sql,) in rows if not sql.startswith("CREATE TABLE sqlite_stat")}
    expected = FORMATS.get(version, CURRENT).values()
    is_ours = application == APPLICATION and version in FORMATS
    if not is_ours or _words(statements) != _words(expected):
        raise DamagedError(f"the catalog {path} is damaged: its tables are not tqlite's")
    return version


def _words(statements: Iterable[str]) -> list[list[str]]:
    return sorted(map(str.split, statements))
