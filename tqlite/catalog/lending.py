"""A process's connection to a store's catalog, lent to one thread at a time.

A reader borrows it without taking a lock, so it may be interrupted anywhere. If it has lost the
connection, or is held up in a signal handler, the next thread makes another.
"""

import sqlite3
import threading
import time
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any

from tqlite.catalog.connection import COPY, READ, CatalogFile, Connection, Database, in_sqlite
from tqlite.disk import forks
from tqlite.errors import TqliteError

# What a read-only connection is told while a writer rebuilds the log's index.
_PASSING = ("readonly database", "locked", "locking protocol", "unable to open")
_PATIENCE = 10.0
_GLANCE, _LONGEST_LOAN = 0.002, 1.0  # Seconds.


class Catalog:
    """Runs functions in transactions. They call no user code, and leave no row unfetched."""

    def __init__(self, repair: Callable[[Database], None]) -> None:
        self._repair = repair
        self._lock = threading.Lock()  # Taken only within a call.
        self._shelf: SimpleQueue[Connection] | None = None
        self._borrower = 0  # The thread that did so last.

    @property
    def busy(self) -> bool:
        return self._shelf is None or self._shelf.empty()

    def try_to_read[T](
        self, file: CatalogFile, query: Callable[..., T], args: tuple[Any, ...]
    ) -> tuple[T] | None:
        """As `read`, but in any thread, and None if anything at all is unusual."""
        shelf = self._shelf
        if shelf is None or file.mode == COPY or self._lock.locked():
            return None
        try:
            return forks.using_sqlite(self._borrow_and_read, shelf, file, query, args)
        except (Empty, sqlite3.Error):
            return None

    def _borrow_and_read[T](
        self,
        shelf: "SimpleQueue[Connection]",
        file: CatalogFile,
        query: Callable[..., T],
        args: tuple[Any, ...],
    ) -> tuple[T] | None:
        connection, self._borrower = shelf.get_nowait(), threading.get_ident()
        try:
            usable = connection.file == file and not connection.closed
            return _checked_read(connection, query, args) if usable else None
        finally:
            if connection.closed or not connection.db.in_transaction:
                shelf.put(connection)

    def read[T](self, file: CatalogFile, query: Callable[..., T], *args: Any) -> T:
        """Run `query(db, *args)` on one consistent state. It may be run more than once."""

        def read() -> T:
            deadline = time.monotonic() + _PATIENCE
            while True:
                try:
                    if answer := self._lend(file, lambda each: _checked_read(each, query, args)):
                        return answer[0]
                except sqlite3.Error as error:
                    passing = file.mode == READ and any(word in str(error) for word in _PASSING)
                    if not passing or time.monotonic() > deadline:
                        raise
                    self.disconnected(lambda: time.sleep(0.002))

        return in_sqlite(file.path, read)

    def write[T](self, file: CatalogFile, change: Callable[[Database], T], *, durable: bool) -> T:
        """Run and commit `change(db)`. The caller holds the commit lock.

        That lock spans the commit and the log's checkpoint, which SQLite before 3.51.3 needs in
        order not to lose a commit (the WAL-reset bug). So nobody polls a busy database, either.
        """
        return in_sqlite(file.path, self._lend, file, lambda each: each.write(change, durable))

    def empty_log(self, file: CatalogFile, *, vacuum: bool = False) -> None:
        """Empty the log, unless a reader needs it, and return free pages. Needs the commit lock."""
        in_sqlite(file.path, self._lend, file, lambda each: each.empty_log(vacuum))

    def _lend[T](self, file: CatalogFile, work: Callable[[Connection], T]) -> T:
        with self._lock:
            connection = self._from_shelf()
            if connection is None or connection.closed or connection.file != file:
                self._discard(connection)
                connection = Connection(file, self._repair)
            shelf = self._shelf = self._shelf or SimpleQueue()
            try:
                return work(connection)
            finally:
                shelf.put(connection)

    def _from_shelf(self) -> Connection | None:
        deadline = time.monotonic() + _LONGEST_LOAN
        while self._shelf is not None:
            being_used = forks.is_another_in_sqlite(self._borrower)
            try:
                return self._shelf.get(timeout=_GLANCE)
            except Empty:
                if not being_used or time.monotonic() > deadline:
                    break
        return None

    def disconnected[T](self, work: Callable[[], T]) -> T:
        """Do the work with the connection closed. The next use opens it again."""

        def apart() -> T:
            with self._lock:
                self._discard(self._from_shelf())
                return work()

        return in_sqlite("", apart)

    def _discard(self, connection: Connection | None) -> None:
        """One that is still on loan comes back to the old shelf, and is collected with it."""
        self._shelf = None
        if connection:
            connection.close()


def _checked_read[T](
    connection: Connection, query: Callable[..., T], args: tuple[Any, ...]
) -> tuple[T] | None:
    """None if it has to be read again."""
    try:
        answer = connection.read(query, args)
    except (sqlite3.Error, TqliteError):
        if connection.intact():
            raise
        return None
    return (answer,) if connection.intact() else None
