"""One delivered field or tag of a dataset. Its layout is decided once, from the whole snapshot."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from tqlite import tagging
from tqlite.columns import decode, fetch, tensors
from tqlite.data.access import Access
from tqlite.data.selection import Selection
from tqlite.data.texts import Texts
from tqlite.data.views import Index, Pick
from tqlite.disk import memory
from tqlite.disk.memory import Data, Ints
from tqlite.disk.segments import SHAPE, SIZE, raw_sizes
from tqlite.engine.reading import ValueReader
from tqlite.errors import DamagedError, InvalidInputError, brief
from tqlite.values import shapes as seen_shapes, tags
from tqlite.values.layouts import OBJECT, Column, Field
from tqlite.values.names import shown


class Source:
    """Values that have no layout: a batch of them is a list."""

    lengths: Ints | None = None  # Of each row, if the rows are tensors of rank one or more.
    ragged = False

    def rows(self, positions: Ints) -> list[Any]:
        raise NotImplementedError

    def batch(self, positions: Ints, assembler: decode.Assembler) -> Any:
        return self.rows(positions)


class TagSource(Source):
    def __init__(self, texts: Texts, allow_pickle: bool) -> None:
        self._texts, self._open_raw = texts, functools.partial(tagging.open_raw, allow_pickle)

    def rows(self, positions: Ints) -> list[Any]:
        return tags.values_of(self._texts.at(positions), self._open_raw)


class NumberSource(Source):
    def __init__(self, numbers: Any) -> None:
        self._numbers = numbers

    def rows(self, positions: Ints) -> list[Any]:
        taken = self._numbers.take(positions)
        return [torch.from_numpy(taken[at, ...]) for at in range(len(taken))]

    def batch(self, positions: Ints, assembler: decode.Assembler) -> Any:
        return torch.from_numpy(self._numbers.take(positions))


def tag_source(texts: Texts, allow_pickle: bool) -> Source:
    general, parts, count = TagSource(texts, allow_pickle), [], len(texts.bounds) - 1
    for start in range(0, count, 1 << 16):
        values = general.rows(np.arange(start, min(count, start + (1 << 16))))
        if not set(map(type, values)) <= {bool, int, float}:
            return general
        parts.append(np.array(values))
        if any(type(value) is int and not -(1 << 63) <= value < 1 << 63 for value in values):
            return general
    return NumberSource(np.concatenate(parts))


class _FieldSource(Source):
    def __init__(
        self, selection: Selection, pick: Pick, access: Access, allow_pickle: bool
    ) -> None:
        self._selection, self._pick, self._access = selection, pick, access
        self._stored, self._allow_pickle = selection.fields[pick.path], allow_pickle
        if pick.window is not None:
            self._check_window(pick.window)

    def _check_window(self, index: Index) -> None:
        name, everyone = shown(self._pick.path), np.arange(len(self._selection))
        for field, rows, extents in self._stored.columns(everyone):
            if field.dtype == OBJECT or not field.rank:
                raise InvalidInputError(
                    f"field {name!r} holds objects or single numbers, which have no window"
                )
            if len(short := np.flatnonzero(extents[:, SHAPE] < _needed(index))):
                key = self._selection.key(int(short[0] if rows is None else rows[short[0]]))
                raise InvalidInputError(
                    f"field {name!r} of key {brief(key)} has length {extents[short[0], SHAPE]}, "
                    f"which is too short for the index {brief(index)} ({len(short)} rows are)"
                )

    def _reader(self, positions: Ints) -> ValueReader:
        access, selection = self._access, self._selection
        return ValueReader(
            access.reader,
            selection.partition,
            lambda row: selection.key(positions[row]),
            verify=access.verify,
            mapped=access.mapped if access.direct else None,
        )

    def _each(self, positions: Ints, make: Callable[[Column, Data], list[Any]]) -> list[Any]:
        return fetch.by_row(
            self._reader(positions), self._stored.columns(positions), len(positions), make
        )

    def _cut(self, column: Column, data: Data) -> list[Any]:
        rows, index = (
            decode.arrays(column.field, column.extents[:, SHAPE:], data),
            self._pick.window,
        )
        return rows if index is None else [row[index, ...].copy() for row in rows]


class MixedSource(_FieldSource):
    """Objects, or rows that differ in dtype or rank."""

    def rows(self, positions: Ints) -> list[Any]:
        return self._each(positions, self._values)

    def _values(self, column: Column, data: Data) -> list[Any]:
        if self._pick.window is None:
            return decode.values(
                column.field, column.extents[:, SHAPE:], data, allow_pickle=self._allow_pickle
            )
        return [tensors.from_array(row, column.field.dtype) for row in self._cut(column, data)]


class TensorSource(_FieldSource):
    """Rows of one rank, and of one dtype, or numbers and arrays that NumPy promotes to one."""

    def __init__(
        self,
        selection: Selection,
        pick: Pick,
        access: Access,
        field: Field,
        layout: str,
        pad_value: decode.PadValue,
    ) -> None:
        super().__init__(selection, pick, access, False)
        self._whole = self._stored.extents[0][:, SHAPE:]
        if self._stored.kind is not None:
            self._whole = np.empty((len(selection), field.rank), np.int64)
            for _, rows, extents in self._stored.columns(np.arange(len(selection))):
                self._whole[rows] = extents[:, SHAPE:]
        self._first, self._shapes = _window(self._whole, pick.window)
        self._field = field._replace(rank=self._shapes.shape[1])
        self._choose_layout(layout, pad_value)
        self._shape = tuple(self._shapes[0].tolist())
        self._addresses: Ints | None = None
        self._located = False

    def _choose_layout(self, layout: str, pad_value: decode.PadValue) -> None:
        field, path, varying = self._field, self._pick.name, decode.varying(self._shapes)
        self.ragged = bool(varying)
        seen = seen_shapes.ragged_dimension(self._selection.shapes, self._pick.path, field.rank)
        self._dimension = varying[0] if varying else seen
        if field.rank:
            self._shapes = (
                np.ascontiguousarray(self._shapes)
                if varying
                else np.broadcast_to(self._shapes[0].copy(), self._shapes.shape)
            )
            self.lengths = self._shapes[:, self._dimension]
        if varying and layout == "dense":
            raise decode.unstackable(path, layout, "shape")
        if varying and layout == "padded":
            self._layout, self._fill = "padded", decode.padding(field, path, pad_value)
        elif varying or (layout == "jagged" and field.rank):
            self._layout = "jagged" if len(varying) < 2 else "strided"
        else:
            self._layout = "dense"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_addresses": None, "_located": False}

    def locate(self) -> None:
        """Find each row's window in memory, if it is stored as it is delivered."""
        stored, access, field = self._stored, self._access, self._field
        extents = stored.extents[0]
        plain = stored.kind is None and np.array_equal(
            raw_sizes(extents, field.itemsize), extents[:, SIZE]
        )
        if access.direct and plain and self._first is not None:
            try:
                addresses = access.reader.addresses(extents, access.mapped)
            except DamagedError:
                pass  # The batch that holds such a row raises, and names it.
            else:
                step = self._whole[:, 1:].prod(1) * field.itemsize
                self._addresses = (
                    addresses if self._pick.window is None else addresses + self._first * step
                )
        self._size = int(np.prod(self._shape)) * field.itemsize
        self._located = True

    def _data(self, positions: Ints, shapes: Ints | None) -> Data:
        if not self._located:
            self.locate()
        if self._addresses is not None:
            addresses = self._addresses.take(positions)
            if shapes is None or not self.ragged:
                return memory.gather_equal(addresses, self._size)
            counts = shapes[:, 0] if self._field.rank == 1 else shapes.prod(1)
            return memory.gather_scattered(addresses, counts * self._field.itemsize)
        if self._stored.kind is None and self._pick.window is None:
            return self._reader(positions).read(
                self._stored.columns(positions)[0], lambda _, data: data
            )
        carrier = tensors.dtype_named(self._field.dtype, self._field.itemsize)[1]
        return np.concatenate(
            [row.ravel() for row in self._each(positions, self._cut)], dtype=carrier
        ).view(np.uint8)

    def rows(self, positions: Ints) -> list[Any]:
        shapes = self._shapes[positions]
        return decode.tensor_rows(self._field, shapes, self._data(positions, shapes))

    def batch(self, positions: Ints, assembler: decode.Assembler) -> Any:
        if self._layout == "dense":
            return decode.dense(
                self._field, (len(positions), *self._shape), self._data(positions, None)
            )
        shapes = self._shapes.take(positions, 0) if self.ragged else self._shapes[: len(positions)]
        if len(shapes) < len(positions):  # Repeated rows can outnumber the selection.
            shapes = self._shapes[positions]
        data = self._data(positions, shapes)
        if self._layout == "jagged":
            return assembler.jagged(self._field, shapes, data, self._dimension)
        if self._layout == "padded":
            return decode.padded(self._field, shapes, data, self._fill)
        return decode.strided(self._field, shapes, data)


def field_source(
    selection: Selection,
    pick: Pick,
    access: Access,
    layout: str,
    pad_value: decode.PadValue,
    allow_pickle: bool,
) -> Source:
    fields = selection.fields[pick.path].fields
    if all(field.dtype != OBJECT for field in fields):
        common = _common(fields)
        if common is not None:
            source = TensorSource(selection, pick, access, common, layout, pad_value)
            source.locate()  # Before workers are forked, so that they share the result.
            return source
        if layout in ("dense", "padded"):
            raise decode.unstackable(pick.name, layout, "dtype or rank, and so in shape or type")
    return MixedSource(selection, pick, access, allow_pickle)


def _common(fields: list[Field]) -> Field | None:
    """A tensor never changes dtype. A reward of 1 in one sample and 0.5 in the next is a float."""
    first = fields[0]
    if any(field.rank != first.rank for field in fields):
        return None
    if all(field.element == first.element for field in fields):
        return first
    if any(field.is_tensor for field in fields):
        return None
    promoted = np.result_type(*(field.element for field in fields))
    return first._replace(dtype=promoted.name, itemsize=promoted.itemsize)


def _needed(index: Any) -> int:
    """The length that a row must have."""
    if isinstance(index, slice):
        backwards = (index.step or 1) < 0
        start = index.start and (index.start + backwards if index.start > 0 else -index.start)
        return max(start or 0, abs(index.stop or 0))
    return max(
        (at + 1 if at >= 0 else -at for at in (index if isinstance(index, list) else [index])),
        default=0,
    )


def _window(shapes: Ints, index: Index) -> tuple[Any, Ints]:
    """Where each row's window starts, or None if it is not one piece; and the windows' shapes."""
    if index is None:
        return 0, shapes
    lengths, each = np.unique(shapes[:, 0], return_inverse=True)
    if isinstance(index, int):
        return (index % lengths)[each], shapes[:, 1:]
    cut = shapes.copy()
    if isinstance(index, list):
        cut[:, 0] = len(index)
        return None, cut
    windows = [range(length)[index] for length in lengths.tolist()]
    cut[:, 0] = np.array([len(window) for window in windows])[each]
    return np.array([window.start for window in windows])[each] if index.step in (
        None,
        1,
    ) else None, cut
