"""Which samples make which batch: a pure function of counts, seed, epoch and world size.

An epoch is one list of batches. Batch `j` is step `j // world_size` of rank `j % world_size`, so
after any number of steps the ranks together have consumed the start of the list.
"""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tqlite.values.compact import Array, index_type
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
    on: bool
    seed: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "seed", check_count("seed", self.seed, -(1 << 63)))

    def permutation(self, count: int, epoch: int, use: int = 0) -> Array:
        order = np.arange(count, dtype=index_type(count))
        if self.on:
            # RandomState's stream is fixed for good, so a saved state outlives NumPy versions.
            words = [*_halves(self.seed), *_halves(epoch), use]
            np.random.RandomState(words).shuffle(order)
        return order


def _halves(number: int) -> tuple[int, int]:
    return number & 0xFFFFFFFF, (number >> 32) & 0xFFFFFFFF


class Plan(NamedTuple):
    order: Array  # Positions of samples. The first `distinct` hold each once; any more are repeats.
    bounds: Array  # Batch `j` is `order[bounds[j] : bounds[j + 1]]`.
    distinct: int
    world_size: int

    def batches(self, rank: int) -> range:
        return range(rank, len(self.bounds) - 1, self.world_size)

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
) -> Plan:
    """The batches of an epoch, less the steps that were taken under the shardings in `history`."""
    rows = shuffle.permutation(count, epoch)
    for use, (earlier, steps) in enumerate(history, 1):
        rows = _plan(rows, lengths, earlier, shuffle, epoch, use).after(steps)
    return _plan(rows, lengths, sharding, shuffle, epoch, len(history) + 1)


def _plan(
    rows: Array, lengths: Array | None, sharding: Sharding, shuffle: Shuffle, epoch: int, use: int
) -> Plan:
    world, count = sharding.world_size, len(rows)
    if sharding.max_tokens is None or not count:
        sizes = _fixed_sizes(count, sharding.batch_size or 1, world, sharding.tail)
    else:
        assert lengths is not None
        batches = _bucketed(rows, lengths, sharding.max_tokens, sharding.batch_size or count)
        batches = [batches[at] for at in shuffle.permutation(len(batches), epoch, use)]
        rows, sizes = np.concatenate(batches), np.array([len(batch) for batch in batches])
        whole_steps = len(sizes) // world * world
        sizes = sizes[:whole_steps] if sharding.tail == "drop" else _split(sizes, world)
    if sharding.tail == "even" and (short := -len(sizes) % world):
        rows = np.concatenate([rows, np.resize(rows[:short], short)])
        sizes = np.concatenate([sizes, np.ones(short, sizes.dtype)])
    bounds = np.zeros(len(sizes) + 1, index_type(len(rows)))
    np.cumsum(sizes, dtype=bounds.dtype, out=bounds[1:])
    return Plan(rows, bounds, count, world)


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
