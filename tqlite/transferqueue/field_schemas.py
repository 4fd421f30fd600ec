"""A `BatchMeta`'s `field_schema`: the dtype and shapes of each field."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from tqlite.disk.memory import uniform
from tqlite.disk.segments import SHAPE
from tqlite.errors import InvalidInputError
from tqlite.tensors import convert, encode, private
from tqlite.values import shapes as seen_shapes
from tqlite.values.layouts import Table

SHAPES = "per_sample_shapes"

Schema = dict[str, dict[str, Any]]


def entry(
    dtype: Any = None, shape: Any = None, shapes: Any = None, *, objects: bool = False
) -> dict[str, Any]:
    described = {
        "dtype": dtype,
        "shape": shape,
        "is_nested": shapes is not None,
        "is_non_tensor": objects,
    }
    return described if shapes is None else {**described, SHAPES: shapes}


def of_table(table: Table, names: Iterable[str], seen: str) -> Schema:
    """`seen` is what the partition has seen of shapes. As in TransferQueue, a field that was put
    nested or has varied is nested in every batch, also in one whose rows are alike."""
    schema = {}
    for name in names:
        columns = table.columns((name,))
        if len(columns) != 1 or not columns[0].field.is_tensor or columns[0].rows is not None:
            schema[name] = entry(objects=True)
            continue
        field, shapes = columns[0].field, columns[0].extents[:, SHAPE:]
        dtype = convert.dtype_named(field.dtype, field.itemsize)[0]
        if uniform(shapes) and not seen_shapes.is_ragged(seen, field.path, field.rank):
            schema[name] = entry(dtype, torch.Size(shapes[0].tolist() or [1]))
        else:
            schema[name] = entry(dtype, None, list(zip(*shapes.T.tolist(), strict=True)))
    return schema


def of_columns(data: Any, count: int) -> Schema:
    return {name: _of_column(column) for name, column in encode.batch_columns(data, count).items()}


def _of_column(column: Any) -> dict[str, Any]:
    if private.is_jagged(column):
        return entry(column.dtype, None, private.jagged_shapes(column))
    if isinstance(column, torch.Tensor):
        return entry(column.dtype, column.shape[1:] or torch.Size([1]))
    if not all(isinstance(row, torch.Tensor) for row in column):
        return entry(objects=True)
    if len({(row.dtype, row.ndim) for row in column}) > 1:
        return entry(objects=True)
    shapes = [tuple(row.shape) for row in column]
    if len(set(shapes)) > 1:
        return entry(column[0].dtype, None, shapes)
    return entry(column[0].dtype, torch.Size(shapes[0] or [1]))


def shapes_of(described: dict[str, Any], count: int) -> list[Any]:
    return (
        [described.get("shape")] * count
        if described.get(SHAPES) is None
        else list(described[SHAPES])
    )


def rows_of(schema: Schema, positions: Sequence[int]) -> Schema:
    return {
        name: described
        if described.get(SHAPES) is None
        else {**described, SHAPES: [described[SHAPES][at] for at in positions]}
        for name, described in schema.items()
    }


def concatenated(parts: Sequence[tuple[Schema, int]], *, validate: bool) -> Schema:
    first, joined = parts[0][0], {}
    for schema, _ in parts if validate else ():
        if schema.keys() != first.keys():
            raise InvalidInputError(f"field_names mismatch: {sorted(first)} and {sorted(schema)}")
        for name, described in schema.items():
            if described.get("dtype") != first[name].get("dtype"):
                raise InvalidInputError(
                    f"field {name!r} has a dtype mismatch: {first[name].get('dtype')} and "
                    f"{described.get('dtype')}"
                )
    for name, described in first.items():
        each = [(schema.get(name, {}), count) for schema, count in parts]
        if any(
            own.get(SHAPES) is not None or own.get("shape") != described.get("shape")
            for own, _ in each
        ):
            shapes = [shape for own, count in each for shape in shapes_of(own, count)]
            described = entry(described.get("dtype"), None, shapes)
        joined[name] = described
    return joined
