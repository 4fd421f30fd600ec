"""The figures of one field or tag, gathered a batch at a time in bounded memory."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, Literal, TypedDict

import numpy as np

from tqlite.values.dtypes import OBJECT, Array

BINS = 16
_MAX_CATEGORIES = 1000
_NUMBERS = {bool, int, float}
_SIZED = {str, bytes, list, tuple, set, dict}


class Bins(TypedDict):
    start: float
    width: float
    counts: list[int]


class Figures(TypedDict, total=False):
    """Of one field or tag: how many samples have it, and its `types`. If it holds numbers, theirs
    from `over` to `histogram`, which are over "samples" or over the "elements" of tensors. With
    `summed`, each sample counts as the sum of its elements. `lengths` has the same figures for the
    lengths of its rows. `distinct` counts its texts, if there are at most 1000, and `common` the
    most frequent."""

    count: int
    types: list[str]
    over: Literal["samples", "elements"]
    summed: bool
    nan: int
    inf: int
    min: float
    mean: float
    max: float
    std: float
    histogram: Bins
    lengths: "Figures"
    distinct: int
    common: dict[str, int]


class _Numbers:
    """Range, mean, spread and histogram of the finite numbers, and counts of the others."""

    def __init__(self) -> None:
        self.count = self.nan = self.inf = 0
        self.min, self.max, self.mean, self._squares = math.inf, -math.inf, 0.0, 0.0
        self._exponent = -1000  # Bin `i` starts at `i * 2 ** exponent`, so bins merge exactly.
        self._bins: dict[int, int] = defaultdict(int)

    def add(self, values: Array) -> None:
        whole, values = values.dtype.kind != "f", values.ravel()
        if not whole and not (finite := np.isfinite(values)).all():
            nan = int(np.isnan(values).sum())
            self.nan += nan
            self.inf += int((~finite).sum()) - nan
            values = values[finite]
        if not len(values):
            return
        values = values.view(np.uint8) if values.dtype == bool else values
        self.min, self.max = min(self.min, values.min().item()), max(self.max, values.max().item())
        wide = values.astype(np.float64)
        with np.errstate(all="ignore"):
            mean = float(np.add.reduce(wide)) / len(wide)  # `mean` and `var` start slowly.
            squares = float(np.add.reduce(np.square(wide - mean)))
        total = self.count + len(wide)
        shift, share = mean - self.mean, len(wide) / total
        self._squares += squares + shift * shift * self.count * share
        self.mean, self.count = self.mean + shift * share, total
        self._count_bins(wide, whole)

    def _count_bins(self, values: Array, whole: bool) -> None:
        span = max(self.max / BINS - self.min / BINS, max(abs(self.min), abs(self.max)) * 2.0**-50)
        exponent = max(
            self._exponent, math.frexp(span)[1] if span else -1000, 0 if whole else -1000
        )
        if exponent > self._exponent:
            merged: dict[int, int] = defaultdict(int)
            for at, count in self._bins.items():
                merged[at >> (exponent - self._exponent)] += count
            self._bins, self._exponent = merged, exponent
        bins = np.floor(np.ldexp(values, -exponent)).astype(np.int64)
        first = int(bins.min())
        for at, count in enumerate(np.bincount(bins - first).tolist(), first):
            self._bins[at] += count

    def as_json(self) -> Figures:
        if not self.count:
            return {"nan": self.nan, "inf": self.inf} if self.nan or self.inf else {}
        span, width = range(min(self._bins), max(self._bins) + 1), math.ldexp(1, self._exponent)
        counts = [self._bins[at] for at in span]
        return {
            "nan": self.nan,
            "inf": self.inf,
            "min": self.min,
            "mean": self.mean,
            "max": self.max,
            "std": math.sqrt(self._squares / self.count),
            "histogram": {"start": span.start * width, "width": width, "counts": counts},
        }


class Tally:
    """Of one field or tag."""

    def __init__(self) -> None:
        self.count = 0
        self.types: set[str] = set()
        self.has_elements = self.is_summed = False
        self.values, self.lengths = _Numbers(), _Numbers()
        self.texts: Counter[str] | None = Counter()  # None once there are too many.

    def add_numbers(self, values: Sequence[Any]) -> None:
        """What is no number is passed over."""
        numbers = np.array(list(filter(_is_number, values)))
        self.values.add(numbers.astype(np.float64) if numbers.dtype == object else numbers)

    def add_objects(self, values: Sequence[Any]) -> None:
        self.count += len(values)
        kinds = set(map(type, values))
        self.types.update(
            kind.__name__ if kind.__module__ == "builtins" else OBJECT for kind in kinds
        )
        if kinds & _NUMBERS:
            self.add_numbers(values)
        if kinds & _SIZED:
            self.lengths.add(np.array([len(v) for v in values if type(v) in _SIZED], np.int64))
        if self.texts is not None and str in kinds:
            self.texts.update(value[:100] for value in values if type(value) is str)
            if len(self.texts) > _MAX_CATEGORIES:
                self.texts = None

    def as_json(self) -> Figures:
        figures: Figures = {"count": self.count, "types": sorted(self.types)}
        if numbers := self.values.as_json():
            figures["over"] = "elements" if self.has_elements else "samples"
            if self.is_summed:
                figures["summed"] = True
            figures.update(numbers)
        if self.lengths.count:
            figures["lengths"] = self.lengths.as_json()
        if self.texts:
            figures["distinct"] = len(self.texts)
            figures["common"] = dict(self.texts.most_common(8))
        return figures


def _is_number(value: Any) -> bool:
    return type(value) in (bool, float) or (type(value) is int and abs(value) < 1 << 1000)
