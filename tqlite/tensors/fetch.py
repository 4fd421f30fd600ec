"""A get: from the rows of a batch to its TensorDict."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from tqlite.disk.memory import Data, Ints
from tqlite.disk.segments import SHAPE
from tqlite.engine.reading import ValueReader
from tqlite.tensors import decode, private
from tqlite.values import lists, shapes as seen_shapes
from tqlite.values.layouts import Column, Field, Table
from tqlite.values.names import FieldPath, nest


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
    paths: Sequence[FieldPath],
    seen: str,
    layout: str | None,
    pad_value: decode.PadValue,
    allow_pickle: bool,
) -> TensorDict:
    """With no `layout`, tensors are jagged and nothing else is made a tensor."""
    assemble = functools.partial(_tensor, decode.Assembler(), seen, layout or "jagged", pad_value)

    def from_column(column: Column, data: Data) -> torch.Tensor:
        return assemble(column.field, column.extents[:, SHAPE:], data)

    fields: dict[FieldPath, Any] = {}
    for path in paths:
        columns = table.columns(path)
        if len(columns) == 1 and columns[0].field.is_tensor:
            fields[path] = reader.read(columns[0], from_column)
            continue
        rows = by_row(reader, columns, table.size, functools.partial(_values, allow_pickle))
        survey = lists.Survey()
        numeric = layout is not None and survey.add(rows) and not survey.all_empty
        if numeric and (dtype := survey.dtype()) is not None:
            shapes = np.array(survey.shapes)
            field = Field(path, dtype.name, dtype.itemsize, shapes.shape[1])
            fields[path] = assemble(field, shapes, lists.joined(map(np.asarray, rows), dtype))
        elif layout in ("dense", "padded") and (numeric or all(c.field.is_tensor for c in columns)):
            raise decode.unstackable(path, layout, decode.MIXED)
        else:
            fields[path] = private.object_stack(rows)
    return private.tensordict(nest(fields), torch.Size((table.size,)))


def _tensor(
    assembler: decode.Assembler,
    seen: str,
    layout: str,
    pad_value: decode.PadValue,
    field: Field,
    shapes: Ints,
    data: Data,
) -> torch.Tensor:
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
