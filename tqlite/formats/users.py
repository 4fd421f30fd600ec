"""Making puts of users' tables: which column is the key, which are tags, and each field's type."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tqlite.catalog import reads
from tqlite.catalog.connection import Database
from tqlite.engine.put import Block, Put
from tqlite.errors import InvalidInputError, UsageError, brief, listed
from tqlite.formats import tables
from tqlite.formats.tables import NOTHING, OBJECTS, Column, Kind, Numbers, Table
from tqlite.values import dtypes, names, tags
from tqlite.values.schema import Field

DTYPES = sorted({name for name in dtypes.NUMERIC if "complex" not in name} | {"bfloat16"})


@dataclasses.dataclass(frozen=True)
class Options:
    """Those of `Store.import_from`."""

    partition: str | None
    key: str | None
    tags: Sequence[str]
    dtypes: Mapping[str, str]
    replace: bool

    def __post_init__(self) -> None:
        for name, dtype in self.dtypes.items():
            if dtype not in DTYPES:
                raise UsageError(
                    f"the dtype of column {brief(name)} must be one of {', '.join(DTYPES)}, not "
                    f"{brief(dtype)}"
                )

    def check_unused(self, source: str) -> None:
        if self.key is not None or self.tags or self.dtypes:
            raise InvalidInputError(
                f"{source} was written by tqlite, and has its own keys, tags and dtypes; leave out "
                "key=, tags= and dtypes= (--key, --tag and --dtype in a shell)"
            )


class Survey:
    """The one kind of each column, in all the tables."""

    def __init__(self) -> None:
        self.kinds: dict[str, Kind] = {}
        self._sources: dict[str, str] = {}  # Where each column first had values.

    def add(self, table: Table) -> None:
        for name, column in table.columns.items():
            known = self.kinds.get(name, NOTHING)
            kind = OBJECTS if known == OBJECTS else column.kind()
            if (common := tables.common(known, kind)) is None:
                raise InvalidInputError(
                    f"column {name!r} holds {known} in {self._sources[name]}, and {kind} in "
                    f"{table.source}; give it one type in all of them"
                )
            self.kinds[name] = common
            if known == NOTHING:
                self._sources[name] = table.source


def blocks_of(name: str, column: Column, kind: Kind, dtype: str | None = None) -> list[Block]:
    path = (names.check_name(name, "column"),)
    if kind == NOTHING:
        return []
    if not kind.is_numeric and dtype is None:
        return column.object_blocks(path)
    numbers = column.numbers()
    if numbers is None or not kind.is_numeric:
        if column.kind() == NOTHING:
            return []
        raise ValueError(
            f"column {name!r} does not hold only numbers in one number of dimensions, so it takes "
            "no dtype"
        )
    return [numbers_block(name, numbers, kind, dtype)] if len(numbers.rows) else []


def numbers_block(name: str, numbers: Numbers, kind: Kind, dtype: str | None = None) -> Block:
    dtype = dtype or kind.dtype or "int64"
    [itemsize] = dtypes.itemsizes_of(dtype)
    try:
        return numbers.block(Field((name,), dtype, itemsize, kind.ndim))
    except ValueError as error:
        raise ValueError(f"column {name!r}: {error}") from None


def tags_of(columns: Mapping[str, list[Any]], count: int) -> list[tags.Tag]:
    """A null is left out."""
    rows: list[tags.Tag] = [{} for _ in range(count)]
    for name, values in columns.items():
        for row, value in zip(rows, values, strict=True):
            if value is not None:
                row[name] = value
    return rows


def keys_of(values: list[Any], name: str) -> list[str]:
    if set(map(type, values)) == {str}:
        return names.check_keys(values)
    for value in values:
        is_whole = type(value) is float and value.is_integer() and abs(value) <= 1 << 53
        if type(value) not in (str, int) and not is_whole:
            raise ValueError(
                f"its key, in column {name!r}, must be text or a whole number, not {brief(value)}"
            )
    return names.check_keys([value if type(value) is str else str(int(value)) for value in values])


def stored_fields(db: Database, partition: str) -> set[Field]:
    usage = reads.live_usage(db, reads.partition(db, partition))
    return {field for used in usage for field in used.schema.fields}


class Plan:
    """For all the tables of an import that are no exports. `stored` are the partition's fields."""

    def __init__(
        self, options: Options, survey: Survey, source: str, stored: Iterable[Field]
    ) -> None:
        if options.partition is None:
            raise InvalidInputError(
                f"{source} is not one of tqlite's exports, so say where its rows go with "
                "partition= (--partition in a shell)"
            )
        self._options, self._partition, self._kinds = options, options.partition, dict(survey.kinds)
        self.key = "key" if options.key is None and "key" in self._kinds else options.key
        asked = [*options.tags, *options.dtypes, *([] if self.key is None else [self.key])]
        unknown = [name for name in asked if name not in self._kinds]
        missing = [name for name in unknown if name in options.dtypes or not self._nested(name)]
        if missing:
            raise InvalidInputError(
                f"{source} has no column {listed(missing)}; there are: "
                f"{listed(list(self._kinds), 30)}"
            )
        self._fields = [name for name in self._kinds if name not in (self.key, *options.tags)]
        self._dtypes = dict(options.dtypes)
        if options.replace:
            return
        for name in set(self._fields) - options.dtypes.keys():
            kinds = {field for field in stored if field.path == (name,)}
            if len(kinds) == 1 and self._kinds[name] != NOTHING:
                self._agree_with(name, kinds.pop(), source)

    def _nested(self, name: str) -> bool:
        return "." in name and name.partition(".")[0] in self._kinds

    def _agree_with(self, name: str, stored: Field, source: str) -> None:
        """A shard that is imported later gets the types of the earlier ones, if it can."""
        kind, dtype = self._kinds[name], dtypes.element(stored.dtype)
        if stored.is_object:
            self._kinds[name] = OBJECTS if kind.ndim else kind
            return
        theirs = Kind(dtype if dtype in dtypes.NUMERIC else "float16", stored.ndim)
        common = tables.common(kind, theirs) if kind.is_numeric else None
        if common and common.is_numeric:
            both_whole = np.dtype(common.dtype).kind in "iu"
            if both_whole or (common.dtype == dtype and dtype in dtypes.NUMERIC):
                self._kinds[name], self._dtypes[name] = common, dtype
                return
            if (dtype, common) == ("int64", Kind("float64")):  # Datasets deliver these together.
                return
        raise InvalidInputError(
            f"column {name!r} of {source} holds {kind}, and the partition has that field as "
            f"{Kind(dtype, stored.ndim)}; import all the files together, or choose its type with "
            "dtypes= (--dtype in a shell)"
        )

    def _values(self, table: Table, name: str, *, is_key: bool = False) -> list[Any]:
        """Of a column, or of what a dotted name reaches inside one."""
        outer, *inner = [name] if name in self._kinds else name.split(".")
        if (column := table.columns.get(outer)) is None:
            return [None] * len(table)
        values = column.keys() if is_key else column.objects(self._kinds[outer])
        for step in inner:
            values = [value.get(step) if isinstance(value, dict) else None for value in values]
        return values

    def put(self, table: Table, first_number: int) -> Put:
        if self.key is None:
            keys = list(map(str, range(first_number, first_number + len(table))))
        else:
            keys = keys_of(self._values(table, self.key, is_key=True), self.key)
        tag_names = self._options.tags
        columns = {
            name.rpartition(".")[2] if name not in self._kinds else name: self._values(table, name)
            for name in tag_names
        }
        blocks: list[Block] = []
        for name in filter(table.columns.__contains__, self._fields):
            kind, dtype = self._kinds[name], self._dtypes.get(name)
            blocks += blocks_of(name, table.columns[name], kind, dtype)
        row_tags = tags.normalise(tags_of(columns, len(table))) if tag_names else None
        return Put(self._partition, keys, row_tags, blocks)
