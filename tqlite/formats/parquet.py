"""Parquet: a plain column for each field and tag, and one more that makes the round trip exact."""

import itertools
import json
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tqlite.engine.put import ABSENT
from tqlite.errors import InvalidInputError
from tqlite.formats import records
from tqlite.formats.records import Importing, Placed
from tqlite.values import dtypes, tags
from tqlite.values.dtypes import RawTensor
from tqlite.values.names import FieldPath
from tqlite.values.sample import Sample, plain, plain_tag, to_json

EXACT = "_tqlite"

_TIME = pa.timestamp("us", "UTC")
_STAMPS = {"put_at": _TIME, "cleared_at": _TIME, "attempt": pa.int64()}
_TEXT, _JSON = "text", "json"
_Kind = str | tuple[np.dtype[Any], int]  # One of those, or the dtype and ndim of numbers.


def _kind(value: Any) -> _Kind:
    if isinstance(value, RawTensor):
        dtype = dtypes.wide(value.dtype, value.itemsize)
        part = np.zeros(0, dtype).real.dtype
        ndim = len(value.shape) + (dtype.kind == "c")
        return np.dtype(np.float32) if part == np.float16 else part, ndim
    if type(value) in (bool, float) or (type(value) is int and abs(value) < 1 << 63):
        return np.dtype(type(value)), 0
    lone_surrogate = (
        type(value) is str and not value.isascii() and any("\ud800" <= c <= "\udfff" for c in value)
    )
    return _TEXT if type(value) is str and not lone_surrogate else _JSON


def _common(kinds: set[_Kind]) -> _Kind:
    if len(kinds) == 1:
        return kinds.pop()
    numbers = [kind for kind in kinds if not isinstance(kind, str)]
    if len(numbers) < len(kinds) or len({ndim for _, ndim in numbers}) != 1:
        return _JSON
    return np.result_type(*(dtype for dtype, _ in numbers)), numbers[0][1]


def _cells(sample: Sample) -> dict[tuple[str, FieldPath], Any]:
    tag = plain_tag(sample._tag)
    tagged = {("tag", (name,)): value for name, value in tag.items() if value is not None}
    return {("field", path): value for path, value in sample._values.items()} | tagged  # type: ignore[operator]


def _arrow_type(kind: _Kind) -> Any:
    if isinstance(kind, str):
        return pa.string()
    nested = pa.from_numpy_dtype(kind[0])
    for _ in range(kind[1]):
        nested = pa.list_(nested)
    return nested


def write(path: str, batches: Callable[[], Iterable[list[Sample]]]) -> None:
    schema, tables = _tables(batches)
    with open(path, "wb") as file, pq.ParquetWriter(file, schema, compression="zstd") as writer:
        for table in tables:
            writer.write_batch(table)


def arrow_reader(batches: Callable[[], Iterable[list[Sample]]]) -> Any:
    return pa.RecordBatchReader.from_batches(*_tables(batches))


def _tables(batches: Callable[[], Iterable[list[Sample]]]) -> tuple[Any, Iterator[Any]]:
    """It goes through the batches twice, because Arrow needs its columns' types first."""
    seen: dict[tuple[str, FieldPath], set[_Kind]] = {}
    for sample in itertools.chain.from_iterable(batches()):
        for column, value in _cells(sample).items():
            seen.setdefault(column, set()).add(_kind(value))
    kinds = {column: _common(seen[column]) for column in sorted(seen)}
    names = _names([*kinds, *(("stamp", (name,)) for name in _STAMPS)])
    described = [(names[column], _arrow_type(kind)) for column, kind in kinds.items()]
    described += [(names["stamp", (name,)], kind) for name, kind in _STAMPS.items()]
    text = pa.string()
    schema = pa.schema([("partition", text), ("key", text), *described, (EXACT, text)])

    def table(batch: list[Sample]) -> Any:
        cells = list(map(_cells, batch))
        columns: list[Any] = [[each.partition for each in batch], [each.key for each in batch]]
        for column, kind in kinds.items():
            columns.append(_column([row.get(column, ABSENT) for row in cells], kind))
        columns.append([sample._stamps.put_at or None for sample in batch])
        columns.append([sample._stamps.cleared_at or None for sample in batch])
        columns.append([sample.attempt for sample in batch])
        columns.append([_exact(sample, names, kinds) for sample in batch])
        return pa.record_batch(columns, schema=schema)

    return schema, map(table, batches())


def _names(columns: Iterable[tuple[str, FieldPath]]) -> dict[tuple[str, FieldPath], str]:
    names, taken = {}, {"partition", "key", "", EXACT}
    for kind, path in columns:
        name = "_".join(("tag", *path) if kind == "tag" else path)
        name = name if name.isprintable() else repr(name)[1:-1]
        while name in taken:
            name += "_"
        taken.add(name)
        names[kind, path] = name
    return names


def _exact(sample: Sample, names: dict[Any, str], kinds: dict[Any, _Kind]) -> str:
    types = []
    for path, value in sample._values.items():
        kind, entry = kinds["field", path], records.type_of(path, value)
        entry |= {"column": names["field", path], "json": kind == _JSON}
        if not isinstance(kind, str) and kind[0].kind == "f" and _kind(value)[0].kind in "iu":  # type: ignore[union-attr]
            entry["value"] = plain(value)  # A float column may have rounded it.
        types.append(entry)
    history = {"cleared": sample.cleared, "stamps": sample._stamps}
    return to_json({"tag": tags.as_json(sample._tag), "types": types, **history})


def _as_text(value: Any, kind: str) -> str | None:
    if value is ABSENT:
        return None
    return value if kind == _TEXT else to_json(plain(value))


def _as_array(value: Any, dtype: np.dtype[Any], ndim: int) -> dtypes.Array:
    if value is ABSENT:
        return np.zeros((0,) * ndim, dtype)
    return (
        dtypes.as_real(dtypes.to_array(value)) if isinstance(value, RawTensor) else np.array(value)
    )


def _column(values: list[Any], kind: _Kind) -> Any:
    if isinstance(kind, str):
        return pa.array([_as_text(value, kind) for value in values], pa.string())
    dtype, ndim = kind
    absent = np.array([value is ABSENT for value in values])
    rows = [_as_array(value, dtype, ndim) for value in values]
    column = pa.array(
        np.concatenate([row.ravel() for row in rows], dtype=dtype), mask=None if ndim else absent
    )
    for depth in reversed(range(ndim)):
        lengths = np.repeat(
            [row.shape[depth] for row in rows], [math.prod(row.shape[:depth]) for row in rows]
        )
        offsets = pa.array(np.concatenate([[0], lengths.cumsum()]), pa.int32())
        column = pa.ListArray.from_arrays(offsets, column, mask=None if depth else pa.array(absent))
    return column


def read(
    path: str, importing: Importing, progress: Callable[[int, int], object]
) -> tuple[bool, Placed]:
    try:
        file = pq.ParquetFile(pa.OSFile(path), pre_buffer=False, buffer_size=1 << 20)
    except pa.ArrowException as error:
        raise InvalidInputError(f"{path} is not a Parquet file: {error}") from None
    columns, total = file.schema_arrow.names, file.metadata.num_rows
    exported = EXACT in columns
    if exported:
        importing.check_unused(path)
    key_column = "key" if exported else importing.key_column(path, columns)
    as_objects = {"partition", "key"} if exported else {key_column, *importing.tags}
    size = sum(file.metadata.row_group(at).total_byte_size for at in range(file.num_row_groups))

    def sample(row: dict[str, Any], index: int) -> Sample:
        return (
            _exported_sample(importing, row)
            if exported
            else importing.sample(row, index, key_column)
        )

    def samples() -> Placed:
        index = 0
        try:
            for batch in file.iter_batches(max(1, min(1024, (2 << 20) * total // max(1, size)))):
                values = [
                    _values(column, name in as_objects)
                    for name, column in zip(columns, batch.columns, strict=True)
                ]
                for cells in zip(*values, strict=True):
                    row = dict(zip(columns, cells, strict=True))
                    yield f"row {index + 1}", sample(row, index)
                    index += 1
                progress(index, total)
        except (*records.ROW_ERRORS, pa.ArrowException) as error:
            raise InvalidInputError(f"{path}, row {index + 1}: {error}") from None

    return key_column is None, samples()


def _exported_sample(importing: Importing, row: dict[str, Any]) -> Sample:
    exact, fields = json.loads(row[EXACT]), {}
    for entry in exact["types"]:
        if entry["column"] in row:  # Unless the user has dropped it.
            cell = entry.get("value", row[entry["column"]])
            path, value = records.restored(entry, json.loads(cell) if entry["json"] else cell)
            fields[path] = value
    partition = row["partition"] if importing.partition is None else importing.partition
    tag = tags.from_json(exact["tag"])
    history = exact["cleared"], exact.get("stamps", ())
    return records.checked(partition, row["key"], tag, fields, *history)


def _values(column: Any, as_objects: bool) -> list[Any]:
    """Numbers and rectangular lists of them as arrays, and anything else as plain objects."""
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if isinstance(column, pa.ExtensionArray):
        tensors = isinstance(column, pa.FixedShapeTensorArray) and not column.null_count
        if tensors:
            return [np.array(row) for row in column.to_numpy_ndarray()]
        return _values(column.storage, as_objects)
    inner, ndim = column.type, 0
    while hasattr(inner, "value_type") and not pa.types.is_map(inner):
        inner, ndim = inner.value_type, ndim + 1
    if as_objects or not (
        pa.types.is_integer(inner) or pa.types.is_floating(inner) or pa.types.is_boolean(inner)
    ):
        return [_object(value) for value in column.to_pylist()]
    if not ndim:
        dtype = column[:0].to_numpy(zero_copy_only=False).dtype
        return [None if value is None else np.array(value, dtype) for value in column.to_pylist()]
    return [_array(cell, ndim) if cell.is_valid else None for cell in column]


def _array(cell: Any, ndim: int) -> Any:
    level, shape = cell.values, [len(cell.values)]
    for _ in range(ndim - 1):
        lengths = set(level.value_lengths().to_pylist())
        if len(lengths) > 1 or None in lengths:
            return cell.as_py()
        level, shape = level.flatten(), [*shape, lengths.pop() if lengths else 0]
    return cell.as_py() if level.null_count else level.to_numpy(zero_copy_only=False).reshape(shape)


def _object(value: Any) -> Any:
    """Dates, times and decimals become text."""
    if isinstance(value, dict):
        return {name: _object(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_object(item) for item in value]
    if isinstance(value, str | bytes | int | float | None):
        return value
    return value.isoformat() if hasattr(value, "isoformat") else str(value)
