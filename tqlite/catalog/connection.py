"""A process's one connection to a catalog, its transactions and its statements.

The `-wal` and `-shm` files stay in place when the last connection closes. With them SQLite can
read a live or a crashed catalog without writing to anything.
"""

import contextlib
import errno
import functools
import os
import shutil
import sqlite3
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from tqlite.catalog import tables
from tqlite.disk import files
from tqlite.errors import DamagedError, DiskError, ReadOnlyError, TqliteError

T = TypeVar("T")
Database = sqlite3.Connection

WRITE, READ, FROZEN, COPY = "mode=rw", "mode=ro&readonly_shm=1", "immutable=1", "copy"
SIDE_FILES = ("-wal", "-shm")

# What a read-only connection is told while a writer rebuilds the log's index.
_PASSING = ("readonly database", "locked", "locking protocol", "unable to open")
_PATIENCE = 10.0
_MOST_VARIABLES = 900  # Old SQLite builds allow 999 in a statement.
CACHE_SIZE = -65536  # 64 MiB.


class CatalogFile(NamedTuple):
    """And how to open it. A `COPY` is private, and made again if `stamp` changes."""

    path: str
    mode: str
    stamp: object = None


def _connect(path: str, mode: str) -> Database:
    quoted = "".join(f"%{byte:02x}" for byte in os.fsencode(path))
    return sqlite3.connect(
        f"file:{quoted}?{mode}",
        timeout=60,
        isolation_level=None,
        check_same_thread=False,
        cached_statements=256,
        uri=True,
    )


def create(
    path: str, fill: Callable[[Database], object] = tables.create, *, side_files: bool = True
) -> None:
    """Make a catalog under a passing name, and give it its own once it is whole."""
    draft = f"{path}.{os.urandom(4).hex()}.tmp"
    try:
        with contextlib.closing(_connect(draft, "mode=rwc")) as db:
            db.execute("PRAGMA synchronous = OFF")
            db.execute("PRAGMA journal_mode = OFF")
            fill(db)
            db.execute(f"PRAGMA journal_mode = {'WAL' if side_files else 'OFF'}").fetchall()
        files.sync_path(draft)
        if side_files:
            for suffix in SIDE_FILES:
                files.Descriptor(path + suffix, os.O_WRONLY | os.O_CREAT)
        files.rename(draft, path)
    except sqlite3.Error as error:
        raise explained(error, path) from error
    finally:
        files.remove(draft)


def explained(error: sqlite3.Error, path: str) -> TqliteError:
    text = str(error)
    if "full" in text:
        return files.no_space("the catalog cannot grow", path)
    if "readonly" in text:
        return ReadOnlyError(f"cannot write to {path}; open the store with readonly=True")
    if any(word in text for word in ("I/O", "unable to open", "lock", "memory")):
        return DiskError(errno.EIO, f"SQLite reports: {text}", path)
    return DamagedError(f"the catalog {path} is damaged: {text}")


class Catalog:
    """Runs functions in transactions. They call no user code, and leave no row unfetched."""

    def __init__(self, repair: Callable[[Database], None]) -> None:
        self.lock = threading.Lock()
        self._repair = repair
        self._db: Database | None = None
        self._file: CatalogFile | None = None
        self._durable: bool | None = None

    def read(self, file: CatalogFile, query: Callable[..., T], *args: Any) -> T:
        """Run `query(db, *args)` on one consistent state."""
        deadline = None
        while True:
            with self.lock:
                try:
                    return self._run(file, "BEGIN", query, args)
                except sqlite3.Error as error:
                    deadline = deadline or time.monotonic() + _PATIENCE
                    passing = file.mode == READ and any(word in str(error) for word in _PASSING)
                    if not passing or time.monotonic() > deadline:
                        raise explained(error, file.path) from error
                    self.disconnect()
            time.sleep(0.002)

    def write(self, file: CatalogFile, change: Callable[[Database], T], *, durable: bool) -> T:
        """Run and commit `change(db)`. The caller holds the commit lock.

        That lock spans the commit and the log's checkpoint, which SQLite before 3.51.3 needs in
        order not to lose a commit (the WAL-reset bug). So nobody polls a busy database, either.
        """
        with self.lock:
            try:
                db = self._connected(file)
                if durable != self._durable:
                    db.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
                    self._durable = durable
                return self._run(file, "BEGIN IMMEDIATE", change, ())
            except sqlite3.Error as error:
                raise explained(error, file.path) from error

    def _run(
        self, file: CatalogFile, begin: str, work: Callable[..., T], args: tuple[Any, ...]
    ) -> T:
        db = self._connected(file)
        try:
            db.execute(begin)
            result = work(db, *args)
            db.execute("COMMIT")
            return result
        except BaseException:
            db.rollback()
            raise

    def empty_log(self, file: CatalogFile, *, vacuum: bool = False) -> None:
        """Empty the log, unless a reader needs it, and return free pages. Needs the commit lock."""
        with self.lock:
            try:
                db = self._connected(file)
                if vacuum:
                    db.executescript("PRAGMA incremental_vacuum")
                db.execute("PRAGMA busy_timeout = 0")
                try:
                    db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
                finally:
                    db.execute("PRAGMA busy_timeout = 60000")
            except sqlite3.Error as error:
                raise explained(error, file.path) from error

    def _connected(self, file: CatalogFile) -> Database:
        if self._db is not None and file == self._file:
            return self._db
        self.disconnect()
        db = _private_copy(file.path) if file.mode == COPY else _connect(*file[:2])
        try:
            db.executescript(
                "PRAGMA trusted_schema = OFF; PRAGMA secure_delete = OFF; PRAGMA fullfsync = ON;"
                f"PRAGMA cache_size = {CACHE_SIZE}; PRAGMA journal_size_limit = 8388608"
            )
            tables.check(db, file.path)
            if file.mode == COPY:
                self._repair(db)
        except BaseException:
            _close(db, file)
            raise
        self._db, self._file, self._durable = db, file, None
        return db

    def disconnect(self) -> None:
        """Close the connection until the next use. The caller holds `lock`."""
        db, self._db = self._db, None
        if db is not None and self._file is not None:
            _close(db, self._file)


def _close(db: Database, file: CatalogFile) -> None:
    """Close without emptying and removing the log, as a last writer would outside our lock."""
    with contextlib.ExitStack() as stack, contextlib.suppress(sqlite3.Error):
        if file.mode == WRITE:
            witness = stack.enter_context(contextlib.closing(_connect(file.path, "mode=ro")))
            stack.callback(db.close)
            witness.execute("PRAGMA user_version").fetchall()
    db.close()


def _private_copy(path: str) -> Database:
    """The catalog with its log applied, in a temporary database that vanishes when closed."""
    with tempfile.TemporaryDirectory(prefix="tqlite-") as scratch:
        shutil.copyfile(path, f"{scratch}/db")
        with contextlib.suppress(FileNotFoundError):
            shutil.copyfile(f"{path}-wal", f"{scratch}/db-wal")
        private = sqlite3.connect("", isolation_level=None, check_same_thread=False)
        with contextlib.closing(_connect(f"{scratch}/db", WRITE)) as copy:
            copy.backup(private)
    return private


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
