"""The second half of a put: sync its segments, then commit its rows.

Puts that are ready at the same time share both syncs. Whichever thread comes first commits them
all.
"""

import collections
import marshal
import tempfile
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from tqlite import crashpoints
from tqlite.catalog.changes import Changes, Staged, Stored
from tqlite.disk.appender import Lease
from tqlite.engine.core import Core
from tqlite.engine.staging import Put, stage
from tqlite.errors import AlreadyExistsError, DiskError, InvalidInputError, KeyNotFoundError
from tqlite.values import tags
from tqlite.values.layouts import parse_layout


@dataclass(eq=False)
class Pending:
    durable: bool
    lease: Lease = field(default_factory=dict)
    written: Lease = field(default_factory=dict)  # A copy, which an interrupted owner leaves whole.
    staged: Staged | None = None
    outcome: Stored | BaseException | None = None


def sync(lease: Lease) -> None:
    for segment, end in lease.items():
        segment.sync(end)
    crashpoints.reached("put:synced")


def record(changes: Changes, lease: Lease, *, synced: bool) -> None:
    for segment, end in lease.items():
        changes.ledger.appended(segment.number, end, synced=synced)


class Committer:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._queue: collections.deque[Pending] = collections.deque()
        self._leader = threading.Lock()

    def put(
        self, puts: Sequence[Callable[[], Put]], *, durable: bool
    ) -> list[Stored | BaseException]:
        core = self._core
        own = [Pending(durable or core.host.shared) for _ in puts]
        try:
            for put, pending in zip(puts, own, strict=True):
                try:
                    pending.staged = stage(core, put(), pending.lease, durable=pending.durable)
                    pending.written = dict(pending.lease)
                except Exception as error:  # Handed to the caller that it belongs to.
                    pending.outcome = error
            self._queue.extend(own)
            with self._leader:
                if any(pending.outcome is None for pending in own):
                    group = [self._queue.popleft() for _ in range(len(self._queue))]
                    self._lead([pending for pending in group if pending.outcome is None])
            return [pending.outcome for pending in own]  # type: ignore[misc]
        finally:
            for pending in own:
                # For a later leader. An error here would be a cycle.
                pending.outcome = _INTERRUPTED
                core.appender.release(pending.lease, used=pending.staged is not None)

    def _lead(self, group: list[Pending]) -> None:
        try:
            self._commit(group)
        except BaseException as error:
            for pending in group:
                pending.outcome = pending.outcome or (
                    error if isinstance(error, Exception) else _INTERRUPTED
                )
            if not isinstance(error, Exception):
                raise

    def _commit(self, group: list[Pending]) -> None:
        durable = any(pending.durable for pending in group)
        leases = [pending.written for pending in group]
        for lease in leases if durable else ():
            sync(lease)

        def change(changes: Changes) -> list[Stored]:
            for lease in leases:
                record(changes, lease, synced=durable)
            return changes.put_all([pending.staged for pending in group if pending.staged])

        try:
            outcomes = self._core.write(change, durable=durable)
        except (KeyNotFoundError, InvalidInputError, AlreadyExistsError):
            if len(group) == 1:
                raise
            for pending in group:  # One of them is at fault, and the others go through.
                self._lead([pending])
            return
        except OSError:
            for lease in leases:
                for segment in lease:
                    segment.retired = True
            raise
        for pending, outcome in zip(group, outcomes, strict=True):
            pending.outcome = outcome

    def put_stream(self, puts: Iterable[Put], *, durable: bool) -> int:
        """Commit any number of puts as one, in bounded memory, and return how many rows they had.

        Their rows wait in an unnamed file until all their values are written.
        """
        core, lease, count, parts, staged_all = self._core, Lease(), 0, 0, False
        durable = durable or core.host.shared
        try:
            with tempfile.SpooledTemporaryFile(8 << 20, dir=core.path) as spool:
                for put in puts:
                    staged = stage(core, put, lease, durable=durable)
                    specs = [layout.spec for layout in staged.layouts]
                    packed = marshal.dumps(vars(staged) | {"tags": None, "layouts": specs})
                    spool.write(len(packed).to_bytes(8, "little") + packed)
                    count, parts = count + len(put.keys), parts + 1
                staged_all = True
                if durable:
                    sync(lease)

                def change(changes: Changes) -> None:
                    record(changes, lease, synced=durable)
                    spool.seek(0)
                    for _ in range(parts):
                        row = marshal.loads(spool.read(int.from_bytes(spool.read(8), "little")))
                        row["tags"] = tags.decode(row["tag_texts"])
                        row["layouts"] = list(map(parse_layout, row["layouts"]))
                        changes.put(Staged(**row))

                core.write(change, durable=durable)
            return count
        finally:
            core.appender.release(lease, used=staged_all)


_INTERRUPTED = DiskError("the thread that was committing this put was interrupted; put it again")
