"""A loader's statistics, in fixed memory: waits are counted in histograms, which cannot
overflow."""

import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

_BINS_AN_OCTAVE = 16  # So a percentile is within 2.2% of the true one.
_SHORTEST = 1e-7
_BINS = _BINS_AN_OCTAVE * 64  # Up to longer than any program runs.


class Histogram:
    """Written by one thread, and read by any."""

    def __init__(self) -> None:
        self.counts = [0] * _BINS
        self.total = 0.0

    def record(self, seconds: float) -> None:
        self.counts[int(math.log2(seconds / _SHORTEST + 1) * _BINS_AN_OCTAVE)] += 1
        self.total += seconds

    @classmethod
    def sum(cls, histograms: Iterable["Histogram"]) -> "Histogram":
        whole = cls()
        for histogram in histograms:
            whole.counts = list(map(operator.add, whole.counts, histogram.counts))
            whole.total += histogram.total
        return whole

    def since(self, earlier: "Histogram") -> "Histogram":
        rest = Histogram()
        rest.counts = list(map(operator.sub, self.counts, earlier.counts))
        rest.total = self.total - earlier.total
        return rest


@dataclass(frozen=True)
class Waits:
    """In seconds."""

    mean: float
    p90: float
    p99: float
    total: float

    @classmethod
    def of(cls, histogram: Histogram) -> "Waits":
        counts, total = histogram.counts, histogram.total
        count = sum(counts)

        def percentile(share: float) -> float:
            seen = 0
            for at, more in enumerate(counts):
                seen += more
                if more and seen >= share * count:
                    return float(_SHORTEST * (2 ** ((at + 0.5) / _BINS_AN_OCTAVE) - 1))
            return 0.0

        return cls(total / max(1, count), percentile(0.9), percentile(0.99), total)

    def __str__(self) -> str:
        return (
            f"mean {1e3 * self.mean:.3g} ms, p90 {1e3 * self.p90:.3g} ms, p99 "
            f"{1e3 * self.p99:.3g} ms"
        )


@dataclass(frozen=True)
class LoaderStats:
    """Of one iteration so far, or of one interval of it."""

    elapsed: float
    num_items: int  # What the consumer has taken: batches, or samples.
    num_bytes: int
    producer_wait: Waits  # For room in the queue: long when training is the slower side.
    consumer_wait: Waits  # For an item: long when training waits for data.
    occupancy_rate: float  # The share of the time in which the next item was ready.

    @property
    def qps(self) -> float:
        """Items taken in a second."""
        return self.num_items / self.elapsed if self.elapsed else 0.0

    @property
    def bytes_per_second(self) -> float:
        """Of the tensors, arrays and text in those items."""
        return self.num_bytes / self.elapsed if self.elapsed else 0.0

    def __str__(self) -> str:
        return (
            f"{self.num_items} items in {self.elapsed:.2f} s ({self.qps:.1f}/s, "
            f"{self.bytes_per_second / 1e6:.1f} MB/s), queue occupied {self.occupancy_rate:.0%}; "
            f"consumer waits {self.consumer_wait}; producer waits {self.producer_wait}"
        )


class Totals(NamedTuple):
    """What an iteration has counted up to one moment."""

    elapsed: float
    items: int
    size: int
    empty: float  # Seconds in which the next item was not ready.
    producers: Histogram
    consumer: Histogram

    def since(self, earlier: "Totals") -> "Totals":
        return Totals(
            self.elapsed - earlier.elapsed,
            self.items - earlier.items,
            self.size - earlier.size,
            self.empty - earlier.empty,
            self.producers.since(earlier.producers),
            self.consumer.since(earlier.consumer),
        )

    def stats(self) -> LoaderStats:
        occupancy = max(0.0, 1 - self.empty / self.elapsed) if self.items else 0.0
        waits = Waits.of(self.producers), Waits.of(self.consumer)
        return LoaderStats(self.elapsed, self.items, self.size, *waits, occupancy)
