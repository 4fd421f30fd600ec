"""Exports in JSON Lines: one sample a line, with the types that make the round trip exact."""

import functools
import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any, NamedTuple

from tqlite.engine.put import Put
from tqlite.formats import records, stores, tables, users
from tqlite.formats.tables import Kind, Table
from tqlite.values import tags
from tqlite.values.dtypes import OBJECT, RawTensor
from tqlite.values.names import FieldPath, check_name
from tqlite.values.sample import Sample, to_json
from tqlite.values.schema import Field

_NEEDED = {"partition", "key", "tag", "fields", "types"}
_OURS = _NEEDED | {"exact_tag", "cleared", "stamps"}


def write(file: IO[bytes], batches: Iterable[list[Sample]]) -> None:
    for batch in batches:
        file.write("".join(map(_line, batch)).encode("ascii"))


def _line(sample: Sample) -> str:
    line = sample.as_json()
    if type(sample._tag) is tags.Extended:
        line["exact_tag"] = tags.as_json(sample._tag)
    stored = (item for item in sample._values.items() if item[0] in sample.types)
    line["types"] = list(itertools.starmap(_type_of, stored))
    if sample.cleared:
        line["cleared"] = True
    line["stamps"] = sample._stamps
    return to_json(line) + "\n"


def _type_of(path: FieldPath, value: Any) -> dict[str, Any]:
    """What a value's readable form leaves out."""
    if isinstance(value, RawTensor):
        return {
            "name": path,
            "dtype": value.dtype,
            "itemsize": value.itemsize,
            "shape": value.shape,
        }
    exact = {} if records.is_exact(value) else {"data": records.exact_text(value)}
    return {"name": path, "dtype": OBJECT, **exact}


def is_export(table: Table) -> bool:
    return table.columns.keys() >= _NEEDED


def _rows(table: Table) -> Iterator[dict[str, Any]]:
    columns = {name: column.objects() for name, column in table.columns.items()}
    return (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))


def _added_to(row: dict[str, Any]) -> dict[str, Any]:
    added = {name: value for name, value in row.items() if name not in _OURS}
    try:
        typed = {entry["name"][0] for entry in row["types"]}
        return added | {name: value for name, value in row["fields"].items() if name not in typed}
    except (*records.ROW_ERRORS, AttributeError):  # The row is refused when it is put.
        return added


def added(table: Table) -> Table:
    """What users have added to the lines, among their fields or beside them."""
    return tables.of_rows(
        list(map(_added_to, _rows(table))), table.source, table.unit, table.places
    )


class _Value(NamedTuple):
    values: dict[FieldPath, Any]  # Those of its sample, which it is to join.
    readable: Any
    entry: dict[str, Any]


def _samples(rows: list[dict[str, Any]]) -> list[Sample]:
    samples, by_type = list(map(_without_values, rows)), dict[Any, list[_Value]]()
    for row, sample in zip(rows, samples, strict=True):
        for entry in row["types"]:
            path, ndim = tuple(entry["name"]), len(entry.get("shape", ()))
            of_type = by_type.setdefault((path, entry["dtype"], entry.get("itemsize"), ndim), [])
            try:
                readable = functools.reduce(operator.getitem, path, row["fields"])
            except KeyError:  # It was taken out.
                continue
            of_type.append(_Value(sample._values, readable, entry))
    for described, column in by_type.items():
        field = records.field_of(*described)
        made = _tensors(field, column) or [_made(field, value) for value in column]
        for value, stored in zip(column, made, strict=True):
            value.values[field.path] = stored
    return samples


def _tensors(field: Field, column: list[_Value]) -> list[RawTensor] | None:
    """All at once. None unless each is just what its type says, and has elements."""
    readables = [value.readable for value in column]
    numbers = None if field.is_object else tables.Values(readables).numbers()
    if numbers is None or len(numbers.rows) < len(column):
        return None
    try:
        block = numbers.block(field)
    except (ValueError, IndexError):
        return None
    if not all(block.sizes):
        return None
    shapes = zip(*block.dims, strict=True) if field.ndim else [()] * len(column)
    parts = zip(shapes, block.values(), strict=True)
    return [RawTensor(field.dtype, field.itemsize, shape, data) for shape, data in parts]


def _made(field: Field, value: _Value) -> Any:
    if "data" in value.entry:
        exact = records.from_exact_text(value.entry["data"])
        if records.is_unedited(value.readable, exact):
            return exact
    return records.as_field(field, value.readable, value.entry.get("shape", ()))


def _without_values(row: dict[str, Any]) -> Sample:
    if row.get("exact_tag"):
        tag = records.edited_tag(row["tag"], row["exact_tag"])
    else:
        [tag] = tags.normalise([row["tag"]])
    names = check_name(row["partition"], "partition"), check_name(row["key"], "key")
    stamps = records.stamps_of(row.get("stamps") or ())
    return Sample(*names, tag, {}, row.get("cleared") is True, _stamps=stamps)


def puts(table: Table, partition: str | None, kinds: Mapping[str, Kind]) -> Iterator[Put]:
    more, start = added(table), 0
    for put in stores.puts(_samples(list(_rows(table))), partition):
        part = more.part(slice(start, start := start + len(put.keys)))
        blocks = list(put.blocks)
        for name, column in part.columns.items():
            blocks += users.blocks_of(name, column, kinds[name])
        yield put._replace(blocks=blocks)
