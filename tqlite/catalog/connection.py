"""A connection to a catalog, its transactions and its statements.

The `-wal` and `-shm` files stay in place when the last connection closes. With them SQLite can
read a live or a crashed catalog without writing to anything.
"""

import contextlib
import errno
import functools
import math
import os
import shutil
import sqlite3
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tqlite.catalog import tables
from tqlite.catalog.anchor import Anchor
from tqlite.disk import byte_locks, calls, files, forks, prefetch
from tqlite.errors import DamagedError, DiskError, ReadOnlyError, TqliteError

WRITE, READ, FROZEN, COPY = "mode=rw", "mode=ro&readonly_shm=1", "immutable=1", "copy"
SIDE_FILES = ("-wal", "-shm")

_MOST_VARIABLES = 900  # Old SQLite builds allow 999 in a statement.
_COST_OF_A_STEP, _COST_OF_A_LOOKUP = 2 << 10, 512 << 10  # As `WholeFile.expect` counts.
_CACHE_SIZE, _PASSING_CACHE_SIZE = -65536, -2048  # 64 MiB, and 2.


class Database(sqlite3.Connection):
    format = tables.FORMAT  # An older one is only read.
    remote: prefetch.WholeFile | None = None

    def expect_reads(self, *, walked: float = 0, looked_up: int = 0) -> None:
        """Of so many rows. SQLite would wait for a shared disk once for each of their pages."""
        if self.remote:
            self.remote.expect(walked * _COST_OF_A_STEP + looked_up * _COST_OF_A_LOOKUP)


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
        factory=Database,
    )


def _connect_alone(path: str) -> Database:
    """To a file that nobody else knows of, which so works on a filesystem without locks too."""
    db = _connect(path, f"{WRITE}&vfs=unix-none")
    db.execute("PRAGMA locking_mode = EXCLUSIVE").fetchall()
    return db


def temporary_database() -> Database:
    return sqlite3.connect("", isolation_level=None, check_same_thread=False, factory=Database)


def create(
    path: str, fill: Callable[[Database], object] = tables.create, *, side_files: bool = True
) -> None:
    """Make a catalog under a passing name, and give it its own once it is whole."""
    draft = f"{path}.{os.urandom(4).hex()}.tmp"

    def write() -> None:
        with contextlib.closing(_connect_alone(draft)) as db:
            db.execute("PRAGMA synchronous = OFF")
            db.execute("PRAGMA journal_mode = OFF")
            fill(db)
            db.execute(f"PRAGMA journal_mode = {'WAL' if side_files else 'OFF'}").fetchall()

    try:
        files.allocate(draft, 0)  # SQLite would not let the group write, whatever the umask.
        in_sqlite(path, write)
        files.sync_path(draft)
        if side_files:
            for suffix in SIDE_FILES:
                files.allocate(path + suffix, 0)
        files.rename(draft, path)
    finally:
        files.remove(draft)


@calls.shielded
def in_sqlite[T](path: str, work: Callable[..., T], *args: Any) -> T:
    """All use of SQLite goes through here. `path` is what an error is said to be about."""
    try:
        return forks.using_sqlite(work, *args)
    except sqlite3.Error as error:
        raise _explained(error, path) from error


def _explained(error: sqlite3.Error, path: str) -> TqliteError:
    text = str(error)
    if "full" in text:
        return files.no_space("the catalog cannot grow", path)
    if "readonly" in text:
        return ReadOnlyError(f"cannot write to {path}; open the store with readonly=True")
    if any(word in text for word in ("I/O", "unable to open", "lock", "memory")):
        return DiskError(errno.EIO, f"SQLite reports: {text}", path)
    return DamagedError(f"the catalog {path} is damaged: {text}")


class Connection:
    """To one catalog file, for one thread at a time. It closes when it is collected."""

    def __init__(self, file: CatalogFile, repair: Callable[[Database], None]) -> None:
        self.file, self.closed = file, True
        self._anchor: Anchor | None = None
        self._durable: bool | None = None
        self.db = _private_copy(file.path) if file.mode == COPY else _connect(*file[:2])
        self.closed = False
        _connections.add(weakref.ref(self, _connections.discard))
        try:
            # Or the last to close would empty and remove the log, outside our commit lock.
            self.db.setconfig(sqlite3.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE)
            self.db.executescript(
                "PRAGMA trusted_schema = OFF; PRAGMA secure_delete = OFF; PRAGMA fullfsync = ON;"
                f"PRAGMA cache_size = {_CACHE_SIZE}; PRAGMA journal_size_limit = 8388608"
            )
            self.db.format = tables.check(self.db, file.path)
            if file.mode == COPY:
                repair(self.db)
            elif file.mode == FROZEN:
                self.db.remote = prefetch.WholeFile(file.path)
            elif byte_locks.belong_to_files():
                self._anchor = Anchor(file.path)
        except BaseException:
            self.close()
            raise

    def intact(self) -> bool:
        """Whether what it has read since this was last asked can be trusted."""
        return not self.closed and (self._anchor is None or self._anchor.held())

    def read[T](self, query: Callable[..., T], args: tuple[Any, ...]) -> T:
        return self._run("BEGIN", query, args)

    def write[T](self, change: Callable[[Database], T], durable: bool) -> T:
        if durable != self._durable:
            self.db.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
            self._durable = durable
        return self._run("BEGIN IMMEDIATE", change, ())

    def _run[T](self, begin: str, work: Callable[..., T], args: tuple[Any, ...]) -> T:
        db = self.db
        try:
            db.execute(begin)
            result = work(db, *args)
            db.execute("COMMIT")
            return result
        except BaseException:
            if not self.closed:
                db.rollback()
            raise

    def empty_log(self, vacuum: bool) -> None:
        if vacuum:
            self.db.executescript("PRAGMA incremental_vacuum")
        self.db.execute("PRAGMA busy_timeout = 0")
        try:
            self.db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
        finally:
            self.db.execute("PRAGMA busy_timeout = 60000")

    def close(self) -> None:
        self.closed = True
        self.db.close()
        self._anchor = None

    def __del__(self) -> None:
        if not self.closed and not sys.is_finalizing():
            forks.using_sqlite(self.close)


_connections: set["weakref.ref[Connection]"] = set()


def _close_all() -> None:
    for reference in list(_connections):
        if connection := reference():
            connection.close()


forks.disconnectors.append(_close_all)


@contextlib.contextmanager
def passing_through(db: Database) -> Iterator[None]:
    """For reading much of a catalog once, whose pages would otherwise pile up in this process."""
    db.execute(f"PRAGMA cache_size = {_PASSING_CACHE_SIZE}")
    try:
        yield
    finally:
        db.execute(f"PRAGMA cache_size = {_CACHE_SIZE}")


def _private_copy(path: str) -> Database:
    """The catalog with its log applied, in a temporary database that vanishes when closed."""
    with tempfile.TemporaryDirectory(prefix="tqlite-") as scratch:
        prefetch.WholeFile(path).expect(math.inf)
        shutil.copyfile(path, f"{scratch}/db")
        with contextlib.suppress(FileNotFoundError):
            shutil.copyfile(f"{path}-wal", f"{scratch}/db-wal")
        private = temporary_database()
        with contextlib.closing(_connect_alone(f"{scratch}/db")) as copy:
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

    Each item takes `width` values. `shared` fills the variables before the first item. Counts
    are powers of two, so that few statements are ever prepared.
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
