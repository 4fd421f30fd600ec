"""Exports in JSON Lines: one sample a line, with the types that make the round trip exact."""

import contextlib
import functools
import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any

from tqlite.engine.put import Put
from tqlite.formats import records, stores, tables, users
from tqlite.formats.tables import Kind, Table
from tqlite.values import tags
from tqlite.values.dtypes import OBJECT, RawTensor
from tqlite.values.names import FieldPath, check_name
from tqlite.values.sample import Sample, to_json

_NEEDED = {"partition", "key", "tag", "fields", "types"}
_OURS = _NEEDED | {"exact_tag", "cleared", "stamps"}


def write(file: IO[bytes], batches: Iterable[list[Sample]]) -> None:
    for batch in batches:
        file.write("".join(map(_line, batch)).encode("ascii"))


def _line(sample: Sample) -> str:
    line = sample.as_json()
    if type(sample._tag) is tags.Extended:
        line["exact_tag"] = tags.as_json(sample._tag)
    line["types"] = [_type_of(path, value) for path, value in sample._values.items()]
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
    with contextlib.suppress(*records.ROW_ERRORS):  # The row is refused when it is put.
        typed = {entry["name"][0] for entry in row["types"]}
        added |= {name: value for name, value in row["fields"].items() if name not in typed}
    return added


def added(table: Table) -> Table:
    """What users have added to the lines, among their fields or beside them."""
    return tables.of_rows(
        list(map(_added_to, _rows(table))), table.source, table.unit, table.places
    )


def _sample(row: dict[str, Any]) -> Sample:
    values = {}
    for entry in row["types"]:
        shape = entry.get("shape", ())
        field = records.field_of(entry["name"], entry["dtype"], entry.get("itemsize"), len(shape))
        try:
            readable = functools.reduce(operator.getitem, field.path, row["fields"])
        except KeyError:  # It was taken out.
            continue
        values[field.path] = records.as_field(field, readable, shape)
        if "data" in entry and records.is_unedited(
            readable, exact := records.from_exact_text(entry["data"])
        ):
            values[field.path] = exact
    if row.get("exact_tag"):
        tag = records.edited_tag(row["tag"], row["exact_tag"])
    else:
        [tag] = tags.normalise([row["tag"]])
    names = check_name(row["partition"], "partition"), check_name(row["key"], "key")
    stamps = records.stamps_of(row.get("stamps") or ())
    return Sample(*names, tag, values, row.get("cleared") is True, _stamps=stamps)


def puts(table: Table, partition: str | None, kinds: Mapping[str, Kind]) -> Iterator[Put]:
    more, start = added(table), 0
    for put in stores.puts(map(_sample, _rows(table)), partition):
        part = more.part(slice(start, start := start + len(put.keys)))
        blocks = list(put.blocks)
        for name, column in part.columns.items():
            blocks += users.blocks_of(name, column, kinds[name])
        yield put._replace(blocks=blocks)
