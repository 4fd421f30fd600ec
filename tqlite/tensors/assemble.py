"""From bytes to what users get: dense, jagged and padded tensors, objects, and a TensorDict."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from tensordict import TensorDict

from tqlite.catalog import shapes as seen_shapes
from tqlite.engine.engine import Handle
from tqlite.engine.reading import ValueReader, decoded
from tqlite.errors import FieldNotFoundError, InvalidInputError, SegmentMissingError, brief, listed
from tqlite.tensors import private
from tqlite.tensors.encode import as_array
from tqlite.values import dtypes, images, lists, objects, pickles
from tqlite.values.batch import Batch, Column
from tqlite.values.dtypes import Array
from tqlite.values.extents import Data, Ints, uniform
from tqlite.values.names import FieldPath, check_choice, nest, shown
from tqlite.values.schema import Field, Seen, ragged_dimension, selected

LAYOUTS = ("jagged", "dense", "padded")

PadValue = float | Mapping[Any, float]
SharedOffsets = dict[bytes, tuple[torch.Tensor, int, int, int]]  # Among the fields of one batch.


def get(
    handle: Handle,
    find: Callable[..., Batch],
    arguments: Sequence[Any],
    asked: list[FieldPath] | None,
    layout: str | None = None,
    pad_value: PadValue = 0,
) -> TensorDict:
    """Read the fields that all samples of `find(db, *arguments)` have."""
    if layout is not None:
        check_choice("layout", layout, LAYOUTS)
    engine, options, failed = handle.engine, handle.options, None
    engine.upkeep.start()
    while True:
        batch = handle.read(find, *arguments)
        reader = ValueReader.of(engine.reader, batch, unmapped=options.verify)
        assembler = _Assembler(handle, batch, reader, layout, pad_value)
        try:
            columns = {path: assembler.read(path) for path in _paths_to_get(batch, asked)}
            return private.tensordict(nest(columns), torch.Size((len(batch),)))
        except SegmentMissingError:  # Compaction may have moved the values since.
            if batch.packed == failed:
                raise
            failed = batch.packed


def _paths_to_get(batch: Batch, asked: list[FieldPath] | None) -> list[FieldPath]:
    common = batch.common_paths()
    if paths := common if asked is None else selected(common, asked):
        return paths
    lacking = "no field was found"
    if asked is not None:
        lacking = f"fields {listed(list(map(shown, asked)))} were not found"
    raise FieldNotFoundError(
        f"{lacking} in all of keys {listed(batch.keys, 3)} of partition "
        f"{brief(batch.partition.name)}; the fields that they all have are: "
        f"{listed(list(map(shown, common)), 30)}"
    )


class _Assembler:
    """The fields of one get. With no `layout`, tensors are jagged and nothing else becomes one."""

    def __init__(
        self,
        handle: Handle,
        batch: Batch,
        reader: ValueReader,
        layout: str | None,
        pad_value: PadValue,
    ) -> None:
        self._handle, self._batch, self._reader = handle, batch, reader
        self._seen: Seen | None = None
        self._layout, self._pad_value = layout, pad_value
        self._offsets: SharedOffsets = {}

    def read(self, path: FieldPath) -> Any:
        columns = self._batch.columns(path)
        if len(columns) == 1 and dtypes.is_tensor(columns[0].field.dtype):
            return self._reader.read(columns[0], self._from_column)
        make = functools.partial(values, allow_pickle=self._handle.options.allow_pickle)
        rows = self._reader.by_row(columns, len(self._batch), make)
        if self._layout is not None:
            survey = lists.Survey()
            numeric = survey.add(rows) and not survey.all_empty
            if numeric and (field := survey.field(path)):
                data = lists.joined(map(np.asarray, rows), np.dtype(field.dtype))
                return self._tensor(field, np.array(survey.shapes), data)
            if numeric or all(column.field.is_tensor for column in columns):
                check_may_be_mixed(path, self._layout)
        return private.object_stack(rows)

    def _from_column(self, column: Column, data: Data) -> torch.Tensor:
        return self._tensor(column.field, column.extents.shapes, data)

    def _tensor(self, field: Field, shapes: Ints, data: Data) -> torch.Tensor:
        layout = self._layout or "jagged"
        if self._seen is None and field.ndim > 1 and layout == "jagged":  # Only that needs it.
            batch = self._batch
            self._seen = seen_shapes.seen(self._handle.read, batch.partition, batch.common_paths())
        form = choose_form(field, shapes, layout, self._pad_value, self._seen or {})
        return form.build(shapes, data, self._offsets)


# Single values.


def from_array(array: Array, dtype: str) -> torch.Tensor:
    """A tensor of a stored dtype, whose storage is the array's bytes and no others."""
    torch_dtype, _, same = dtypes.in_torch(dtype, array.itemsize)
    tensor = torch.from_numpy(array)
    return tensor if same else tensor.view(torch_dtype)


def from_bytes(data: Any, dtype: str, itemsize: int, shape: Sequence[int]) -> torch.Tensor:
    _, carrier, same = dtypes.in_torch(dtype, itemsize)
    array = np.ndarray(shape, carrier, data)
    return torch.from_numpy(array) if same else from_array(array, dtype)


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
        return private.jagged(elements, offsets, self.dimension, shortest, longest)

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
