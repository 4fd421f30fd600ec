"""A dataset's samples, read from the catalog once, into arrays."""

import hashlib
import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tqlite.catalog import bulk, queries
from tqlite.catalog.connection import Database
from tqlite.catalog.tables import KEPT, LIVE
from tqlite.data.texts import Texts
from tqlite.data.views import Pick, Query
from tqlite.disk.memory import Ints
from tqlite.disk.segments import CHECKSUM_MASK, HEAD, OFFSET, SHAPE, SIZE
from tqlite.engine.handle import Handle
from tqlite.engine.scans import find_partition
from tqlite.errors import FieldNotFoundError, InvalidInputError, KeyNotFoundError, brief, listed
from tqlite.tensors import tagging
from tqlite.values import tags
from tqlite.values.layouts import Column, Field, Table
from tqlite.values.names import FieldPath, shown

log = logging.getLogger("tqlite")

_SKIP_HINT = 'pass missing="skip" to leave such samples out'


class Snapshot(NamedTuple):
    """The first `samples` that a query selects, and a digest of their keys, values and tags.

    Compaction, compression, checkpoints and later appends change neither.
    """

    samples: int
    digest: str


class Stored(NamedTuple):
    """One field across a selection. A sample's extent is row `place` of the array for its
    `kind`."""

    fields: list[Field]
    extents: list[Ints]
    kind: (
        Ints | None
    )  # -1 where a sample lacks the field. None: all have it, in one dtype and rank.
    place: Ints | None

    @classmethod
    def of(cls, parts: Sequence[tuple[Field, Ints, Ints]], count: int) -> "Stored":
        """From (field, positions, extents), with positions ascending within each field."""
        fields = sorted({field for field, positions, _ in parts if len(positions)})
        extents = [np.concatenate([e for f, _, e in parts if f == field]) for field in fields]
        if len(fields) == 1 and len(extents[0]) == count:
            return cls(fields, extents, None, None)
        kind, place = np.full(count, -1), np.zeros(count, np.int64)
        for number, field in enumerate(fields):
            positions = np.concatenate([p for f, p, _ in parts if f == field])
            kind[positions], place[positions] = number, np.arange(len(positions))
        return cls(fields, extents, kind, place)

    def columns(self, positions: Ints) -> list[Column]:
        if self.kind is None or self.place is None:
            return [Column(self.fields[0], None, self.extents[0].take(positions, 0))]
        kinds, places = self.kind[positions], self.place[positions]
        each = [np.flatnonzero(kinds == number) for number in range(len(self.fields))]
        found = zip(self.fields, each, self.extents, strict=True)
        return [
            Column(field, rows, extents[places[rows]])
            for field, rows, extents in found
            if len(rows)
        ]

    def shapes(self) -> Ints:
        """Of a field that every sample has, in one rank."""
        if self.kind is None:
            return self.extents[0][:, SHAPE:]
        shapes = np.empty((len(self.kind), self.fields[0].rank), np.int64)
        for _, rows, extents in self.columns(np.arange(len(self.kind))):
            shapes[rows] = extents[:, SHAPE:]
        return shapes

    def take(self, positions: Ints) -> "Stored":
        everyone = np.arange(len(positions))
        parts = [
            (f, everyone if rows is None else rows, e) for f, rows, e in self.columns(positions)
        ]
        return Stored.of(parts, len(positions))


@dataclass
class Selection:
    partition: str
    version: int  # Of the catalog that it was read from.
    shapes: str
    keys: Texts
    fields: dict[FieldPath, Stored]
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
            leaves = [leaf for leaf in sorted(self.fields) if leaf[: len(path)] == path] or [path]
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
            filled = extents[:, SIZE] > 0
            numbers, ends = (
                extents[filled, HEAD] >> 32,
                (extents[:, OFFSET] + extents[:, SIZE])[filled],
            )
            starts = np.flatnonzero(
                np.diff(numbers, prepend=numbers[:1] - 1)
            )  # Of runs in one segment.
            for number, end in zip(
                numbers[starts].tolist(), np.maximum.reduceat(ends, starts).tolist(), strict=True
            ):
                sizes[number] = max(sizes.get(number, 0), end)
        return sizes

    def snapshot(self) -> Snapshot:
        digest = hashlib.sha256(
            json.dumps([self.partition, sorted(self.fields), sorted(self.tags)]).encode()
        )
        for texts in (self.keys, *map(self.tags.__getitem__, sorted(self.tags))):
            digest.update(texts.joined.encode())
            digest.update(texts.bounds.data)
        for path in sorted(self.fields):
            stored = self.fields[path]
            digest.update(json.dumps(stored.fields).encode())
            digest.update(b"" if stored.kind is None else stored.kind.data)
            for extents in stored.extents:
                digest.update((extents[:, HEAD] & CHECKSUM_MASK).data)
                digest.update(extents[:, SHAPE:].tobytes())
        return Snapshot(len(self), digest.hexdigest()[:32])


class _Page(NamedTuple):
    numbers: Ints
    keys: Texts
    tags: str | None
    columns: list[Column]


def _pages(db: Database, query: Query) -> tuple[int, str, list[_Page]]:
    """Packed small, because filters are users' code and must wait until the transaction is over."""
    partition = find_partition(db, query.partition, cleared=query.cleared)
    pages = []
    for table in (LIVE, KEPT) if query.cleared else (LIVE,):
        found = bulk.pages(db, partition.id, table, tags=bool(query.tests or query.tags))
        if query.keys is not None:
            found = _pages_by_keys(db, partition.id, table, list(dict.fromkeys(query.keys)))
        pages += [
            _Page(p.numbers, Texts.of(p.keys), p.tags, _columns(p.table, query)) for p in found
        ]
    return queries.version(db), partition.shapes, pages


def _pages_by_keys(db: Database, part: int, table: str, keys: list[str]) -> Iterator[bulk.Page]:
    for at in range(0, len(keys), queries.PAGE):
        rows = queries.by_keys(db, part, keys[at : at + queries.PAGE], table)
        yield bulk.Page(
            np.array(rows.numbers, np.int64), rows.keys, ",".join(rows.tags), rows.table()
        )


def _columns(table: Table, query: Query) -> list[Column]:
    paths = table.all_paths()
    if query.picks is not None:
        paths = [
            leaf
            for leaf in paths
            if any(leaf[: len(pick.path)] == pick.path for pick in query.picks)
        ]
    return [c._replace(extents=c.extents.copy()) for path in paths for c in table.columns(path)]


def select(handle: Handle, query: Query) -> Selection:
    """The samples that pass the filters. The caller has pinned every segment."""
    version, shapes, pages = handle.read(_pages, query)
    parts: dict[FieldPath, list[tuple[Field, Ints, Ints]]] = {}
    values: dict[str, list[Texts]] = {name: [] for name in query.tags}
    matches, count = [np.zeros(0, bool)], 0
    for page in pages:
        decoded = (
            tags.decode_joined(page.tags, len(page.numbers)) if query.tests or query.tags else []
        )
        match = np.ones(len(page.numbers), bool)
        opened = tagging.opened_where_possible(decoded, handle.options) if query.tests else []
        for test in query.tests:
            match[match] = [bool(test(opened[at])) for at in np.flatnonzero(match).tolist()]
        for name, found in values.items():
            found.append(Texts.of(tags.value_texts(decoded, name)))
        for field, rows, extents in page.columns:
            positions = np.arange(count, count + len(match)) if rows is None else rows + count
            parts.setdefault(field.path, []).append((field, positions, extents))
        matches.append(match)
        count += len(match)
    everything = Selection(
        query.partition,
        version,
        shapes,
        Texts.concatenated([page.keys for page in pages]),
        {path: Stored.of(found, count) for path, found in parts.items()},
        {name: Texts.concatenated(found) for name, found in values.items()},
    )
    order = _in_order(everything, query, [page.numbers for page in pages])
    chosen = everything.take(order[np.concatenate(matches)[order]])
    return _complete(chosen, query) if query.skip_missing else chosen


def _in_order(everything: Selection, query: Query, numbers: list[Ints]) -> Ints:
    """First-put order, or that of the keys asked for, each as often as it was asked."""
    order = np.concatenate([np.zeros(0, np.int64), *numbers]).argsort(kind="stable")
    if query.keys is None:
        return order
    found = everything.keys.at(order)
    if absent := sorted(set(query.keys).difference(found)):
        if not query.skip_missing:
            raise KeyNotFoundError(
                f"keys {listed(absent)} were not found in partition {brief(query.partition)}; "
                f"{_SKIP_HINT}"
            )
        log.warning(
            "tqlite: skipping %d keys that are not in partition %r", len(absent), query.partition
        )
    samples: dict[str, list[int]] = {}  # Several, where a key was cleared, kept and used again.
    for key, position in zip(found, order.tolist(), strict=True):
        samples.setdefault(key, []).append(position)
    return np.array([at for key in query.keys for at in samples.get(key, ())], np.int64)


def _complete(selection: Selection, query: Query) -> Selection:
    whole, causes = np.ones(len(selection), bool), []
    for what, positions in selection.lacking(query.picks):
        whole[positions] = False
        causes.append(what)
    if causes and not whole.any():
        raise empty(query, f"every sample lacks {' or '.join(causes)}")
    if causes:
        log.warning(
            "tqlite: skipping %d samples of partition %r that lack %s",
            (~whole).sum(),
            query.partition,
            " or ".join(causes),
        )
    return selection.take(np.flatnonzero(whole))


def empty(query: Query, cause: Any) -> InvalidInputError:
    return InvalidInputError(
        f"the dataset would be empty: no samples of partition {brief(query.partition)} are "
        f"selected, as {cause}"
    )
