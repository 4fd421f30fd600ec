"""Walking a partition page by page, in bounded memory, and reading values without torch."""

import heapq
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tqlite.catalog import queries
from tqlite.catalog.connection import Database
from tqlite.catalog.queries import Partition, Rows
from tqlite.catalog.schema import CLEARED, ID_MASK, LIVE
from tqlite.disk.memory import Data
from tqlite.disk.segments import SHAPE, raw_sizes, split
from tqlite.engine.handle import Handle
from tqlite.engine.reading import ValueReader
from tqlite.errors import KeyNotFoundError, brief, listed
from tqlite.values import objects, tags
from tqlite.values.layouts import OBJECT, Column
from tqlite.values.names import Path
from tqlite.values.where import Test


class Page(NamedTuple):
    """Samples in first-put order, and the row numbers of the cleared ones among them."""

    rows: Rows
    cleared: frozenset[int]

    def take(self, positions: Sequence[int]) -> "Page":
        return Page(self.rows.take(positions), self.cleared)


def find_partition(db: Database, name: str, *, cleared: bool = False) -> Partition:
    found = queries.partition(db, name)
    if found is None or not (found.listed or cleared):
        known = [partition.name for partition in queries.partitions(db) if partition.listed or cleared]
        raise KeyNotFoundError(f"partition {brief(name)} was not found; there are: {listed(known)}")
    return found


def merged(live: Rows, cleared: Rows) -> Page:
    if not live.keys or not cleared.keys:
        return Page(live if live.keys else cleared, frozenset(cleared.numbers))
    samples = sorted([*zip(*live, strict=True), *zip(*cleared, strict=True)], key=lambda row: row[0])
    return Page(Rows(*zip(*samples, strict=True)), frozenset(cleared.numbers))


def pages(
    handle: Handle,
    partition: str,
    where: Test | None = None,
    *,
    cleared: bool = False,
    since: int = 0,
    first_page: int = queries.PAGE,
) -> Iterator[Page]:
    """The samples that match and were written after commit `since`. Each page is one transaction."""
    tables = (LIVE, CLEARED) if cleared else (LIVE,)

    def tags_from(db: Database, first: int, limit: int) -> list[tuple[int, str]]:
        found = queries.partition(db, partition)
        each = [queries.tag_page(db, found.id, table, first, limit, since) for table in tables if found]
        return each[0] if len(each) == 1 else list(heapq.merge(*each))[:limit]

    def rows_numbered(db: Database, numbers: list[int]) -> Page:
        found = queries.partition(db, partition)
        each = [queries.by_numbers(db, found.id, numbers, table) for table in tables if found]
        return merged(*[*each, Rows(), Rows()][:2])

    first, limit = 0, min(max(1, first_page), queries.PAGE)
    while found := handle.read(tags_from, first, limit):
        first, limit = (found[-1][0] & ID_MASK) + 1, min(4 * limit, queries.PAGE)
        if where:
            matches = map(where, tags.decode([tag for _, tag in found]))
            found = [row for row, match in zip(found, matches, strict=True) if match]
        if found and (page := handle.read(rows_numbered, [row for row, _ in found])).rows.keys:
            if where and list(page.rows.tags) != [tag for _, tag in found]:  # Changed in between.
                page = page.take([at for at, tag in enumerate(tags.decode(page.rows.tags)) if where(tag)])
            if page.rows.keys:
                yield page


def value_bytes(rows: Rows) -> list[int]:
    """How much memory each sample's values take."""
    sizes = [0] * len(rows.keys)
    for layout, positions, matrix in rows.table().groups:
        each: Any = sum(raw_sizes(matrix[:, at], field.itemsize) for field, at in layout.places.values())
        for row, size in zip(range(len(sizes)) if positions is None else positions.tolist(), each.tolist() if layout.fields else (), strict=False):
            sizes[row] = size
    return sizes


def raw_values(reader: ValueReader, column: Column) -> list[Any]:
    """A column's values with tensors, images and pickles left raw. The caller holds a pin."""
    return reader.read(column, raw_column)


def raw_column(column: Column, data: Data) -> list[Any]:
    field, shapes = column.field, column.extents[:, SHAPE:].tolist()
    parts = split(data, (math.prod(shape) * field.itemsize for shape in shapes))
    if field.dtype == OBJECT:
        return objects.decode(parts)
    return [
        objects.RawTensor(field.dtype, field.itemsize, tuple(shape), part)
        for shape, part in zip(shapes, parts, strict=True)
    ]


def raw_samples(
    handle: Handle, partition: str, rows: Rows, paths: Sequence[Path] | None = None
) -> list[dict[Path, Any]]:
    """Each sample's raw values by field, checked against their checksums. The caller holds a pin."""
    table, samples = rows.table(), [dict[Path, Any]() for _ in rows.keys]
    reader = ValueReader(handle.core.reader, partition, rows.keys.__getitem__, verify=True)
    for path in table.all_paths() if paths is None else paths:
        for column in table.columns(path):
            positions = range(len(samples)) if column.rows is None else column.rows.tolist()
            for row, value in zip(positions, raw_values(reader, column), strict=True):
                samples[row][path] = value
    return samples
