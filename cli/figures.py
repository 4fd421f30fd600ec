"""Statistics of fields and tags, gathered in one pass and bounded memory."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tqlite.disk.memory import Data
from tqlite.disk.segments import SHAPE
from tqlite.engine import scans
from tqlite.engine.handle import Handle
from tqlite.engine.reading import ValueReader
from tqlite.engine.scans import Page
from tqlite.errors import InvalidInputError, brief
from tqlite.values import tags
from tqlite.values.layouts import OBJECT, Column
from tqlite.values.objects import RawTensor

from . import arrays, samples
from .arrays import Array
from .display import dotted, plain_tag
from .terminal import to_json

BINS = 16
MAX_GROUPS = 100_000
_MAX_CATEGORIES = 1000


class Numbers:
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
            self.nan, self.inf, values = (
                self.nan + nan,
                self.inf + int((~finite).sum()) - nan,
                values[finite],
            )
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
        self._bins.update(
            {
                first + at: count
                for at, count in enumerate(np.bincount(bins - first).tolist())
                if count
            }
        )

    def histogram(self) -> dict[str, Any]:
        span = range(min(self._bins), max(self._bins) + 1)
        width = math.ldexp(1, self._exponent)
        return {
            "start": span.start * width,
            "width": width,
            "counts": [self._bins[at] for at in span],
        }

    def __bool__(self) -> bool:
        return bool(self.count or self.nan or self.inf)

    def as_json(self) -> dict[str, Any]:
        figures: dict[str, Any] = {"nan": self.nan, "inf": self.inf}
        if self.count:
            std = math.sqrt(self._squares / self.count)
            figures |= {
                "min": self.min,
                "mean": self.mean,
                "max": self.max,
                "std": std,
                "histogram": self.histogram(),
            }
        return figures


@dataclass
class Figures:
    """Of one field or tag."""

    count: int = 0
    types: set[str] = field(default_factory=set)
    values: Numbers = field(default_factory=Numbers)
    lengths: Numbers = field(default_factory=Numbers)
    categories: Counter[str] | None = field(
        default_factory=Counter
    )  # None once there are too many.

    def add_objects(self, values: Sequence[Any]) -> None:
        self.count += len(values)
        self.types.update(
            OBJECT if type(v).__module__ != "builtins" else type(v).__name__ for v in values
        )
        numbers = [
            v for v in values if type(v) in (bool, float) or (type(v) is int and abs(v) < 1 << 1000)
        ]
        array = np.array(numbers)
        self.values.add(array.astype(np.float64) if array.dtype == object else array)
        self.lengths.add(
            np.array(
                [len(v) for v in values if type(v) in (str, bytes, list, tuple, set, dict)],
                np.int64,
            )
        )
        if self.categories is not None:
            self.categories.update(v[:100] for v in values if type(v) is str)
            self.categories = self.categories if len(self.categories) <= _MAX_CATEGORIES else None

    def common(self) -> dict[str, int]:
        return dict((self.categories or Counter()).most_common(8))

    def as_json(self) -> dict[str, Any]:
        figures: dict[str, Any] = {"count": self.count, "types": sorted(self.types)}
        figures |= self.values.as_json() if self.values else {}
        figures |= {"lengths": self.lengths.as_json()} if self.lengths else {}
        return figures | ({"common": self.common()} if self.categories else {})


@dataclass
class Group:
    value: Any  # Of the tag that samples are grouped by; None for those that lack it.
    samples: int = 0
    figures: dict[tuple[str, str], Figures] = field(
        default_factory=dict
    )  # By ("field" or "tag", name).

    def of(self, kind: str, name: str) -> Figures:
        if (kind, name) not in self.figures:
            self.figures[kind, name] = Figures()
        return self.figures[kind, name]


def gather(
    handle: Handle, partition: str, pages: Iterable[Page], by: str | None, names: Sequence[str]
) -> list[Group]:
    """The figures of the named fields and tags, or of all, by group. The caller holds a pin."""
    groups: dict[str, Group] = {}
    for page in pages:
        paths = samples.wanted_paths(page, names)
        for rows, _ in samples.pieces(page, paths):
            decoded = list(map(plain_tag, tags.decode(rows.tags)))
            members = _members(groups, decoded, by)
            for group, positions in members:
                _add_tags(group, [decoded[at] for at in positions], names, by)
            labels = np.zeros(len(decoded), np.int64)
            for label, (_, positions) in enumerate(members):
                labels[positions] = label
            reader, table = (
                ValueReader(handle.core.reader, partition, rows.keys.__getitem__, verify=True),
                rows.table(),
            )
            for column in (column for path in paths for column in table.columns(path)):
                own = labels if column.rows is None else labels[column.rows]
                order = own.argsort(kind="stable")
                ordered = Column(
                    column.field,
                    order if column.rows is None else column.rows[order],
                    column.extents[order],
                )
                _add_column([group for group, _ in members], own[order], ordered, reader)
    return sorted(groups.values(), key=_group_order)


def _group_order(group: Group) -> tuple[int, Any]:
    value = samples.score(group.value)
    return (2, to_json(group.value)) if value is None else (isinstance(value, str), value)


def _members(
    groups: dict[str, Group], decoded: list[tags.Tag], by: str | None
) -> list[tuple[Group, list[int]]]:
    found: dict[str, list[int]] = {}
    for at, tag in enumerate(decoded):
        found.setdefault("" if by is None else repr(tag.get(by)), []).append(at)
    for name, positions in found.items():
        groups.setdefault(name, Group(by and decoded[positions[0]].get(by))).samples += len(
            positions
        )
    if len(groups) > MAX_GROUPS:
        raise InvalidInputError(
            f"tag {brief(by)} has over {MAX_GROUPS:,} values; group by another, or narrow with "
            "--where"
        )
    return [(groups[name], positions) for name, positions in found.items()]


def _add_tags(group: Group, own: list[tags.Tag], names: Sequence[str], by: str | None) -> None:
    for name in {
        name for tag in own for name in tag if name != by and (not names or name in names)
    }:
        group.of("tag", name).add_objects([tag[name] for tag in own if name in tag])


def _as_numbers(column: Column, data: Data) -> Array:
    described = column.field
    array = arrays.to_array(
        RawTensor(described.dtype, described.itemsize, (len(data) // described.itemsize,), data)
    )
    return np.abs(array) if array.dtype.kind == "c" else array


def _add_column(groups: list[Group], labels: Array, column: Column, reader: ValueReader) -> None:
    """`labels`, ascending, gives each row's group."""
    described, shapes = column.field, column.extents[:, SHAPE:]
    objects = described.dtype == OBJECT
    values: Any = reader.read(column, scans.raw_column if objects else _as_numbers)
    ends = np.concatenate([[0], shapes.prod(1).cumsum()])
    present, starts = np.unique(labels, return_index=True)
    for label, start, stop in zip(
        present.tolist(), starts.tolist(), [*starts[1:].tolist(), len(labels)], strict=True
    ):
        figures = groups[label].of("field", dotted(described.path))
        if objects:
            figures.add_objects(values[start:stop])
            continue
        figures.count += stop - start
        figures.types.add(described.element)
        figures.values.add(values[ends[start] : ends[stop]])
        if described.rank:
            figures.lengths.add(shapes[start:stop, 0])


def label(group: Group) -> str:
    return (
        "(none)"
        if group.value is None
        else group.value
        if isinstance(group.value, str)
        else to_json(group.value)
    )


def series(groups: Sequence[Group]) -> dict[str, list[Any]]:
    """By heading, a figure for each group: means, mean lengths, and counts of what is not
    finite."""
    found: dict[tuple[int, str], list[Any]] = {}
    for at, group in enumerate(groups):
        for (kind, name), own in group.figures.items():
            name += " (tag)" if kind == "tag" and ("field", name) in group.figures else ""
            each = {
                (1 + bool(own.lengths), f"mean {name}"): own.values.mean
                if own.values.count
                else None,
                (3, f"mean length of {name}"): own.lengths.mean
                if own.lengths and kind == "field"
                else None,
                (0, f"NaN or inf in {name}"): own.values.nan + own.values.inf or None,
            }
            for heading, figure in each.items():
                if figure is not None:
                    if heading not in found:
                        found[heading] = [None if heading[0] else 0] * len(groups)
                    found[heading][at] = figure
    return {heading: values for (_, heading), values in sorted(found.items())}


def number(value: float) -> str:
    return str(value) if isinstance(value, int) else f"{value:.4g}"


def cells(figures: Figures) -> list[str]:
    """Type, count, lengths, min, mean, max, NaN and infinities, as text."""
    values, lengths = figures.values, figures.lengths
    span = (
        number(lengths.min) + (f"..{number(lengths.max)}" if lengths.max > lengths.min else "")
        if lengths
        else ""
    )
    spread = (
        [number(n) for n in (values.min, values.mean, values.max)] if values.count else [""] * 3
    )
    odd = [str(values.nan), str(values.inf)] if values else ["", ""]
    return ["|".join(sorted(figures.types)), str(figures.count), span, *spread, *odd]


HEADINGS = ("TYPE", "COUNT", "LENGTH", "MIN", "MEAN", "MAX", "NAN", "INF")
