"""A snapshot that the ranks agree on, and this rank's share of each epoch of it."""

import collections
import dataclasses
import itertools
import logging
from typing import Any

import numpy as np
from torch.utils.data import get_worker_info

from tqlite.catalog import reads
from tqlite.data import blocks, board, order
from tqlite.data.access import Access
from tqlite.data.batching import Batcher
from tqlite.data.callers import Caller
from tqlite.data.drawing import Weights
from tqlite.data.meeting import Meeting, Offer
from tqlite.data.order import Plan, Sharding, Shuffle
from tqlite.data.packing import PackedRows, Packer
from tqlite.data.parts import Part
from tqlite.data.passes import Cursor, Taken
from tqlite.data.ranks import Ranks
from tqlite.data.selection import Selection, Snapshot, empty, select
from tqlite.data.shaped import Style
from tqlite.data.views import Query
from tqlite.disk import memory
from tqlite.disk.locks import Pin
from tqlite.engine.engine import Handle
from tqlite.errors import InvalidInputError, SnapshotError

log = logging.getLogger("tqlite")

_MANY = 500_000  # Selecting that many samples frees tens of megabytes.

# Ranks know a dataset by its number: among all that they made together, or for one made before they
# could meet, among those that are like it.
_made_together = itertools.count()
_made_alone: collections.Counter[str] = collections.Counter()


def meeting_for_new_dataset(ranks: Ranks) -> Meeting | None:
    store = None if get_worker_info() else board.find(ranks)
    if store is None:
        return None
    return Meeting(store, str(next(_made_together)), ranks.rank, ranks.world_size)


def changed(what: str, partitions: str) -> SnapshotError:
    return SnapshotError(
        f"{what} does not match these samples of partition {partitions}: it is of other data, "
        "fields or filters, or its samples were overwritten or cleared since"
    )


def agreed_batcher(
    handle: Handle, query: Query, style: Style, wanted: Snapshot | None, meeting: Meeting | None
) -> Batcher:
    with Pin(handle.path):  # Nothing is unlinked between reading the catalog and pinning its rows.
        selection = select(handle, query)
        if not len(selection) and wanted is None:
            filtered = query.tests or query.keys is not None
            raise empty(query, "none match the filters" if filtered else "it has none")
        count = len(selection) if wanted is None else min(len(selection), wanted.samples)
        if meeting:
            chosen = meeting.choose(Offer(count, selection.version))
            selection = _caught_up(handle, query, selection, chosen)
            count = min(len(selection), chosen.samples)
        selection = selection.first(count)
        access = Access(handle.path, selection.segments(), unmapped=handle.options.verify)
    if wanted is not None and selection.snapshot() != wanted:
        raise changed("the snapshot", repr(query.partition))
    if count > _MANY:
        memory.return_free_memory()
    return Batcher(
        [Part(selection, query.picks, access, style, handle.options.allow_pickle)], style
    )


def _caught_up(handle: Handle, query: Query, selection: Selection, chosen: Offer) -> Selection:
    """Select again, if a rank that went ahead has seen puts that this one had not."""
    if len(selection) >= chosen.samples:
        return selection

    def awaited() -> str | None:
        behind = handle.read(reads.version) < chosen.version
        return f"the {chosen.samples} samples that another rank has" if behind else None

    board.wait_for(awaited, "Flush the writer, or bring every copy of the store up to date")
    return select(handle, query)


class Share:
    def __init__(
        self,
        batcher: Batcher,
        sharding: Sharding,
        shuffle: Shuffle,
        ranks: Ranks,
        meeting: Meeting | None,
        weights: Weights | None = None,
    ) -> None:
        self.ranks, self.shuffle, self.weights = ranks, shuffle, weights
        self.sharding, self._meeting = sharding, meeting
        self._use(batcher)
        self._name_for_later: str | None = None
        if meeting:
            self._report(meeting)
        elif ranks.source != "given":
            likeness = repr((batcher.partitions, sharding.batch_size, shuffle.on))
            _made_alone[likeness] += 1
            self._name_for_later = f"{likeness}/{_made_alone[likeness]}"
        self._warned_of_no_meeting = False
        self._check_tail()

    def _use(self, batcher: Batcher) -> None:
        budget = self.sharding.max_tokens
        self._lengths = None if budget is None else batcher.token_lengths(budget)
        self.batcher, self._packer = batcher, Packer(batcher) if batcher.style.pack else None
        self._counts = self.weights and self.weights.counts(batcher.bounds)
        self.block_size = blocks.block_size(len(self), batcher.raw_bytes)
        self._planned: tuple[Any, Plan] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_planned": None, "_meeting": None}

    def __len__(self) -> int:
        return len(self.batcher)

    @property
    def batched(self) -> bool:
        return self.sharding.batched

    @property
    def snapshot(self) -> Snapshot:
        return self.batcher.snapshot

    @property
    def recipe(self) -> dict[str, Any]:
        """What else an epoch's batches depend on, as JSON values."""
        style = self.batcher.style
        max_length = style.max_length if style.pack or style.by_tokens else None
        given = {"pack": style.pack, "max_length": max_length, "shares": self._counts}
        return {name: value for name, value in given.items() if value}

    def keep_first(self, count: int) -> None:
        """A mix is never cut: if its ranks differ, they find that out."""
        if count < len(self) and len(self.batcher.parts) == 1:
            self._use(self.batcher.as_of(Snapshot(count, "")))

    def return_to(self, snapshot: Snapshot, recipe: dict[str, Any]) -> None:
        """Leave out the samples that were appended since a state was saved."""
        if snapshot != self.snapshot:
            batcher = self.batcher.as_of(snapshot)
            if batcher.snapshot != snapshot:
                raise changed("the state's snapshot", batcher.partitions)
            self._use(batcher)
        if recipe != self.recipe:
            raise SnapshotError(
                f"the state was saved with {recipe or 'no packing or weights'}, and this dataset "
                f"has {self.recipe or 'none'}"
            )

    def rows(self, plan: Plan) -> Batcher | PackedRows:
        """What reads the rows of a plan."""
        if self._packer and plan.stream:
            return PackedRows(self._packer, plan.stream)
        return self.batcher

    def all_rows(self) -> Batcher | PackedRows:
        """Every sample once, in order."""
        if self._packer is None:
            return self.batcher
        stream = order.Stream.of(np.arange(len(self)), self._packer.lengths, self._packer.width)
        return PackedRows(self._packer, stream)

    def _own_sharding(self) -> Sharding:
        return dataclasses.replace(self.sharding, world_size=self.ranks.world_size)

    def sharding_for(self, caller: Caller) -> tuple[Sharding, int]:
        """How an epoch is divided for this caller, and which rank's part it gets."""
        self.ranks.refresh()
        self._check_caller(caller)
        if caller.accelerate and self.ranks.source != "given":
            return dataclasses.replace(self.sharding, world_size=1), 0
        sharding = self._own_sharding()
        if caller.predicting and sharding.tail == "even":
            sharding = dataclasses.replace(sharding, tail="exact")
        return sharding, self.ranks.rank

    def _check_caller(self, caller: Caller) -> None:
        if self.batched and caller.direct and caller.batch_size is not None:
            raise InvalidInputError(
                "this dataset yields whole batches, and its DataLoader would batch them again; "
                "give the DataLoader batch_size=None, or under Trainer, make the dataset without "
                "batch_size and max_tokens"
            )
        if caller.divided_among == 1:
            return
        if self.ranks.source == "given" and self.ranks.world_size > 1:
            raise InvalidInputError(
                "Accelerate would divide this rank's share among the ranks again; make the "
                "dataset without rank and world_size"
            )
        if caller.direct and self.batched and (caller.sliced or self.sharding.max_tokens):
            raise InvalidInputError(
                "Accelerate cannot divide this dataset's batches among the ranks; leave its loader "
                "out of accelerator.prepare, as the dataset divides them itself"
            )

    def plan(self, epoch: int, history: Taken, sharding: Sharding) -> Plan:
        which, planned = (epoch, history, sharding), self._planned
        if planned is None or planned[0] != which:
            lengths = self._packer.lengths if self._packer else self._lengths
            budgets = [s.max_tokens for s in (sharding, *dict(history)) if s.max_tokens]
            if lengths is None and budgets:
                lengths = self.batcher.token_lengths(max(budgets))
            drawn = None
            if self.weights:
                drawn = self.weights.drawn(
                    self.batcher.bounds, self.shuffle, epoch, self.block_size
                )
            of_epoch = self.shuffle, epoch, sharding, history, self.block_size
            pack = self.batcher.style.pack
            plan = order.plan_epoch(len(self), lengths, *of_epoch, drawn=drawn, pack=pack)
            planned = self._planned = which, plan
        return planned[1]

    def step_count(self, cursor: Cursor, caller: Caller) -> int:
        """The rank's steps in the cursor's epoch. A sample that repeats only to even out the ranks
        is left out where a `DataLoader` makes as many batches without it."""
        plan = self.plan(cursor.epoch, cursor.history, cursor.sharding)
        steps = plan.batches(cursor.rank)
        if not (steps and caller.direct and caller.batch_size):
            return len(steps)
        repeats = plan.bounds[steps[-1]] >= plan.distinct
        decides_a_batch = (len(steps) - (not caller.drop_last)) % caller.batch_size == 0
        return len(steps) - int(repeats and not decides_a_batch)

    def _check_tail(self) -> None:
        sharding = self._own_sharding()
        if sharding.tail == "exact" or (sharding.tail == "even" and sharding.world_size == 1):
            return
        plan, rows = self.plan(0, (), sharding), "rows" if self._packer else "samples"
        if len(plan.bounds) == 1:
            raise InvalidInputError(
                f"the dataset would be empty: {plan.distinct} {rows} do not fill a batch on each "
                f"of {sharding.world_size} ranks, and tail='drop' drops the rest"
            )
        if len(plan.order) > plan.distinct:
            log.warning(
                "tqlite: repeating %d of %d %s each epoch, where the ranks would otherwise "
                "not take the same steps",
                len(plan.order) - plan.distinct,
                plan.distinct,
                rows,
            )

    def _report(self, meeting: Meeting) -> None:
        meeting.report(
            self.snapshot.digest, repr((self.shuffle, self._own_sharding(), self.recipe))
        )

    def meet(self, *, workers_have_begun: bool = False) -> None:
        """Compare with the ranks that have come so far. A dataset made before its process group
        meets them here for the first time."""
        if get_worker_info():
            return
        self.ranks.refresh()
        if self._meeting and self._meeting.reachable:
            self._meeting.compare(wait=False)
        elif self._name_for_later and self.ranks.world_size > 1:
            self._meet_late(self._name_for_later, may_cut=not workers_have_begun)

    def _meet_late(self, name: str, *, may_cut: bool) -> None:
        store = board.find(self.ranks)
        if store is None:
            if not self._warned_of_no_meeting:
                log.warning(
                    "tqlite: with no process group, ranks cannot compare their snapshots; if the "
                    "store has a writer, start the group first, or give all ranks one snapshot="
                )
            self._warned_of_no_meeting = True
            return
        meeting = Meeting(store, name, self.ranks.rank, self.ranks.world_size)
        with meeting.sharing_failure():
            chosen = meeting.choose(Offer(len(self), self.batcher.parts[0].selection.version))
            if may_cut:
                self.keep_first(chosen.samples)
            self._check_tail()
            self._report(meeting)
        self._meeting = meeting

    def end_pass(self, cursor: Cursor, *, epochs_chosen: bool) -> None:
        """A share is only right if the other ranks read theirs, so this waits until they can."""
        meeting = self._meeting
        if meeting and meeting.reachable and cursor.sharding.world_size > 1:
            meeting.compare(wait=True)
            if self.shuffle.on and not epochs_chosen and cursor.sharding.tail != "exact":
                meeting.compare_epochs(cursor.epoch)
