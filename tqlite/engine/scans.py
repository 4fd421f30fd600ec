"""Walking a partition page by page, in bounded memory, and reading values without torch."""

import heapq
import math
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tqlite.catalog import copying, queries
from tqlite.catalog.connection import Database, explained
from tqlite.catalog.queries import Partition, Rows
from tqlite.catalog.tables import ID_MASK, KEPT, LIVE
from tqlite.disk.memory import Data, Ints
from tqlite.disk.segments import SHAPE, raw_sizes, split
from tqlite.engine.handle import Handle
from tqlite.engine.reading import ValueReader
from tqlite.errors import KeyNotFoundError, brief, listed
from tqlite.values import objects, tags
from tqlite.values.layouts import OBJECT, Column
from tqlite.values.names import FieldPath
from tqlite.values.where import Test

T = TypeVar("T")


class Frozen:
    """A store as of one moment, for a scan too long for one transaction. The caller holds a pin."""

    def __init__(self, handle: Handle) -> None:
        self.core, self._db = handle.core, handle.read(copying.detached_copy)

    def read(self, query: Callable[..., T], *args: Any) -> T:
        try:
            return query(self._db, *args)
        except sqlite3.Error as error:
            raise explained(error, self.core.path) from error

    def close(self) -> None:
        self._db.close()


View = Handle | Frozen


class Page(NamedTuple):
    """Samples in first-put order, and the row numbers of the cleared ones among them."""

    rows: Rows
    cleared: frozenset[int]

    def take(self, positions: Sequence[int]) -> "Page":
        return Page(self.rows.take(positions), self.cleared)


def find_partition(db: Database, name: str, *, cleared: bool = False) -> Partition:
    found = queries.partition(db, name)
    if found is None or not (found.listed or cleared):
        known = [
            partition.name for partition in queries.partitions(db) if partition.listed or cleared
        ]
        raise KeyNotFoundError(f"partition {brief(name)} was not found; there are: {listed(known)}")
    return found


def merged(live: Rows, cleared: Rows) -> Page:
    if not live.keys or not cleared.keys:
        return Page(live if live.keys else cleared, frozenset(cleared.numbers))
    samples = sorted(
        [*zip(*live, strict=True), *zip(*cleared, strict=True)], key=lambda row: row[0]
    )
    return Page(Rows(*zip(*samples, strict=True)), frozenset(cleared.numbers))


def numbered(db: Database, partition: str, numbers: Sequence[int], cleared: bool) -> Page:
    """Those of the rows that still exist."""
    found = queries.partition(db, partition)
    if found is None:
        return Page(Rows(), frozenset())
    kept = queries.by_numbers(db, found.id, numbers, KEPT) if cleared else Rows()
    return merged(queries.by_numbers(db, found.id, numbers), kept)


def pages(
    handle: View,
    partition: str,
    where: Test | None = None,
    *,
    cleared: bool = False,
    commits: tuple[int, int] = queries.EVER,
    first_page: int = queries.PAGE,
) -> Iterator[Page]:
    """The samples that match and were last written in `commits`. Each page is one transaction."""
    tables = (LIVE, KEPT) if cleared else (LIVE,)

    def tags_from(db: Database, first: int, limit: int) -> list[tuple[int, str]]:
        found = queries.partition(db, partition)
        each = [
            queries.tag_page(db, found.id, table, first, limit, commits)
            for table in tables
            if found
        ]
        return each[0] if len(each) == 1 else list(heapq.merge(*each))[:limit]

    first, limit = 0, min(max(1, first_page), queries.PAGE)
    while found := handle.read(tags_from, first, limit):
        first, limit = (found[-1][0] & ID_MASK) + 1, min(4 * limit, queries.PAGE)
        if where:
            matches = map(where, tags.decode([tag for _, tag in found]))
            found = [row for row, match in zip(found, matches, strict=True) if match]
        if (
            found
            and (
                page := handle.read(numbered, partition, [row for row, _ in found], cleared)
            ).rows.keys
        ):
            if where and list(page.rows.tags) != [tag for _, tag in found]:  # Changed in between.
                page = page.take(
                    [at for at, tag in enumerate(tags.decode(page.rows.tags)) if where(tag)]
                )
            if page.rows.keys:
                yield page


def value_bytes(rows: Rows, paths: Sequence[FieldPath]) -> Ints:
    """How much memory each sample's values of these fields take."""
    table, sizes = rows.table(), np.zeros(len(rows.keys), np.int64)
    for field, positions, extents in (column for path in paths for column in table.columns(path)):
        sizes[slice(None) if positions is None else positions] += raw_sizes(extents, field.itemsize)
    return sizes


def raw_column(column: Column, data: Data) -> list[Any]:
    """A column's values, with tensors, images and pickles left raw."""
    field, shapes = column.field, column.extents[:, SHAPE:].tolist()
    parts = split(data, (math.prod(shape) * field.itemsize for shape in shapes))
    if field.dtype == OBJECT:
        return objects.decode(parts)
    return [
        objects.RawTensor(field.dtype, field.itemsize, tuple(shape), part)
        for shape, part in zip(shapes, parts, strict=True)
    ]


def raw_samples(
    handle: View, partition: str, rows: Rows, paths: Sequence[FieldPath]
) -> list[dict[FieldPath, Any]]:
    """Each sample's raw values by field, checked against their checksums. The caller holds
    a pin."""
    table, samples = rows.table(), [dict[FieldPath, Any]() for _ in rows.keys]
    reader = ValueReader(handle.core.reader, partition, rows.keys.__getitem__, verify=True)
    for path in paths:
        for column in table.columns(path):
            positions = range(len(samples)) if column.rows is None else column.rows.tolist()
            for row, value in zip(positions, reader.read(column, raw_column), strict=True):
                samples[row][path] = value
    return samples
