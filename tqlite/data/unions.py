"""What several selections deliver under one name. Their samples are numbered one after another."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tqlite.data.shaped import Shaped, Source
from tqlite.data.sources import NumberSource
from tqlite.disk import memory
from tqlite.tensors import assemble
from tqlite.values import dtypes, sums
from tqlite.values.compact import Compact
from tqlite.values.extents import Data, Ints
from tqlite.values.names import FieldPath


def by_part(bounds: Ints, positions: Ints) -> Iterator[tuple[int, Ints, Ints]]:
    """Each part that has some of the positions, with their places among those, and its own."""
    parts = bounds.searchsorted(positions, "right") - 1
    for part in np.flatnonzero(np.bincount(parts)).tolist():
        places = np.flatnonzero(parts == part)
        yield part, places, positions[places] - bounds[part]


class _Listed(Source):
    def __init__(self, sources: Sequence[Source], bounds: Ints) -> None:
        self._sources, self._bounds = sources, bounds

    def rows(self, positions: Ints) -> list[Any]:
        rows: list[Any] = [None] * len(positions)
        for part, places, in_part in by_part(self._bounds, positions):
            for place, row in zip(places.tolist(), self._sources[part].rows(in_part), strict=True):
                rows[place] = row
        return rows


class _Joined(Shaped):
    def __init__(self, sources: Sequence[Shaped], bounds: Ints) -> None:
        shapes = Compact.concatenated([source.shapes for source in sources])
        super().__init__(sources[0].field, shapes, sources[0].seen)
        self._sources, self._bounds = sources, bounds

    def data(self, positions: Ints, shapes: Ints) -> Data:
        return self.pieces(positions, np.zeros(len(shapes), np.int64), self.sizes_of(shapes))

    def pieces(self, positions: Ints, starts: Ints, sizes: Ints) -> Data:
        read, order = [], []
        for part, places, in_part in by_part(self._bounds, positions):
            read.append(self._sources[part].pieces(in_part, starts[places], sizes[places]))
            order.append(places)
        if len(read) == 1:
            return read[0]
        as_read, offsets = np.concatenate(order), np.empty(len(sizes), np.int64)
        offsets[as_read] = sums.starts_of(sizes[as_read])
        return memory.cut_out(np.concatenate(read), offsets, sizes)


def of(sources: Sequence[Source], bounds: Ints, name: FieldPath, layout: str) -> Source:
    if len(sources) == 1:
        return sources[0]
    shaped = [source for source in sources if isinstance(source, Shaped)]
    kinds = {(dtypes.element(source.field.dtype), source.ndim) for source in shaped}
    if len(shaped) == len(sources) and len(kinds) == 1:
        return _Joined(shaped, bounds)
    if numbers := NumberSource.joined(sources, np.diff(bounds).tolist()):
        return numbers
    if shaped:
        assemble.check_may_be_mixed(name, layout)
    return _Listed(sources, bounds)
