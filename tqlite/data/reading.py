"""Reading a share pass by pass: here, in a `Loader`'s threads, or in `DataLoader` workers."""

import itertools
import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from torch.utils.data import get_worker_info

from tqlite.data import ahead, callers, passes
from tqlite.data.ahead import Manner, Stretch
from tqlite.data.batching import Batcher
from tqlite.data.callers import Caller
from tqlite.data.packing import PackedRows
from tqlite.data.passes import Cursor, Passes, Start, Turns
from tqlite.data.shares import Share
from tqlite.data.transforms import Transform
from tqlite.errors import SnapshotError
from tqlite.private import frameworks, loaders, unsupported
from tqlite.values import compact
from tqlite.values.extents import Ints, slices, split_bytes

if TYPE_CHECKING:
    from tqlite.data.workers import WorkersEnd

log = logging.getLogger("tqlite")

_BYTES_AT_ONCE, _SAMPLES_AT_ONCE = 1 << 20, 256  # Of samples that are yielded one by one.
_PACKED_AT_ONCE = 4 << 20  # Bytes of batches.

_REMEDIES = {
    "DataLoader workers": "use torchdata's StatefulDataLoader or tqlite.Loader, and save its state",
    "Accelerate": "resume with accelerator.skip_first_batches instead",
}


class Reading:
    """Everything that changes in a dataset. Each process has its own copy."""

    def __init__(self, share: Share, transform: Transform | None) -> None:
        self.share, self.transform, self.passes = share, transform, Passes()
        self.workers_end: WorkersEnd | None = None  # For the workers that are started next.
        self._advised = False
        self._last_begun_in = 0  # A process id.

    def _in_worker(self) -> "WorkersEnd | None":
        """In a worker, catch up with the loader's process, and return the link to it."""
        link = self.workers_end if get_worker_info() else None
        if link and (news := link.news()):
            start, self.passes.chosen, samples = news
            self.passes.move(start)
            self.passes.current = None
            self.share.keep_first(samples)
        return link

    def _caller(self) -> Caller:
        link = self._in_worker()
        return link.caller if link else callers.find(self)

    def cursor(self, start: Start, caller: Caller) -> Cursor:
        sharding, rank = self.share.sharding_for(caller)
        cursor = Cursor(start.epoch, start.taken, sharding, rank, self.passes.serial)
        if start.taken and start.taken[-1][0] == sharding:
            cursor.history, cursor.first = start.taken[:-1], start.taken[-1][1]
            cursor.turns, cursor.done = start.turns, start.into_run
        elif start.turns.workers > 1:
            raise SnapshotError(
                "a worker's state resumes only with the same world size and batching; to change "
                "them, take the state from tqlite.Loader"
            )
        return cursor

    def length(self) -> int:
        caller = self._caller()
        self.share.meet()
        whole_epoch = self.cursor(Start(self.passes.upcoming().epoch), caller)
        return self.share.step_count(whole_epoch, caller)

    def set_epoch(self, epoch: int) -> None:
        caller = self._caller()
        loader = None if get_worker_info() else callers.accelerate_loader()
        if loader is None:
            self.passes.choose(epoch)
            return
        self.passes.follow(epoch)
        cursor = self.passes.current = self.cursor(self.passes.upcoming(), caller)
        cursor.read_ahead_by = "Accelerate"  # Or by rank 0, while this rank reads nothing.
        if caller.sliced and caller.direct and not loader.drop_last:
            # Accelerate fills the last batch up with repeats, and `gather_for_metrics` drops them
            # only if it knows how many are real. For an iterable dataset, it miscounts.
            samples = self.share.step_count(cursor, caller) - cursor.first
            loader.remainder = samples % (loader.batch_size * caller.divided_among)

    def begin(self) -> tuple[Cursor, Caller]:
        """Start a pass in this process."""
        caller, worker = self._caller(), get_worker_info()
        self.share.meet()
        for part in self.share.batcher.parts:
            part.access.check()
        start = self.passes.upcoming(caller.lightning_epoch)
        self._check_reader_is_known(start)
        cursor = self.passes.current = self.cursor(start, caller)
        worker_count = worker.num_workers if worker else 1
        if worker and cursor.turns.workers == 1 and worker_count > 1:
            cursor.first += worker.id * caller.run
            cursor.turns = Turns(worker_count, caller.run)
        elif cursor.turns.workers != worker_count:
            raise SnapshotError(
                f"this state is of one of {cursor.turns.workers} workers; resume it with as many"
            )
        if link := self._in_worker():
            step_count = self.share.step_count(cursor, caller)
            link.began(steps_left=cursor.first + cursor.done < step_count)
        elif caller.accelerate:
            cursor.read_ahead_by = "Accelerate"
        # A worker's count serves a dataset that loops over this one, until the loader's next pass.
        # torchdata may drop the empty rest of an epoch unread.
        if worker or (start.finished and start.restored):
            self.passes.count(cursor)
        return cursor, caller

    def _check_reader_is_known(self, start: Start) -> None:
        """Where a library's private names have changed, the program must say what we cannot see."""
        knows_epoch = self.passes.chosen or not (self.share.shuffle.on or start.taken)
        if not (knows_epoch and self.share.ranks.source == "given"):
            frameworks.check_loaded()
        if get_worker_info() and not loaders.can_watch():
            is_persistent, self._last_begun_in = self._last_begun_in == os.getpid(), os.getpid()
            if not knows_epoch or (is_persistent and self.passes.chosen):
                raise unsupported(
                    "torch",
                    "a DataLoader's workers cannot tell which epoch it is",
                    "call set_epoch before each epoch, and leave persistent_workers out",
                )

    def items(self, cursor: Cursor, caller: Caller, lane: int = 0, lanes: int = 1) -> Iterator[Any]:
        """What is left from the cursor on; with several `lanes`, every so many items of that."""
        batcher, stretches = self._cached_stretches(cursor, caller, lane, lanes)
        at_once = batcher.rows_in(_BYTES_AT_ONCE, _SAMPLES_AT_ONCE)
        items: Iterator[Any]
        if not cursor.sharding.batched:
            items = itertools.chain.from_iterable(map(batcher.samples, _runs(stretches, at_once)))
        elif isinstance(batcher, PackedRows):
            at_once = batcher.rows_in(_PACKED_AT_ONCE, _PACKED_AT_ONCE)
            runs = (run for stretch in stretches for run in _some_batches(stretch, at_once))
            items = itertools.chain.from_iterable(itertools.starmap(batcher.batches, runs))
        else:
            items = map(batcher.batch, itertools.chain.from_iterable(map(_batches, stretches)))
        return items if self.transform is None else map(self.transform, items)

    def batches_for_samples(self, cursor: Cursor, caller: Caller) -> Iterator[Any]:
        """In place of each sample that `items` would give, the batch that it is to be part of."""
        batcher, stretches = self._cached_stretches(cursor, caller, 0, 1)
        size = caller.batch_size or 1
        # Batches of one row stack whatever its length, and Accelerate cuts batches up.
        may_be_ragged = size > 1 and not caller.accelerate
        run = size * max(1, batcher.rows_in(_BYTES_AT_ONCE, _SAMPLES_AT_ONCE) // size)

        def copies(rows: Ints) -> list[Any]:
            batches = batcher.collated(rows, size, may_be_ragged)
            repeated = itertools.chain.from_iterable([batch] * size for batch in batches)
            return list(itertools.islice(repeated, len(rows)))

        return itertools.chain.from_iterable(map(copies, _runs(stretches, run)))

    def _cached_stretches(
        self, cursor: Cursor, caller: Caller, lane: int, lanes: int
    ) -> tuple[Batcher | PackedRows, Iterator[Stretch]]:
        """With what reads their rows."""
        share = self.share
        plan = share.plan(cursor.epoch, cursor.history, cursor.sharding)
        batcher = share.rows(plan)
        step_count, first = share.step_count(cursor, caller), cursor.done + lane
        rows_at_once = batcher.rows_in(ahead.STRETCH_BYTES, ahead.STRETCH_ROWS)
        span = lanes * max(1, rows_at_once * (len(plan.bounds) - 1) // max(1, len(plan.order)))

        def stretches() -> Iterator[Stretch]:
            for start in itertools.count(first, span):
                steps = cursor.steps(np.arange(start, start + span, lanes))
                if not len(steps := steps[steps < step_count]):
                    return
                rows, sizes = plan.rows_of(cursor.rank, steps)
                yield Stretch(rows, sizes, batcher.positions(rows))

        manner = Manner(share.shuffle.on is True, plan.world_size, cursor.turns.workers * lanes)
        if share.shuffle.by_blocks:
            unread = np.zeros(len(share), bool)
            for steps in compact.position_runs(step_count - cursor.first, span):
                unread[batcher.positions(plan.rows_of(cursor.rank, cursor.first + steps)[0])] = True
            manner = manner._replace(block_size=share.block_size, unread=unread)
        return batcher, ahead.of_parts(share.batcher, manner, self.advise_blocks, stretches())

    def advise_blocks(self) -> None:
        """Once, and from the loader's process, whose logging the program has set up."""
        if link := self.workers_end if get_worker_info() else None:
            link.waits_for_shuffle()
        elif not self._advised and self.share.block_size > 1:
            self._advised = True
            log.warning(
                "tqlite: training waits for the disk, because a full shuffle of partition %s reads "
                'its samples one by one; shuffle="blocks" reads them in large pieces',
                self.share.batcher.partitions,
            )

    def consumed(self, items: Iterator[Any], cursor: Cursor, caller: Caller) -> Iterator[Any]:
        """Hand the items on, moving the cursor, and count the pass once it is more than a peek."""
        peek_ends = cursor.done + caller.peek * caller.run
        for item in items:
            cursor.done += 1
            yield item
            if cursor.done == peek_ends:
                self.passes.count(cursor)
        within_a_peek = cursor.done < peek_ends and caller.batch_size is not None
        resumed = bool(cursor.first or cursor.history)
        if resumed or not within_a_peek or cursor.sharding.world_size == 1:
            self.passes.count(cursor)
        if not get_worker_info():
            self.end(cursor)

    def end(self, cursor: Cursor) -> None:
        # No rank has more steps, so any rank's state is finished.
        cursor.done = len(self.share.plan(cursor.epoch, cursor.history, cursor.sharding).bounds)
        self.share.end_pass(cursor, epochs_chosen=self.passes.chosen)

    def state(self) -> dict[str, Any]:
        self._in_worker()
        cursor = self.passes.current
        if cursor is None:
            start = self.passes.next
            position = start if start.taken else self.cursor(start, self._caller()).saved()
        elif cursor.read_ahead_by and not self._caller().stateful:
            raise SnapshotError(
                f"this dataset is read ahead by {cursor.read_ahead_by}, so it does not know what "
                f"was consumed; {_REMEDIES[cursor.read_ahead_by]}"
            )
        else:
            position = cursor.saved()
        return passes.as_state(self.share.snapshot, self.share.shuffle, self.share.recipe, position)

    def load(self, state: Mapping[str, Any]) -> None:
        caller = self._caller()
        snapshot, shuffle, recipe, start = passes.from_state(state)
        if shuffle != self.share.shuffle and (shuffle.on or self.share.shuffle.on):
            raise SnapshotError(
                f"the state was saved with {shuffle}, and this dataset has {self.share.shuffle}"
            )
        if caller.stateful and caller.divided_among > 1:
            raise SnapshotError(
                "Accelerate saves a dataset's state after it has read ahead for other ranks, so "
                "resuming would skip samples; set dispatch_batches=False, or resume with "
                "accelerator.skip_first_batches"
            )
        self.share.return_to(snapshot, recipe)
        chosen_epoch = self.passes.next.epoch if self.passes.chosen else start.epoch
        if start.turns.workers > 1:  # One worker cannot tell whether the others have finished.
            gives_way = chosen_epoch > start.epoch
        else:
            start = start._replace(finished=self._is_finished(start))
            gives_way = start.finished and chosen_epoch != start.epoch
        if gives_way:  # torchdata loads a state after the program has called `set_epoch`.
            return
        self.passes.load(start._replace(restored=caller.stateful))
        if link := self._in_worker():
            link.restored(start.epoch)

    def _is_finished(self, start: Start) -> bool:
        sharding, steps = start.taken[-1]
        return steps >= len(self.share.plan(start.epoch, start.taken[:-1], sharding).batches(0))


def _batches(stretch: Stretch) -> list[Ints]:
    return split_bytes(stretch.rows, stretch.sizes.tolist())


def _some_batches(stretch: Stretch, rows: int) -> Iterator[tuple[Ints, list[int]]]:
    """About that many rows at a time, with the sizes of their batches."""
    bounds = np.concatenate([[0], stretch.sizes.cumsum()])
    for some in slices(stretch.sizes, rows):
        yield stretch.rows[bounds[some.start] : bounds[some.stop]], stretch.sizes[some].tolist()


def _runs(stretches: Iterable[Stretch], size: int) -> Iterator[Ints]:
    """Their rows, `size` at a time."""
    rows = np.zeros(0, np.int64)
    for stretch in stretches:
        rows = np.concatenate([rows, stretch.rows])
        while len(rows) >= size:
            yield rows[:size]
            rows = rows[size:]
    if len(rows):
        yield rows
