"""Arrow's arrays as the columns of an import, with what pandas and Hugging Face say of them."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tqlite.engine.put import Block
from tqlite.errors import InvalidInputError, listed
from tqlite.formats import tables
from tqlite.formats.tables import DECLARED, NOTHING, OBJECTS, Column, Kind, Numbers, Table
from tqlite.values import images, objects
from tqlite.values.names import FieldPath

ROWS_A_TABLE, BYTES_A_TABLE = 8192, 16 << 20

_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


def is_list(kind: Any) -> bool:
    return isinstance(kind, _LISTS) and not pa.types.is_map(kind)


def _is_number(kind: Any) -> bool:
    return bool(
        pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)
    )


def is_text(kind: Any) -> bool:
    return str(kind) in ("string", "large_string", "string_view")


def innermost(kind: Any) -> Any:
    while is_list(kind) or pa.types.is_dictionary(kind) or isinstance(kind, pa.BaseExtensionType):
        kind = kind.storage_type if isinstance(kind, pa.BaseExtensionType) else kind.value_type
    return kind


def may_hold_numbers(kind: Any) -> bool:
    return _is_number(innermost(kind)) or pa.types.is_null(innermost(kind))


def _decoded(array: Any) -> Any:
    if isinstance(array, pa.DictionaryArray):
        return _decoded(array.dictionary_decode())
    if isinstance(array, pa.ExtensionArray):
        return _decoded(array.storage)
    return array


class ArrowColumn(Column):
    def __init__(self, array: Any) -> None:
        self.array = array

    def __getitem__(self, rows: Any) -> Column:
        return type(self)(self.array[rows] if isinstance(rows, slice) else self.array.take(rows))

    def _present(self) -> tuple[Any, Any]:
        array = _decoded(self.array)
        if not array.null_count:
            return np.arange(len(array)), array
        return np.flatnonzero(array.is_valid().to_numpy(zero_copy_only=False)), array.drop_null()

    def kind(self) -> Kind:
        if self.array.null_count == len(self.array):
            return NOTHING
        return super().kind() if may_hold_numbers(self.array.type) else DECLARED

    def numbers(self) -> Numbers | None:
        if not may_hold_numbers(self.array.type):
            return None
        (rows, level), lengths = self._present(), []
        while is_list(level.type) and not level.null_count:
            lengths.append(pc.list_value_length(level).to_numpy().astype(np.int64))
            level = _decoded(level.flatten())
        if level.null_count:
            return None
        elements = level.to_numpy(zero_copy_only=False) if len(level) else np.zeros(0, np.int64)
        if isinstance(self.array.type, pa.FixedShapeTensorType) and len(rows):
            whole = self.array.drop_null().to_numpy_ndarray()
            lengths = [
                np.full(np.prod(whole.shape[:at]), whole.shape[at]) for at in range(1, whole.ndim)
            ]
            elements = whole.ravel()
        return Numbers(rows, lengths, elements)

    def objects(self, kind: Kind = OBJECTS) -> list[Any]:
        array = self.array
        values = (array if _is_uuid(array.type) else _decoded(array)).to_pylist()
        return values if _is_plain(array.type) else list(map(_plain, values))

    def counts(self) -> list[Any]:
        array = self.array
        if pa.types.is_timestamp(array.type):
            array = array.cast(pa.timestamp("us", array.type.tz), safe=False)
        return array.cast(pa.int64()).fill_null(0).to_numpy().tolist()  # type: ignore[no-any-return]

    def object_blocks(self, path: FieldPath) -> list[Block]:
        """Text goes from Arrow's buffer to ours, with no object in between."""
        rows, texts = self._present()
        if len(rows) and pa.types.is_nested(texts.type) and _is_json(self.array.type):
            parts: list[Any] = list(map(objects.of_json, texts.to_pylist()))
            return [Block.of_objects(path, rows.tolist(), list(map(len, parts)), parts)]
        if not is_text(texts.type) or not len(rows):
            return super().object_blocks(path)
        texts, kind = texts.cast(pa.large_string()), pa.large_string()
        texts.validate(full=True)
        marked = pc.binary_join_element_wise(pa.scalar("s", kind), texts, pa.scalar("", kind))
        sizes = pc.binary_length(marked).to_numpy().tolist()
        data = np.frombuffer(marked.buffers()[2], np.uint8, sum(sizes))
        return [Block.of_objects(path, rows.tolist(), sizes, [data])]


def _is_json(kind: Any, depth: int = 0) -> bool:
    if depth >= objects.MAX_DEPTH:
        return False
    if pa.types.is_struct(kind):
        return all(field.name != "$" and _is_json(field.type, depth + 1) for field in kind)
    if is_list(kind):
        return _is_json(kind.value_type, depth + 1)
    return is_text(kind) or kind == pa.null() or (_is_number(kind) and kind != pa.float16())


def _is_uuid(kind: Any) -> bool:
    return getattr(kind, "extension_name", "") == "arrow.uuid"


def _is_plain(kind: Any) -> bool:
    if pa.types.is_struct(kind):
        return all(_is_plain(field.type) for field in kind)
    if is_list(kind) or pa.types.is_dictionary(kind):
        return _is_plain(kind.value_type)
    is_exact = _is_number(kind) and not pa.types.is_float16(kind)
    return is_exact or is_text(kind) or "binary" in str(kind).partition("<")[0] or kind == pa.null()


def _plain(value: Any) -> Any:
    """Dates, times and decimals become text."""
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, str | bytes | int | float | None):
        return value
    if isinstance(value, np.number):
        return value.item()
    return value.isoformat() if hasattr(value, "isoformat") else str(value)


class _Converted(Column):
    """Objects that are made of another column's, and only when they are asked for."""

    def __init__(self, column: Column, convert: Any) -> None:
        self._column, self._convert = column, convert

    def __getitem__(self, rows: Any) -> Column:
        return _Converted(self._column[rows], self._convert)

    def kind(self) -> Kind:
        return DECLARED

    def numbers(self) -> None:
        return None

    def objects(self, kind: Kind = OBJECTS) -> list[Any]:
        return list(map(self._convert, self._column.objects()))


def with_images(value: Any, feature: Any, *, reads_paths: bool) -> Any:
    """`feature` is Hugging Face's description of the value."""

    def within(item: Any, inner: Any) -> Any:
        return with_images(item, inner, reads_paths=reads_paths)

    if value is None or not _has_images(feature):
        return value
    if isinstance(feature, list) or "feature" in feature:
        inner = feature[0] if isinstance(feature, list) else feature["feature"]
        if isinstance(value, dict):  # Older releases keep a sequence of dicts as a dict of lists.
            return within(value, {name: [each] for name, each in inner.items()})
        return [within(item, inner) for item in value]
    if feature.get("_type") != "Image":
        return {name: within(item, feature.get(name)) for name, item in value.items()}
    if value["bytes"] is None and not reads_paths:
        raise ValueError(
            f"its image is only the path {value['path']!r}, which a file is not trusted to name; "
            "load the dataset, and give that to import_from"
        )
    return images.of_file(
        Path(value["path"]).read_bytes() if value["bytes"] is None else value["bytes"]
    )


def _has_images(feature: Any) -> bool:
    if isinstance(feature, dict):
        return feature.get("_type") == "Image" or any(map(_has_images, feature.values()))
    return isinstance(feature, list) and any(map(_has_images, feature))


def _pandas_type(field: Any) -> tuple[str, dict[str, Any]]:
    """Its name and parameters, whether or not pandas is there to register it."""
    if isinstance(field.type, pa.ExtensionType):
        name, described = field.type.extension_name, field.type.__arrow_ext_serialize__()
    else:
        metadata = field.metadata or {}
        name = metadata.get(b"ARROW:extension:name", b"").decode()
        described = metadata.get(b"ARROW:extension:metadata")
    return (name, json.loads(described)) if name.startswith("pandas.") else ("", {})


def _period(frequency: str, ordinal: int | None) -> str | None:
    import pandas

    return None if ordinal is None else str(pandas.Period(ordinal=ordinal, freq=frequency))


class Schema:
    """Makes tables of the batches of one source."""

    def __init__(self, schema: Any, source: str, *, reads_paths: bool = False) -> None:
        if repeated := {name for name in schema.names if schema.names.count(name) > 1}:
            raise InvalidInputError(
                f"{source} has several columns named {listed(sorted(repeated))}"
            )
        metadata = schema.metadata or {}
        self._schema, self._source, self._reads_paths = schema, source, reads_paths
        described = json.loads(metadata.get(b"huggingface", "{}"))
        self._features = described.get("info", {}).get("features") or {}
        self._indexes = json.loads(metadata.get(b"pandas", "{}")).get("index_columns", [])

    def _free_name(self, name: str) -> str:
        return self._free_name(f"{name}_") if name in self._schema.names else name

    def _name(self, name: str) -> str:
        """pandas names an index that has no name of its own by its level."""
        if name not in self._indexes or not name.startswith("__index_level_"):
            return name
        return self._free_name("index" if len(self._indexes) == 1 else f"level_{name[14:-2]}")

    def _column(self, name: str, array: Any) -> Column:
        column, feature = ArrowColumn(array), self._features.get(name)
        if _has_images(feature):
            reads_paths = self._reads_paths
            return _Converted(
                column, lambda each: with_images(each, feature, reads_paths=reads_paths)
            )
        kind, parameters = _pandas_type(self._schema.field(name))
        if kind == "pandas.period":
            return _Converted(column, lambda each: _period(parameters["freq"], each))
        if kind == "pandas.interval":
            return _Converted(column, lambda each: each and each | {"closed": parameters["closed"]})
        return column

    def _range_index(self, rows: range) -> dict[str, Column]:
        """pandas stores only its ends. One that merely counts the rows is left out."""
        for index in self._indexes:
            if not isinstance(index, dict):
                continue
            if (index["name"], index["start"], index["step"]) != (None, 0, 1):
                labels = index["start"] + index["step"] * np.array(rows)
                name = self._free_name("index" if index["name"] is None else str(index["name"]))
                return {name: ArrowColumn(pa.array(labels))}
        return {}

    def tables(self, batches: Iterable[tuple[Any, int]]) -> Iterator[Table]:
        """Each batch comes with how many of the source's bytes are read."""
        first = 0
        for whole, done in batches:
            for batch in _bounded(_without_views(whole)):
                rows = range(first, first := first + len(batch))
                named = zip(batch.schema.names, batch.columns, strict=True)
                columns = {self._name(name): self._column(name, array) for name, array in named}
                places = range(rows.start + 1, rows.stop + 1)
                yield tables.Table(
                    self._range_index(rows) | columns, self._source, "row", places, done
                )


def _without_views(batch: Any) -> Any:
    """Polars has its text as views, which few of Arrow's functions take."""
    arrays = [
        each.cast(_plain_type(each.type)) if "_view" in str(each.type) else each
        for each in batch.columns
    ]
    return pa.record_batch(arrays, batch.schema.names)


def _plain_type(kind: Any) -> Any:
    if pa.types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, _plain_type(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_plain_type(field.type)) for field in kind])
    if is_list(kind):
        return pa.large_list(_plain_type(kind.value_type))
    return {"string_view": pa.large_string(), "binary_view": pa.large_binary()}.get(str(kind), kind)


def longest_in_dictionary(array: Any) -> int:
    """The most bytes that one of its values, however nested, takes once it is decoded."""
    if isinstance(array, pa.DictionaryArray):
        values = array.dictionary
        is_bytes = is_text(values.type) or "binary" in str(values.type)
        return (pc.max(pc.binary_length(values)).as_py() or 0) if is_bytes else 0
    if pa.types.is_struct(array.type):
        return max(map(longest_in_dictionary, array.flatten()), default=0)
    return longest_in_dictionary(array.values) if isinstance(array.type, _LISTS) else 0


def _bounded(batch: Any) -> Iterator[Any]:
    row_size = batch.nbytes // max(1, len(batch)) + sum(map(longest_in_dictionary, batch.columns))
    step = max(1, min(ROWS_A_TABLE, BYTES_A_TABLE // max(1, row_size)))
    return (batch.slice(start, step) for start in range(0, len(batch), step))
