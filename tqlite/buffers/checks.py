"""A buffer's schema, and checking the values that are written against it."""

import dataclasses
import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import (
    MetaData,
    NonTensorData,
    NonTensorStack,
    UnbatchedTensor,
    is_tensor_collection,
    is_tensorclass,
)

from tqlite.engine.buffer_files import BufferField
from tqlite.engine.put import MAX_FIELDS
from tqlite.errors import InvalidInputError, InvalidTypeError, brief
from tqlite.tensors import convert
from tqlite.tensors.encode import MAX_NESTING, PACKED
from tqlite.values import lists
from tqlite.values.dtypes import name_of
from tqlite.values.names import FieldPath, field_paths, shown

# A TensorDict's entries that are no tensor with a value for each row.
_NOT_BY_ROW = NonTensorData, NonTensorStack, MetaData, UnbatchedTensor


def dimensions(given: Any, what: str) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, given if isinstance(given, Sequence) else [given]))
    except TypeError:
        raise InvalidTypeError(f"{what} must be a list of integers, not {brief(given)}") from None
    if any(size < 0 for size in sizes) or len(sizes) > 32:
        raise InvalidInputError(
            f"{what} must be at most 32 sizes, none negative, not {brief(given)}"
        )
    return sizes


def check_place(storage: Any, device: Any) -> None:
    if storage not in (None, "memmap"):
        raise InvalidInputError(
            f"a buffer is mapped from files, so storage must be 'memmap', not {brief(storage)}"
        )
    if device is not None and str(device).partition(":")[0] != "cpu":
        raise InvalidInputError(
            f"a buffer is on the CPU, not on {brief(device)}; leave device out, and assign rows "
            "from any device"
        )


def leaves(tree: Any, under: FieldPath = ()) -> Iterator[tuple[FieldPath, Any]]:
    """The values of nested mappings or TensorDicts, by path."""
    if len(under) >= MAX_NESTING:
        raise InvalidInputError(f"field {under[0]!r} nests deeper than {MAX_NESTING} levels")
    if isinstance(tree, PACKED):
        raise InvalidTypeError(
            f"field {shown(under)!r} is a Packed, and a buffer's rows have one shape; pad it, or "
            "put it with kv_batch_put"
        )
    for name, value in _entries(tree):
        path = under + field_paths([name])[0]
        if is_tree(value):
            yield from leaves(value, path)
        else:
            yield path, value


def _entries(tree: Any) -> Iterable[tuple[Any, Any]]:
    """A tensorclass's `items` leaves out what is no tensor, which must be refused, not lost."""
    if not is_tensorclass(tree):
        return tree.items()
    values = {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    return [(name, value) for name, value in values.items() if value is not None]


def is_tree(value: Any) -> bool:
    if isinstance(value, _NOT_BY_ROW):
        return False
    return isinstance(value, Mapping) or is_tensor_collection(value)


def field(path: FieldPath, shape: Sequence[int], dtype: Any) -> BufferField:
    if not isinstance(dtype, torch.dtype) or name_of(dtype).startswith("q"):
        raise InvalidTypeError(
            f"field {shown(path)!r} needs a torch dtype, such as torch.float32, not {brief(dtype)}"
        )
    return BufferField(path, name_of(dtype), dtype.itemsize, tuple(shape))


def parse(schema: Any) -> list[BufferField]:
    if not isinstance(schema, Mapping):
        raise InvalidTypeError(
            f"a schema maps names to (element shape, dtype), and this is {brief(schema)}"
        )
    fields = []
    for path, entry in leaves(schema):
        if not isinstance(entry, tuple | list) or len(entry) != 2:
            raise InvalidTypeError(
                f"field {shown(path)!r} must be (element shape, dtype), not {brief(entry)}"
            )
        fields.append(
            field(path, dimensions(entry[0], f"the shape of field {shown(path)!r}"), entry[1])
        )
    check_names([entry.path for entry in fields])
    return fields


def check_names(paths: Sequence[FieldPath]) -> None:
    if len(paths) > MAX_FIELDS:
        raise InvalidInputError(f"a buffer has at most {MAX_FIELDS} fields, not {len(paths)}")
    ordered = sorted(paths)
    for path, following in itertools.pairwise(ordered):
        if following[: len(path)] == path:
            raise InvalidInputError(
                f"field {shown(path)!r} is named twice, or is both a tensor and a group of fields"
            )


def as_tensor(path: FieldPath, value: Any, dtype: torch.dtype | None) -> torch.Tensor:
    """A dense tensor of `dtype`, if that loses nothing. Python floats have no dtype to lose."""
    untyped = not isinstance(value, torch.Tensor | np.ndarray | np.generic)
    tensor = _dense(value)
    if tensor is None:
        raise InvalidTypeError(
            f"field {shown(path)!r} needs a dense tensor, an array, or numbers that fit one dtype, "
            f"not {brief(value)}; put anything else with kv_batch_put"
        )
    if dtype is None:
        is_python_float = untyped and tensor.is_floating_point()
        return tensor.to(torch.get_default_dtype()) if is_python_float else tensor
    if tensor.dtype == dtype:
        return tensor
    if not tensor.is_complex() or dtype.is_complex:
        converted = tensor.to(dtype)
        if _lossless(tensor, converted, untyped):
            return converted
    raise InvalidTypeError(
        f"field {shown(path)!r} has dtype {dtype}, and these {tensor.dtype} values would lose "
        "information in it; convert them yourself if that is meant"
    )


def _dense(value: Any) -> torch.Tensor | None:
    if isinstance(value, (np.ma.MaskedArray, *_NOT_BY_ROW)):
        return None
    if isinstance(value, torch.Tensor):
        return None if value.is_nested else value
    array = lists.exact_array(value)
    return None if array is None else convert.from_numpy(array)


def _lossless(tensor: torch.Tensor, converted: torch.Tensor, untyped: bool) -> bool:
    inexact, into_inexact = (t.is_floating_point() or t.is_complex() for t in (tensor, converted))
    if inexact and into_inexact and untyped:
        return bool((converted.to(tensor.dtype).isfinite() == tensor.isfinite()).all())
    if inexact and not untyped:
        if not into_inexact:
            return False
        have, want = torch.finfo(tensor.dtype), torch.finfo(converted.dtype)
        return want.eps <= have.eps and want.max >= have.max
    same_sign = converted.is_complex() or bool(
        ((converted.double() < 0) == (tensor.double() < 0)).all()
    )
    return same_sign and torch.equal(
        (converted.real if converted.is_complex() else converted).to(tensor.dtype), tensor
    )
