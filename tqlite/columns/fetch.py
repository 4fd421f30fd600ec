"""A get: from the rows of a batch to its TensorDict."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from tensordict import TensorDict

from tqlite.columns import decode, shortcuts
from tqlite.disk.memory import Data
from tqlite.disk.segments import SHAPE
from tqlite.engine.reading import ValueReader
from tqlite.values import shapes as seen_shapes
from tqlite.values.layouts import Column, Table
from tqlite.values.names import Path, nest


def by_row(
    reader: ValueReader,
    columns: Sequence[Column],
    count: int,
    make: Callable[[Column, Data], list[Any]],
) -> list[Any]:
    """A field's values, one a row, however their dtypes and ranks are mixed."""
    if columns[0].rows is None:
        return reader.read(columns[0], make)
    found: list[Any] = [None] * count
    for column in columns:
        assert column.rows is not None
        for row, value in zip(column.rows.tolist(), reader.read(column, make), strict=True):
            found[row] = value
    return found


def _values(allow_pickle: bool, column: Column, data: Data) -> list[Any]:
    return decode.values(column.field, column.extents[:, SHAPE:], data, allow_pickle=allow_pickle)


def batch(
    reader: ValueReader,
    table: Table,
    paths: Sequence[Path],
    seen: str,
    layout: str,
    pad_value: decode.PadValue,
    allow_pickle: bool,
) -> TensorDict:
    make: Callable[[Column, Data], Any]
    make = functools.partial(_tensor_column, decode.Assembler(), seen, layout, pad_value)
    fields: dict[Path, Any] = {}
    for path in paths:
        columns = table.columns(path)
        if len(columns) == 1 and columns[0].field.is_tensor:
            fields[path] = reader.read(columns[0], make)
            continue
        if layout != "jagged" and all(column.field.is_tensor for column in columns):
            raise decode.unstackable(path, layout, "dtype or rank, and so in shape or type")
        fields[path] = shortcuts.object_stack(
            by_row(reader, columns, table.size, functools.partial(_values, allow_pickle))
        )
    return shortcuts.tensordict(nest(fields), torch.Size((table.size,)))


def _tensor_column(
    assembler: decode.Assembler,
    seen: str,
    layout: str,
    pad_value: decode.PadValue,
    column: Column,
    data: Data,
) -> torch.Tensor:
    field, shapes = column.field, column.extents[:, SHAPE:]
    if not field.rank:
        return decode.dense(field, (len(shapes),), data)
    if layout == "jagged" and field.rank == 1:
        return assembler.jagged(field, shapes, data, 0)
    varying = decode.varying(shapes)
    if layout == "jagged":
        if len(varying) > 1:
            return decode.strided(field, shapes, data)
        ragged = (
            varying[0] if varying else seen_shapes.ragged_dimension(seen, field.path, field.rank)
        )
        return assembler.jagged(field, shapes, data, ragged)
    if not varying:
        return decode.dense(field, (len(shapes), *shapes[0].tolist()), data)
    if layout == "dense":
        raise decode.unstackable(field.path, layout, "shape")
    return decode.padded(field, shapes, data, decode.padding(field, field.path, pad_value))
