"""From bytes to what users get: dense, jagged and padded tensors, and objects."""

import functools
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from tqlite.disk.memory import Data, Ints, uniform
from tqlite.disk.segments import split
from tqlite.errors import InvalidInputError, brief, listed
from tqlite.tensors import convert, private
from tqlite.values import images, numbers, objects, pickles
from tqlite.values.layouts import OBJECT, Field
from tqlite.values.names import FieldPath, shown

LAYOUTS = ("jagged", "dense", "padded")

MIXED = "dtype or rank, and so in shape or type"

PadValue = float | Mapping[Any, float]


def check_layout(layout: Any, choices: Sequence[str] = LAYOUTS) -> None:
    if layout not in choices:
        raise InvalidInputError(f"layout must be one of {listed(choices)}, not {brief(layout)}")


def values(field: Field, shapes: Ints, data: Data, *, allow_pickle: bool) -> list[Any]:
    """One tensor or object a row."""
    if field.is_tensor:
        return tensor_rows(field, shapes, data)
    if field.dtype != OBJECT:
        return numbers.restored(field, arrays(field, shapes, data))
    return objects.decode(
        split(data, shapes[:, 0].tolist()), functools.partial(opened, allow_pickle=allow_pickle)
    )


def opened(raw: Any, *, allow_pickle: bool) -> Any:
    """The real thing for an `objects.Raw` that stands inside an object."""
    if type(raw) is objects.RawTensor:
        return convert.from_bytes(raw.data, raw.dtype, raw.itemsize, raw.shape)
    if type(raw) is objects.RawImage:
        return images.opened(raw)
    if type(raw) is objects.RawTorch:
        return convert.dtype_of(raw.value) if isinstance(raw.value, str) else torch.Size(raw.value)
    return pickles.opened(raw, allowed=allow_pickle)


def tensor_rows(field: Field, shapes: Ints, data: Data) -> list[torch.Tensor]:
    return [convert.from_array(row, field.dtype) for row in arrays(field, shapes, data)]


def arrays(field: Field, shapes: Ints, data: Data) -> list[Any]:
    flat, rows, at = data.view(convert.dtype_named(field.dtype, field.itemsize)[1]), [], 0
    for shape in shapes.tolist():
        size = math.prod(shape)
        rows.append(flat[at : at + size].reshape(shape))
        at += size
    return rows


def dense(field: Field, shape: Sequence[int], data: Data) -> torch.Tensor:
    return convert.from_bytes(data, field.dtype, field.itemsize, shape)


def varying(shapes: Ints) -> list[int]:
    """The dimensions in which the rows differ."""
    if uniform(shapes):
        return []
    return [0] if shapes.shape[1] == 1 else np.flatnonzero((shapes != shapes[0]).any(0)).tolist()


def padding(field: Field, path: FieldPath, pad_value: PadValue) -> Any:
    """The pad value of a field, as an element of the array that carries it."""
    value = (
        pad_value.get(shown(path), pad_value.get(path[0], 0))
        if isinstance(pad_value, Mapping)
        else pad_value
    )
    dtype = convert.dtype_named(field.dtype, field.itemsize)[0]
    try:
        element = torch.tensor(value, dtype=dtype, device="cpu")
        if element.ndim == 0 and (
            dtype.is_floating_point or dtype.is_complex or element.item() == value
        ):
            return convert.as_array(element)
    except (RuntimeError, TypeError, ValueError, OverflowError):
        pass
    raise InvalidInputError(
        f"pad_value {brief(value)} does not fit field {shown(path)!r} of dtype {field.dtype}; "
        "pass a mapping with a pad value for each field"
    )


def unstackable(path: FieldPath, layout: str, cause: str) -> InvalidInputError:
    return InvalidInputError(
        f"field {shown(path)!r} cannot have layout={layout!r}, because its rows differ in {cause}; "
        + ("use layout='jagged' or 'padded'" if cause == "shape" else "use layout='jagged'")
    )


class Assembler:
    """Builds the tensor columns of one batch. Jagged ones with equal lengths share their
    offsets."""

    def __init__(self) -> None:
        self._offsets: dict[bytes, tuple[torch.Tensor, int, int, int]] = {}

    def jagged(self, field: Field, shapes: Ints, data: Data, dimension: int) -> torch.Tensor:
        """Rows that differ at most in `dimension`."""
        lengths = shapes[:, dimension]
        known = self._offsets.get(key := lengths.tobytes())
        if known is None:
            offsets, each = np.zeros(len(lengths) + 1, np.int64), lengths.tolist()
            np.add.accumulate(lengths, out=offsets[1:])
            known = self._offsets[key] = torch.from_numpy(offsets), sum(each), min(each), max(each)
        shared, total, shortest, longest = known
        if dimension:
            joined = convert.from_array(
                np.concatenate(arrays(field, shapes, data), dimension), field.dtype
            )
        else:
            joined = dense(
                field, (total, *shapes[0, 1:].tolist()) if field.rank > 1 else (total,), data
            )
        return private.jagged(joined, shared, dimension, shortest, longest)


def strided(field: Field, shapes: Ints, data: Data) -> torch.Tensor:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The PyTorch API of nested tensors")
        return torch.nested.nested_tensor(tensor_rows(field, shapes, data), device="cpu")


def padded(field: Field, shapes: Ints, data: Data, fill: Any) -> torch.Tensor:
    out = np.full((len(shapes), *shapes.max(0).tolist()), fill)
    if field.rank == 1:
        out[np.arange(out.shape[1]) < shapes] = data.view(out.dtype)
    else:
        for target, row in zip(out, arrays(field, shapes, data), strict=True):
            target[tuple(map(slice, row.shape))] = row
    return convert.from_array(out, field.dtype)
