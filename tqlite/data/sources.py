"""One delivered field or tag of a dataset. Its layout is decided once, from the whole snapshot."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from tqlite.data.access import Access
from tqlite.data.direct import DirectRows, Parts
from tqlite.data.selection import Selection
from tqlite.data.shaped import Shaped, Source, Stacked, Style
from tqlite.data.texts import Texts
from tqlite.data.views import Pick
from tqlite.data.windows import Window
from tqlite.disk import checksums, forms
from tqlite.disk.prefetch import Ranges
from tqlite.engine.reading import ValueReader
from tqlite.errors import InvalidInputError, brief
from tqlite.tensors import assemble, convert, tagging
from tqlite.tensors.assemble import SharedOffsets
from tqlite.values import compact, dtypes, lists, tags
from tqlite.values.batch import Column
from tqlite.values.compact import Compact
from tqlite.values.extents import Data, Extents, Ints
from tqlite.values.names import shown
from tqlite.values.schema import Field

_NUMBERS = (bool, int, float)
_NUMBERS_A_RUN, _LISTS_A_RUN = 1 << 16, 256


class TagSource(Source):
    def __init__(self, texts: Texts, allow_pickle: bool) -> None:
        self._texts, self._open_raw = texts, functools.partial(tagging.open_raw, allow_pickle)

    def rows(self, positions: Ints) -> list[Any]:
        return tags.values_of(self._texts.at(positions), self._open_raw)


class NumberSource(Source):
    """Single numbers that are all in memory. Each keeps its dtype, unless they share a batch:
    then whole numbers become floats beside floats, or where that would round any, it is a list."""

    def __init__(self, bits: Ints, kinds: Any) -> None:
        """`kinds` gives each number's place in `_NUMBERS`, and `bits` its eight bytes."""
        widest, is_float = int(kinds.max()), kinds == _NUMBERS.index(float)
        self._mixed = None if widest == kinds.min() else (bits, kinds)
        self._together = None
        if not is_float.any():
            self._together = bits.astype(_NUMBERS[widest])
        elif lists.fits_a_float(bits[~is_float]):
            self._together = np.where(is_float, bits.view(np.float64), bits)

    @classmethod
    def of(cls, runs: Iterable[list[Any]]) -> "NumberSource | None":
        """From runs of values, unless one of them is no such number."""
        bits, kinds = [], []
        for values in runs:
            if not set(map(type, values)) <= set(_NUMBERS):
                return None
            kinds.append(np.array([_NUMBERS.index(type(value)) for value in values], np.int8))
            is_float, numbers = kinds[-1] == _NUMBERS.index(float), np.array(values, object)
            bits.append(np.empty(len(values), np.int64))
            bits[-1].view(np.float64)[is_float] = numbers[is_float]
            try:
                bits[-1][~is_float] = numbers[~is_float]
            except OverflowError:
                return None
        return cls(np.concatenate(bits), np.concatenate(kinds))

    @classmethod
    def joined(cls, sources: Sequence[Source], counts: Sequence[int]) -> "NumberSource | None":
        """None unless all of them hold such numbers."""
        bits, kinds = [], []
        for source, count in zip(sources, counts, strict=True):
            if isinstance(source, NumberSource) and source._mixed:
                bits.append(source._mixed[0])
                kinds.append(source._mixed[1])
                continue
            if isinstance(source, NumberSource):
                numbers = source._together
            elif isinstance(source, Shaped) and _is_plain_number(source.field):
                numbers, _ = source.stacked(np.arange(count)) or (None, None)
            else:
                return None
            assert numbers is not None
            bits.append(
                numbers.astype(np.int64) if numbers.dtype == bool else numbers.view(np.int64)
            )
            kinds.append(np.full(count, _NUMBERS.index(type(numbers[0].item())), np.int8))
        return cls(np.concatenate(bits), np.concatenate(kinds))

    def rows(self, positions: Ints) -> list[Any]:
        if self._mixed is None:
            assert self._together is not None
            taken = self._together.take(positions)
            return [torch.from_numpy(taken[at, ...]) for at in range(len(taken))]
        bits, kinds = (array.take(positions) for array in self._mixed)
        by_kind = bits.astype(bool), bits, bits.view(np.float64)
        return [torch.from_numpy(by_kind[kind][at, ...]) for at, kind in enumerate(kinds.tolist())]

    def batch(self, positions: Ints, offsets: SharedOffsets) -> Any:
        if self._together is None:
            return self.rows(positions)
        return torch.from_numpy(self._together.take(positions))

    def stacked(self, positions: Ints) -> Stacked | None:
        if self._mixed or self._together is None:
            return None
        return self._together.take(positions), self._together.dtype.name


def _in_runs(source: Source, count: int, size: int) -> Iterator[list[Any]]:
    return map(source.rows, compact.position_runs(count, size))


def tag_source(texts: Texts, allow_pickle: bool) -> Source:
    general = TagSource(texts, allow_pickle)
    return NumberSource.of(_in_runs(general, texts.size, _NUMBERS_A_RUN)) or general


class _FieldSource(Source):
    def __init__(
        self, selection: Selection, pick: Pick, access: Access, allow_pickle: bool
    ) -> None:
        self._selection, self._pick, self._access = selection, pick, access
        self._stored, self._allow_pickle = selection.fields[pick.path], allow_pickle

    def _check_window(self, window: Window, shapes: Compact, rows: Ints | None = None) -> None:
        name, ndim = shown(self._pick.path), len(shapes.least)
        if not ndim:
            raise _no_window(self._pick)
        if window.by_dimension(ndim) is None:
            raise InvalidInputError(
                f"field {name!r} has rows of {ndim} dimensions, too few for the index "
                f"{brief(window)}; to choose several positions along one, give a list"
            )
        if len(short := np.flatnonzero(np.concatenate(list(map(window.too_short, shapes.runs()))))):
            key = self._selection.key(int(short[0] if rows is None else rows[short[0]]))
            raise InvalidInputError(
                f"field {name!r} of key {brief(key)} has shape {shapes.at(short)[0].tolist()}, "
                f"which is too short for the index {brief(window)} ({len(short)} rows are)"
            )

    def ranges(self, positions: Ints) -> list[Ranges]:
        columns = self._stored.columns(positions)
        return [forms.ranges_of_values(column.extents) for column in columns]

    def _reader(self, positions: Ints) -> ValueReader:
        access, selection = self._access, self._selection

        def key_of(row: int) -> str:
            return selection.key(positions[row])

        return ValueReader(access.reader, selection.partition, key_of, access.mapped())

    def _each(self, positions: Ints, make: Callable[[Column, Data], list[Any]]) -> list[Any]:
        return self._reader(positions).by_row(self._stored.columns(positions), len(positions), make)

    def _cut(self, column: Column, data: Data) -> list[Any]:
        rows = assemble.arrays(column.field, column.extents.shapes, data)
        return rows if self._pick.window is None else list(map(self._pick.window.of, rows))

    def _objects(self, column: Column, data: Data) -> list[Any]:
        return assemble.values(column, data, allow_pickle=self._allow_pickle)


class ObjectSource(_FieldSource):
    """Values as they were put."""

    def rows(self, positions: Ints) -> list[Any]:
        return self._each(positions, self._objects)


class MixedSource(_FieldSource):
    """Tensors that differ in dtype or ndim."""

    def __init__(self, selection: Selection, pick: Pick, access: Access) -> None:
        super().__init__(selection, pick, access, False)
        if pick.window is not None:
            for _, rows, extents in self._stored.columns(np.arange(len(selection))):
                self._check_window(pick.window, Compact.of(extents.shapes), rows)

    def rows(self, positions: Ints) -> list[Any]:
        return self._each(positions, self._tensors)

    def _tensors(self, column: Column, data: Data) -> list[Any]:
        return [convert.from_array(row, column.field.dtype) for row in self._cut(column, data)]


class TensorSource(_FieldSource, Shaped):
    """Rows of one dtype and ndim, whose shapes before any window are `whole`."""

    def __init__(
        self, selection: Selection, pick: Pick, access: Access, field: Field, whole: Compact
    ) -> None:
        _FieldSource.__init__(self, selection, pick, access, False)
        shapes, window = whole, pick.window
        if window is not None:
            self._check_window(window, whole)
            shapes = Compact.joined(map(window.shapes, whole.runs()))
        Shaped.__init__(self, field, shapes, selection.shapes)
        self._in_one_piece = self._stored.kind is None and (window is None or window.is_one_piece)
        self._direct: DirectRows | None = None
        self._located = False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_direct": None, "_located": False}

    def _parts(self, extents: Extents) -> Parts:
        """The bytes of each value that are delivered, if they are in one piece."""
        window, whole = self._pick.window, extents.shapes
        if window is None:
            return Parts(None, self.sizes_of(whole))
        starts = window.starts(whole) * whole[:, 1:].prod(1) * self.field.itemsize
        return Parts(starts, self.sizes_of(window.shapes(whole)))

    def ranges(self, positions: Ints) -> list[Ranges]:
        if self._pick.window is None or not self._in_one_piece:
            return super().ranges(positions)
        [(field, _, extents)] = self._stored.columns(positions)
        starts, sizes = self._parts(extents)
        assert starts is not None
        return forms.ranges_of_parts(extents, field.itemsize, starts, sizes)

    def locate(self) -> None:
        """Find each row in the mappings, if it is stored as it is delivered."""
        if self._in_one_piece and (mapped := self._access.lasting_mappings()):
            runs = ((extents, self._parts(extents)) for _, extents in self._stored.runs())
            self._direct = DirectRows.of(mapped, runs, self._stored.size, self.field.itemsize)
        self._located = True

    def data(self, positions: Ints, shapes: Ints) -> Data:
        if not self._located:
            self.locate()
        direct = self._direct
        if direct:
            data = direct.copy(positions, self.sizes_of(shapes) if self.ragged else None)
            if data is not None:
                return data
        data = self._read(positions)
        if direct:
            direct.learn(positions, self.sizes_of(shapes), data)
        return data

    def _read(self, positions: Ints) -> Data:
        if not self._in_one_piece:
            return self._joined(self._each(positions, self._cut))
        [column], reader = self._stored.columns(positions), self._reader(positions)
        starts, sizes = self._parts(column.extents)
        if starts is None:
            return reader.read(column, lambda _, data: data)
        return reader.read_parts(column, starts, sizes)

    def pieces(self, positions: Ints, starts: Ints, sizes: Ints) -> Data:
        """Of a long row, only the pages around its piece are read."""
        if self._in_one_piece and self.sizes_of(self.shapes.most[None])[0] > checksums.LARGE:
            [column] = self._stored.columns(positions)
            windows, whole = self._parts(column.extents)
            if (whole - sizes).max() > checksums.LARGE:
                first_bytes = starts if windows is None else starts + windows
                return self._reader(positions).read_parts(column, first_bytes, sizes)
        return super().pieces(positions, starts, sizes)

    def _joined(self, rows: Iterable[Any]) -> Data:
        return lists.joined(rows, self.carrier)


class ListSource(TensorSource):
    """Lists of numbers, as a tokenizer returns them, delivered as tensors."""

    ranges, pieces = _FieldSource.ranges, Shaped.pieces  # They are cut from the decoded list.

    def data(self, positions: Ints, shapes: Ints) -> Data:
        rows: Iterable[Any] = map(np.asarray, self._each(positions, self._objects))
        return self._joined(rows if self._pick.window is None else map(self._pick.window.of, rows))


def field_source(
    selection: Selection, pick: Pick, access: Access, style: Style, allow_pickle: bool
) -> Source:
    stored, count = selection.fields[pick.path], len(selection)
    fields, objects = stored.fields, ObjectSource(selection, pick, access, allow_pickle)
    if any(field.is_object for field in fields):
        return _list_source(objects, selection, pick, access, style) or objects
    if len({(dtypes.element(field.dtype), field.ndim) for field in fields}) == 1:
        source = TensorSource(selection, pick, access, fields[0], stored.shapes())
        source.locate()  # Before workers are forked, so that they share the result.
        return source
    mixed = MixedSource(selection, pick, access)
    if all(map(_is_plain_number, fields)):
        runs = _in_runs(objects, count, _NUMBERS_A_RUN)
        return NumberSource.of([np.asarray(n).item() for n in run] for run in runs) or mixed
    assemble.check_may_be_mixed(pick.name, style.layout)
    return mixed


def _is_plain_number(field: Field) -> bool:
    return not field.ndim and dtypes.element(field.dtype) in ("bool", "int64", "float64")


def _list_source(
    objects: ObjectSource, selection: Selection, pick: Pick, access: Access, style: Style
) -> Source | None:
    """Only where tensors were asked for, since finding the lengths reads all of the field."""
    if not style.needs_tensors and pick.window is None:
        return None
    survey = lists.Survey()
    # The first row alone settles it for most fields that are not such lists.
    numeric = lists.Survey().add(objects.rows(np.arange(1))) and all(
        map(survey.add, _in_runs(objects, len(selection), _LISTS_A_RUN))
    )
    if numeric and (field := survey.field(pick.path)):
        return ListSource(
            selection, pick, access, field, Compact.of(np.array(survey.shapes, np.int64))
        )
    if pick.window is not None:
        raise _no_window(pick)
    if numeric and not survey.all_empty:
        assemble.check_may_be_mixed(pick.name, style.layout)
    return None


def _no_window(pick: Pick) -> InvalidInputError:
    return InvalidInputError(
        f"field {shown(pick.path)!r} holds objects or single numbers, which have no window"
    )
