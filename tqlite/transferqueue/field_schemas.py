"""A `BatchMeta`'s `field_schema`: the dtype and shapes of each field."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from tqlite.errors import InvalidInputError
from tqlite.private.nested import is_jagged
from tqlite.tensors import encode, jagged
from tqlite.values import dtypes
from tqlite.values.batch import Batch
from tqlite.values.extents import uniform
from tqlite.values.schema import Seen, ragged_dimension

SHAPES = "per_sample_shapes"

FieldSchema = dict[str, dict[str, Any]]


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


def of_batch(batch: Batch, names: Iterable[str], seen: Seen) -> FieldSchema:
    """As in TransferQueue, a field that was put nested or has varied is nested in every batch,
    also in one whose rows are alike."""
    schema = {}
    for name in names:
        columns = batch.columns((name,))
        if len(columns) != 1 or not columns[0].field.is_tensor or columns[0].rows is not None:
            schema[name] = entry(objects=True)
            continue
        field, shapes = columns[0].field, columns[0].extents.shapes
        dtype = dtypes.in_torch(field.dtype, field.itemsize)[0]
        if uniform(shapes) and ragged_dimension(seen, field) is None:
            schema[name] = entry(dtype, torch.Size(shapes[0].tolist() or [1]))
        else:
            schema[name] = entry(dtype, None, list(zip(*shapes.T.tolist(), strict=True)))
    return schema


def of_columns(data: Any, count: int) -> FieldSchema:
    return {name: _of_column(column) for name, column in encode.batch_columns(data, count).items()}


def _of_column(column: Any) -> dict[str, Any]:
    if is_jagged(column):
        return entry(column.dtype, None, jagged.shapes(column))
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
    if described.get(SHAPES) is None:
        return [described.get("shape")] * count
    return list(described[SHAPES])


def rows_of(schema: FieldSchema, positions: Sequence[int]) -> FieldSchema:
    taken = dict(schema)
    for name, described in schema.items():
        if described.get(SHAPES) is not None:
            taken[name] = {**described, SHAPES: [described[SHAPES][at] for at in positions]}
    return taken


def _check_alike(first: FieldSchema, other: FieldSchema) -> None:
    if other.keys() != first.keys():
        raise InvalidInputError(f"field_names mismatch: {sorted(first)} and {sorted(other)}")
    for name in first:
        expected, given = first[name].get("dtype"), other[name].get("dtype")
        if given != expected:
            raise InvalidInputError(f"field {name!r} has a dtype mismatch: {expected} and {given}")


def concatenated(parts: Sequence[tuple[FieldSchema, int]], *, validate: bool) -> FieldSchema:
    first, joined = parts[0][0], {}
    if validate:
        for schema, _ in parts:
            _check_alike(first, schema)
    for name, described in first.items():
        each = [(schema.get(name, {}), count) for schema, count in parts]
        any_ragged = any(part.get(SHAPES) is not None for part, _ in each)
        if any_ragged or any(part.get("shape") != described.get("shape") for part, _ in each):
            shapes = [shape for part, count in each for shape in shapes_of(part, count)]
            described = entry(described.get("dtype"), None, shapes)
        joined[name] = described
    return joined
