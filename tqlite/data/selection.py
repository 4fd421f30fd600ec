"""A dataset's samples, read from the catalog once, into arrays."""

import hashlib
import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tqlite.catalog import connection, reads, shapes
from tqlite.catalog.connection import Database
from tqlite.data.field_extents import ABSENT, FieldExtents
from tqlite.data.texts import Texts
from tqlite.data.views import Pick, Query
from tqlite.engine import lookups
from tqlite.engine.engine import Handle
from tqlite.errors import DamagedError, FieldNotFoundError, InvalidInputError, brief
from tqlite.tensors import tagging
from tqlite.values import compact, tags
from tqlite.values.batch import Batch, keys_not_found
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


@dataclass
class Selection:
    partition: str
    version: int  # Of the catalog that it was read from.
    shapes: Seen
    keys: Texts
    fields: dict[FieldPath, FieldExtents]
    tags: dict[str, Texts]  # Each sample's value, as `tags.value_texts` gives it.

    def __len__(self) -> int:
        return self.keys.size

    def key(self, position: int) -> str:
        return self.keys.at([position])[0]

    def take(self, positions: Ints) -> "Selection":
        fields = {path: stored.take(positions) for path, stored in self.fields.items()}
        return Selection(
            self.partition,
            self.version,
            self.shapes,
            self.keys.take(positions),
            {path: stored for path, stored in fields.items() if stored.fields},
            {name: texts.take(positions) for name, texts in self.tags.items()},
        )

    def first(self, count: int) -> "Selection":
        return self if count >= len(self) else self.take(np.arange(count))

    def where(self, matches: NDArray[np.bool_]) -> "Selection":
        return self if matches.all() else self.take(np.flatnonzero(matches))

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
            kind = np.full(len(self), ABSENT) if stored is None else stored.kind
            if kind is not None and len(absent := np.flatnonzero(kind == ABSENT)):
                yield f"field {shown(pick.path)!r}", absent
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

    def _runs(self) -> Iterator[tuple[Field, Extents]]:
        return (run for stored in self.fields.values() for run in stored.runs())

    def raw_bytes(self) -> int:
        """The size of its values, before any compression."""
        return sum(int(extents.raw_sizes(field.itemsize).sum()) for field, extents in self._runs())

    def segments(self) -> dict[int, int]:
        """The segments that hold its values, and the size that each must have."""
        sizes: dict[int, int] = {}
        for _, extents in self._runs():
            filled = extents.sizes > 0
            numbers, ends = extents.segments[filled], (extents.offsets + extents.sizes)[filled]
            starts = np.flatnonzero(np.diff(numbers, prepend=-1))  # Of runs in one segment.
            last_ends = np.maximum.reduceat(ends, starts)
            for number, end in zip(numbers[starts].tolist(), last_ends.tolist(), strict=True):
                sizes[number] = max(sizes.get(number, 0), end)
        return sizes

    def snapshot(self) -> Snapshot:
        digest = hashlib.sha256()
        for part in self._identifying_bytes():
            digest.update(part)
        return Snapshot(len(self), digest.hexdigest()[:32])

    def _identifying_bytes(self) -> Iterator[bytes]:
        """Saved states depend on each of them."""
        yield json.dumps([self.partition, sorted(self.fields), sorted(self.tags)]).encode()
        for texts in (self.keys, *map(self.tags.__getitem__, sorted(self.tags))):
            yield from (texts.joined[some].encode() for some in compact.runs(len(texts.joined)))
            yield from _as_int64(texts.bounds)
        for _, stored in sorted(self.fields.items()):
            yield json.dumps(stored.fields).encode()
            yield from () if stored.kind is None else _as_int64(stored.kind)
            for compacted in stored.extents:
                runs = list(compact.runs(compacted.size))
                yield from (Extents.among(compacted, rows).checksums.tobytes() for rows in runs)
                yield from (Extents.among(compacted, rows).shapes.tobytes() for rows in runs)


def _as_int64(numbers: compact.Array) -> Iterator[bytes]:
    return (numbers[rows].astype(np.int64).tobytes() for rows in compact.runs(len(numbers)))


class _Page(NamedTuple):
    """A batch of the catalog, in little memory."""

    keys: Texts
    fields: dict[FieldPath, FieldExtents]
    rest: Batch  # Its tags, and what else the filters need.

    @classmethod
    def of(cls, batch: Batch, query: Query) -> "_Page":
        asked = None if query.picks is None else [pick.path for pick in query.picks]
        paths = selected(batch.all_paths(), asked)
        fields = {path: FieldExtents.of(batch.columns(path), len(batch)) for path in paths}
        only_tags = not any(lookups.goes_beyond_tags(test, batch) for test in query.tests)
        rest = batch.only_tags() if only_tags else batch.undecoded()
        return cls(Texts.of(batch.keys), fields, rest)

    def field(self, path: FieldPath) -> FieldExtents:
        return self.fields.pop(path, None) or FieldExtents.of([], self.keys.size)


def _batches(db: Database, query: Query, *, hasty: bool) -> Iterator[Batch]:
    """In first-put order, or that of the keys asked for, each as often as it was asked."""
    [partition] = reads.chosen_partitions(db, query.partition, kept=query.cleared)
    parts = reads.Parts(numbers=False, tags=bool(query.tags))
    parts = lookups.parts_for(db, partition, query.tests, parts)
    tables = reads.tables_for(kept=query.cleared)
    if query.keys is None:
        walk = partition, reads.Scope(tables), parts, reads.LARGE_PAGE
        yield from reads.hasty_pages(db, *walk) if hasty else reads.pages(reads.within(db), *walk)
    elif batch := reads.as_asked(db, partition, query.keys, tables, parts):
        yield batch


def _read(db: Database, query: Query) -> tuple[int, Seen, list[_Page]]:
    with connection.passing_through(db):
        try:
            pages = [_Page.of(batch, query) for batch in _batches(db, query, hasty=True)]
        except DamagedError:  # This way names the sample.
            pages = [_Page.of(batch, query) for batch in _batches(db, query, hasty=False)]
    paths = {path: None for page in pages for path in page.fields}
    partition = reads.partition(db, query.partition)
    return reads.version(db), shapes.seen(reads.within(db), partition, paths), pages


def select(handle: Handle, query: Query) -> Selection:
    """The samples that pass the filters. The caller has pinned every segment."""
    version, seen, pages = handle.read(_read, query)  # Filters are users' code, so they come after.
    keys = Texts.concatenated([page.keys for page in pages])
    _check_keys(query, keys)
    paths = {path: None for page in pages for path in page.fields}
    fields = {path: FieldExtents.concatenated([p.field(path) for p in pages]) for path in paths}
    values: dict[str, list[Texts]] = {name: [] for name in query.tags}
    matches = [np.zeros(0, bool)]
    while pages:
        batch = pages.pop(0).rest
        matches.append(_matching(batch, query, handle))
        for name, texts in values.items():
            texts.append(Texts.of(tags.value_texts(batch.tags, name)))
    tag_texts = {name: Texts.concatenated(texts) for name, texts in values.items()}
    everything = Selection(query.partition, version, seen, keys, fields, tag_texts)
    chosen = everything.where(np.concatenate(matches))
    return _complete(chosen, query) if query.skip_missing else chosen


def _matching(batch: Batch, query: Query, handle: Handle) -> NDArray[np.bool_]:
    match = np.ones(len(batch), bool)
    if not query.tests:
        return match
    opened = tagging.opened_where_possible(batch.tags, handle.options)
    samples = lookups.Lookups(handle.engine.reader, batch, opened)
    for test in query.tests:
        match[match] = list(map(bool, samples.compute(test, np.flatnonzero(match).tolist())))
    return match


def _check_keys(query: Query, keys: Texts) -> None:
    if query.keys is None:
        return
    if absent := sorted(set(query.keys).difference(keys.at(np.arange(keys.size)))):
        if not query.skip_missing:
            raise keys_not_found(query.partition, absent, (), f"; {_SKIP_HINT}")
        log.warning(
            "tqlite: skipping %d keys that are not in partition %r", len(absent), query.partition
        )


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
    return selection.where(whole)


def empty(query: Query, cause: Any) -> InvalidInputError:
    return InvalidInputError(
        f"the dataset would be empty: no samples of partition {brief(query.partition)} are "
        f"selected, as {cause}"
    )
