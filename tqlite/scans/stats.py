"""Statistics of fields, tags and expressions, by group, in one pass."""

import itertools
import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, TypedDict

import numpy as np

from tqlite.engine.lookups import Lookups
from tqlite.engine.reading import ValueReader, elements, raw_values
from tqlite.errors import InvalidInputError, listed
from tqlite.scans.ordering import has_order
from tqlite.scans.samples import pieces
from tqlite.scans.scan import Scan
from tqlite.scans.tallies import Figures, Tally
from tqlite.values import dtypes, reductions
from tqlite.values.batch import Batch, Column
from tqlite.values.expressions import UNKNOWN, compile_value
from tqlite.values.extents import Ints
from tqlite.values.sample import plain, plain_tag, to_json

MAX_GROUPS = 100_000

# Trainers put a rollout's reward on its last token, so a mean over tokens tells only its length.
_PER_TOKEN_REWARD = re.compile(r"(.*_)?rewards?|score|rm_scores|token_level_scores")


class GroupStats(TypedDict, total=False):
    """Of a partition, or of its samples for which `by` has the value `group`."""

    partition: str
    by: str | list[str]
    group: Any
    samples: int
    fields: dict[str, Figures]
    tags: dict[str, Figures]


@dataclass
class _Group:
    values: list[Any]  # Of what the samples are grouped by; None for one that they lack.
    samples: int = 0
    fields: dict[str, Tally] = field(default_factory=lambda: defaultdict(Tally))
    tags: dict[str, Tally] = field(default_factory=lambda: defaultdict(Tally))

    def order(self) -> list[tuple[int, Any]]:
        """Numbers, then text, then anything else."""
        return [(type(v) is str, v) if has_order(v) else (2, to_json(v)) for v in self.values]

    def as_json(self, partition: str, by: list[str]) -> GroupStats:
        line: GroupStats = {"partition": partition}
        if by:
            line["by"], line["group"] = (by, self.values) if by[1:] else (by[0], self.values[0])
        line["samples"] = self.samples
        line["fields"] = {name: self.fields[name].as_json() for name in sorted(self.fields)}
        line["tags"] = {name: self.tags[name].as_json() for name in sorted(self.tags)}
        return line


def gather(scan: Scan, by: list[str], names: list[str]) -> list[GroupStats]:
    """The figures of the named fields, tags and expressions, or of all fields and tags."""
    gatherer = _Gatherer(scan, by, names)
    for page in scan._pages():
        gatherer.add(page)
    return [
        group.as_json(partition, by)
        for partition, groups in gatherer.partitions.items()
        if not by or any(value is not None for group in groups.values() for value in group.values)
        for group in sorted(groups.values(), key=_Group.order)
    ]


class _Gatherer:
    def __init__(self, scan: Scan, by: list[str], names: list[str]) -> None:
        self._reader, self._names = scan._reader, names
        self._by, self._grouping = by, list(map(compile_value, by))
        self._computed = {text: compile_value(text) for text in names if not scan._paths([(text,)])}
        scan._check_names([*self._grouping, *self._computed.values()])
        paths = scan._paths([(name,) for name in names] or None)
        self._paths = [path for path in paths if names or ".".join(path) not in by]
        self.partitions: dict[str, dict[str, _Group]] = {}

    def add(self, page: Batch) -> None:
        for batch in pieces(page, self._paths):
            lookups = Lookups(self._reader, batch)
            members = self._members(batch, lookups)
            self._add_tags(members, batch)
            for text, expression in self._computed.items():
                untagged = [row for row, tag in enumerate(batch.tags) if text not in tag]
                by_row = dict(zip(untagged, lookups.compute(expression, untagged), strict=True))
                for group, rows in members:
                    if known := [by_row[r] for r in rows if by_row.get(r, UNKNOWN) is not UNKNOWN]:
                        group.fields[text].add_objects(known)
            self._add_fields(members, batch)

    def _members(self, batch: Batch, lookups: Lookups) -> list[tuple[_Group, list[int]]]:
        """The groups that the batch's samples are in, each with its rows."""
        groups = self.partitions.setdefault(batch.partition.name, {})
        columns = [list(map(_group_value, lookups.compute(each))) for each in self._grouping]
        values = list(zip(*columns, strict=True)) or [()] * len(batch)
        rows_by_label: dict[str, list[int]] = defaultdict(list)
        for row, label in enumerate(map(repr, values)):
            rows_by_label[label].append(row)
        members = []
        for label, rows in rows_by_label.items():
            group = groups.setdefault(label, _Group(list(values[rows[0]])))
            group.samples += len(rows)
            members.append((group, rows))
        if len(groups) > MAX_GROUPS:
            raise InvalidInputError(
                f"{listed(self._by)} has over {MAX_GROUPS:,} values; group by another, or filter"
            )
        return members

    def _add_tags(self, members: list[tuple[_Group, list[int]]], batch: Batch) -> None:
        all_tags = list(map(plain_tag, batch.tags))
        for group, rows in members:
            tags = [all_tags[row] for row in rows]
            for name in set[str]().union(*tags).difference(self._by):
                if not self._names or name in self._names:
                    group.tags[name].add_objects([tag[name] for tag in tags if name in tag])

    def _add_fields(self, members: list[tuple[_Group, list[int]]], batch: Batch) -> None:
        places = np.zeros(len(batch), np.int64)
        for place, (_, rows) in enumerate(members):
            places[rows] = place
        groups = [group for group, _ in members]
        reader = ValueReader.of(self._reader, batch, unmapped=True)
        for column in batch.all_columns(self._paths):
            ordered = column.part(places[column.positions].argsort(kind="stable"))
            _add_column(groups, places[ordered.positions], ordered, reader)


def _group_value(value: Any) -> Any:
    if type(value) in (int, str):
        return value
    return None if value is UNKNOWN else plain(value)


def _add_column(groups: list[_Group], places: Ints, column: Column, reader: ValueReader) -> None:
    """`places`, ascending, gives each row's group."""
    stored, shapes = column.field, column.extents.shapes
    values: Any = reader.read(column, raw_values if stored.is_object else elements)
    counts, sums = shapes.prod(1), None
    if stored.ndim and _PER_TOKEN_REWARD.fullmatch(stored.path[-1]):
        if not stored.is_object:
            sums = reductions.of_rows(values, counts, "sum")
        elif list in map(type, values):
            lists = [value if type(value) is list else UNKNOWN for value in values]
            sums = reductions.of_values(lists, "sum")
    ends = np.concatenate([[0], counts.cumsum()])
    starts = np.flatnonzero(np.diff(places, prepend=-1)).tolist()
    for start, stop in itertools.pairwise([*starts, len(places)]):
        tally = groups[places[start]].fields[".".join(stored.path)]
        if sums is not None:
            tally.is_summed = True
            tally.add_numbers(sums[start:stop])
        if stored.is_object:
            tally.add_objects(values[start:stop])
            continue
        tally.count += stop - start
        tally.types.add(dtypes.element(stored.dtype))
        if stored.ndim:
            tally.lengths.add(shapes[start:stop, 0])
        if sums is None:
            tally.has_elements |= bool(stored.ndim)
            tally.values.add(values[ends[start] : ends[stop]])
