"""Statistics of fields and tags, gathered in one pass and bounded memory."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypedDict

import numpy as np

from tqlite.engine.reading import ValueReader, raw_values
from tqlite.errors import FieldNotFoundError, InvalidInputError, listed
from tqlite.scan import Scan, pieces, score
from tqlite.values import dtypes
from tqlite.values.batch import Batch, Column
from tqlite.values.dtypes import OBJECT, Array
from tqlite.values.extents import Data
from tqlite.values.sample import plain_tag, to_json
from tqlite.values.tags import Tag

BINS = 16
MAX_GROUPS = 100_000
_MAX_CATEGORIES = 1000


class Bins(TypedDict):
    start: float
    width: float
    counts: list[int]


class Figures(TypedDict, total=False):
    """Of one field or tag: how many samples have it, and its `types`. If it holds numbers, theirs
    from `nan` to `histogram`. `lengths` has the same for the lengths of its rows. `distinct` counts
    its texts, if there are at most 1000, and `common` the most frequent."""

    count: int
    types: list[str]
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


class GroupStats(TypedDict, total=False):
    """Of a partition, or with `by`, of its samples whose value of that tag is `group`."""

    partition: str
    by: str | list[str]
    group: Any
    samples: int
    fields: dict[str, Figures]
    tags: dict[str, Figures]


class _Numbers:
    """Range, mean, spread and histogram of the finite numbers, and counts of the others."""

    def __init__(self) -> None:
        self.count = self.nan = self.inf = 0
        self.min, self.max, self.mean, self._squares = math.inf, -math.inf, 0.0, 0.0
        self._exponent = -1000  # Bin `i` starts at `i * 2 ** exponent`, so bins merge exactly.
        self._bins: Counter[int] = Counter()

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
            mean, spread, total = float(wide.mean()), float(wide.var()), self.count + len(wide)
        shift, share = mean - self.mean, len(wide) / total
        self._squares += spread * len(wide) + shift * shift * self.count * share
        self.mean, self.count = self.mean + shift * share, total
        self._count_bins(wide, whole)

    def _count_bins(self, values: Array, whole: bool) -> None:
        span = max(self.max / BINS - self.min / BINS, max(abs(self.min), abs(self.max)) * 2.0**-50)
        exponent = max(
            self._exponent, math.frexp(span)[1] if span else -1000, 0 if whole else -1000
        )
        if exponent > self._exponent:
            merged: Counter[int] = Counter()
            for at, count in self._bins.items():
                merged[at >> (exponent - self._exponent)] += count
            self._bins, self._exponent = merged, exponent
        bins = np.floor(np.ldexp(values, -exponent)).astype(np.int64)
        first = int(bins.min())
        self._bins.update(dict(enumerate(np.bincount(bins - first).tolist(), first)))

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


class _Tally:
    """Of one field or tag."""

    def __init__(self) -> None:
        self.count = 0
        self.types: set[str] = set()
        self.values, self.lengths = _Numbers(), _Numbers()
        self.texts: Counter[str] | None = Counter()  # None once there are too many.

    def add_objects(self, values: Sequence[Any]) -> None:
        self.count += len(values)
        kinds = set(map(type, values))
        self.types.update(
            kind.__name__ if kind.__module__ == "builtins" else OBJECT for kind in kinds
        )
        numbers = np.array(list(filter(_is_number, values)))
        self.values.add(numbers.astype(np.float64) if numbers.dtype == object else numbers)
        sized = (str, bytes, list, tuple, set, dict)
        self.lengths.add(np.array([len(v) for v in values if type(v) in sized], np.int64))
        if self.texts is not None:
            self.texts.update(value[:100] for value in values if type(value) is str)
            if len(self.texts) > _MAX_CATEGORIES:
                self.texts = None

    def as_json(self) -> Figures:
        figures: Figures = {"count": self.count, "types": sorted(self.types)}
        figures.update(self.values.as_json())
        if self.lengths.count:
            figures["lengths"] = self.lengths.as_json()
        if self.texts:
            figures["distinct"] = len(self.texts)
            figures["common"] = dict(self.texts.most_common(8))
        return figures


def _is_number(value: Any) -> bool:
    return type(value) in (bool, float) or (type(value) is int and abs(value) < 1 << 1000)


@dataclass
class _Group:
    values: list[Any]  # Of the tags that samples are grouped by; None for one that they lack.
    samples: int = 0
    fields: dict[str, _Tally] = field(default_factory=lambda: defaultdict(_Tally))
    tags: dict[str, _Tally] = field(default_factory=lambda: defaultdict(_Tally))

    def order(self) -> list[tuple[int, Any]]:
        """Numbers, then text, then anything else."""
        return [(2, to_json(v)) if score(v) is None else (type(v) is str, v) for v in self.values]

    def as_json(self, partition: str, by: list[str]) -> GroupStats:
        line: GroupStats = {"partition": partition}
        if by:
            line["by"], line["group"] = (by, self.values) if by[1:] else (by[0], self.values[0])
        line["samples"] = self.samples
        line["fields"] = {name: self.fields[name].as_json() for name in sorted(self.fields)}
        line["tags"] = {name: self.tags[name].as_json() for name in sorted(self.tags)}
        return line


def gather(scan: Scan, by: list[str], names: list[str]) -> list[GroupStats]:
    """The figures of the named fields and tags, or of all."""
    paths = scan._paths([(name,) for name in names] or None)
    partitions: dict[str, dict[str, _Group]] = {}
    for page in scan._pages():
        groups = partitions.setdefault(page.partition.name, {})
        for batch in pieces(page, paths):
            members, labels = _add_tags(groups, batch, by, names)
            reader = ValueReader.of(scan._reader, batch, unmapped=True)
            for column in batch.all_columns(paths):
                ordered = column.part(labels[column.positions].argsort(kind="stable"))
                _add_column(members, labels[ordered.positions], ordered, reader)
    every = [group for groups in partitions.values() for group in groups.values()]
    seen = {name for group in every for name in (*group.fields, *group.tags)}
    seen |= {name.partition(".")[0] for name in seen}
    seen |= {name for at, name in enumerate(by) if any(g.values[at] is not None for g in every)}
    if every and (absent := [name for name in (*names, *by) if name not in seen]):
        raise FieldNotFoundError(f"no sample has a field or tag {listed(absent)}")
    return [
        group.as_json(partition, by)
        for partition, groups in partitions.items()
        if not by or any(value is not None for group in groups.values() for value in group.values)
        for group in sorted(groups.values(), key=_Group.order)
    ]


def _add_tags(
    groups: dict[str, _Group], batch: Batch, by: list[str], names: list[str]
) -> tuple[list[_Group], Array]:
    """Returns the groups that the batch's samples are in, and each sample's place among those."""
    tags: list[Tag] = list(map(plain_tag, batch.tags))
    rows_by_group: dict[str, list[int]] = {}
    for at, tag in enumerate(tags):
        rows_by_group.setdefault(repr(list(map(tag.get, by))) if by else "", []).append(at)
    members: list[_Group] = []
    labels = np.zeros(len(batch), np.int64)
    for label, rows in rows_by_group.items():
        group = groups.setdefault(label, _Group(list(map(tags[rows[0]].get, by))))
        group.samples += len(rows)
        labels[rows] = len(members)
        members.append(group)
        for name in {name for at in rows for name in tags[at]}.difference(by):
            if not names or name in names:
                group.tags[name].add_objects([tags[at][name] for at in rows if name in tags[at]])
    if len(groups) > MAX_GROUPS:
        raise InvalidInputError(
            f"tag {listed(by)} has over {MAX_GROUPS:,} values; group by another, or filter"
        )
    return members, labels


def _as_numbers(column: Column, data: Data) -> Array:
    array = dtypes.widened(column.field.dtype, column.field.itemsize, data)
    return np.abs(array) if array.dtype.kind == "c" else array


def _add_column(groups: list[_Group], labels: Array, column: Column, reader: ValueReader) -> None:
    """`labels`, ascending, gives each row's group."""
    stored, shapes = column.field, column.extents.shapes
    values: Any = reader.read(column, raw_values if stored.is_object else _as_numbers)
    ends = np.concatenate([[0], shapes.prod(1).cumsum()])
    starts = np.flatnonzero(np.diff(labels, prepend=-1)).tolist()
    for start, stop in itertools.pairwise([*starts, len(labels)]):
        tally = groups[labels[start]].fields[".".join(stored.path)]
        if stored.is_object:
            tally.add_objects(values[start:stop])
            continue
        tally.count += stop - start
        tally.types.add(dtypes.element(stored.dtype))
        tally.values.add(values[ends[start] : ends[stop]])
        if stored.ndim:
            tally.lengths.add(shapes[start:stop, 0])
