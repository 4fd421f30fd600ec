"""`Sample`s from the catalog's batches, a few megabytes of values at a time."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tqlite.disk.reader import Reader
from tqlite.engine import lookups
from tqlite.engine.reading import ValueReader, raw_values
from tqlite.values import dtypes
from tqlite.values.batch import Batch
from tqlite.values.expressions import Expression
from tqlite.values.extents import slices
from tqlite.values.names import FieldPath
from tqlite.values.sample import FieldType, Sample


def matching(reader: Reader, pages: Iterable[Batch], where: Expression | None) -> Iterator[Batch]:
    return filter(None, (lookups.matching(reader, page, where) for page in pages))


def limited(pages: Iterable[Batch], limit: int | None) -> Iterator[Batch]:
    if limit == 0:
        return
    for page in pages:
        if limit is not None and len(page) >= limit:
            yield page.take(range(limit))
            return
        limit = limit and limit - len(page)
        yield page


def pieces(page: Batch, paths: Sequence[FieldPath]) -> list[Batch]:
    """A page cut so that the values of each piece fit in memory."""
    sizes = page.sum_by_sample(
        lambda column: column.extents.raw_sizes(column.field.itemsize), paths
    )
    counts = [part.stop - part.start for part in slices(sizes, lookups.BYTES_AT_ONCE)]
    return [page] if len(counts) == 1 else page.split(counts)


def of_batch(reader: Reader, batch: Batch, paths: Sequence[FieldPath]) -> list[Sample]:
    values: list[dict[FieldPath, Any]] = [{} for _ in range(len(batch))]
    value_reader = ValueReader.of(reader, batch, unmapped=True)
    for column in batch.all_columns(paths):
        read = value_reader.read(column, raw_values)
        for row, value in zip(column.positions.tolist(), read, strict=True):
            values[row][column.field.path] = value
    names = itertools.repeat(batch.partition.name)
    kept = map(batch.kept.__contains__, batch.numbers)
    described = _types(batch), batch.stamps, batch.ids
    return list(map(Sample, names, batch.keys, batch.tags, values, kept, *described))


def _types(batch: Batch) -> list[dict[FieldPath, FieldType]]:
    """Most samples have the shapes of another, and share its dict."""
    types: list[Any] = [None] * len(batch)
    for group in batch.groups:
        fields = group.schema.fields
        columns = list(map(group.column, range(len(fields))))
        shapes = [
            [None] * len(group.matrix) if field.is_object else map(tuple, extents.shapes.tolist())
            for field, _, extents in columns
        ]
        names = [dtypes.element(field.dtype) for field in fields]
        known: dict[tuple[Any, ...], dict[FieldPath, FieldType]] = {}
        rows = range(len(batch)) if group.rows is None else group.rows.tolist()
        for at, *each in zip(rows, *shapes, strict=True):
            if (key := tuple(each)) not in known:
                known[key] = dict(zip(group.schema.paths, map(FieldType, names, each), strict=True))
            types[at] = known[key]
    return types
