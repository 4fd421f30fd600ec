"""What one process holds of one store, and the two ways into its catalog: `read` and `write`."""

import contextlib
import logging
from collections.abc import Callable
from typing import Any, TypeVar

from tqlite import crashpoints
from tqlite.catalog import queries
from tqlite.catalog.changes import Changes
from tqlite.catalog.connection import READ, Catalog, Database
from tqlite.disk import reserve
from tqlite.disk.appender import Appender
from tqlite.disk.locks import Locks, Mutex, check_identity
from tqlite.disk.segments import Reader
from tqlite.engine import directory, recovery
from tqlite.engine.hosts import Host
from tqlite.errors import (
    ClosedError,
    DiskError,
    ReadOnlyError,
    StoreNotFoundError,
    WriterConflictError,
)

T = TypeVar("T")
log = logging.getLogger("tqlite")


class Core:
    def __init__(self, path: str, *, create: bool) -> None:
        self.path = path
        self.locks = Locks.of(path, self)
        directory.furnish(path, self.locks, create=create)
        self.host = Host(path, self.locks)
        self.reader = Reader(path, local=self.host.mount.local)
        self.catalog = Catalog(lambda db: recovery.repair_copy(db, self.reader))
        self.closed = False
        self.state: queries.State  # As of this process's last commit, or of opening.
        self.start_as_reader()

    def start_as_reader(self) -> None:
        """Also run in a forked child, which inherits no lock and so none of its parent's rights."""
        self.host.writing = None
        self.appender = self.new_appender()
        self.freed = 0  # Bytes that this process has made dead since it last tidied up.
        self.emptied = False  # Whether that left a segment with nothing live.
        self.segments_made = 0

    def new_appender(self) -> Appender:
        return Appender(
            self.path, self.locks, lambda: self.new_segments(1)[0], local=not self.host.shared
        )

    def new_segments(self, count: int) -> list[int]:
        """Numbers for new segments, which the caller holds until it calls `stop_appending`."""
        numbers: list[int] = []

        def allocate(changes: Changes) -> None:
            for _ in range(count):
                numbers.append(changes.new_segment())
                self.locks.start_appending(numbers[-1])  # Before anyone can see it, empty and dead.

        try:
            self.write(allocate, durable=False)  # Synced by the commit that first uses them.
        except BaseException:
            for number in numbers:
                self.locks.stop_appending(number)
            raise
        self.segments_made += count
        return numbers

    def check_open(self) -> None:
        if self.closed:
            raise ClosedError(f"the store at {self.path!r} is closed")
        check_identity(self.path, self.locks.identity)

    def check_for_reading(self) -> None:
        self.state = self.read(queries.state)
        if self.state.unsynced_since is not None and not self.locks.writer_alive():
            if self.read(recovery.lost_data, self.reader) and not self.locks.writer_alive():
                self.host.read_a_repaired_copy()

    def read(self, query: Callable[..., T], *args: Any) -> T:
        """Run `query(db, *args)` on one consistent state of the catalog."""
        source = None
        while True:
            self.check_open()
            try:
                source = self.host.source()
                return self.catalog.read(source, query, *args)
            except OSError as error:
                left_alone = source and source.mode == READ and not self.locks.writer_alive()
                if left_alone and isinstance(error, DiskError):
                    # SQLite cannot read every crashed log in place.
                    self.host.read_a_repaired_copy()
                # On a shared disk, a writer deletes the catalog that a newer one replaces.
                elif not self.host.shared or self.host.source() == source:
                    raise

    def attach(self) -> None:
        """Become one of the store's writers. The first after a crash recovers it."""
        if not self.host.writing:
            self._commit_lock().run(self._attach)

    def _commit_lock(self) -> Mutex:
        if not self.locks.writable:
            raise ReadOnlyError(f"cannot write to {self.path!r}; open the store with readonly=True")
        if self.closed:  # Its descriptor may be another file's by now.
            self.check_open()
        return self.locks.commit

    def _attach(self) -> None:
        if self.host.writing:
            return
        self.check_open()
        with self.catalog.lock:
            self.catalog.disconnect()  # Copying a catalog under a connection would drop its locks.
            alone = self.host.attach()
        try:
            self.state = self._making_room(lambda: self.read(queries.state))
            if alone and self.state.unsynced_since is not None:
                if self.read(recovery.lost_data, self.reader):
                    log.warning(
                        "%s: a power cut lost the puts made since the last flush", self.path
                    )
                    self._making_room(lambda: self._commit(recovery.roll_back, True, settle=False))
                else:
                    with contextlib.suppress(DiskError):  # A full disk still opens.
                        self._commit(lambda _: None, True)
            if alone:
                with contextlib.suppress(DiskError):
                    # A writer that was killed may not have synced its last commit.
                    self.checkpoint()
                self.publish()
        except BaseException:
            self.host.detach(published=False)
            raise

    def write(
        self, change: Callable[[Changes], T], *, durable: bool = True, freeing: bool = False
    ) -> T:
        """Run and commit `change`. One that is `freeing` may spend the reserve of a full disk."""

        def locked() -> T:
            self._attach()
            if freeing:
                return self._making_room(lambda: self._commit(change, durable))
            return self._commit(change, durable)

        return self._commit_lock().run(locked)

    def _commit(self, change: Callable[[Changes], T], durable: bool, *, settle: bool = True) -> T:
        self.check_open()
        source = self.host.writing
        if source is None:
            raise WriterConflictError(
                f"this process no longer writes to the store at {self.path!r}"
            )
        durable = durable or self.host.shared  # The next host can only start from what is synced.

        def transaction(db: Database) -> tuple[T, Changes]:
            changes = Changes(db, durable=durable)
            if durable and settle and changes.unsynced_since is not None:
                recovery.make_durable(self.path, changes)
            result = change(changes)
            changes.finish()
            crashpoints.reached("commit:before")
            return result, changes

        try:
            result, changes = self.catalog.write(source, transaction, durable=durable)
        finally:
            self.host.check_still_owner()
        crashpoints.reached("commit:after")
        self.state = changes.state
        self.freed += changes.ledger.freed
        self.emptied |= changes.ledger.emptied
        return result

    def _making_room(self, attempt: Callable[[], T]) -> T:
        try:
            return attempt()
        except DiskError:
            reserve.spend(self.path)
            with contextlib.suppress(DiskError):
                self.checkpoint()
            return attempt()

    def checkpoint(self, *, vacuum: bool = False) -> None:
        """Needs the commit lock."""
        self.check_open()
        if self.host.writing:
            self.catalog.checkpoint(self.host.writing, vacuum=vacuum)

    def publish(self) -> None:
        if self.host.shared and self.host.writing:
            self.read(self.host.publish)

    def flush(self) -> None:
        """Make every commit so far durable, and visible to other hosts."""
        if self.read(queries.state).unsynced_since is not None:
            recovery.sync_segments(self.path, self.read(queries.segments))  # Outside the lock.
            self.write(lambda _: None, freeing=True)
        self.publish()

    def close(self, *, for_good: bool) -> None:
        """Unless `for_good`, the next use opens the store again."""
        published = False
        try:
            if self.host.writing:
                with contextlib.suppress(StoreNotFoundError):  # Nothing is left to save.
                    self.flush()
                    published = True
        finally:
            with contextlib.ExitStack() as last:
                if for_good:
                    last.callback(self.locks.leave, self)
                last.callback(self.reader.forget)
                if self.host.writing:
                    last.enter_context(self.locks.commit)
                    # The log keeps what a full disk cannot take.
                    with contextlib.suppress(OSError):
                        self.checkpoint()
                with self.catalog.lock:
                    self.closed = for_good
                    self.catalog.disconnect()
                    if self.host.writing:
                        self.host.detach(published=published)
