"""The Arrow type of a field or a tag, its arrays, and which rows they do not tell exactly."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tqlite.engine.reading import ValueReader, raw_values
from tqlite.errors import InvalidInputError
from tqlite.formats import cells, exports
from tqlite.formats.arrow_columns import is_list
from tqlite.formats.records import is_exact
from tqlite.values import dtypes, lists, objects, sums
from tqlite.values.batch import Batch, Column
from tqlite.values.dtypes import RawTensor
from tqlite.values.extents import Data
from tqlite.values.names import FieldPath
from tqlite.values.sample import plain, to_json
from tqlite.values.schema import Field

_MOST_LEAVES = 256  # Dicts with more names than that are maps, and become JSON.
_NO_TYPE = (pa.ArrowException, OverflowError, UnicodeError, RecursionError, TypeError)
_SCALARS = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}
_IMAGE = pa.struct({"bytes": pa.binary(), "path": pa.string()})


def _leaves(kind: Any) -> list[Any]:
    """A struct without fields is one, which Parquet cannot hold."""
    if pa.types.is_struct(kind) and kind.num_fields:
        return [leaf for field in kind for leaf in _leaves(field.type)]
    return _leaves(kind.value_type) if is_list(kind) else [kind]


def _without_nulls(kind: Any) -> Any:
    if pa.types.is_struct(kind):
        return pa.struct({field.name: _without_nulls(field.type) for field in kind})
    if is_list(kind):
        return pa.list_(_without_nulls(kind.value_type))
    return pa.string() if pa.types.is_null(kind) else kind


def _feature(kind: Any) -> Any:
    """As Hugging Face describes a column."""
    if kind == _IMAGE:
        return {"_type": "Image"}
    if pa.types.is_struct(kind):
        return {field.name: _feature(field.type) for field in kind}
    if is_list(kind):
        return [_feature(kind.value_type)]
    return {"_type": "Value", "dtype": {"double": "float64"}.get(str(kind), str(kind))}


class TagColumn:
    """Of objects. Regular ones are lists and structs, and all others JSON text."""

    def __init__(self) -> None:
        self.type, self.form = pa.null(), exports.OBJECTS

    def see(self, values: list[Any], *, are_json: bool = False) -> None:
        if self.form == exports.JSON:
            return
        if not (are_json or set(map(type, values)) <= {*_SCALARS, type(None)}):
            self.form = exports.IMAGES if cells.has_images(values) else self.form
            values = list(map(cells.readable, values))
        try:
            self.see_type(pa.array(values).type)
        except _NO_TYPE:
            self.form = exports.JSON

    def see_type(self, kind: Any) -> None:
        both = [pa.schema({"": each}) for each in (self.type, kind)]
        try:
            self.type = pa.unify_schemas(both, promote_options="permissive").field(0).type
        except _NO_TYPE:
            self.form = exports.JSON
        if len(_leaves(self.type)) > _MOST_LEAVES:
            self.form = exports.JSON

    def settle(self) -> bool:
        """Once all values are seen. False if there was none."""
        if self.type == pa.null() and self.form != exports.JSON:
            return False
        if self.form == exports.JSON or any(map(pa.types.is_struct, _leaves(self.type))):
            self.type, self.form = pa.string(), exports.JSON
        self.type = _without_nulls(self.type)
        if self.form == exports.OBJECTS:
            self.form = {pa.int64(): exports.WHOLE, pa.string(): exports.TEXT}.get(
                self.type, self.form
            )
        return True

    @property
    def feature(self) -> Any:
        return _feature(self.type)

    def array(self, values: list[Any], *, are_json: bool = False) -> tuple[Any, list[int]]:
        """None is a null, whether it is a value or stands for none."""
        types = set(map(type, values)) - {type(None)}
        if self.form == exports.JSON:
            texts = [None if value is None else to_json(plain(value)) for value in values]
            odd = [] if are_json else [at for at, value in enumerate(values) if not is_exact(value)]
            return pa.array(texts, self.type), odd
        if all(_SCALARS.get(kind) == self.type for kind in types):
            return pa.array(values, self.type), []
        readable = values if are_json else list(map(cells.readable, values))
        try:
            array = pa.array(readable, self.type)
        except pa.ArrowInvalid:  # A large integer, in a column of floats.
            array = pa.array(readable).cast(self.type, safe=False)
        pairs = enumerate(zip(array.to_pylist(), values, strict=True))
        if are_json and not any(map(pa.types.is_floating, _leaves(self.type))):
            return array, [at for at, (cell, value) in pairs if cell != value]
        return array, [at for at, (cell, value) in pairs if not self._gives(cell, value)]

    def _gives(self, cell: Any, value: Any) -> bool:
        encode = objects.Encoder().encode
        try:
            return encode(
                cells.with_images(cell) if self.form == exports.IMAGES else cell
            ) == encode(value)
        except (InvalidInputError, ImportError):
            return False


def _readable_dtype(field: Field) -> np.dtype[Any]:
    part = np.zeros(0, dtypes.wide(field.dtype, field.itemsize)).real.dtype
    return np.dtype(np.float32) if part == np.float16 else part


def _depth(field: Field) -> int:
    """The two parts of a complex number are one more level."""
    return field.ndim + (dtypes.wide(field.dtype, field.itemsize).kind == "c")


def _forms(column: Column, data: Data) -> set[int]:
    """The first bytes of its objects."""
    return set(data[sums.starts_of(column.extents.shapes[:, 0])].tolist())


def _values(column: Column, data: Data) -> tuple[list[Any], bool]:
    """With whether they are nothing but JSON."""
    are_json = column.field.is_object and ord("x") not in _forms(column, data)
    return raw_values(column, data), are_json


def _texts(column: Column, data: Data) -> Any:
    """None unless all its objects are text that Arrow can hold."""
    if _forms(column, data) != {ord("s")}:
        return None
    offsets = np.concatenate([[0], column.extents.shapes[:, 0].cumsum()])
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    marked = pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)
    try:
        return pc.binary_replace_slice(marked, 0, 1, b"").cast(pa.string())
    except pa.ArrowInvalid:
        return None


class FieldColumn:
    """Tensors of one number of dimensions are lists of numbers. All else goes as objects do."""

    def __init__(self, path: FieldPath) -> None:
        self.path, self.fields, self._objects = path, set[Field](), TagColumn()
        self.type, self.form, self.feature = pa.null(), exports.NUMBERS, None

    def see(self, batch: Batch, reader: ValueReader) -> None:
        for column in batch.columns(self.path):
            self.fields.add(column.field)
            if column.field.is_object:
                reader.read(column, self._see_objects)

    def _see_objects(self, column: Column, data: Data) -> None:
        if _texts(column, data) is not None:
            self._objects.see_type(pa.string())
        else:
            values, are_json = _values(column, data)
            self._objects.see(values, are_json=are_json)

    def settle(self) -> bool:
        tensors = [field for field in self.fields if not field.is_object]
        if tensors and len(tensors) == len(self.fields) and len(set(map(_depth, tensors))) == 1:
            self._dtype = np.result_type(*map(_readable_dtype, tensors))
            self.type = pa.from_numpy_dtype(self._dtype)
            for _ in range(_depth(tensors[0])):
                self.type = pa.list_(self.type)
        elif self.fields:
            if tensors or not self._objects.settle():
                self._objects.type, self._objects.form = pa.string(), exports.JSON
            self.type, self.form = self._objects.type, self._objects.form
            self.feature = self._objects.feature if self.form == exports.IMAGES else None
        return bool(self.fields)

    def array(self, batch: Batch, reader: ValueReader) -> tuple[Any, dict[int, Any]]:
        """With the values, by row, that the array does not tell exactly."""
        arrays, inexact, places = list[Any](), dict[int, Any](), np.full(len(batch), -1)
        for column in batch.columns(self.path):
            make = self._numbers if self.form == exports.NUMBERS else self._of_objects
            array, odd = reader.read(column, make)
            if column.rows is None:
                return array, odd
            places[column.rows] = sum(map(len, arrays)) + np.arange(len(array))
            inexact |= {int(column.rows[at]): value for at, value in odd.items()}
            arrays.append(array)
        joined = pa.concat_arrays([pa.array([], self.type), *arrays])
        return joined.take(pa.array(places, mask=places < 0)), inexact

    def _of_objects(self, column: Column, data: Data) -> tuple[Any, dict[int, Any]]:
        is_object = column.field.is_object
        if is_object and self.form == exports.TEXT and (texts := _texts(column, data)) is not None:
            return texts, {}
        values, are_json = _values(column, data)
        array, odd = self._objects.array(values, are_json=are_json)
        odd += [at for at, value in enumerate(values) if value is None]
        return array, {at: values[at] for at in odd}

    def _numbers(self, column: Column, data: Data) -> tuple[Any, dict[int, RawTensor]]:
        field, shapes = column.field, column.extents.shapes
        elements = dtypes.as_real(dtypes.widened(field.dtype, field.itemsize, data)).ravel()
        if _depth(field) > field.ndim:
            shapes = np.concatenate([shapes, np.full((len(shapes), 1), 2)], 1)
        array = pa.array(elements.astype(self._dtype, copy=False))
        for depth in reversed(range(shapes.shape[1])):
            lengths = shapes[:, depth].repeat(shapes[:, :depth].prod(1))
            offsets = pa.array(np.concatenate([[0], lengths.cumsum()]), pa.int32())
            array = pa.ListArray.from_arrays(offsets, array)
        # Lists do not show the lengths after a 0.
        odd = (column.extents.shapes[:, :-1] == 0).any(1)
        is_rounded = self._dtype.kind == "f" and elements.dtype.kind in "iu"
        odd |= is_rounded and not lists.fits_a_float(elements)
        values = raw_values(column, data) if odd.any() else []
        return array, {at: values[at] for at in np.flatnonzero(odd).tolist()}
