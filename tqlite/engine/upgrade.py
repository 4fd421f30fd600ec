"""Moving a store to the current format, as its first writer attaches."""

import functools
import logging
import time
from typing import TYPE_CHECKING

from tqlite.catalog import anchor, migration, reads, tables
from tqlite.catalog.changes import Changes
from tqlite.errors import FormatError

if TYPE_CHECKING:
    from tqlite.engine.engine import Engine

log = logging.getLogger("tqlite")

_TIME_TO_CONNECT = 0.5  # For a moment as it connects, a reader of this release looks like an older.


def is_due(engine: "Engine") -> bool:
    return engine.read(reads.format_of) < tables.FORMAT


def refusal(engine: "Engine", *, alone: bool) -> FormatError | None:
    """Any other writer is an older one, since a new one would have moved the store."""
    if user := _older_reader(engine) if alone else "a process that writes":
        return FormatError(
            f"the store at {engine.path!r} must move to format {tables.FORMAT} to be written to, "
            f"and an older tqlite has it open, in {user}; close it there, or open it here with "
            "readonly=True"
        )
    return None


def _older_reader(engine: "Engine") -> str | None:
    assert engine.host.writing
    probe = functools.partial(anchor.older_connection, engine.host.writing.path)
    deadline = time.monotonic() + _TIME_TO_CONNECT
    while held := engine.catalog.disconnected(probe) or engine.locks.older_pin():
        if time.monotonic() > deadline:
            return f"process {held.pid}"
        time.sleep(0.02)
    return None


def change(path: str, changes: Changes) -> None:
    message = "tqlite: moving %s to format %d, which older releases do not read"
    log.warning(message, path, tables.FORMAT)
    migration.upgrade(changes.db)
