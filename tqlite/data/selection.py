"""A dataset's samples, read from the catalog once, into arrays."""

import hashlib
import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tqlite.catalog import reads, shapes
from tqlite.catalog.connection import Database
from tqlite.data.texts import Texts
from tqlite.data.views import Pick, Query
from tqlite.engine.engine import Handle
from tqlite.errors import FieldNotFoundError, InvalidInputError, brief
from tqlite.tensors import tagging
from tqlite.values import tags
from tqlite.values.batch import Batch, Column, in_order_asked, joined_columns, keys_not_found
from tqlite.values.extents import Extents, Ints
from tqlite.values.names import FieldPath, shown
from tqlite.values.schema import Field, Seen, selected

log = logging.getLogger("tqlite")

_SKIP_HINT = 'pass missing="skip" to leave such samples out'


class Snapshot(NamedTuple):
    """The first `samples` that a query selects, and a digest of their keys, values and tags.

    Compaction, compression, checkpoints and later appends change neither.
    """

    samples: int
    digest: str


class FieldExtents(NamedTuple):
    """One field across a selection. A sample's extent is row `place` of those for its `kind`."""

    fields: list[Field]
    extents: list[Extents]
    # -1 where a sample lacks the field. None if all have it, in one dtype and ndim.
    kind: Ints | None
    place: Ints | None

    @classmethod
    def of(cls, parts: Sequence[Column], count: int) -> "FieldExtents":
        columns = joined_columns(parts, count)
        fields, extents = [c.field for c in columns], [c.extents for c in columns]
        if columns and columns[0].rows is None:
            return cls(fields, extents, None, None)
        kind, place = np.full(count, -1), np.zeros(count, np.int64)
        for number, column in enumerate(columns):
            kind[column.rows], place[column.rows] = number, np.arange(len(column.extents))
        return cls(fields, extents, kind, place)

    def columns(self, positions: Ints) -> list[Column]:
        if self.kind is None or self.place is None:
            return [Column(self.fields[0], None, self.extents[0].take(positions))]
        kinds, places, columns = self.kind[positions], self.place[positions], []
        for number, field in enumerate(self.fields):
            if len(rows := np.flatnonzero(kinds == number)):
                columns.append(Column(field, rows, self.extents[number].take(places[rows])))
        return columns

    def shapes(self) -> Ints:
        """Of a field that every sample has, in one ndim."""
        if self.kind is None:
            return self.extents[0].shapes
        shapes = np.empty((len(self.kind), self.fields[0].ndim), np.int64)
        for _, rows, extents in self.columns(np.arange(len(self.kind))):
            shapes[rows] = extents.shapes
        return shapes

    def take(self, positions: Ints) -> "FieldExtents":
        return FieldExtents.of(self.columns(positions), len(positions))


@dataclass
class Selection:
    partition: str
    version: int  # Of the catalog that it was read from.
    shapes: Seen
    keys: Texts
    fields: dict[FieldPath, FieldExtents]
    tags: dict[str, Texts]  # Each sample's value, as `tags.value_texts` gives it.

    def __len__(self) -> int:
        return len(self.keys.bounds) - 1

    def key(self, position: int) -> str:
        return self.keys.at([position])[0]

    def take(self, positions: Ints) -> "Selection":
        if np.array_equal(positions, np.arange(len(self))):
            return self
        fields = {path: stored.take(positions) for path, stored in self.fields.items()}
        return Selection(
            self.partition,
            self.version,
            self.shapes,
            self.keys.take(positions),
            {path: stored for path, stored in fields.items() if stored.fields},
            {name: texts.take(positions) for name, texts in self.tags.items()},
        )

    def picks(self, asked: list[Pick] | None) -> list[Pick]:
        """One pick a leaf: every field if none was asked, and those nested under an asked name."""
        if asked is None:
            return [Pick(path, path, None) for path in sorted(self.fields)]
        picks = []
        for name, path, index in asked:
            leaves = selected(sorted(self.fields), [path]) or [path]
            picks += [Pick(name + leaf[len(path) :], leaf, index) for leaf in leaves]
        return picks

    def lacking(self, asked: list[Pick] | None) -> Iterator[tuple[str, Ints]]:
        """Each field or tag that some samples lack, with their positions."""
        for pick in self.picks(asked):
            stored = self.fields.get(pick.path)
            kind = np.full(len(self), -1) if stored is None else stored.kind
            if kind is not None and (kind < 0).any():
                yield f"field {shown(pick.path)!r}", np.flatnonzero(kind < 0)
        for name, texts in self.tags.items():
            if len(absent := np.flatnonzero(np.diff(texts.bounds) == 0)):
                yield f"tag {name!r}", absent

    def check_complete(self, asked: list[Pick] | None) -> None:
        for what, positions in self.lacking(asked):
            raise FieldNotFoundError(
                f"{what} was not found in {len(positions)} of {len(self)} samples of partition "
                f"{brief(self.partition)}, such as key {brief(self.key(positions[0]))}; "
                f"{_SKIP_HINT}"
            )

    def segments(self) -> dict[int, int]:
        """The segments that hold its values, and the size that each must have."""
        sizes: dict[int, int] = {}
        for extents in (extents for stored in self.fields.values() for extents in stored.extents):
            filled = extents.sizes > 0
            numbers, ends = extents.segments[filled], (extents.offsets + extents.sizes)[filled]
            starts = np.flatnonzero(np.diff(numbers, prepend=-1))  # Of runs in one segment.
            last_ends = np.maximum.reduceat(ends, starts)
            for number, end in zip(numbers[starts].tolist(), last_ends.tolist(), strict=True):
                sizes[number] = max(sizes.get(number, 0), end)
        return sizes

    def snapshot(self) -> Snapshot:
        names = [self.partition, sorted(self.fields), sorted(self.tags)]
        digest = hashlib.sha256(json.dumps(names).encode())
        for texts in (self.keys, *map(self.tags.__getitem__, sorted(self.tags))):
            digest.update(texts.joined.encode())
            digest.update(texts.bounds.data)
        for path in sorted(self.fields):
            stored = self.fields[path]
            digest.update(json.dumps(stored.fields).encode())
            digest.update(b"" if stored.kind is None else stored.kind.data)
            for extents in stored.extents:
                digest.update(extents.checksums.data)
                digest.update(extents.shapes.tobytes())
        return Snapshot(len(self), digest.hexdigest()[:32])


def _batches(db: Database, query: Query) -> Iterator[Batch]:
    [partition] = reads.chosen_partitions(db, query.partition, kept=query.cleared)
    parts = reads.Parts(tags=bool(query.tests or query.tags))
    for table in reads.tables_for(kept=query.cleared):
        if query.keys is None:
            yield from reads.pages(reads.within(db), partition, reads.Scope((table,)), parts)
        else:
            yield reads.by_keys(db, partition, list(dict.fromkeys(query.keys)), table, parts)


def select(handle: Handle, query: Query) -> Selection:
    """The samples that pass the filters. The caller has pinned every segment."""
    asked = None if query.picks is None else [pick.path for pick in query.picks]
    columns: dict[FieldPath, list[Column]] = {}
    numbers: list[Ints] = []
    keys: list[Texts] = []
    tag_batches: list[Batch] = []

    def read(db: Database) -> tuple[int, Seen]:
        """It packs what it reads, because filters are users' code and wait until it is over."""
        for parts in (columns, numbers, keys, tag_batches):
            parts.clear()  # A read may be tried again.
        count = 0
        for batch in _batches(db, query):
            for column in batch.all_columns(selected(batch.all_paths(), asked)):
                placed = Column(column.field, column.positions + count, column.extents.copy())
                columns.setdefault(column.field.path, []).append(placed)
            numbers.append(np.array(batch.numbers, np.int64))
            keys.append(Texts.of(batch.keys))
            tag_batches.append(batch.only_tags())
            count += len(batch)
        partition = reads.partition(db, query.partition)
        return reads.version(db), shapes.seen(reads.within(db), partition, columns)

    version, seen = handle.read(read)
    values: dict[str, list[Texts]] = {name: [] for name in query.tags}
    matches = [np.zeros(0, bool)]
    while tag_batches:
        batch = tag_batches.pop(0)
        match = np.ones(len(batch), bool)
        opened = tagging.opened_where_possible(batch.tags, handle.options) if query.tests else []
        for test in query.tests:
            match[match] = [bool(test(opened[at])) for at in np.flatnonzero(match).tolist()]
        for name, texts in values.items():
            texts.append(Texts.of(tags.value_texts(batch.tags, name)))
        matches.append(match)
    count = sum(map(len, numbers))
    everything = Selection(
        query.partition,
        version,
        seen,
        Texts.concatenated(keys),
        {path: FieldExtents.of(parts, count) for path, parts in columns.items()},
        {name: Texts.concatenated(texts) for name, texts in values.items()},
    )
    order = _in_order(everything, query, numbers)
    chosen = everything.take(order[np.concatenate(matches)[order]])
    return _complete(chosen, query) if query.skip_missing else chosen


def _in_order(everything: Selection, query: Query, numbers: list[Ints]) -> Ints:
    """First-put order, or that of the keys asked for, each as often as it was asked."""
    order = np.concatenate([np.zeros(0, np.int64), *numbers]).argsort(kind="stable")
    if query.keys is None:
        return order
    present = everything.keys.at(order)
    if absent := sorted(set(query.keys).difference(present)):
        if not query.skip_missing:
            raise keys_not_found(query.partition, absent, (), f"; {_SKIP_HINT}")
        log.warning(
            "tqlite: skipping %d keys that are not in partition %r", len(absent), query.partition
        )
    return order[in_order_asked(query.keys, present)]


def _complete(selection: Selection, query: Query) -> Selection:
    whole, causes = np.ones(len(selection), bool), []
    for what, positions in selection.lacking(query.picks):
        whole[positions] = False
        causes.append(what)
    if causes and not whole.any():
        raise empty(query, f"every sample lacks {' or '.join(causes)}")
    if causes:
        message = "tqlite: skipping %d samples of partition %r that lack %s"
        log.warning(message, (~whole).sum(), query.partition, " or ".join(causes))
    return selection.take(np.flatnonzero(whole))


def empty(query: Query, cause: Any) -> InvalidInputError:
    return InvalidInputError(
        f"the dataset would be empty: no samples of partition {brief(query.partition)} are "
        f"selected, as {cause}"
    )
