"""`Batch`: some samples of a partition as the catalog has them, which is without their values."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tqlite.errors import DamagedError, KeyNotFoundError, brief, listed
from tqlite.values import extents as packed_extents, seals, tags as tag_codec
from tqlite.values.extents import Extents, Ints
from tqlite.values.names import FieldPath
from tqlite.values.schema import Field, Schema
from tqlite.values.stamps import Stamps
from tqlite.values.tags import Tag

# A row's number is its partition's id above its sample id, so a partition is one range of the
# table, in first-put order, with no index to maintain.
ID_BITS = 40
ID_MASK = (1 << ID_BITS) - 1

TAG_SEPARATOR = ",\n"  # Tags that it joins are a JSON list's items, and no tag holds a line break.


class Partition(NamedTuple):
    """One that the store does not have has the id 0, under which no row is ever found."""

    id: int
    name: str
    listed: int = 0  # 0 if only kept samples are left of it.
    removed: int = 0  # How many samples were cleared from it.
    shapes: int = 0  # A random number, which changes with what it has seen of its fields' shapes.

    @property
    def first_row(self) -> int:
        return self.id << ID_BITS

    @property
    def rows(self) -> tuple[int, int]:
        """The first and the last row number that it can have."""
        return self.first_row, self.first_row | ID_MASK


class Column(NamedTuple):
    """The extents of one field, for those rows of a batch in which it has one dtype and ndim."""

    field: Field
    rows: Ints | None  # None: all of them, in order.
    extents: Extents

    @property
    def positions(self) -> Ints:
        return np.arange(len(self.extents)) if self.rows is None else self.rows

    def part(self, chosen: Any) -> "Column":
        return Column(self.field, self.positions[chosen], self.extents[chosen])


class SchemaRows(NamedTuple):
    """The rows of a batch that have one schema."""

    schema: Schema
    rows: Ints | None  # None: all of them, in order.
    matrix: Ints  # For `schema.packing` to read.

    def column(self, index: int) -> Column:
        extents = self.schema.packing.of_field(self.matrix, index)
        return Column(self.schema.fields[index], self.rows, extents)


class Batch:
    """A sequence for each thing that is known of its samples, and an empty one for the others.

    Tags and extents come from SQLite joined into one value each, and are taken apart only if a
    caller needs them row by row.
    """

    stored_seals: Sequence[Sequence[int]] = ()  # Their sums, if they are yet to be compared.

    def __init__(
        self,
        partition: Partition,
        size: int = 0,
        numbers: Sequence[int] = (),
        keys: Sequence[str] = (),
        tag_texts: str | Sequence[str] = (),
        schemas: Sequence[Schema] = (),
        extents: bytes | Sequence[bytes] = (),
        stamps: Sequence[Stamps] = (),
        *,
        tags: list[Tag] | None = None,
        kept: frozenset[int] = frozenset(),
    ) -> None:
        self.partition = partition
        self.size = size
        self.numbers = numbers
        self.keys = keys
        self.schemas = schemas
        self.stamps = stamps
        self.kept = kept  # The row numbers of those that were cleared and kept.
        self._tag_texts = tag_texts
        self._tags = tags
        self._extents = extents
        self._groups: list[SchemaRows] | None = None

    def __len__(self) -> int:
        return self.size

    def _columns(self) -> list[Sequence[Any]]:
        return [
            self.numbers,
            self.keys,
            self.tag_texts,
            self.schemas,
            self.packed_rows,
            self.stamps,
        ]

    @classmethod
    def concatenated(cls, batches: Sequence["Batch"]) -> "Batch":
        """It is of the first one's partition."""
        by_column = zip(*(batch._columns() for batch in batches), strict=True)
        columns = [list(itertools.chain.from_iterable(parts)) for parts in by_column]
        kept = frozenset[int]().union(*(batch.kept for batch in batches))
        return cls(batches[0].partition, sum(map(len, batches)), *columns, kept=kept)

    def take(self, positions: Sequence[int]) -> "Batch":
        def taken(column: Any) -> Any:
            return column and [column[at] for at in positions]

        columns = map(taken, self._columns())
        tags = taken(self._tags)
        return Batch(self.partition, len(positions), *columns, tags=tags, kept=self.kept)

    def split(self, sizes: Sequence[int]) -> list["Batch"]:
        """The reverse of `concatenated`."""
        parts = [
            packed_extents.split_bytes(column, sizes) for column in (*self._columns(), self.tags)
        ]
        return [
            Batch(self.partition, size, *columns, tags=tags, kept=self.kept)
            for size, *columns, tags in zip(sizes, *parts, strict=True)
        ]

    def where(self, matches: Iterable[object]) -> "Batch":
        positions = [at for at, match in enumerate(matches) if match]
        return self if len(positions) == self.size else self.take(positions)

    def with_extents(self, schemas: Sequence[Schema], extents: bytes | Sequence[bytes]) -> "Batch":
        same = (self.numbers, self.keys, self._tag_texts)
        return Batch(
            self.partition, self.size, *same, schemas, extents, self.stamps, kept=self.kept
        )

    def undecoded(self) -> "Batch":
        """A copy without the decoded tags, which are large, and which users may change."""
        return self.with_extents(self.schemas, self._extents)

    def only_tags(self) -> "Batch":
        texts = self._tag_texts
        joined = texts if isinstance(texts, str) else TAG_SEPARATOR.join(texts)
        return Batch(self.partition, self.size, tag_texts=joined)

    @property
    def ids(self) -> list[int]:
        return [number & ID_MASK for number in self.numbers]

    @property
    def tag_texts(self) -> Sequence[str]:
        if isinstance(self._tag_texts, str):
            self._tag_texts = self._tag_texts.split(TAG_SEPARATOR)
            if len(self._tag_texts) != self.size:
                raise DamagedError("the catalog is damaged: a tag cannot be read")
        return self._tag_texts

    @property
    def tags(self) -> list[Tag]:
        if self._tags is None:
            texts = self._tag_texts
            joined = texts if isinstance(texts, str) else ",".join(texts)
            self._tags = tag_codec.decode_joined(joined, self.size)
        return self._tags

    @property
    def packed_rows(self) -> Sequence[bytes]:
        if isinstance(self._extents, bytes):
            self._extents = self._split_extents(self._extents)
        return self._extents

    def _split_extents(self, packed: bytes) -> Sequence[bytes]:
        if self._has_one_schema():
            return self.schemas[0].packing.split(packed, self.size)
        sizes = [schema.packing.row_size for schema in self.schemas]
        if sum(sizes) != len(packed):
            raise DamagedError(packed_extents.MISFIT)
        return packed_extents.split_bytes(packed, sizes)

    def _has_one_schema(self) -> bool:
        return bool(self.schemas) and self.schemas.count(self.schemas[0]) == self.size

    def seal_starts(self) -> Iterator[int]:
        return seals.starts(self.partition.name, map(str.encode, self.keys))

    def tag_seals(self, starts: Iterable[int]) -> Iterator[int]:
        texts = self._tag_texts
        if isinstance(texts, str):
            return seals.of(starts, texts.encode().split(TAG_SEPARATOR.encode()))
        return seals.of(starts, map(str.encode, texts))

    def extent_seals(self, starts: Iterable[int]) -> Iterator[int]:
        extents = self._extents  # If they are joined they stay so, which takes less memory.
        rows = self._split_extents(extents) if isinstance(extents, bytes) else extents
        return seals.of(starts, rows)

    @property
    def packed(self) -> bytes:
        return self._extents if isinstance(self._extents, bytes) else b"".join(self._extents)

    @property
    def groups(self) -> list[SchemaRows]:
        if self._groups is None:
            self._groups = self._grouped() if self.schemas else []
        return self._groups

    def _grouped(self) -> list[SchemaRows]:
        if self._has_one_schema():
            first = self.schemas[0]
            return [SchemaRows(first, None, first.packing.unpack(self.packed, self.size))]
        distinct = {schema: kind for kind, schema in enumerate(dict.fromkeys(self.schemas))}
        kinds = np.fromiter(map(distinct.__getitem__, self.schemas), np.int64, self.size)
        packings = [schema.packing for schema in distinct]
        unpacked = packed_extents.unpack_mixed(self.packed, packings, kinds)
        return [SchemaRows(schema, *rest) for schema, rest in zip(distinct, unpacked, strict=True)]

    def common_names(self) -> list[str]:
        return sorted(frozenset.intersection(*(schema.names for schema in set(self.schemas))))

    def all_names(self) -> frozenset[str]:
        return frozenset[str]().union(*(schema.names for schema in set(self.schemas)))

    def common_paths(self) -> list[FieldPath]:
        """The fields that every sample has, sorted."""
        if len(self.groups) == 1:
            return list(self.schemas[0].paths)
        first, *others = [group.schema.paths for group in self.groups]
        return [path for path in first if all(path in other for other in others)]

    def all_paths(self) -> list[FieldPath]:
        return sorted({path for group in self.groups for path in group.schema.paths})

    def columns(self, path: FieldPath) -> list[Column]:
        """One for each dtype and number of dimensions that the field has here."""
        groups, parts = self.groups, []
        for group in groups:
            if (index := group.schema.paths.get(path)) is not None:
                parts.append(group.column(index))
        return parts if len(groups) == 1 else joined_columns(parts, self.size)

    def all_columns(self, paths: Iterable[FieldPath] | None = None) -> list[Column]:
        chosen = self.all_paths() if paths is None else paths
        return [column for path in chosen for column in self.columns(path)]

    def sum_by_sample(
        self, measure: Callable[[Column], Any], paths: Iterable[FieldPath] | None = None
    ) -> Ints:
        """`measure` gives a number for each row of a column."""
        sums = np.zeros(self.size, np.int64)
        for column in self.all_columns(paths):
            sums[column.positions] += measure(column)
        return sums

    def edited(self, change: Callable[[Column], object]) -> "Batch":
        """The same samples, after `change` has altered a copy of each column's extents."""
        rows = list(self.packed_rows)
        for group in self.groups:
            copy = group._replace(matrix=group.matrix.copy())
            for index in range(len(group.schema.fields)):
                change(copy.column(index))
            positions = range(self.size) if group.rows is None else group.rows.tolist()
            for at, row in zip(positions, group.schema.packing.repack(copy.matrix), strict=True):
                rows[at] = row
        return self.with_extents(self.schemas, rows)

    def lacks(self, keys: Iterable[str]) -> KeyNotFoundError:
        """The error for those of the keys that are not here."""
        return keys_not_found(self.partition.name, keys, self.keys)


def keys_not_found(
    partition: str, asked: Iterable[str], present: Iterable[str], advice: str = ""
) -> KeyNotFoundError:
    there = set(present)
    missing = [key for key in dict.fromkeys(asked) if key not in there]
    return KeyNotFoundError(
        f"keys {listed(missing)} were not found in partition {brief(partition)}{advice}"
    )


def in_order_asked(asked: Iterable[object], present: Iterable[object]) -> list[int]:
    """Each key's positions, as often as it is asked. A key that was used again has several."""
    positions: dict[object, list[int]] = {}
    for at, key in enumerate(present):
        positions.setdefault(key, []).append(at)
    return [at for key in asked for at in positions.get(key, ())]


def joined_columns(parts: Iterable[Column], size: int) -> list[Column]:
    """One column for each dtype and number of dimensions, from parts of a batch of `size`."""
    by_field: dict[Field, list[Column]] = {}
    for part in parts:
        by_field.setdefault(part.field, []).append(part)
    columns = []
    for field, alike in sorted(by_field.items()):
        rows = np.concatenate([part.positions for part in alike])
        extents = Extents.concatenated(part.extents for part in alike)
        if (rows[1:] < rows[:-1]).any():
            order = rows.argsort(kind="stable")
            rows, extents = rows[order], extents.take(order)
        columns.append(Column(field, None if len(rows) == size else rows, extents))
    return columns
