"""Where one field lies, for every sample of a dataset."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tqlite.values import compact
from tqlite.values.batch import Column
from tqlite.values.compact import Array, Compact
from tqlite.values.extents import Extents, Ints
from tqlite.values.schema import Field

ABSENT = -1


class FieldExtents(NamedTuple):
    """It has a kind for each dtype and ndim. A sample's extent is row `place` of its kind's."""

    size: int
    fields: list[Field]
    extents: list[Compact]
    kind: Array | None  # `ABSENT` where a sample lacks it. None if all have it, and of one kind.
    place: Array | None

    @classmethod
    def of(cls, columns: Sequence[Column], size: int) -> "FieldExtents":
        """From the columns of a batch of `size`."""
        fields, extents = [c.field for c in columns], [c.extents.compacted() for c in columns]
        if len(columns) == 1 and len(columns[0].extents) == size:
            return cls(size, fields, extents, None, None)
        kind = np.full(size, ABSENT, np.int16)
        for number, column in enumerate(columns):
            kind[column.positions] = number
        return cls._placed(fields, extents, kind)

    @classmethod
    def concatenated(cls, parts: Sequence["FieldExtents"]) -> "FieldExtents":
        by_field: dict[Field, list[Compact]] = {}
        for part in parts:
            for field, some in zip(part.fields, part.extents, strict=True):
                by_field.setdefault(field, []).append(some)
        fields, size = sorted(by_field), sum(part.size for part in parts)
        extents = [Compact.concatenated(by_field[field]) for field in fields]
        if len(fields) == 1 and extents[0].size == size:
            return cls(size, fields, extents, None, None)
        kinds = [np.zeros(0, np.int16), *(part._kinds_among(fields) for part in parts)]
        return cls._placed(fields, extents, np.concatenate(kinds))

    @classmethod
    def _placed(cls, fields: list[Field], extents: list[Compact], kind: Array) -> "FieldExtents":
        place = np.zeros(len(kind), compact.index_type(len(kind)))
        for number, some in enumerate(extents):
            place[kind == number] = np.arange(some.size, dtype=place.dtype)
        return cls(len(kind), fields, extents, kind, place)

    def _kinds_among(self, fields: list[Field]) -> Array:
        renumbered = np.array([*map(fields.index, self.fields), ABSENT], np.int16)
        return renumbered[:1].repeat(self.size) if self.kind is None else renumbered[self.kind]

    def columns(self, positions: Ints) -> list[Column]:
        if self.kind is None or self.place is None:
            return [Column(self.fields[0], None, Extents.among(self.extents[0], positions))]
        kinds, places, columns = self.kind[positions], self.place[positions], []
        for number, field in enumerate(self.fields):
            if len(rows := np.flatnonzero(kinds == number)):
                extents = Extents.among(self.extents[number], places[rows])
                columns.append(Column(field, rows, extents))
        return columns

    def runs(self) -> Iterator[tuple[Field, Extents]]:
        """All the extents, kind by kind, and some at a time."""
        for field, some in zip(self.fields, self.extents, strict=True):
            for rows in compact.runs(some.size):
                yield field, Extents.among(some, rows)

    def shapes(self) -> Compact:
        """Of a field that every sample has, in one ndim."""
        if self.kind is None:
            return Compact.joined(extents.shapes for _, extents in self.runs())
        return Compact.joined(map(self._mixed_shapes, compact.position_runs(self.size)))

    def _mixed_shapes(self, positions: Ints) -> Ints:
        shapes = np.empty((len(positions), self.fields[0].ndim), np.int64)
        for _, rows, extents in self.columns(positions):
            shapes[rows] = extents.shapes
        return shapes

    def take(self, positions: Ints) -> "FieldExtents":
        runs = (positions[rows] for rows in compact.runs(len(positions)))
        return self.concatenated([self.of(self.columns(run), len(run)) for run in runs])
