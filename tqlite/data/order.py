"""Which samples make which batch: a pure function of counts, seed, epoch and world size.

An epoch is one list of batches. Batch `j` is step `j // world_size` of rank `j % world_size`, so
after any number of steps the ranks together have consumed the start of the list.
"""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from tqlite.data import blocks
from tqlite.errors import InvalidInputError, brief
from tqlite.values.compact import Array, index_type, spans
from tqlite.values.names import check_choice, check_count

TAILS = ("even", "drop", "exact")

_BATCHES_A_POOL = 100  # Sorted together: enough for little padding, few enough to stay random.


@dataclass(frozen=True)
class Sharding:
    world_size: int
    batch_size: int | None
    max_tokens: int | None
    tail: str

    def __post_init__(self) -> None:
        for name in ("batch_size", "max_tokens"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, check_count(name, getattr(self, name), 1))
        check_choice("tail", self.tail, TAILS)

    @property
    def batched(self) -> bool:
        return self.batch_size is not None or self.max_tokens is not None


@dataclass(frozen=True)
class Shuffle:
    on: bool | Literal["blocks"]
    seed: int

    def __post_init__(self) -> None:
        if isinstance(self.on, str) and not self.by_blocks:
            raise InvalidInputError(
                f"shuffle must be True, False or 'blocks', not {brief(self.on)}"
            )
        object.__setattr__(self, "on", "blocks" if self.by_blocks else bool(self.on))
        object.__setattr__(self, "seed", check_count("seed", self.seed, -(1 << 63)))

    @property
    def by_blocks(self) -> bool:
        return isinstance(self.on, str) and self.on == "blocks"

    def random(self, epoch: int, use: int) -> np.random.RandomState:
        """RandomState's stream is fixed for good, so a saved state outlives NumPy versions."""
        return np.random.RandomState([*_halves(self.seed), *_halves(epoch), use])

    def permutation(self, count: int, epoch: int, use: int = 0) -> Array:
        order = np.arange(count, dtype=index_type(count))
        if self.on:
            self.random(epoch, use).shuffle(order)
        return order


def _halves(number: int) -> tuple[int, int]:
    return number & 0xFFFFFFFF, (number >> 32) & 0xFFFFFFFF


class Stream(NamedTuple):
    """An epoch's samples end to end, and the rows that are cut from that."""

    samples: Array
    bounds: Array  # Where each sample starts, and where the last ends.
    row_starts: Array
    row_ends: Array

    @classmethod
    def of(cls, samples: Array, lengths: Array, width: int) -> "Stream":
        samples = samples[(lengths > 0)[samples]]
        bounds = np.zeros(len(samples) + 1, np.int64)
        np.cumsum(lengths[samples], dtype=np.int64, out=bounds[1:])
        starts = np.arange(0, bounds[-1], width)
        return cls(samples, bounds, starts, np.minimum(starts + width, bounds[-1]))


class Plan(NamedTuple):
    order: Array  # Positions of samples. The first `distinct` hold each once; any more are repeats.
    bounds: Array  # Batch `j` is `order[bounds[j] : bounds[j + 1]]`.
    distinct: int
    world_size: int
    stream: Stream | None = None  # With one, `order` holds its rows in place of samples.

    def batches(self, rank: int) -> range:
        return range(rank, len(self.bounds) - 1, self.world_size)

    def rows_of(self, rank: int, steps: Array) -> tuple[Array, Array]:
        """Those of some of a rank's batches, back to back, and how many each has."""
        batches = rank + self.world_size * steps
        starts = self.bounds[batches]
        sizes = self.bounds[batches + 1] - starts
        return self.order[spans(starts, sizes)].astype(np.int64), sizes

    def after(self, steps: int) -> Array:
        """The samples that no rank has seen once each has taken `steps` steps."""
        taken = min(steps * self.world_size, len(self.bounds) - 1)
        return self.order[self.bounds[taken] : self.distinct]


def plan_epoch(
    count: int,
    lengths: Array | None,
    shuffle: Shuffle,
    epoch: int,
    sharding: Sharding,
    history: Sequence[tuple[Sharding, int]] = (),
    block_size: int = 1,
    *,
    drawn: Array | None = None,
    pack: int | None = None,
) -> Plan:
    """The batches of an epoch, less the steps that were taken under the shardings in `history`.

    The epoch is of the samples that are `drawn`, in that order, or else of all `count`.
    """
    if drawn is not None:
        count, lengths = len(drawn), None if lengths is None else lengths[drawn]
    kind = _BlockPlanner if shuffle.by_blocks else _Planner
    planner = kind(count, lengths, shuffle, epoch, block_size, is_ordered=drawn is not None)
    if pack is None:
        plan = planner.rest(history, sharding)
        return plan if drawn is None else plan._replace(order=drawn[plan.order])
    assert lengths is not None
    one_by_one = planner.rest((), Sharding(1, None, None, "exact"))
    stream = Stream.of(one_by_one.order, lengths, pack)
    rows = _RowPlanner(len(stream.row_starts), None, shuffle, epoch, 1, is_ordered=True)
    samples = stream.samples if drawn is None else drawn[stream.samples]
    return _without_repeats(rows.rest(history, sharding), stream._replace(samples=samples))


def _without_repeats(plan: Plan, stream: Stream) -> Plan:
    """Where rows are repeated to fill the last step, cut that step's rows into more of them."""
    world, rows = plan.world_size, plan.order[len(plan.order) - plan.world_size : plan.distinct]
    lengths = stream.row_ends[rows] - stream.row_starts[rows]
    if len(plan.order) <= plan.distinct or lengths.sum() < world:
        return plan._replace(stream=stream)
    sizes = _split(lengths, world)
    offsets, row_offsets = sizes.cumsum() - sizes, lengths.cumsum() - lengths
    of_row = row_offsets.searchsorted(offsets, "right") - 1
    starts = stream.row_starts[rows[of_row]] + offsets - row_offsets[of_row]
    order = np.concatenate([plan.order[:-world], len(stream.row_starts) + np.arange(world)])
    stream = stream._replace(
        row_starts=np.concatenate([stream.row_starts, starts]),
        row_ends=np.concatenate([stream.row_ends, starts + sizes]),
    )
    return Plan(order, plan.bounds, len(order), world, stream)


Batches = tuple[Array, Array]  # Their rows, back to back, and their sizes.


@dataclass
class _Planner:
    """`use` numbers the plans of one epoch, so that each has random numbers of its own."""

    count: int
    lengths: Array | None
    shuffle: Shuffle
    epoch: int
    block_size: int
    is_ordered: bool  # The rows come in the order that they are to have.

    def rest(self, history: Sequence[tuple[Sharding, int]], sharding: Sharding) -> Plan:
        rows = self.all_rows()
        for use, (earlier, steps) in enumerate(history, 1):
            rows = self.reordered(self.plan(rows, earlier, use).after(steps))
        return self.plan(rows, sharding, len(history) + 1)

    def all_rows(self) -> Array:
        if self.is_ordered:
            return np.arange(self.count, dtype=index_type(self.count))
        return self.shuffled_rows()

    def shuffled_rows(self) -> Array:
        return self.shuffle.permutation(self.count, self.epoch)

    def reordered(self, left_over: Array) -> Array:
        return left_over

    def plan(self, rows: Array, sharding: Sharding, use: int) -> Plan:
        world, count = sharding.world_size, len(rows)
        by_count = sharding.max_tokens is None or not count
        rows, sizes = (self.by_count if by_count else self.by_tokens)(rows, sharding, use)
        if sharding.tail == "even" and (short := -len(sizes) % world):
            rows = np.concatenate([rows, np.resize(rows[:short], short)])
            sizes = np.concatenate([sizes, np.ones(short, sizes.dtype)])
        bounds = np.zeros(len(sizes) + 1, index_type(len(rows)))
        np.cumsum(sizes, dtype=bounds.dtype, out=bounds[1:])
        return Plan(rows, bounds, count, world)

    def by_count(self, rows: Array, sharding: Sharding, use: int) -> Batches:
        size = sharding.batch_size or 1
        return rows, _fixed_sizes(len(rows), size, sharding.world_size, sharding.tail)

    def by_tokens(self, rows: Array, sharding: Sharding, use: int) -> Batches:
        batches, world = self.token_batches(rows, sharding, use), sharding.world_size
        rows, sizes = np.concatenate(batches), np.array([len(batch) for batch in batches])
        whole_steps = len(sizes) // world * world
        return rows, sizes[:whole_steps] if sharding.tail == "drop" else _split(sizes, world)

    def token_batches(self, rows: Array, sharding: Sharding, use: int) -> list[Array]:
        batches = self.bucketed(rows, sharding)
        return [batches[at] for at in self.shuffle.permutation(len(batches), self.epoch, use)]

    def bucketed(self, rows: Array, sharding: Sharding) -> list[Array]:
        assert self.lengths is not None
        assert sharding.max_tokens is not None
        return _bucketed(rows, self.lengths, sharding.max_tokens, sharding.batch_size or len(rows))


class _RowPlanner(_Planner):
    """Of packed rows. The last row may be short, and so stays the last of its rank."""

    def reordered(self, left_over: Array) -> Array:
        return np.sort(left_over)

    def by_count(self, rows: Array, sharding: Sharding, use: int) -> Batches:
        (_, sizes), world = super().by_count(rows, sharding, use), sharding.world_size
        if not self.shuffle.by_blocks:
            return rows, sizes
        before_last_step = sizes[: max(0, len(sizes) - 1) // world * world]
        return blocks.dealt(rows, before_last_step, world), sizes


class _BlockPlanner(_Planner):
    def shuffled_rows(self) -> Array:
        sequence = self.shuffle.permutation(-(-self.count // self.block_size), self.epoch)
        return blocks.members(sequence.astype(index_type(self.count)), self.block_size, self.count)

    def reordered(self, left_over: Array) -> Array:
        is_left, rows = np.zeros(self.count, bool), self.all_rows()
        is_left[left_over] = True
        return rows[is_left[rows]]

    def by_count(self, rows: Array, sharding: Sharding, use: int) -> Batches:
        (_, sizes), world = super().by_count(rows, sharding, use), sharding.world_size
        used, dropped = np.split(rows, [sizes.sum()])
        random = self.shuffle.random(self.epoch, use)
        windows = blocks.shuffled_windows(used, self.block_size, world, random)
        return blocks.dealt(np.concatenate([*windows, dropped]), sizes, world), sizes

    def by_tokens(self, rows: Array, sharding: Sharding, use: int) -> Batches:
        rows, sizes = super().by_tokens(rows, sharding, use)
        sizes = blocks.in_turns(sizes, sharding.world_size)
        return blocks.dealt(rows, sizes, sharding.world_size), sizes

    def token_batches(self, rows: Array, sharding: Sharding, use: int) -> list[Array]:
        assert self.lengths is not None
        assert sharding.max_tokens is not None
        # A row weighs what it takes of a batch, so that the ranks' stretches make as many batches.
        lightest = sharding.max_tokens // (sharding.batch_size or sharding.max_tokens)
        weights = np.maximum(self.lengths[rows], max(1, min(lightest, int(self.lengths.max()))))
        random, world = self.shuffle.random(self.epoch, use), sharding.world_size
        batches = []
        for window in blocks.shuffled_windows(rows, self.block_size, world, random, weights):
            some = self.bucketed(window, sharding)
            batches += [some[at] for at in random.permutation(len(some))]
        return batches


def _fixed_sizes(count: int, size: int, world: int, tail: str) -> Array:
    """Full batches, and as few shrunken ones as give every rank the same number."""
    full, rest = divmod(count, size * world)
    dtype = index_type(max(count, size))
    if tail == "drop" or not rest:
        return np.full(full * world, size, dtype)
    if count < (full + 1) * world:  # Too few rows for that: every batch is one row.
        return np.ones(count, dtype)
    shrunk = world
    while rest < shrunk:
        full, rest, shrunk = full - 1, rest + size * world, shrunk + world
    sizes = np.full(full * world + shrunk, size, dtype)
    sizes[-shrunk:] = rest // shrunk + (np.arange(shrunk) < rest % shrunk)
    return sizes


def _bucketed(rows: Array, lengths: Array, budget: int, most_rows: int) -> list[Array]:
    """Batches of similar lengths whose rows times longest row is within the budget."""
    typical = min(most_rows, max(1, budget // max(1, int(lengths[rows].mean()))))
    batches, pool_size = [], _BATCHES_A_POOL * typical
    for start in range(0, len(rows), pool_size):
        pool = rows[start : start + pool_size]
        pool = pool[np.argsort(-lengths[pool], kind="stable")]
        at = 0
        while at < len(pool):
            size = min(most_rows, budget // max(1, int(lengths[pool[at]])))
            batches.append(pool[at : at + size])
            at += size
    return batches


def _split(sizes: Array, world: int) -> Array:
    """Cut the largest batches into more parts until the ranks have the same number, if they can."""
    parts, each = [1] * len(sizes), sizes.tolist()
    largest = [(-float(size), at) for at, size in enumerate(each)]
    heapq.heapify(largest)
    for _ in range(min(-len(sizes) % world, sum(each) - len(each))):
        _, at = heapq.heappop(largest)
        parts[at] += 1
        heapq.heappush(largest, (-each[at] / parts[at], at))
    return np.array(
        [(size + n) // count for size, count in zip(each, parts, strict=True) for n in range(count)]
    )
