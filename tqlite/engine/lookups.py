"""What expressions ask of a batch's samples. Only the fields that they name are read."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tqlite.catalog import reads
from tqlite.catalog.connection import Database
from tqlite.disk.locks import Pin
from tqlite.disk.reader import Reader
from tqlite.engine.engine import Handle
from tqlite.engine.reading import ValueReader, elements, raw_values
from tqlite.errors import InvalidInputError, SegmentMissingError, brief
from tqlite.values import reductions, stamps, tags as tag_codec
from tqlite.values.batch import Batch, Column, Partition
from tqlite.values.expressions import (
    FUNCTIONS,
    PRESENT,
    SINGLE,
    UNKNOWN,
    WHOLE,
    Expression,
    Name,
    Rows,
)
from tqlite.values.extents import slices
from tqlite.values.sample import as_numpy
from tqlite.values.tags import Tag

BYTES_AT_ONCE = 8 << 20

# What a sample has besides its tags and fields, under names that those take precedence over.
BUILT_IN: dict[str, Callable[[Batch, int], Any]] = {
    "key": lambda batch, row: batch.keys[row],
    "attempt": lambda batch, row: batch.stamps[row].attempt,
    "put_at": lambda batch, row: stamps.in_seconds(batch.stamps[row].put_at) or None,
    "cleared_at": lambda batch, row: stamps.in_seconds(batch.stamps[row].cleared_at) or None,
}


def parts_for(
    db: Database, partition: Partition, expressions: Iterable[Expression | None], parts: reads.Parts
) -> reads.Parts:
    """`parts`, and what else must be read of the partition's samples to compute the expressions."""
    if not (given := list(filter(None, expressions))):
        return parts
    roots = set[Any]().union(*(expression.roots for expression in given))
    reads_fields = any(roots & used.schema.names for used in reads.usage(db, partition.id))
    return parts._replace(
        tags=True,
        keys=parts.keys or reads_fields or "key" in roots,
        extents=parts.extents or reads_fields,
        stamps=parts.stamps or bool(roots & BUILT_IN.keys() - {"key"}),
    )


def goes_beyond_tags(expression: Expression, batch: Batch) -> bool:
    """Whether it may ask these samples for more than their tags."""
    return not expression.roots.isdisjoint([*BUILT_IN, *batch.all_names()])


def despite_compaction[T](handle: Handle, look: Callable[[], T]) -> T:
    """For what reads the catalog, and then may read values that have moved meanwhile."""
    try:
        return look()
    except SegmentMissingError:
        with Pin(handle.path):
            return look()


def matching(reader: Reader, batch: Batch, where: Expression | None) -> Batch:
    return batch if where is None else batch.where(Lookups(reader, batch).compute(where))


class Lookups:
    """`tags` are the batch's, as the caller has opened them. By default that is without torch."""

    def __init__(self, reader: Reader, batch: Batch, tags: list[Tag] | None = None) -> None:
        self._batch, self._values = batch, ValueReader.of(reader, batch, unmapped=True)
        self._last_read: tuple[object, list[Any]] = None, []
        self.tags = tag_codec.opened(batch.tags, as_numpy) if tags is None else tags

    def compute(self, expression: Expression, rows: Rows | None = None) -> list[Any]:
        return expression.compute(self, range(len(self._batch)) if rows is None else rows)

    @functools.cached_property
    def _field_names(self) -> frozenset[str]:
        return self._batch.all_names()

    def values(self, name: Name, rows: Rows) -> list[Any]:
        root = name.steps[0]
        tagged = values = [UNKNOWN] * len(rows)
        if name.only != "field":
            tags = self.tags if len(rows) == len(self.tags) else map(self.tags.__getitem__, rows)
            tagged = [tag.get(root, UNKNOWN) for tag in tags]
            values = _finished(tagged, name.steps[1:], name.function)
        is_built_in = root in BUILT_IN and not name.only
        if name.only == "tag" or not (is_built_in or root in self._field_names):
            return values
        untagged = [row for row, value in zip(rows, tagged, strict=True) if value is UNKNOWN]
        by_row = self._of_fields(name, untagged) if root in self._field_names else {}
        if is_built_in:
            others = [row for row in untagged if row not in by_row]
            built_in = [BUILT_IN[root](self._batch, row) for row in others]
            built_in = _finished(built_in, name.steps[1:], name.function)
            by_row.update(zip(others, built_in, strict=True))
        return list(map(by_row.get, rows, values))

    def _of_fields(self, name: Name, rows: Rows) -> dict[int, Any]:
        batch, by_row = self._batch, dict[int, Any]()
        is_wanted = np.zeros(len(batch), bool)
        is_wanted[list(rows)] = True
        paths = [path for path in batch.all_paths() if path == name.steps[: len(path)]]
        for column in batch.all_columns(paths):
            wanted = column.part(is_wanted[column.positions])
            for some in slices(wanted.extents.raw_sizes(column.field.itemsize), BYTES_AT_ONCE):
                part = wanted.part(some)
                values = self._of_column(name, part)
                by_row.update(zip(part.positions.tolist(), values, strict=True))
        return by_row

    def _of_column(self, name: Name, column: Column) -> list[Any]:
        field, shapes, function = column.field, column.extents.shapes, name.function
        steps = name.steps[len(field.path) :]
        if function == PRESENT and not steps:
            return [True] * len(shapes)
        if field.is_object or steps or (function == WHOLE and field.ndim):
            values = _finished(self._raw_values(column), steps, function)
            if function == SINGLE:
                self._check_single(name, column, [type(each) is list for each in values])
            return values
        if function == "len":
            return shapes[:, 0].tolist() if field.ndim else [UNKNOWN] * len(shapes)
        counts = shapes.prod(1)
        if function == SINGLE:
            self._check_single(name, column, (counts > 1).tolist())
        if function not in FUNCTIONS:
            function = "max" if function == SINGLE else "sum"
        return reductions.of_rows(self._values.read(column, elements), counts, function)

    def _raw_values(self, column: Column) -> list[Any]:
        """Several names often lie inside one field, which is then decoded once."""
        asked = column.field, column.positions.tobytes()
        if self._last_read[0] != asked:
            self._last_read = asked, self._values.read(column, raw_values)
        return self._last_read[1]

    def _check_single(self, name: Name, column: Column, are_several: list[bool]) -> None:
        if any(are_several):
            key = self._batch.keys[column.positions[are_several.index(True)]]
            raise InvalidInputError(
                f"field {brief(str(name))} of key {brief(key)} holds several values; choose one "
                f"with sum, mean, min, max, len or an index, as in sum({name}) or {name}[-1]"
            )


def _finished(values: list[Any], steps: Sequence[Any], function: str) -> list[Any]:
    if steps:
        values = [reductions.inside(value, steps) for value in values]
    return reductions.of_values(values, function)
