"""Committing puts: their values are staged, the segment is synced, and the rows are committed.

Puts that are ready at the same time share both syncs: the first thread to come commits them all.
"""

import collections
import functools
import pickle
import tempfile
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

from tqlite import crashpoints
from tqlite.catalog.changes import USUAL, Changes, Terms
from tqlite.disk import calls
from tqlite.disk.appender import Lease
from tqlite.engine.put import Put
from tqlite.engine.staging import SYNCED_BESIDE, stage
from tqlite.errors import AlreadyExistsError, DamagedError, InvalidInputError, KeyNotFoundError
from tqlite.values.batch import Batch
from tqlite.values.schema import Seen, add_seen

if TYPE_CHECKING:
    from tqlite.engine.engine import Engine

Committed = Callable[[Batch], object]  # Sees the samples as a put leaves them, in its transaction.


class Streamed(NamedTuple):
    samples: int
    replaced: int


def sync(lease: Lease) -> None:
    for segment, end in lease.items():
        segment.sync(end)
    crashpoints.reached("put:synced")


def record(changes: Changes, lease: Lease, *, synced: bool) -> None:
    for segment, end in lease.items():
        changes.ledger.appended(segment.number, end, synced=synced)


@dataclass(eq=False)
class _Pending:
    durable: bool
    terms: Terms
    call: calls.Call
    lease: Lease = field(default_factory=dict)
    batch: Batch = field(init=False)
    seen: Seen | None = None  # None until its values are written.
    size: int = 0  # Of its values.
    outcome: Batch | BaseException | None = None


class Committer:
    """Its methods are parts of a call, so nothing interrupts them."""

    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self._queue: collections.deque[_Pending] = collections.deque()
        self._leader = threading.Lock()

    def put(self, puts: Sequence[Put], *, durable: bool) -> list[Batch | BaseException]:
        engine, call = self._engine, calls.current()
        assert call is not None
        durable = durable or engine.host.shared
        callers = [_Pending(durable, put.terms, put.call or call) for put in puts]
        try:
            if len(puts) == 1:
                self._stage(puts[0], callers[0], begins_sync=True)
            else:
                self._stage_many(puts, callers)
            self._queue.extend(pending for pending in callers if pending.outcome is None)
            with self._leader:
                if any(pending.outcome is None for pending in callers):
                    group = [self._queue.popleft() for _ in range(len(self._queue))]
                    # It acts for others too, so it goes on if its own caller leaves.
                    calls.Call().run(functools.partial(self._lead, group))
            return [pending.outcome for pending in callers]  # type: ignore[misc]
        finally:
            for pending in callers:
                pending.outcome = None  # An error would be a cycle.
                engine.appender.release(pending.lease, used=pending.seen is not None)

    def _stage(self, put: Put, pending: _Pending, *, begins_sync: bool = False) -> None:
        try:
            lease, durable = pending.lease, pending.durable
            staged = stage(self._engine, put, lease, durable, begins_sync=begins_sync)
            pending.batch, pending.seen, pending.terms, pending.size = staged
        except Exception as error:  # Handed to the caller that it belongs to.
            pending.outcome = error

    def _stage_many(self, puts: Sequence[Put], callers: list[_Pending]) -> None:
        """Small puts of one kind cost far less as one."""
        by_kind: dict[Hashable, dict[_Pending, Put]] = {}
        for put, pending in zip(puts, callers, strict=True):
            try:
                put = put.begun()
            except Exception as error:
                pending.outcome = error
                continue
            if kind := put.kind_if_small():
                by_kind.setdefault(kind, {})[pending] = put
            else:
                self._stage(put, pending)
        for alike in by_kind.values():
            if not self._stage_as_one(alike):
                for pending, put in alike.items():  # Only those that are at fault fail.
                    self._stage(put, pending)

    def _stage_as_one(self, alike: dict[_Pending, Put]) -> bool:
        first, puts = next(iter(alike)), list(alike.values())
        self._stage(Put.joined(puts), first)
        if first.outcome is not None:
            first.outcome = None
            self._engine.appender.release(first.lease, used=False)
            return False
        batches = first.batch.split([len(put.keys) for put in puts])
        for pending, batch in zip(alike, batches, strict=True):
            pending.batch, pending.seen, pending.lease = batch, first.seen, first.lease
        return True

    def _lead(self, group: list[_Pending]) -> None:
        try:
            self._commit(group)
        except BaseException as error:
            for pending in group:
                if pending.outcome is None:
                    pending.outcome = error

    def _commit(self, group: list[_Pending]) -> None:
        durable = any(pending.durable for pending in group)
        lease = _covering(pending.lease for pending in group)
        wanted: list[_Pending] = []

        def sync_values() -> None:
            if durable:
                sync(lease)

        def change(changes: Changes) -> list[Batch]:
            record(changes, lease, synced=durable)
            for pending in group:
                if pending.call.decide_to_commit():
                    wanted.append(pending)
                else:
                    pending.outcome = calls.Cancelled()
            batches = [batch for run in _combinable(wanted) for batch in _put_as_one(changes, run)]
            sync_values()
            return batches

        try:
            if self._engine.host.shared or len(group) > 1 or group[0].size not in SYNCED_BESIDE:
                sync_values()
            outcomes = self._engine.commit(change, durable=durable, before_waiting=sync_values)
        except (KeyNotFoundError, InvalidInputError, AlreadyExistsError, DamagedError):
            if len(group) == 1:
                raise
            for pending in group:  # One of them is at fault, and the others go through.
                self._lead([pending])
            return
        except OSError:
            for segment in lease:
                segment.retired = True
            raise
        for pending, outcome in zip(wanted, outcomes, strict=True):
            pending.outcome = outcome

    def put_stream(self, puts: Iterable[Put], *, durable: bool, each: Committed) -> Streamed:
        """The rows wait in an unnamed file, which only this process has, until all are written."""
        engine, lease = self._engine, Lease()
        durable = durable or engine.host.shared
        sizes, all_written = [], False
        try:
            with tempfile.SpooledTemporaryFile(8 << 20, dir=engine.path) as spool:
                for put in calls.made_by_caller(map(Put.begun, puts)):
                    batch, seen, terms, _ = stage(engine, put, lease, durable, begins_sync=True)
                    pickle.dump((batch.undecoded(), seen, terms), spool)
                    sizes.append(len(batch))
                all_written = True
                if durable:
                    sync(lease)

                def change(changes: Changes) -> Streamed:
                    record(changes, lease, synced=durable)
                    spool.seek(0)
                    for _ in sizes:
                        calls.check()
                        each(changes.put(*pickle.load(spool)))
                    calls.commit_point()
                    return Streamed(sum(sizes), changes.replaced)

                return engine.commit(change, durable=durable)
        finally:
            engine.appender.release(lease, used=all_written)


def _covering(leases: Iterable[Lease]) -> Lease:
    """The furthest end in each of their segments."""
    ends = Lease()
    for lease in leases:
        for segment, end in lease.items():
            ends[segment] = max(end, ends.get(segment, 0))
    return ends


def _combinable(group: list[_Pending]) -> Iterator[list[_Pending]]:
    """Runs of usual puts on different keys of one partition, which can share their statements."""
    run: list[_Pending] = []
    keys: set[str] = set()
    for pending in group:
        if run:
            last = run[-1]
            keys.update(last.batch.keys)
            usual = last.terms == pending.terms == USUAL
            neighbours = last.batch.partition.name == pending.batch.partition.name
            if not (usual and neighbours and keys.isdisjoint(pending.batch.keys)):
                yield run
                run, keys = [], set()
        run.append(pending)
    if run:
        yield run


def _put_as_one(changes: Changes, run: list[_Pending]) -> list[Batch]:
    if len(run) == 1:
        return [changes.put(run[0].batch, run[0].seen or {}, run[0].terms)]
    seen: Seen = {}
    for each, _ in groupby(pending.seen for pending in run):  # Most are equal.
        add_seen(seen, each or {})
    batches = [pending.batch for pending in run]
    return changes.put(Batch.concatenated(batches), seen).split(list(map(len, batches)))
