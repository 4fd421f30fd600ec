"""One opening of a store, with its options: every operation that needs no torch."""

import contextlib
import errno
import json
import logging
import os
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from tqlite.catalog import queries
from tqlite.catalog.changes import Changes, Stored
from tqlite.catalog.connection import Database
from tqlite.engine import registry
from tqlite.engine.core import Core
from tqlite.engine.staging import Put
from tqlite.errors import (
    ClosedError,
    DiskError,
    InvalidInputError,
    InvalidTypeError,
    ReadOnlyError,
    StoreNotFoundError,
    brief,
)
from tqlite.values import names
from tqlite.values.objects import Pickling

T = TypeVar("T")
log = logging.getLogger("tqlite")

Compression = str | bool | Mapping[str, str | bool | None] | None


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


def real_path(path: Any) -> str:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise InvalidTypeError(f"a store's path must be a non-empty str or path, not {brief(path)}")
    return os.path.realpath(os.path.expanduser(os.fsdecode(path)))


def compression_setting(compression: Compression) -> str | None:
    """As the catalog keeps it: JSON for false, true or a list of fields. None changes nothing."""
    by_field = isinstance(compression, Mapping)
    for value in compression.values() if isinstance(compression, Mapping) else [compression]:
        if value not in ("zstd", False, None):
            raise InvalidInputError(
                f"compression must be 'zstd', False, or a mapping from field name to those, "
                f"not {brief(value)}"
            )
    if by_field:
        fields = names.check_names([n for n, value in compression.items() if value], "field name")  # type: ignore[union-attr]
        return json.dumps(sorted(fields) or False)
    return None if compression is None else json.dumps(bool(compression))


class Handle:
    def __init__(self, path: Any, options: Options, *, create: bool = False) -> None:
        self.path, self.options = real_path(path), options
        self._engine: registry.Engine | None = registry.acquire(
            self.path, create=create and not options.readonly
        )
        self._abandon = weakref.finalize(self, registry.abandon, self._engine)
        self._abandon.atexit = False
        try:
            if (
                options.readonly or self.core.host.shared
            ):  # A host takes the store at its first write.
                self.core.check_for_reading()
                if (age := self.core.host.publication_age()) is not None:
                    log.warning(
                        "%s has a writer on another host; reading what it published %.0f s ago",
                        self.path,
                        age,
                    )
            else:
                self.writer.core.attach()
        except BaseException:
            with contextlib.suppress(OSError):
                self._release()
            raise

    def __reduce__(self) -> tuple[type["Handle"], tuple[str, Options]]:
        return Handle, (self.path, self.options)

    @property
    def closed(self) -> bool:
        return self._engine is None or self._engine.core.closed

    @property
    def engine(self) -> registry.Engine:
        if self._engine is None:
            raise ClosedError(f"the store at {self.path!r} is closed")
        return self._engine

    @property
    def core(self) -> Core:
        return self.engine.core

    @property
    def writer(self) -> registry.Engine:
        """The engine, for a handle that may write."""
        if self.options.readonly:
            raise ReadOnlyError(f"the store at {self.path!r} is open read-only (readonly=True)")
        registry.close_at_exit()
        return self.engine

    def close(self) -> None:
        if self._engine is not None:
            try:
                if self._engine.handles > 1 and not self.closed and self.core.host.writing:
                    with contextlib.suppress(StoreNotFoundError):
                        self.flush()
            finally:
                self._release()

    def _release(self) -> None:
        engine, self._engine = self._engine, None
        if engine and self._abandon.detach():
            registry.release(engine)

    def flush(self) -> None:
        if not self.options.readonly:
            self.core.flush()

    def configure(self, compression: str | None, keep_cleared: bool | None) -> None:
        def wanted(state: queries.State) -> tuple[str, bool]:
            keep = state.keep_cleared if keep_cleared is None else keep_cleared
            return compression or state.compression, bool(keep)

        state = self.read(queries.state)
        if wanted(state) != (state.compression, state.keep_cleared):
            self.write(lambda changes: changes.configure(*wanted(changes.state)), durable=True)

    def read(self, query: Callable[..., T], *args: Any) -> T:
        return self.core.read(query, *args)

    def write(
        self, change: Callable[[Changes], T], *, durable: bool | None = None, freeing: bool = False
    ) -> T:
        engine = self.writer
        durable = self.options.sync if durable is None else durable
        result = engine.core.write(change, durable=durable, freeing=freeing)
        engine.upkeep.after_write()
        return result

    def put_many(self, puts: Sequence[Callable[[], Put]]) -> list[Stored | BaseException]:
        """Prepare and commit puts together. Each succeeds or fails by itself."""
        engine = self.writer
        outcomes = engine.committer.put(puts, durable=self.options.sync)
        if any(isinstance(outcome, BaseException) for outcome in outcomes):
            engine.upkeep.tidy()  # The space that a failed put took comes back.
        engine.upkeep.after_write()
        return outcomes

    def put(self, put: Put) -> Stored:
        outcomes = self.put_many([lambda: put])
        if isinstance(outcomes[0], Stored):
            return outcomes[0]
        raise outcomes.pop()  # type: ignore[misc]  # Not held by this frame, which it refers to.

    def put_stream(self, puts: Iterable[Put]) -> int:
        engine = self.writer
        try:
            return engine.committer.put_stream(puts, durable=self.options.sync)
        finally:
            engine.upkeep.tidy()
            engine.upkeep.start()

    def clear(
        self,
        partition: str,
        find: Callable[[Database, int, Any], queries.Rows],
        wanted: Sequence[Any],
    ) -> int:
        """Clear the samples that `find` gives for distinct keys or ids, and count them."""

        def change(changes: Changes) -> int:
            found, count = queries.partition(changes.db, partition), 0
            for at in range(0, len(wanted), queries.PAGE) if found else ():
                assert found is not None
                rows = find(changes.db, found.id, wanted[at : at + queries.PAGE])
                changes.clear(found.id, rows)
                count += len(rows.keys)
            return count

        try:
            return self.write(change, freeing=True)
        except DiskError as error:
            if error.errno != errno.ENOSPC or len(wanted) < 2:
                raise
        half = len(wanted) // 2  # The disk is too full to commit them all at once.
        return self.clear(partition, find, wanted[:half]) + self.clear(
            partition, find, wanted[half:]
        )

    def clear_partition(self, partition: str, *, unlist: bool = True) -> None:
        limit = 1 << 40

        def change(changes: Changes) -> bool:
            found = queries.partition(changes.db, partition)
            more = found is not None and changes.clear_first(found.id, limit)
            if found and unlist and not more:
                changes.unlist(found.id)
            return more

        while True:
            try:
                if not self.write(change, freeing=True):
                    return
            except DiskError as error:
                if error.errno != errno.ENOSPC or limit == 1:
                    raise
                limit = min(limit // 2, queries.PAGE)

    def take_over(self) -> None:
        core = self.writer.core
        if not core.host.writing:
            with core.locks.commit, core.catalog.lock:
                core.catalog.disconnect()
                core.host.declare_dead()
            core.attach()
