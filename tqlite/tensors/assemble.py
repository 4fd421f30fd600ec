"""From bytes to what users get: dense, jagged and padded tensors, and objects.

It does not import tensordict, which each `DataLoader` worker would wait seconds for.
"""

import functools
import warnings
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from tqlite.engine.reading import decoded
from tqlite.errors import InvalidInputError, brief
from tqlite.private import nested
from tqlite.tensors.convert import as_array, from_array, from_bytes
from tqlite.values import dtypes, images, objects, pickles
from tqlite.values.batch import Column
from tqlite.values.dtypes import Array
from tqlite.values.extents import Data, Ints, uniform
from tqlite.values.names import FieldPath, shown
from tqlite.values.schema import Field, Seen, ragged_dimension

LAYOUTS = ("jagged", "dense", "padded")

PadValue = float | Mapping[Any, float]
SharedOffsets = dict[bytes, tuple[torch.Tensor, int, int, int]]  # Among the fields of one batch.


# Single values.


def arrays(field: Field, shapes: Ints, data: Data) -> list[Array]:
    return dtypes.split_rows(data.view(dtypes.in_torch(field.dtype, field.itemsize)[1]), shapes)


def tensors(field: Field, shapes: Ints, data: Data) -> list[torch.Tensor]:
    return [from_array(row, field.dtype) for row in arrays(field, shapes, data)]


def values(column: Column, data: Data, *, allow_pickle: bool) -> list[Any]:
    """Each row's tensor, number or object, as it was put."""
    field, shapes = column.field, column.extents.shapes
    if field.is_tensor:
        return tensors(field, shapes, data)
    if not field.is_object:
        return dtypes.as_put(field.dtype, arrays(field, shapes, data))
    return decoded(column, data, functools.partial(opened, allow_pickle=allow_pickle))


def opened(raw: objects.Raw, *, allow_pickle: bool) -> Any:
    """The real thing for what stands inside an object."""
    if isinstance(raw, dtypes.RawTensor):
        return from_bytes(raw.data, raw.dtype, raw.itemsize, raw.shape)
    if isinstance(raw, images.RawImage):
        return raw.open()
    if isinstance(raw, pickles.Pickled):
        return pickles.opened(raw, allowed=allow_pickle)
    return dtypes.torch_dtype(raw.value) if isinstance(raw.value, str) else torch.Size(raw.value)


# The one choice of dense, jagged or padded. A get makes it for each batch, and a dataset once.


class Form(NamedTuple):
    """How the rows of a field become one tensor."""

    kind: Literal["dense", "jagged", "strided", "padded"]
    field: Field
    dimension: int = 0  # The one that a row's length is measured in.
    fill: Any = None
    left: bool = False  # The side of the padding, in that dimension.

    def build(self, shapes: Ints, data: Data, offsets: SharedOffsets) -> torch.Tensor:
        field = self.field
        if self.kind == "jagged":
            return self._jagged(shapes, data, offsets)
        if self.kind == "dense":
            return from_bytes(data, field.dtype, field.itemsize, (len(shapes), *shapes[0].tolist()))
        if self.kind == "padded":
            return self._padded(shapes, data)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The PyTorch API of nested tensors")
            return torch.nested.nested_tensor(tensors(field, shapes, data), device="cpu")

    def _jagged(self, shapes: Ints, data: Data, shared: SharedOffsets) -> torch.Tensor:
        """Fields with equal lengths share their offsets, so that they can be combined."""
        field, lengths = self.field, shapes[:, self.dimension]
        key = lengths.tobytes()
        if key not in shared:
            bounds, each = np.zeros(len(lengths) + 1, np.int64), lengths.tolist()
            np.add.accumulate(lengths, out=bounds[1:])
            shared[key] = torch.from_numpy(bounds), sum(each), min(each), max(each)
        offsets, total, shortest, longest = shared[key]
        if self.dimension:
            joined = np.concatenate(arrays(field, shapes, data), self.dimension)
            elements = from_array(joined, field.dtype)
        else:
            shape = (total, *shapes[0, 1:].tolist()) if field.ndim > 1 else (total,)
            elements = from_bytes(data, field.dtype, field.itemsize, shape)
        return nested.jagged(elements, offsets, self.dimension, shortest, longest)

    def _padded(self, shapes: Ints, data: Data) -> torch.Tensor:
        out = np.full((len(shapes), *shapes.max(0).tolist()), self.fill)
        if self.field.ndim == 1:
            out[mask(shapes[:, 0], out.shape[1], left=self.left)] = data.view(out.dtype)
        else:
            for target, row in zip(out, arrays(self.field, shapes, data), strict=True):
                place = list(map(slice, row.shape))
                if self.left:
                    start = target.shape[self.dimension] - row.shape[self.dimension]
                    place[self.dimension] = slice(start, None)
                target[tuple(place)] = row
        return from_array(out, self.field.dtype)


def mask(lengths: Ints, width: int, *, left: bool = False) -> Array:
    """Which elements of padded rows are their own."""
    return np.arange(width)[:: -1 if left else 1] < lengths[:, None]


def choose_form(
    field: Field,
    shapes: Ints,
    layout: str,
    pad_value: PadValue,
    seen: Seen,
    name: FieldPath | None = None,
) -> Form:
    """`seen` is what the partition has seen of shapes, and `name` the field's new one, if any."""
    if not field.ndim:
        return Form("dense", field)
    if layout == "jagged" and field.ndim == 1:
        return Form("jagged", field)
    varying = [] if uniform(shapes) else np.flatnonzero((shapes != shapes[0]).any(0)).tolist()
    if not varying:
        dimension = ragged_dimension(seen, field) or 0
        return Form("jagged" if layout == "jagged" else "dense", field, dimension)
    if layout == "dense":
        raise _unstackable(name or field.path, layout, "shape", "layout='jagged' or 'padded'")
    if layout == "padded":
        return Form("padded", field, varying[0], fill_of(field, name or field.path, pad_value))
    return Form("jagged" if len(varying) == 1 else "strided", field, varying[0])


def check_may_be_mixed(name: FieldPath, layout: str) -> None:
    """For rows that no one tensor can hold."""
    if layout in ("dense", "padded"):
        raise _unstackable(name, layout, "dtype or number of dimensions", "layout='jagged'")


def _unstackable(name: FieldPath, layout: str, cause: str, remedy: str) -> InvalidInputError:
    return InvalidInputError(
        f"field {shown(name)!r} cannot have layout={layout!r}, because its rows differ in {cause}; "
        f"to keep each row's shape and type, use {remedy}"
    )


def fill_of(field: Field, name: FieldPath, pad_value: PadValue) -> Any:
    """The pad value of a field, as an element of the array that carries it."""
    value: Any = pad_value
    if isinstance(pad_value, Mapping):
        value = pad_value.get(shown(name), pad_value.get(name[0], 0))
    dtype = dtypes.in_torch(field.dtype, field.itemsize)[0]
    try:
        element = torch.tensor(value, dtype=dtype, device="cpu")
        may_round = dtype.is_floating_point or dtype.is_complex
        if element.ndim == 0 and (may_round or element.item() == value):
            return as_array(element)
    except (RuntimeError, TypeError, ValueError, OverflowError):
        pass
    raise InvalidInputError(
        f"pad_value {brief(value)} does not fit field {shown(name)!r} of dtype {field.dtype}; "
        "pass a mapping with a pad value for each field"
    )
