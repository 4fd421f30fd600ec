"""From what users put to blocks of bytes.

A column is a tensor (dense or jagged), a list with one value a row, or a dict of nested columns.
"""

import functools
import operator
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import tensordict
import torch
from tensordict import (
    LazyStackedTensorDict,
    MetaData,
    NonTensorData,
    NonTensorStack,
    UnbatchedTensor,
    is_tensor_collection,
)
from tensordict.utils import LinkedList

from tqlite.engine.put import BLOCK_BYTES, Block, value_blocks
from tqlite.errors import InvalidInputError, InvalidTypeError, brief
from tqlite.private.nested import is_jagged
from tqlite.tensors import jagged
from tqlite.tensors.convert import as_array, from_numpy, is_dense, is_sparse_or_quantized, on_cpu
from tqlite.values import dtypes, objects
from tqlite.values.dtypes import NUMERIC, Array, RawTensor
from tqlite.values.extents import slices
from tqlite.values.names import FieldPath, check_name, shown
from tqlite.values.objects import Encoder, Pickling
from tqlite.values.schema import Field

MAX_NESTING = 32
_BYTE = np.dtype(np.uint8)  # A view takes half as long with this as with the type.
_FEW_ELEMENTS = BLOCK_BYTES // 16  # One block in any dtype.
_MANY_ROWS, _SHORT_ROW = 8, 16 << 10
_WRAPPERS = NonTensorData, NonTensorStack, MetaData
PACKED: Any = getattr(tensordict, "Packed", ())  # verl's tensordict has none.

Columns = dict[str, Any]


def sample_columns(fields: Any) -> Columns:
    """From `kv_put`'s fields: a dict of one sample's values, or a TensorDict of one row."""
    if is_tensor_collection(fields) and fields.batch_dims:
        return batch_columns(fields, 1)
    return _sample(fields, ())


def _sample(fields: Any, under: FieldPath) -> Columns:
    if isinstance(fields, PACKED) and fields.batch_dims:
        raise InvalidTypeError(
            f"field {shown(under)!r} is a Packed with several counts in one sample, which would be "
            "lost; put its rows and its counts as fields of their own"
        )
    columns: Columns = {}
    for name, value in _items(fields, under):
        if isinstance(value, UnbatchedTensor):
            columns[name] = Single(_unbatched(value))
        elif isinstance(value, torch.Tensor):
            if is_jagged(value) or value.is_nested:
                raise InvalidInputError(
                    f"field {name!r} is a nested tensor, which is a batch; use kv_batch_put"
                )
            columns[name] = Single(value)
        elif isinstance(value, _WRAPPERS):
            columns[name] = [_unwrapped(value)]
        elif type(value) not in (str, dict, list) and is_tensor_collection(value):
            columns[name] = _sample(value, (*under, name)) or [{}]
        else:
            columns[name] = [value]
    return columns


class Single:
    """A column of one tensor, which has no batch dimension."""

    __slots__ = ("tensor",)

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor


def _unwrapped(value: Any) -> Any:
    return value.tolist() if isinstance(value, NonTensorStack) else value.data


def _unbatched(value: Any) -> torch.Tensor:
    """In tensordict 0.10 it holds a tensor, and later it is one."""
    return value.data.as_subclass(torch.Tensor)


def _items(fields: Any, under: FieldPath) -> list[tuple[str, Any]]:
    if len(under) >= MAX_NESTING:
        raise InvalidInputError(f"field {under[0]!r} nests deeper than {MAX_NESTING} levels")
    if type(fields) is not dict:
        if isinstance(fields, LazyStackedTensorDict) and fields.stack_dim == 0:
            rows = fields.tensordicts  # Its rows may differ in shape, and then cannot be stacked.
            fields = {name: _stacked([row.get(name) for row in rows]) for name in fields.keys()}  # noqa: SIM118
        elif not isinstance(fields, Mapping) and not is_tensor_collection(fields):
            raise InvalidTypeError(f"fields must be a dict or a TensorDict, not {brief(fields)}")
    return [(check_name(name, "field name"), value) for name, value in fields.items()]


def _stacked(rows: list[Any]) -> Any:
    if isinstance(rows[0], PACKED):
        return torch.stack(rows)
    is_object = isinstance(rows[0], _WRAPPERS)
    return LazyStackedTensorDict(*rows) if is_tensor_collection(rows[0]) and not is_object else rows


def batch_columns(fields: Any, count: int, under: FieldPath = ()) -> Columns:
    """From `kv_batch_put`'s fields: a TensorDict, or a dict of columns, of `count` rows."""
    if not under and is_tensor_collection(fields) and fields.batch_size[:1] not in ((count,), ()):
        raise InvalidInputError(
            f"the length of keys ({count}) does not match the batch size of fields "
            f"({fields.batch_size[0]})"
        )
    if isinstance(fields, PACKED):  # Its rows run over all samples, so each takes its own first.
        if fields.batch_size[:1] != (count,):
            raise InvalidInputError(
                f"the length of keys ({count}) does not match the batch size of the Packed "
                f"{shown(under)!r} ({list(fields.batch_size)})"
            )
        fields = _transposed([_sample(sample, under) for sample in fields.unbind(0)])
    return {name: _column(value, count, (*under, name)) for name, value in _items(fields, under)}


def _transposed(samples: list[Any]) -> Any:
    """From the columns of single samples that have the same fields, to lists of their rows."""
    if type(samples[0]) is dict:
        return {name: _transposed([sample[name] for sample in samples]) for name in samples[0]}
    return [each.tensor if type(each) is Single else each[0] for each in samples]


def _column(value: Any, count: int, path: FieldPath) -> Any:
    if type(value) is torch.Tensor and not value.is_nested and value.shape[:1] == (count,):
        return value
    if isinstance(value, NonTensorData) and _is_wrapped_column(value.data, count):
        value = value.data
    if isinstance(value, UnbatchedTensor):
        value = [_unbatched(value)] * count
    if isinstance(value, np.ndarray) and value.ndim:
        value = _array_column(value)
    if is_jagged(value):
        length = value.offsets().shape[0] - 1
    elif isinstance(value, torch.Tensor) and value.is_nested:
        value = list(value.unbind())
        length = len(value)
    elif isinstance(value, torch.Tensor):
        length = len(value) if value.ndim else None
    elif isinstance(value, NonTensorStack):
        value = value.tolist()
        length = len(value)
    elif isinstance(value, NonTensorData | MetaData):
        value, length = [value.data] * count, count
    elif isinstance(value, list | tuple | range):
        wrappers = {kind for kind in set(map(type, value)) if issubclass(kind, _WRAPPERS)}
        value = [_unwrapped(row) if type(row) in wrappers else row for row in value]
        length = len(value)
    elif isinstance(value, Mapping) or is_tensor_collection(value):
        return batch_columns(value, count, path) or [{} for _ in range(count)]
    else:
        length = None
    if length is None:
        raise InvalidTypeError(
            f"field {shown(path)!r} must hold one value a key, as a tensor, an array or a list, "
            f"not {brief(value)}"
        )
    if length != count:
        raise InvalidInputError(
            f"the length of keys ({count}) does not match the length of field {shown(path)!r} "
            f"({length})"
        )
    return value


def _array_column(array: Array) -> Any:
    if (tensor := from_numpy(array)) is not None:
        return tensor
    return array.tolist() if array.ndim == 1 and array.dtype.kind in "OUST" else list(array)


def _is_wrapped_column(data: Any, count: int) -> bool:
    """Whether a `NonTensorData`, which stands for one value in all rows, holds one for each.

    A TensorDict wraps in one every array that cannot be a tensor. And a program written for
    TransferQueue may wrap any column in one, since TransferQueue reads it by row.
    """
    is_array = isinstance(data, np.ndarray) and data.ndim > 0
    if not (is_array or isinstance(data, list | tuple)) or len(data) != count:
        return False
    return (is_array and data.dtype.name not in NUMERIC) or "transfer_queue" in sys.modules


def blocks(columns: Columns, pickling: Pickling) -> Iterator[Block]:
    """Converted one at a time, so that a put never holds a second copy of its batch."""
    return _blocks(columns, (), object_encoder(pickling))


@functools.cache
def _converter(may_pickle: bool) -> Callable[[Any], Any]:
    def converted(value: Any) -> Any:
        if type(value) is LinkedList:  # What indexing a TensorDict gives for a column of objects.
            return list(value)
        if may_pickle and isinstance(value, torch.Tensor) and not is_dense(value):
            return None
        return raw_tensor(value)

    return converted


def object_encoder(pickling: Pickling) -> Encoder:
    """For objects that may hold tensors."""
    return Encoder(pickling, _converter(pickling != "refused"), torch.Tensor)


def _blocks(columns: Columns, under: FieldPath, encoder: Encoder) -> Iterator[Block]:
    for name, column in columns.items():
        path = (*under, name)
        try:
            if encoder.pickling != "refused":
                column = _unpacked(column)
            if type(column) is torch.Tensor and column.numel() <= _FEW_ELEMENTS:
                yield _dense_block(path, column, range(column.shape[0]), 1)
            elif type(column) is Single:
                yield _dense_block(path, column.tensor, range(1), 0)
            elif type(column) is dict:
                yield from _blocks(column, path, encoder)
            elif type(column) is list:
                yield from _list_blocks(path, column, encoder)
            elif is_jagged(column):
                yield from _jagged_blocks(path, column, encoder)
            else:
                yield from _dense_blocks(path, column)
        except InvalidTypeError as error:
            if str(error).startswith("field "):
                raise
            raise type(error)(f"field {shown(path)!r}: {error}") from None


def _unpacked(column: Any) -> Any:
    """A sparse or quantized column as a list of its rows, which are pickled one by one."""
    if type(column) is Single and is_sparse_or_quantized(column.tensor):
        return [column.tensor]
    if isinstance(column, torch.Tensor) and is_sparse_or_quantized(column):
        return [row.clone() for row in column.unbind()]
    return column


def _list_blocks(path: FieldPath, column: list[Any], encoder: Encoder) -> Iterator[Block]:
    kinds = set(map(type, column))
    if kinds in ({float}, {bool}) or (kinds == {int} and max(map(abs, column)) < 1 << 63):
        numbers = dtypes.raw_array(np.array(column), "python:")
        field = Field(path, numbers.dtype, numbers.itemsize, 0)
        yield Block.of_equal_rows(field, range(len(column)), (), numbers.data)
    elif kinds == {str} and sum(map(len, column)) <= _FEW_ELEMENTS:
        texts = list(map(objects.of_text, column))
        yield Block.of_objects(path, range(len(texts)), list(map(len, texts)), [b"".join(texts)])
    elif kinds == {torch.Tensor} and (joined := _joined_blocks(path, column)):
        yield from joined
    else:
        has_tensors = any(issubclass(kind, torch.Tensor) for kind in kinds)
        rows = map(_row, on_cpu(column, BLOCK_BYTES)) if has_tensors else column
        yield from value_blocks(path, rows, encoder)


def _joined_blocks(path: FieldPath, rows: list[torch.Tensor]) -> Iterator[Block] | None:
    """None unless they are many short rows of one kind, which cost less joined than one by one."""
    if len(rows) < _MANY_ROWS or not all(map(is_dense, rows)):
        return None
    shapes = [row.shape for row in rows]
    if len({row.dtype for row in rows}) > 1 or len(set(map(len, shapes))) > 1:
        return None
    dtype = rows[0].dtype
    sizes = [shape.numel() * dtype.itemsize for shape in shapes]
    if max(sizes) > _SHORT_ROW:
        return None
    field = Field(path, dtypes.name_of(dtype), dtype.itemsize, len(shapes[0]))

    def block(part: slice) -> Block:
        arrays = list(map(as_array, on_cpu(rows[part], BLOCK_BYTES)))
        data = np.concatenate(arrays, None).view(_BYTE)
        dims = list(zip(*shapes[part], strict=True))
        return Block(field, range(part.start, part.stop), dims, sizes[part], [data])

    return map(block, slices(np.array(sizes), BLOCK_BYTES))


def _row(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and is_dense(value):
        return raw_tensor(value)
    return value


def _dense_block(path: FieldPath, tensor: torch.Tensor, rows: range, batch_dims: int) -> Block:
    array = as_array(tensor)
    shape = array.shape[batch_dims:]
    field = Field(path, dtypes.name_of(tensor.dtype), array.itemsize, len(shape))
    return Block.of_equal_rows(field, rows, shape, array.ravel().view(_BYTE))


def _dense_blocks(path: FieldPath, tensor: torch.Tensor) -> Iterator[Block]:
    count, size = tensor.shape[0], tensor.numel() * tensor.element_size()
    step = max(1, BLOCK_BYTES * count // max(1, size))
    for start in range(0, count, step):
        rows = range(start, min(count, start + step))
        yield _dense_block(path, tensor if step >= count else tensor[start : rows.stop], rows, 1)


def _jagged_blocks(path: FieldPath, nested: torch.Tensor, encoder: Encoder) -> Iterator[Block]:
    values, starts, lengths, ragged = jagged.parts(nested)
    ends = list(map(operator.add, starts, lengths))
    if min(lengths) < 0 or min(starts) < 0 or max(ends) > values.shape[ragged]:
        raise InvalidInputError(f"field {shown(path)!r} has offsets that do not fit its values")
    if ragged or starts[1:] != ends[:-1]:  # Its rows do not lie back to back.
        rows = map(functools.partial(values.narrow, ragged), starts, lengths)
        yield from value_blocks(path, map(raw_tensor, on_cpu(rows, BLOCK_BYTES)), encoder, ragged)
        return
    rest, itemsize = values.shape[1:], values.element_size()
    field = Field(path, dtypes.name_of(values.dtype), itemsize, values.ndim)
    step = rest.numel() * itemsize
    sizes = [length * step for length in lengths]
    small = (ends[-1] - starts[0]) * step <= BLOCK_BYTES
    for part in [slice(0, len(sizes))] if small else slices(np.array(sizes), BLOCK_BYTES):
        first, last = starts[part.start], ends[part.stop - 1]
        is_all = last - first == values.shape[0]  # Slicing is slow.
        elements = values if is_all else values[first:last]
        data = as_array(elements).ravel().view(_BYTE)
        dims = [lengths[part], *([length] * (part.stop - part.start) for length in rest)]
        yield Block(field, range(part.start, part.stop), dims, sizes[part], [data], 0)


def raw_tensor(value: Any) -> RawTensor | None:
    if not isinstance(value, torch.Tensor):
        return None
    array = as_array(value)
    data = array.ravel().view(_BYTE)
    return RawTensor(dtypes.name_of(value.dtype), array.itemsize, array.shape, data)
