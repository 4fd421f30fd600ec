"""Importing a Parquet export, which users may have filtered, edited or added to.

Each row has a note. Its first part, which most rows share, says what the columns stand for. After
a tab may follow the exact form of the values that their cells do not tell.
"""

import itertools
import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tqlite.catalog.changes import Terms
from tqlite.engine.put import ABSENT, Block, Put, value_blocks
from tqlite.formats import cells, records, users
from tqlite.formats.tables import Column, Kind, Table
from tqlite.values import dtypes, names, tags
from tqlite.values.objects import Encoder
from tqlite.values.schema import Field
from tqlite.values.stamps import Stamps

NOTE = "_tqlite"
TAG = "tag_"

# The forms of a column.
NUMBERS, TEXT, WHOLE = "numbers", "text", "whole"
OBJECTS, IMAGES, JSON = "objects", "images", "json"


class _Entry(NamedTuple):
    column: str
    form: str
    field: Field
    present: bool  # Whether the sample had it.


class _Note(NamedTuple):
    fields: list[_Entry]
    tags: dict[str, tuple[str, str]]  # By column, the name and the form.
    stamps: list[str]  # The columns of the attempt, and of the two times.
    cleared: bool

    @classmethod
    def parsed(cls, text: str) -> "_Note":
        note = json.loads(text)
        fields = [
            _Entry(column, form, records.field_of(*field), present)
            for column, form, present, *field in note["fields"]
        ]
        tag_columns = {column: (name, form) for column, name, form in note["tags"]}
        return cls(fields, tag_columns, note["stamps"], note["cleared"] is True)


def is_export(table: Table) -> bool:
    return NOTE in table.columns


def _from_first_release(text: str) -> str:
    """Its notes had each row's tag and shapes."""
    old, fields, exact = json.loads(text), [], {}
    for entry in old["types"]:
        shape, is_object = entry.get("shape", []), entry["dtype"] == dtypes.OBJECT
        field = records.field_of(entry["name"], entry["dtype"], entry.get("itemsize"), len(shape))
        form = JSON if entry["json"] else TEXT if is_object else NUMBERS
        fields.append([entry["column"], form, True, *field])
        if "data" in entry:
            exact[entry["column"]] = entry["data"]
        elif "value" in entry or 0 in shape:
            exact[entry["column"]] = records.exact_text(
                records.as_field(field, entry.get("value", []), shape)
            )
    shared = {"fields": fields, "tags": [], "stamps": [], "cleared": old["cleared"]}
    return f"{json.dumps(shared)}\t{json.dumps({'fields': exact, 'tag': old['tag']})}"


def puts(table: Table, partition: str | None, kinds: Mapping[str, Kind]) -> Iterator[Put]:
    """One for each run of rows that can be put together."""
    texts = table.columns[NOTE].objects()
    if None in texts:
        raise ValueError(f"its {NOTE} is empty; copy that from a row like it, or drop the column")
    if any(text.startswith('{"tag"') for text in set(texts)):
        texts = [_from_first_release(text) if text.startswith('{"tag"') else text for text in texts]
    shared = {text: text.partition("\t")[0] for text in set(texts)}
    notes = {text: _Note.parsed(text) for text in set(shared.values())}
    keys = users.keys_of(table.columns["key"].keys(), "key")
    if partition is None:
        partitions = table.columns["partition"].objects()
    else:
        partitions = [partition] * len(table)
    is_kept = {text: notes[first_part].cleared for text, first_part in shared.items()}
    start = 0
    destinations = zip(partitions, map(is_kept.__getitem__, texts), strict=True)
    for (name, kept), run in itertools.groupby(destinations):
        rows = slice(start, start := start + len(list(run)))
        reader = _Rows(table.part(rows), list(map(shared.__getitem__, texts[rows])), notes, kinds)
        if any(text != first_part for text, first_part in shared.items()):
            reader.exact = {
                at: json.loads(text.partition("\t")[2])
                for at, text in enumerate(texts[rows])
                if "\t" in text
            }
        terms = Terms(kept=kept, stamps=reader.stamps())
        yield Put(
            names.check_name(name, "partition"), keys[rows], reader.tags(), reader.blocks(), terms
        )


class _Rows:
    def __init__(
        self, table: Table, texts: list[str], notes: dict[str, _Note], kinds: Mapping[str, Kind]
    ) -> None:
        self._columns, self._count, self._kinds = table.columns, len(table), kinds
        numbers = {text: number for number, text in enumerate(dict.fromkeys(texts))}
        self._notes = [notes[text] for text in numbers]
        self._note_of_row = np.fromiter(map(numbers.__getitem__, texts), np.int64, len(texts))
        self.exact: dict[int, dict[str, Any]] = {}  # By row.
        self._fields = {entry.column for note in self._notes for entry in note.fields}
        self._tags = {column: tag for note in self._notes for column, tag in note.tags.items()}
        ours = {"partition", "key", NOTE, *self._fields, *self._tags, *self._notes[0].stamps}
        self._added = [name for name in self._columns if name not in ours]

    def stamps(self) -> list[Stamps]:
        named = self._notes[0].stamps
        if not named or not self._columns.keys() >= set(named):
            return []
        rows = list(zip(*(self._columns[name].counts() for name in named), strict=True))
        distinct = {row: records.stamps_of([row[0], row[1], 0, row[2]]) for row in set(rows)}
        return list(map(distinct.__getitem__, rows))

    def tags(self) -> list[tags.Tag]:
        added = {
            name: (name.removeprefix(TAG), OBJECTS) for name in self._added if name.startswith(TAG)
        }
        values = {
            name: _cells(self._columns[column], form)
            for column, (name, form) in (self._tags | added).items()
            if column in self._columns
        }
        exact = {row: each["tag"] for row, each in self.exact.items() if "tag" in each}
        rows = enumerate(users.tags_of(values, self._count))
        result = tags.normalise([{} if row in exact else tag for row, tag in rows])
        for row, original in exact.items():
            readable = {name: column[row] for name, column in values.items()}
            result[row] = records.edited_tag(readable, original, cells.readable)
        return result

    def blocks(self) -> list[Block]:
        blocks = []
        for name in self._added:
            # pandas adds an index to a filtered frame.
            if not name.startswith(TAG) and name != "index":
                blocks += users.blocks_of(name, self._columns[name], self._kinds[name])
        notes_with: dict[_Entry, list[int]] = {}
        for number, note in enumerate(self._notes):
            for entry in note.fields:
                notes_with.setdefault(entry, []).append(number)
        for entry, numbers in notes_with.items():
            if entry.column in self._columns:  # Unless it was dropped.
                rows = np.flatnonzero(np.isin(self._note_of_row, numbers))
                for block in self._of_entry(entry, rows):
                    if len(rows) < self._count:
                        block = block._replace(rows=rows.take(block.rows).tolist())
                    blocks.append(block)
        return blocks

    def _of_entry(self, entry: _Entry, rows: Any) -> list[Block]:
        """Of those rows, numbered among themselves."""
        column, field = self._columns[entry.column], entry.field
        column = column if len(rows) == self._count else column[rows]
        exact = {}
        if self.exact:
            for at, row in enumerate(rows.tolist()):
                if text := self.exact.get(row, {}).get("fields", {}).get(entry.column):
                    exact[at] = records.from_exact_text(text)
        if not exact and (blocks := _at_once(column, entry, len(rows))) is not None:
            return blocks
        values = []
        for at, cell in enumerate(column.objects()):
            if at in exact and records.is_unedited(cells.readable(cell), exact[at], cells.readable):
                values.append(exact[at])
            elif cell is None:
                is_nan = entry.present and not field.ndim and "float" in field.dtype  # By pandas.
                values.append(records.as_field(field, np.nan) if is_nan else ABSENT)
            else:
                values.append(records.as_field(field, _value(cell, entry.form)))
        return list(value_blocks(field.path, values, Encoder()))


def _at_once(column: Column, entry: _Entry, count: int) -> list[Block] | None:
    """None unless the cells are just what the entry says."""
    if entry.form in (TEXT, OBJECTS) and entry.field.is_object:
        return column.object_blocks(entry.field.path)
    numbers = column.numbers() if entry.form == NUMBERS else None
    if numbers is None or (entry.present and len(numbers.rows) < count):
        return None
    try:
        return [numbers.block(entry.field)] if len(numbers.rows) else []
    except (ValueError, IndexError):
        return None


def _value(cell: Any, form: str) -> Any:
    if form == JSON and type(cell) is str:
        try:
            return json.loads(cell)
        except ValueError:  # It was edited into plain text.
            return cell
    if form == WHOLE and type(cell) is float and cell.is_integer():  # By pandas, beside nulls.
        return int(cell)
    return cells.with_images(cell) if form == IMAGES else cell


def _cells(column: Column, form: str) -> list[Any]:
    values = column.objects()
    if form == JSON or (form == WHOLE and float in set(map(type, values))):
        return [_value(cell, form) for cell in values]
    return values
