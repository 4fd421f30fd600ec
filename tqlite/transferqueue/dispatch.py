"""Handing a task its next samples, each once, whichever processes compete for them."""

import contextlib
import functools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from tqlite import kv
from tqlite.catalog import queries, tasks
from tqlite.catalog.changes import Changes
from tqlite.catalog.connection import Database
from tqlite.catalog.queries import Rows
from tqlite.engine.handle import Handle
from tqlite.errors import SamplerError, listed
from tqlite.tensors import tagging
from tqlite.transferqueue import settings
from tqlite.transferqueue.indexes import rows_by_ids
from tqlite.transferqueue.samplers import BUILT_IN, BaseSampler, RememberingSampler
from tqlite.values import tags
from tqlite.values.names import FieldPath

STATE = "sampler"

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


@dataclass
class Request:
    handle: Handle
    partition_id: str
    task: str
    paths: list[FieldPath]
    batch_size: int
    sampler: BaseSampler
    config: dict[str, Any]

    def __post_init__(self) -> None:
        self._rank = self._batch = None
        if isinstance(self.sampler, RememberingSampler) and type(self.sampler) in BUILT_IN.values():
            with self._in_sampler():
                self._rank, self._batch = self.sampler.rank_and_batch(self.config)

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

    def get_custom_meta(self, indexes: Sequence[int]) -> dict[int, tags.Tag]:
        """Samplers get this object as `partition`, to read tags with."""
        rows = self.handle.read(rows_by_ids, self.partition_id, indexes)
        opened = tagging.opened_where_possible(tags.decode(rows.tags), self.handle.options)
        return dict(zip(rows.ids, opened, strict=True))

    def attempt(self) -> Rows | None:
        """The next batch, now marked as consumed, or None if it is not ready."""
        # Not the commit lock: a sampler is users' code.
        return self.handle.writer.core.locks.tasks.run(self._attempt)

    def _attempt(self) -> Rows | None:
        decide = self._built_in if type(self.sampler) in BUILT_IN.values() else self._custom
        while (decision := decide()) is not None:
            rows = self.handle.write(functools.partial(self._commit, decision=decision))
            if rows is not None:
                return rows if rows.keys else None
        return None

    def _offer(self, db: Database, limit: int) -> _Offer:
        found = queries.partition(db, self.partition_id)
        if found is None:
            return _Offer()
        task, usage = tasks.find(db, found.id, self.task), kv.layouts_with(db, found.id, self.paths)
        granted = {} if self._rank is None else tasks.grants(db, task, _name(self._batch))
        if sum(used.samples for used in usage) < self.batch_size:
            return _Offer(granted=granted)
        ready, reserved = (
            tasks.unconsumed(db, task, [used.layout.id for used in usage], limit),
            tasks.reserved(db, task),
        )
        return _Offer(
            [id for id in ready if id not in reserved] if reserved else ready,
            len(ready) == limit,
            granted,
        )

    def _built_in(self) -> _Decision | None:
        """These take the oldest samples that will do, so they are shown only as many as
        they need."""
        limit, own = self.batch_size * getattr(self.sampler, "dp_size", 1), _name(self._rank)
        while True:
            offer = self.handle.read(self._offer, limit)
            if own in offer.granted:
                return _Decision(offer.granted[own], offer.granted[own], {own: offer.granted[own]})
            dealt = (
                {self._rank: offer.ready[: self.batch_size]}
                if len(offer.ready) >= self.batch_size
                else {}
            )
            if isinstance(self.sampler, RememberingSampler):
                with self._in_sampler():
                    dealt = self.sampler.deal(offer.ready, self.batch_size, self._rank, self)
            if dealt:
                grants = (
                    {} if self._rank is None else {_name(rank): ids for rank, ids in dealt.items()}
                )
                return _Decision(dealt[self._rank], dealt[self._rank], grants)
            if not offer.more:
                return None
            limit *= 4

    def _custom(self) -> _Decision | None:
        sampler, offer = self.sampler, self.handle.read(self._offer, _ALL)
        before = load_state(self.handle, sampler)
        if len(offer.ready) < self.batch_size and not sampler.has_cached_result(
            self.partition_id, self.task, self.config
        ):
            return None
        with self._in_sampler():
            choice = sampler(list(offer.ready), self.batch_size, partition=self, **self.config)
            chosen, consumed = (list(map(int, ids)) for ids in choice)
        after = settings.pack(self.handle, sampler.save_checkpoint())
        if strangers := sorted({*chosen, *consumed}.difference(offer.ready)):
            if len(self.handle.read(rows_by_ids, self.partition_id, strangers).keys) < len(
                strangers
            ):
                raise SamplerError(
                    f"the sampler chose indexes {listed(strangers)}, and not all of them exist"
                )
        if not chosen and after == before:
            return None
        return _Decision(
            chosen, consumed if chosen else [], state=None if after == before else after
        )

    def _commit(self, changes: Changes, decision: _Decision) -> Rows | None:
        """None if a chosen sample was cleared in the meantime."""
        found = queries.partition(changes.db, self.partition_id)
        if found is None:
            return None if decision.chosen else Rows()
        rows, own = queries.by_ids(changes.db, found.id, decision.chosen), _name(self._rank)
        if len(rows.keys) < len(decision.chosen):
            tasks.revoke(
                changes, tasks.find(changes.db, found.id, self.task), _name(self._batch), own
            )
            return None
        consumed = decision.consumed
        if consumed is not decision.chosen:
            consumed = queries.by_ids(changes.db, found.id, consumed).ids
        task = tasks.consume(changes, found.id, self.task, set(consumed))
        for rank, ids in decision.grants.items():
            tasks.grant(changes, task, _name(self._batch), rank, ids, taken=rank == own)
        if decision.state is not None:
            changes.set_note(STATE, type(self.sampler).__qualname__, decision.state)
        return rows


def _name(value: Any) -> str:
    return json.dumps(value, default=int)


def load_state(handle: Handle, sampler: BaseSampler) -> str:
    """Give a custom sampler the state that its last call left, in whichever process that was."""
    stored = handle.read(queries.note, STATE, type(sampler).__qualname__)
    if stored is not None:
        sampler.load_checkpoint(settings.unpack(handle, stored))
    return settings.pack(handle, sampler.save_checkpoint())


def forget_partition(handle: Handle, partition: str) -> None:
    """Tell a custom sampler that a partition is gone."""
    if handle.read(queries.notes, STATE):
        _, sampler = settings.current(handle)
        with handle.writer.core.locks.tasks:
            load_state(handle, sampler)
            sampler.clear_cache(partition)
            state = settings.pack(handle, sampler.save_checkpoint())
            handle.write(lambda changes: changes.set_note(STATE, type(sampler).__qualname__, state))
