"""Which samples make an epoch of a weighted mix. Saved states depend on every number here."""

from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from tqlite.data import blocks
from tqlite.data.order import Shuffle
from tqlite.errors import InvalidInputError
from tqlite.values.compact import Array, index_type

_INTERLEAVING = 1 << 31  # A use of an epoch's random numbers. Each source has one of the next.


class Weights(NamedTuple):
    """`parts` says how many of the batcher's parts each source has."""

    parts: tuple[int, ...]
    weights: tuple[float, ...] | None
    samples: int | None

    def sources(self, bounds: Array) -> Array:
        """Where each source's positions start, and where the last ends."""
        return bounds[np.cumsum([0, *self.parts])]  # type: ignore[no-any-return]

    def counts(self, bounds: Array) -> list[int]:
        """What each source gives to an epoch. The largest remainders are rounded up."""
        sizes = np.diff(self.sources(bounds)).tolist()
        weights, total = list(map(Fraction, self.weights or sizes)), self.samples or sum(sizes)
        exact = [total * weight / sum(weights) for weight in weights]
        counts = [int(share) for share in exact]
        by_remainder = sorted(range(len(exact)), key=lambda at: counts[at] - exact[at])
        for at in by_remainder[: total - sum(counts)]:
            counts[at] += 1
        for at, (weight, count) in enumerate(zip(weights, counts, strict=True)):
            if weight and not count:
                raise InvalidInputError(
                    f"source {at} of the mix would give none of an epoch's {total} samples; raise "
                    "its weight, or samples="
                )
        return counts

    def drawn(self, bounds: Array, shuffle: Shuffle, epoch: int, block_size: int) -> Array:
        """Each source is an endless stream of rounds through all its samples, from which every
        epoch takes the next ones."""
        starts, counts = self.sources(bounds).tolist(), self.counts(bounds)
        turns = _turns(counts, shuffle, epoch)
        drawn = np.empty(len(turns), index_type(starts[-1]))
        for source, count in enumerate(counts):
            size, first = starts[source + 1] - starts[source], epoch * count
            numbers = range(first // size, (first + count) // size + 1)
            rounds = [_round(size, shuffle, number, source, block_size) for number in numbers]
            drawn[turns == source] = np.concatenate(rounds)[first % size :][:count] + starts[source]
        return drawn


def _turns(counts: Sequence[int], shuffle: Shuffle, epoch: int) -> Array:
    """Whose turn each place is: at random in a full shuffle, and otherwise evenly spread."""
    turns = np.arange(len(counts), dtype=np.min_scalar_type(len(counts))).repeat(counts)
    if shuffle.on is True:
        shuffle.random(epoch, _INTERLEAVING).shuffle(turns)
        return turns
    moments = np.concatenate([(np.arange(count) + 0.5) / max(1, count) for count in counts])
    return turns[moments.argsort(kind="stable")]


def _round(size: int, shuffle: Shuffle, number: int, source: int, block_size: int) -> Array:
    use = _INTERLEAVING + 1 + source
    if not shuffle.by_blocks:
        return shuffle.permutation(size, number, use).astype(np.int64)
    sequence = shuffle.permutation(-(-size // block_size), number, use)
    return blocks.members(sequence.astype(np.int64), block_size, size)
