"""The dataset: a snapshot, this rank's share of each epoch, and its position in one."""

import dataclasses
import logging
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import data

from tqlite.data import order
from tqlite.data.access import Access
from tqlite.data.batching import Batcher, Style
from tqlite.data.order import Sharding, Shuffle
from tqlite.data.ranks import Ranks
from tqlite.data.selection import Snapshot, empty, select
from tqlite.data.views import Query
from tqlite.disk.locks import Pin
from tqlite.engine.handle import Handle
from tqlite.errors import InvalidInputError, InvalidTypeError, SnapshotError, brief

log = logging.getLogger("tqlite")

Transform = Callable[[Any], Any] | None

_UNSET = -1


@dataclasses.dataclass
class Cursor:
    """A position in an epoch: `step` is the next one, and a worker takes every `stride`th."""

    epoch: int
    history: tuple[
        tuple[Sharding, int], ...
    ] = ()  # Steps taken before a resume under another sharding.
    step: int = 0
    stride: int = 1

    def share(self, worker: int, workers: int) -> "Cursor":
        return dataclasses.replace(self, step=self.step + worker, stride=workers)


class Dataset(data.IterableDataset[Any]):
    """Made by `Store.dataset`. It yields dicts: samples, or whole batches if it has a batch
    size."""

    def __init__(
        self,
        batcher: Batcher,
        sharding: Sharding,
        shuffle: Shuffle,
        rank: int,
        transform: Transform,
    ) -> None:
        self.rank, self.world_size = rank, sharding.world_size
        self._sharding, self._shuffle, self._transform = sharding, shuffle, transform
        self._epoch = torch.full((), _UNSET).share_memory_()  # How persistent workers learn of it.
        self._cursor: Cursor | None = None
        self._resuming = False
        self._use(batcher)

    def _use(self, batcher: Batcher) -> None:
        budget = self._sharding.max_tokens
        self._lengths = None if budget is None else batcher.token_lengths(budget)
        self._batcher = batcher
        self._snapshot: Snapshot | None = None
        self._planned: tuple[Any, order.Plan] | None = None

    @classmethod
    def build(
        cls,
        handle: Handle,
        query: Query,
        style: Style,
        sharding: Sharding,
        shuffle: Shuffle,
        ranks: Ranks,
        snapshot: Snapshot | None,
        transform: Transform,
    ) -> "Dataset":
        if transform is not None and not callable(transform):
            raise InvalidTypeError(f"transform must be callable, not {brief(transform)}")
        wanted = None if snapshot is None else Snapshot(*snapshot)
        with Pin(
            handle.path
        ):  # Nothing is unlinked between reading the catalog and pinning what it names.
            selection = select(handle, query)
            if not len(selection) and wanted is None:
                raise empty(
                    query,
                    "none match the filters"
                    if query.tests or query.keys is not None
                    else "it has none",
                )
            count = min(
                ranks.exchange(
                    len(selection) if wanted is None else min(len(selection), wanted.samples)
                )
            )
            selection = selection.take(np.arange(count))
            options, local = handle.options, handle.core.reader.local
            access = Access(handle.path, selection.segments(), local=local, verify=options.verify)
        if wanted is not None and selection.snapshot() != wanted:
            raise _changed("the snapshot", query.partition)
        batcher = Batcher(selection, query.picks, access, style, options.allow_pickle)
        dataset = cls(batcher, sharding, shuffle, ranks.rank, transform)
        if ranks.communicate:
            dataset._compare(ranks)
        dataset._check_tail()
        return dataset

    def _compare(self, ranks: Ranks) -> None:
        own = [self.snapshot.digest, repr((self._shuffle, self._sharding))]
        for rank, (digest, settings) in enumerate(ranks.exchange(own)):
            if settings != own[1]:
                raise SnapshotError(
                    f"rank {rank} has {settings}, and rank {self.rank} has {own[1]}; they must be "
                    "the same"
                )
            if digest != own[0]:
                raise SnapshotError(
                    f"ranks {rank} and {self.rank} have different snapshots: they asked for "
                    "different samples, or samples were overwritten or cleared between their reads"
                )

    def _check_tail(self) -> None:
        if self._sharding.tail == "exact" or (
            self._sharding.tail == "even" and self.world_size == 1
        ):
            return
        plan, count = self._plan(Cursor(0)), len(self._batcher.selection)
        if len(plan.bounds) == 1:
            raise InvalidInputError(
                f"the dataset would be empty: {count} samples do not fill a batch on each of "
                f"{self.world_size} ranks, and tail='drop' drops the rest"
            )
        if len(plan.order) > count:
            log.warning(
                "tqlite: repeating %d of %d samples each epoch, so that all ranks take the same "
                "steps",
                len(plan.order) - count,
                count,
            )

    @property
    def snapshot(self) -> Snapshot:
        """A small value that makes `Store.dataset` select these very samples again."""
        self._snapshot = self._snapshot or self._batcher.selection.snapshot()
        return self._snapshot

    @property
    def epoch(self) -> int:
        return max(0, int(self._epoch))

    def set_epoch(self, epoch: int) -> None:
        """Choose the shuffle of the next iterations, in workers too."""
        self._epoch.fill_(order.check_count("epoch", epoch, 0))

    def __len__(self) -> int:
        """How many samples or batches this rank yields in a whole epoch."""
        return len(self._plan(Cursor(self.epoch)).batches(self.rank))

    def __repr__(self) -> str:
        selection = self._batcher.selection
        return (
            f"<tqlite.Dataset of {len(selection)} samples of {selection.partition!r}, rank "
            f"{self.rank} of {self.world_size}>"
        )

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_planned": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._epoch.share_memory_()

    def _plan(self, cursor: Cursor) -> order.Plan:
        which, planned = (cursor.epoch, cursor.history), self._planned
        if planned is None or planned[0] != which:
            count, lengths = len(self._batcher.selection), self._lengths
            if lengths is None and (
                budgets := [s.max_tokens for s, _ in cursor.history if s.max_tokens]
            ):
                lengths = self._batcher.token_lengths(max(budgets))
            plan = order.plan_epoch(
                count, lengths, self._shuffle, cursor.epoch, self._sharding, cursor.history
            )
            planned = self._planned = which, plan
        return planned[1]

    def position(self) -> Cursor:
        """Where the next iteration starts: at a loaded state, or at the start of the epoch."""
        if self._resuming and self._cursor and self._cursor.epoch == self.epoch:
            return self._cursor
        return Cursor(self.epoch)

    def begin(self) -> Cursor:
        """Start an iteration, using up a loaded state."""
        self._batcher.access.check()
        self._cursor, self._resuming = self.position(), False
        self._plan(self._cursor)
        return self._cursor

    def __iter__(self) -> Iterator[Any]:
        cursor, worker = self.begin(), data.get_worker_info()
        workers = worker.num_workers if worker else 1
        if cursor.stride == 1 and worker:
            cursor = self._cursor = cursor.share(worker.id, workers)
        elif cursor.stride != workers:
            raise SnapshotError(
                f"this state is of one of {cursor.stride} workers; resume it with as many"
            )
        return self.stream(cursor)

    def stream(self, cursor: Cursor) -> Iterator[Any]:
        """Yield from `cursor` on, and move it along."""
        plan, batcher, transform = self._plan(cursor), self._batcher, self._transform
        own = slice(
            self.rank + cursor.step * self.world_size, None, cursor.stride * self.world_size
        )
        starts, ends = plan.bounds[:-1][own], plan.bounds[1:][own]
        for at in range(0, len(starts), batcher.read_ahead):
            part = slice(at, at + batcher.read_ahead)
            items: Any
            if self._sharding.batched:
                spans = zip(starts[part].tolist(), ends[part].tolist(), strict=True)
                items = (batcher.batch(plan.order[start:end]) for start, end in spans)
            else:
                items = batcher.samples(plan.order[starts[part]])
            for item in items if transform is None else map(transform, items):
                cursor.step += cursor.stride
                yield item

    def state_dict(self) -> dict[str, Any]:
        """This process's position, as plain values. Workers' positions are
        `StatefulDataLoader`'s"""
        return self.state_at(self._cursor)

    def state_at(self, cursor: Cursor | None) -> dict[str, Any]:
        if cursor is None or cursor.epoch != self.epoch:
            cursor = self.position()
        taken = [*cursor.history, (self._sharding, cursor.step)]
        return {
            "snapshot": list(self.snapshot),
            "shuffle": [self._shuffle.on, self._shuffle.seed],
            "epoch": cursor.epoch,
            "taken": [[*vars(sharding).values(), steps] for sharding, steps in taken],
            "workers": cursor.stride,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a state at the next iteration. Samples appended since it was saved
        are left"""
        try:
            snapshot, shuffle = Snapshot(*state["snapshot"]), Shuffle(*state["shuffle"])
            *history, last = (
                (Sharding(*entry[:-1]), operator.index(entry[-1])) for entry in state["taken"]
            )
            cursor = Cursor(
                operator.index(state["epoch"]), tuple(history), last[1], state["workers"]
            )
        except (KeyError, TypeError, ValueError) as error:
            raise InvalidInputError(
                f"this is not the state of a tqlite dataset ({error!r})"
            ) from None
        if shuffle != self._shuffle and (shuffle.on or self._shuffle.on):
            raise SnapshotError(
                f"the state was saved with {shuffle}, and this dataset has {self._shuffle}"
            )
        if last[0] != self._sharding:
            if cursor.stride != 1:
                raise SnapshotError(
                    "a worker's state resumes only with the same world size and batching; "
                    "to change them, take the state from tqlite.Loader"
                )
            cursor = Cursor(cursor.epoch, (*history, last))
        if snapshot != self.snapshot:
            batcher = self._batcher.first(max(1, snapshot.samples))
            if batcher.selection.snapshot() != snapshot:
                raise _changed("the state's snapshot", batcher.selection.partition)
            self._use(batcher)
        # A finished epoch gives way to `set_epoch`, which StatefulDataLoader's users call before
        # this runs.
        if int(self._epoch) == _UNSET or cursor.step < len(self._plan(cursor).batches(self.rank)):
            self.set_epoch(cursor.epoch)
        self._cursor, self._resuming = cursor, True

    def indexed(self) -> "Indexed":
        """A map-style view of all the samples, unshuffled and unsharded."""
        return Indexed(self._batcher, None if self._sharding.batched else self._transform)


class Indexed(data.Dataset[Any]):
    def __init__(self, batcher: Batcher, transform: Transform) -> None:
        self._batcher, self._transform = batcher, transform

    def __len__(self) -> int:
        return len(self._batcher.selection)

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([operator.index(index)])[0]

    def __getitems__(self, indexes: Sequence[int]) -> list[Any]:
        positions, count = np.asarray(indexes, np.int64), len(self)
        if not len(positions):
            return []
        if not -count <= positions.min() <= positions.max() < count:
            raise IndexError(f"index out of range for a dataset of {count} samples")
        self._batcher.access.hold()
        samples = self._batcher.samples(positions % count)
        return samples if self._transform is None else list(map(self._transform, samples))


def _changed(what: str, partition: str) -> SnapshotError:
    return SnapshotError(
        f"{what} does not match these samples of partition {partition!r}: it is of other data, "
        "fields or filters, or its samples were overwritten or cleared since"
    )
