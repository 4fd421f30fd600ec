"""Handing a task its next samples, each once, whichever processes compete for them."""

import contextlib
import functools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from tqlite.catalog import reads, tasks
from tqlite.catalog.changes import Changes
from tqlite.catalog.connection import Database
from tqlite.catalog.tables import SAMPLER_STATE as STATE
from tqlite.disk import calls
from tqlite.engine import clearing
from tqlite.engine.engine import Handle
from tqlite.errors import SamplerError, listed
from tqlite.queues.requests import Request
from tqlite.tensors import tagging
from tqlite.transferqueue import indexes, settings
from tqlite.transferqueue.samplers import BUILT_IN, BaseSampler, RememberingSampler
from tqlite.values import tags
from tqlite.values.batch import Batch

_ALL = -1


@dataclass
class _Offer:
    """What is ready for a task, and what its ranks were given for the batch in question."""

    ready: list[int] = field(default_factory=list)
    more: bool = False  # There may be more ready samples than were read.
    granted: dict[str, list[int]] = field(default_factory=dict)


@dataclass
class _Decision:
    chosen: Sequence[int]
    consumed: Sequence[int]
    grants: dict[str, list[int]] = field(default_factory=dict)
    state: str | None = None
    state_before: str | None = None


class SamplerRequest(Request):
    until_next = True

    def __init__(
        self, *request: Any, batch_size: int, sampler: BaseSampler, config: dict[str, Any]
    ) -> None:
        super().__init__(*request)
        self.batch_size, self.sampler, self.config = batch_size, sampler, config
        self._rank = self._batch = None
        self._committed: _Decision | None = None
        if isinstance(self.sampler, RememberingSampler) and type(self.sampler) in BUILT_IN.values():
            with self._in_sampler():
                self._rank, self._batch = self.sampler._rank_and_batch(self.config)

    @property
    def partition_id(self) -> str:
        """For samplers, as TransferQueue names it."""
        return self.partition

    @contextlib.contextmanager
    def _in_sampler(self) -> Iterator[None]:
        """TransferQueue reports what a sampler raises as a RuntimeError, and loops end on that."""
        try:
            yield
        except OSError:
            raise
        except Exception as error:
            sampler, kind = type(self.sampler).__name__, type(error).__name__
            raise SamplerError(f"{sampler} failed with {kind}: {error}") from error

    def get_custom_meta(self, global_indexes: Sequence[int]) -> dict[int, tags.Tag]:
        """Samplers get this object as `partition`, to read tags with."""
        batch = self.handle.read(indexes.by_ids, self.partition_id, global_indexes)
        opened = tagging.opened_where_possible(batch.tags, self.handle.options)
        return dict(zip(batch.ids, opened, strict=True))

    def take(self) -> Batch | None:
        decide = self._built_in if type(self.sampler) in BUILT_IN.values() else self._custom
        while (decision := decide()) is not None:
            batch = self.commit(functools.partial(self._apply, decision))
            if batch is not None:
                self._committed = decision if batch else None
                return batch or None
        return None

    def _offer(self, db: Database, limit: int) -> _Offer:
        task = self.find_task(db)
        granted = {} if self._rank is None else tasks.grants(db, task, _name(self._batch))
        usage = reads.live_usage(db, task.partition, self.needs.paths)
        if sum(used.samples for used in usage) < self.batch_size:
            return _Offer(granted=granted)
        ready = tasks.unconsumed(db, task, [used.schema for used in usage], limit)
        more = len(ready) == limit
        if reserved := tasks.reserved(db, task):
            ready = [id for id in ready if id not in reserved]
        return _Offer(ready, more, granted)

    def _built_in(self) -> _Decision | None:
        """These take the oldest samples that will do, so they are shown only what they need."""
        limit, rank = self.batch_size * getattr(self.sampler, "dp_size", 1), _name(self._rank)
        while True:
            offer = self.handle.read(self._offer, limit)
            if granted := offer.granted.get(rank):
                return _Decision(granted, granted, {rank: granted})
            if dealt := self._deal(offer.ready):
                chosen = dealt[self._rank]
                grants = {_name(each): ids for each, ids in dealt.items() if each is not None}
                return _Decision(chosen, chosen, grants)
            if not offer.more:
                return None
            limit *= 4

    def _deal(self, ready: list[int]) -> dict[Any, list[int]]:
        if isinstance(self.sampler, RememberingSampler):
            with self._in_sampler():
                return self.sampler._deal(ready, self.batch_size, self._rank, self)
        return {self._rank: ready[: self.batch_size]} if len(ready) >= self.batch_size else {}

    def _custom(self) -> _Decision | None:
        sampler, offer = self.sampler, self.handle.read(self._offer, _ALL)
        before = load_state(self.handle, sampler)
        too_few = len(offer.ready) < self.batch_size
        if too_few and not sampler.has_cached_result(self.partition_id, self.task, self.config):
            return None
        with self._in_sampler():
            choice = sampler(list(offer.ready), self.batch_size, partition=self, **self.config)
            chosen, consumed = (list(map(int, ids)) for ids in choice)
        after = settings.pack(self.handle, sampler.save_checkpoint())
        strangers = sorted({*chosen, *consumed}.difference(offer.ready))
        if len(self.handle.read(indexes.by_ids, self.partition_id, strangers)) < len(strangers):
            raise SamplerError(
                f"the sampler chose indexes {listed(strangers)}, and not all of them exist"
            )
        state = None if after == before else after
        if not chosen and state is None:
            return None
        return _Decision(chosen, consumed if chosen else [], state=state, state_before=before)

    def _apply(self, decision: _Decision, changes: Changes) -> Batch | None:
        """None if a chosen sample was cleared in the meantime."""
        db, number, rank = changes.db, _name(self._batch), _name(self._rank)
        task = self.find_task(db)
        batch = reads.by_ids(db, task.partition, decision.chosen)
        if len(batch) < len(decision.chosen):
            tasks.revoke(changes, task, number, rank)
            return None
        if not task.partition.id:
            return batch
        consumed = decision.consumed
        if consumed is not decision.chosen:
            consumed = reads.by_ids(db, task.partition, list(dict.fromkeys(consumed))).ids
        fresh = tasks.among_unconsumed(db, task, consumed)
        task = self.hold(changes, task, fresh, (number, rank) if decision.grants else None)
        for each, ids in decision.grants.items():
            tasks.grant(changes, task, number, each, ids, taken=each == rank)
        if decision.state is not None:
            changes.set_note(STATE, type(self.sampler).__qualname__, decision.state)
        return batch

    def undo(self, changes: Changes) -> bool:
        given_back, decision = super().undo(changes), self._committed
        if decision and decision.grants and given_back:  # They wait for this rank to ask again.
            task, ids = self.find_task(changes.db), list(decision.chosen)
            tasks.grant(changes, task, _name(self._batch), _name(self._rank), ids, taken=False)
        sampler = type(self.sampler).__qualname__
        if decision and decision.state and reads.note(changes.db, STATE, sampler) == decision.state:
            changes.set_note(STATE, sampler, decision.state_before)
        return given_back


def _name(value: Any) -> str:
    return json.dumps(value, default=int)


def load_state(handle: Handle, sampler: BaseSampler) -> str:
    """Give a custom sampler the state that its last call left, in whichever process that was."""
    stored = handle.read(reads.note, STATE, type(sampler).__qualname__)
    if stored is not None:
        sampler.load_checkpoint(settings.unpack(handle, stored))
    return settings.pack(handle, sampler.save_checkpoint())


@calls.shielded
def clear_partition(handle: Handle, partition: str) -> None:
    """And tell a custom sampler that it is gone."""

    def forget(sampler: BaseSampler) -> None:
        load_state(handle, sampler)
        sampler.clear_cache(partition)
        state = settings.pack(handle, sampler.save_checkpoint())
        handle.write(lambda changes: changes.set_note(STATE, type(sampler).__qualname__, state))

    clearing.clear_partition(handle, partition)
    if handle.read(reads.notes, STATE):
        handle.writer().locks.tasks.run(functools.partial(forget, settings.current(handle)[1]))
