"""The way in. A `Handle` is one opening of a store, and an `Engine` is what a process holds of it.

Everything reads through `Handle.read`, and writes through `Handle.write` or one of its puts.
"""

import contextlib
import functools
import json
import logging
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from tqlite import crashpoints
from tqlite.catalog import reads
from tqlite.catalog.changes import Changes
from tqlite.catalog.connection import READ, Database
from tqlite.catalog.lending import Catalog
from tqlite.disk import calls, exits, reserve
from tqlite.disk.appender import Appender, segment_limit
from tqlite.disk.locks import Locks, check_identity
from tqlite.disk.mutex import Mutex
from tqlite.disk.reader import Reader
from tqlite.engine import buffer_files, directory, process, recovery, upgrade
from tqlite.engine.committer import Committed, Committer, Streamed
from tqlite.engine.hosts import Host
from tqlite.engine.put import Put
from tqlite.engine.repeats import Recent
from tqlite.engine.upkeep import Upkeep
from tqlite.errors import (
    ClosedError,
    DiskError,
    InvalidInputError,
    InvalidTypeError,
    ReadOnlyError,
    StoreNotFoundError,
    WaitTimeoutError,
    WriterConflictError,
    brief,
)
from tqlite.values import names
from tqlite.values.batch import Batch
from tqlite.values.objects import Pickling

log = logging.getLogger("tqlite")

_PATIENCE_AT_CLOSE = 1.0  # Seconds, for work that the next writer can do as well.

Compression = Literal["zstd", False] | Mapping[str, Literal["zstd", False] | None] | None


@dataclass(frozen=True)
class Options:
    """What a handle is opened with, and takes along to other processes."""

    readonly: bool = False
    sync: bool = True
    allow_pickle: bool = False
    verify: bool = False
    sign_pickles: bool = False

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value not in (True, False):
                raise InvalidTypeError(f"{name} must be True or False, not {brief(value)}")

    @property
    def pickling(self) -> Pickling:
        if self.sign_pickles:
            return "signed"
        return "unsigned" if self.allow_pickle else "refused"


def compression_setting(compression: Compression) -> str | None:
    """As the catalog keeps it: JSON for false, true or a list of fields. None changes nothing."""
    choices = compression.values() if isinstance(compression, Mapping) else [compression]
    for choice in choices:
        if choice not in ("zstd", False, None):
            raise InvalidInputError(
                "compression must be 'zstd', False, or a mapping from field name to those, not "
                f"{brief(choice)}"
            )
    if isinstance(compression, Mapping):
        fields = [name for name, choice in compression.items() if choice]
        return json.dumps(sorted(names.check_names(fields, "field name")) or False)
    return None if compression is None else json.dumps(bool(compression))


class Handle:
    def __init__(self, path: Any, options: Options, *, create: bool = False) -> None:
        self.path, self.options = directory.real_path(path), options
        self._open(create=create and not options.readonly)

    @calls.shielded
    def _open(self, *, create: bool) -> None:
        writes = not self.options.readonly
        is_new = create and not directory.is_store(self.path)
        self._creator = os.getpid() if is_new and not exits.multiprocessing_parent() else None
        engine = process.acquire(self.path, Engine, writes=writes, create=create)
        self._engine: Engine | None = engine
        self._abandon = weakref.finalize(self, process.abandon, engine, writes)
        self._abandon.atexit = False
        try:
            # A host takes a shared disk at its first write, and nobody waits in order to open.
            if writes and not engine.host.shared:
                engine.attach(if_busy=engine.check_for_reading)
            else:
                engine.check_for_reading()
        except BaseException:
            with contextlib.suppress(OSError):
                self._release()
            raise

    def __reduce__(self) -> tuple[type["Handle"], tuple[str, Options]]:
        return Handle, (self.path, self.options)

    @property
    def closed(self) -> bool:
        return self._engine is None or self._engine.closed

    @property
    def engine(self) -> "Engine":
        if self._engine is None:
            raise ClosedError(f"the store at {self.path!r} is closed")
        return self._engine

    def writer(self) -> "Engine":
        """The engine, if this handle may write, and attached as one of the store's writers."""
        if self.options.readonly:
            raise ReadOnlyError(f"the store at {self.path!r} is open read-only (readonly=True)")
        if self._creator and (parent := exits.multiprocessing_parent()):
            process.check_store_is_parents(self.path, self._creator, parent)
        engine = self.engine
        engine.attach()
        return engine

    def read[T](self, query: Callable[..., T], *args: Any) -> T:
        """Run `query(db, *args)` on one consistent state of the catalog."""
        return self.engine.read(query, *args)

    @calls.shielded
    def write[T](
        self, change: Callable[[Changes], T], *, durable: bool | None = None, freeing: bool = False
    ) -> T:
        """Run and commit `change`. One that is `freeing` may spend the reserve of a full disk."""
        engine = self.writer()
        durable = self.options.sync if durable is None else durable

        def change_unless_cancelled(changes: Changes) -> T:
            result = change(changes)
            calls.commit_point()
            return result

        result = engine.commit(change_unless_cancelled, durable=durable, freeing=freeing)
        engine.upkeep.after_write()
        return result

    def put(self, put: Put) -> Batch:
        """Returns the samples as the put left them."""
        outcomes = self.put_many([put.begun()])
        if isinstance(outcomes[0], Batch):
            return outcomes[0]
        raise outcomes.pop()  # type: ignore[misc]  # Not held by this frame, which it refers to.

    @calls.shielded
    def put_many(self, puts: Sequence[Put]) -> list[Batch | BaseException]:
        """Commit puts together. Each succeeds or fails by itself."""
        engine = self.writer()
        outcomes = engine.committer.put(puts, durable=self.options.sync)
        if any(isinstance(outcome, BaseException) for outcome in outcomes):
            engine.upkeep.tidy()  # The space that a failed put took comes back.
        engine.upkeep.after_write()
        return outcomes

    @calls.shielded
    def put_stream(self, puts: Iterable[Put], each: Committed = lambda batch: None) -> Streamed:
        """Commit any number of puts as one, in bounded memory, and count their samples."""
        engine = self.writer()
        try:
            return engine.committer.put_stream(puts, durable=self.options.sync, each=each)
        finally:
            engine.upkeep.tidy()
            engine.upkeep.start()

    def configure(self, compression: str | None, keep_cleared: bool | None) -> None:
        def wanted(state: reads.State) -> tuple[str, bool]:
            keep = state.keep_cleared if keep_cleared is None else keep_cleared
            return compression or state.compression, bool(keep)

        state = self.read(reads.state)
        if wanted(state) != (state.compression, state.keep_cleared):
            self.write(lambda changes: changes.configure(*wanted(changes.state)), durable=True)

    def flush(self) -> None:
        if not self.options.readonly:
            self.engine.flush()

    @calls.shielded
    def take_over(self) -> None:
        if not self.options.readonly:
            self.engine.declare_last_writer_dead()
        self.writer()

    @calls.shielded
    def close(self) -> None:
        engine = self._engine
        try:
            if engine and engine.writers > 1 and engine.host.writing:
                with contextlib.suppress(StoreNotFoundError):
                    self.flush()
        finally:
            self._release()

    def _release(self) -> None:
        engine, self._engine = self._engine, None
        if engine and self._abandon.detach():
            process.release(engine, not self.options.readonly)


class Engine:
    """Only the engine's own parts call `commit`: it skips what a handle checks, and upkeep."""

    def __init__(self, path: str, *, create: bool) -> None:
        self.path = path
        self.locks = Locks.of(path, self)
        directory.furnish(path, self.locks, create=create)
        self.host = Host(path, self.locks)
        self.reader = Reader(path, local=self.host.mount.local)
        self.catalog = Catalog(lambda db: recovery.repair_copy(db, self.reader))
        self.segment_limit = segment_limit(path)
        self.handles = self.writers = 0  # Writers are the handles that may write.
        self.closed = False
        self.state: reads.State  # As of this process's last commit, or of opening.
        self.start_as_reader()

    def start_as_reader(self) -> None:
        """Also run in a forked child, which has no thread, no lock, and so none of its parent's
        rights. That must not fail, so this touches no file."""
        self.host.writing = None
        self.appender = self.new_appender()
        self.recent = Recent()
        self.committer = Committer(self)
        self.upkeep = Upkeep(self)
        self.saving = threading.Lock()  # A handler may save to where the program is saving.

    def new_appender(self) -> Appender:
        def new_number() -> int:
            return self.new_segments(1)[0]

        pads = not self.host.shared  # Another host could cache the zeros.
        return Appender(self.path, self.locks, new_number, self.segment_limit, pads=pads)

    def new_segments(self, count: int) -> list[int]:
        """Numbers for new segments, which the caller holds until it calls `stop_appending`."""
        numbers: list[int] = []

        def allocate(changes: Changes) -> None:
            for _ in range(count):
                numbers.append(changes.new_segment())
                self.locks.start_appending(numbers[-1])  # Before anyone can see it, empty and dead.

        try:
            self.commit(allocate, durable=False)  # Synced by the commit that first uses them.
        except BaseException:
            for number in numbers:
                self.locks.stop_appending(number)
            raise
        self.upkeep.grew = True
        return numbers

    def check_open(self) -> None:
        if self.closed:
            raise ClosedError(f"the store at {self.path!r} is closed")
        check_identity(self.path, self.locks.identity)

    @calls.shielded
    def check_for_reading(self) -> None:
        self.state = self.read(reads.state)
        if self.state.unsynced_since is not None and not self.locks.writer_alive():
            if self.read(recovery.lost_data, self.reader) and not self.locks.writer_alive():
                self.host.read_a_repaired_copy()
        if (age := self.host.publication_age()) is not None:
            message = "%s has a writer on another host; reading what it published %.0f s ago"
            log.warning(message, self.path, age)

    def read[T](self, query: Callable[..., T], *args: Any) -> T:
        self.check_open()
        if file := self.host.known_catalog():
            if answer := self.catalog.try_to_read(file, query, args):
                return answer[0]
        return self._read(query, *args)

    @calls.shielded
    def _read[T](self, query: Callable[..., T], *args: Any) -> T:
        file = None
        while True:
            self.check_open()
            self.host.notice_other_hosts()
            try:
                file = self.host.writing or self.host.catalog_to_read()
                return self.catalog.read(file, query, *args)
            except OSError as error:
                left_alone = file and file.mode == READ and not self.locks.writer_alive()
                if left_alone and isinstance(error, DiskError):
                    # SQLite cannot read every crashed log in place.
                    self.host.read_a_repaired_copy()
                # On a shared disk, a writer deletes the catalog that a newer one replaces.
                elif not self.host.shared or self.host.catalog_to_read() == file:
                    raise

    def _commit_lock(self) -> Mutex:
        if not self.locks.writable:
            raise ReadOnlyError(f"cannot write to {self.path!r}; open the store with readonly=True")
        if not self.locks.supported:
            raise ReadOnlyError(
                f"cannot write to {self.path!r}, whose filesystem has no locks; mount it with "
                "them, or write to another disk and copy the store there"
            )
        if self.closed:
            self.check_open()
        return self.locks.commit

    def attach(self, if_busy: Callable[[], None] | None = None) -> None:
        """Become one of the store's writers. The first after a crash recovers it."""
        if not self.host.writing:
            self._commit_lock().run(self._attach, if_busy=if_busy)

    def _attach(self) -> None:
        if self.host.writing:
            return
        self.check_open()
        process.close_at_exit()
        alone = self.catalog.disconnected(self.host.attach)  # It may replace the catalog's files.
        try:
            self.state = self._making_room(lambda: self.read(reads.state))
            if upgrade.is_due(self):
                self._upgrade(alone)
            if alone:
                self._recover()
        except BaseException:
            self.host.detach()
            raise

    def _upgrade(self, alone: bool) -> None:
        if refusal := upgrade.refusal(self, alone=alone):
            if alone:
                self._sign_off(flushed=True)
            raise refusal
        try:
            self._commit(functools.partial(upgrade.change, self.path), True, settle=False)
        finally:
            self.catalog.disconnected(lambda: None)  # The next connection finds out its format.
        self.upkeep.grew = True  # The old tables' pages are free.

    def _recover(self) -> None:
        unsynced = self.state.unsynced_since is not None
        if unsynced and self.read(recovery.lost_data, self.reader):
            log.warning("%s: a power cut lost the puts made since the last flush", self.path)
            self._making_room(lambda: self._commit(Changes.roll_back_unsynced, True, settle=False))
        elif unsynced:
            with contextlib.suppress(DiskError):  # A full disk still opens.
                self._commit(lambda _: None, True)
        with contextlib.suppress(DiskError):
            self._empty_log()  # A writer that was killed may not have synced its last commit.
        self.publish()

    def declare_last_writer_dead(self) -> None:
        if not self.host.writing:
            self._commit_lock().run(lambda: self.catalog.disconnected(self.host.declare_dead))

    def commit[T](
        self,
        change: Callable[[Changes], T],
        *,
        durable: bool = True,
        freeing: bool = False,
        before_waiting: Callable[[], object] = lambda: None,
    ) -> T:
        """Every change to the catalog goes through here, under the commit lock.

        `before_waiting` is called first if another holds that lock.
        """

        def locked() -> T:
            self.host.notice_other_hosts()
            self._attach()
            if freeing:
                return self._making_room(lambda: self._commit(change, durable))
            return self._commit(change, durable)

        def when_busy() -> T:
            before_waiting()
            return self._commit_lock().run(locked)

        return self._commit_lock().run(locked, if_busy=when_busy)

    def _commit[T](
        self, change: Callable[[Changes], T], durable: bool, *, settle: bool = True
    ) -> T:
        self.check_open()
        file = self.host.writing
        if file is None:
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
            result, changes = self.catalog.write(file, transaction, durable=durable)
        finally:
            self.host.check_still_owner()
        crashpoints.reached("commit:after")
        self.state = changes.state
        self.upkeep.freed += changes.ledger.freed
        self.upkeep.emptied |= changes.ledger.emptied
        return result

    def _making_room[T](self, attempt: Callable[[], T]) -> T:
        def empty_log() -> None:
            with contextlib.suppress(DiskError):
                self._empty_log()

        return reserve.spending_if_need_be(self.path, attempt, DiskError, empty_log)

    def _empty_log(self, *, vacuum: bool = False) -> None:
        self.check_open()
        self.host.notice_other_hosts()
        if self.host.writing:
            self.catalog.empty_log(self.host.writing, vacuum=vacuum)

    def shrink_catalog(self, free_pages: int) -> None:
        """Give the catalog's free pages back to the disk, if there are more than that many."""
        if self.read(reads.free_pages) > free_pages:
            self.locks.commit.run(lambda: self._empty_log(vacuum=True))

    def publish(self) -> None:
        if self.host.shared and self.host.writing:
            self.read(self.host.publish)

    @calls.shielded
    def flush(self) -> None:
        """Make every commit so far durable, and visible to other hosts."""
        if self.read(reads.state).unsynced_since is not None:
            recovery.sync_segments(self.path, self.read(reads.segments))  # Outside the lock.
            self.commit(lambda _: None, freeing=True)
        self.publish()

    @calls.shielded
    def stop_writing(self) -> None:
        """Leave all that was put durable, and the store to others. A later write attaches again."""
        flushed = False
        self.recent.clear()  # Another host may reclaim them.
        try:
            _unless_held_up(self.upkeep.finish)
            self.host.notice_other_hosts()
            if self.host.writing:
                with contextlib.suppress(StoreNotFoundError):  # Nothing is left to save.
                    self.flush()
                    flushed = True
        finally:
            if self.host.writing:
                self._leave(flushed)

    def _leave(self, flushed: bool) -> None:
        sign_off = functools.partial(self._sign_off, flushed)
        if not _unless_held_up(lambda: self.locks.commit.run(sign_off)) and not self.writers:
            self.catalog.disconnected(self.host.detach)

    def _sign_off(self, flushed: bool) -> None:
        with contextlib.suppress(OSError):  # The log keeps what a full disk cannot take.
            self._empty_log()
        try:
            if flushed and self.host.shared and self.host.writing:
                self.publish()  # What another thread has committed since.
                buffer_files.sync_all(self)  # Other hosts may read them from now on.
                self.catalog.disconnected(self.host.close_generation)
        finally:
            self.catalog.disconnected(self.host.detach)

    def close(self) -> None:
        """After `stop_writing`, if it has written."""
        self.closed = True
        try:
            self.upkeep.stop()
            self.catalog.disconnected(self.host.detach)
        finally:
            self.reader.forget()
            self.locks.leave(self)


def _unless_held_up(work: Callable[[], None]) -> bool:
    try:
        calls.Call(_PATIENCE_AT_CLOSE).run(work)
    except WaitTimeoutError:
        return False
    return True
