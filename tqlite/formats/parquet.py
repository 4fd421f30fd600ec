"""Samples as Arrow's batches and as Parquet: a plain column for each field and tag, and a note that
makes the round trip exact."""

import collections
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tqlite.disk.reader import Reader
from tqlite.engine.lookups import Lookups
from tqlite.engine.reading import ValueReader
from tqlite.formats import exports, records
from tqlite.formats.out_columns import FieldColumn, TagColumn
from tqlite.values import tags
from tqlite.values.batch import Batch
from tqlite.values.expressions import UNKNOWN, Expression
from tqlite.values.names import FieldPath
from tqlite.values.sample import name_text, to_json
from tqlite.values.schema import Schema

_TIME = pa.timestamp("us", "UTC")
_STAMPS = {"attempt": pa.int64(), "put_at": _TIME, "cleared_at": _TIME}


class Table:
    """The columns for some samples. Arrow needs their types first, which takes a pass of its own.

    The note leaves the `computed` columns out, so an import takes them as users' additions.
    """

    def __init__(
        self,
        pieces: Iterable[Batch],
        reader: Reader,
        paths: Sequence[FieldPath],
        computed: Mapping[str, Expression],
    ) -> None:
        self._reader = reader
        fields = {path: FieldColumn(path) for path in paths}
        computed_columns = {text: TagColumn() for text in computed}
        tag_columns: dict[str, TagColumn] = collections.defaultdict(TagColumn)
        for batch, value_reader in self._readable(pieces):
            for column in fields.values():
                column.see(batch, value_reader)
            for text, expression in computed.items():
                computed_columns[text].see(self._cells(batch, expression))
            for name, values in _by_name(batch.tags).items():
                tag_columns[name].see(values)
        self._taken = {"partition", "key", "", exports.NOTE}
        self._fields = {
            self._name("_".join(path)): each for path, each in fields.items() if each.settle()
        }
        for each in computed_columns.values():
            if not each.settle():
                each.type = pa.float64()
        self._computed = {
            self._name(text): (computed[text], each) for text, each in computed_columns.items()
        }
        self._tags = {
            self._name(exports.TAG + name): (name, each)
            for name, each in sorted(tag_columns.items())
            if each.settle()
        }
        self._stamps = {self._name(name): kind for name, kind in _STAMPS.items()}
        types = {"partition": pa.string(), "key": pa.string()}
        types |= {name: column.type for name, column in self._fields.items()}
        types |= {name: column.type for name, (_, column) in (self._computed | self._tags).items()}
        types |= self._stamps | {exports.NOTE: pa.string()}
        features = {
            name: each.feature for name, each in self._fields.items() if each.form == exports.IMAGES
        }
        metadata = {"huggingface": json.dumps({"info": {"features": features}})}
        self.schema = pa.schema(types, metadata if features else None)
        self._shared_notes: dict[tuple[Schema, bool], str] = {}

    def write(self, file: IO[bytes], pieces: Iterable[Batch]) -> None:
        scalars = [field.name for field in self.schema if not pa.types.is_nested(field.type)]
        options = {
            "compression": "zstd",
            "write_page_checksum": True,
            "write_statistics": scalars,
            "use_dictionary": scalars,
        }
        with (
            pq.ParquetWriter(file, self.schema, **options) as writer,
            ThreadPoolExecutor(1) as pool,
        ):
            writing = pool.submit(lambda: None)
            for batch in self._batches(pieces):  # Each is made while the last is written.
                writing.result()
                writing = pool.submit(writer.write_batch, batch)
            writing.result()

    def reader(self, pieces: Iterable[Batch]) -> Any:
        return pa.RecordBatchReader.from_batches(self.schema, self._batches(pieces))

    def _cells(self, batch: Batch, expression: Expression) -> list[Any]:
        values = Lookups(self._reader, batch).compute(expression)
        return [None if value is UNKNOWN else value for value in values]

    def _readable(self, pieces: Iterable[Batch]) -> Iterator[tuple[Batch, ValueReader]]:
        for batch in pieces:
            yield batch, ValueReader.of(self._reader, batch, unmapped=True)

    def _name(self, wanted: str) -> str:
        name = wanted if wanted.isprintable() else repr(wanted)[1:-1]
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name

    def _batches(self, pieces: Iterable[Batch]) -> Iterator[Any]:
        for batch, reader in self._readable(pieces):
            exact: dict[int, dict[str, Any]] = collections.defaultdict(dict)
            arrays = [
                pa.repeat(batch.partition.name, len(batch)),
                pa.array(batch.keys, pa.string()),
            ]
            for name, column in self._fields.items():
                array, inexact = column.array(batch, reader)
                arrays.append(array)
                for row, value in inexact.items():
                    exact[row].setdefault("fields", {})[name] = records.exact_text(value)
            for expression, cells in self._computed.values():
                arrays.append(cells.array(self._cells(batch, expression))[0])
            arrays += self._tag_arrays(batch.tags, exact)
            attempts, put_at, _, cleared_at = np.array(batch.stamps, np.int64).T
            arrays += [
                pa.array(attempts),
                *(pa.array(each, _TIME, mask=each == 0) for each in (put_at, cleared_at)),
            ]
            yield pa.record_batch([*arrays, self._notes(batch, exact)], schema=self.schema)

    def _tag_arrays(self, all_tags: list[tags.Tag], exact: dict[int, dict[str, Any]]) -> list[Any]:
        arrays, rows, readable = [], set[int](), _with_text_names(all_tags)
        for name, column in self._tags.values():
            array, inexact = column.array([tag.get(name) for tag in readable])
            arrays.append(array)
            rows.update(inexact)
        told = sum(len(array) - array.null_count for array in arrays)
        if told < sum(map(len, all_tags)) or tags.Extended in set(map(type, all_tags)):
            rows.update(
                at
                for at, tag in enumerate(all_tags)
                if type(tag) is not dict or None in tag.values()
            )
        for row in rows:
            exact[row]["tag"] = tags.as_json(all_tags[row])
        return arrays

    def _notes(self, batch: Batch, exact: dict[int, dict[str, Any]]) -> Any:
        kinds = list(zip(batch.schemas, map(batch.kept.__contains__, batch.numbers), strict=True))
        for kind in set(kinds) - self._shared_notes.keys():
            self._shared_notes[kind] = self._shared_note(*kind)
        notes = list(map(self._shared_notes.__getitem__, kinds))
        for row, of_row in exact.items():
            notes[row] += "\t" + to_json(of_row)
        return pa.array(notes, pa.string())

    def _shared_note(self, schema: Schema, is_kept: bool) -> str:
        fields = []
        for name, column in self._fields.items():
            at = schema.paths.get(column.path)
            field = min(column.fields) if at is None else schema.fields[at]
            fields.append([name, column.form, at is not None, *field])
        tag_columns = [[column, name, each.form] for column, (name, each) in self._tags.items()]
        note = {
            "fields": fields,
            "tags": tag_columns,
            "stamps": list(self._stamps),
            "cleared": is_kept,
        }
        return json.dumps(note, separators=(",", ":"))


def _by_name(all_tags: list[tags.Tag]) -> dict[str, list[Any]]:
    readable = _with_text_names(all_tags)
    names = {name for tag in readable for name in tag}
    return {name: [tag.get(name) for tag in readable] for name in names}


def _with_text_names(all_tags: list[tags.Tag]) -> list[tags.Tag]:
    return [
        tag if type(tag) is dict else {name_text(name): value for name, value in tag.items()}
        for tag in all_tags
    ]
