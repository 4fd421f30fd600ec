"""Schemas: the fields of a sample, with their dtypes, and the shapes that a partition has seen."""

import functools
import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from tqlite.errors import DamagedError
from tqlite.values import dtypes
from tqlite.values.extents import Packing
from tqlite.values.names import FieldPath


class Field(NamedTuple):
    path: FieldPath
    dtype: str  # See `tqlite.values.dtypes`.
    itemsize: int
    ndim: int

    @property
    def is_tensor(self) -> bool:
        return dtypes.is_tensor(self.dtype)

    @property
    def is_object(self) -> bool:
        return self.dtype == dtypes.OBJECT


class Schema:
    """Fields sorted by name. Its id is a hash of them, so no cache of schemas can go stale."""

    def __init__(self, fields: tuple[Field, ...]) -> None:
        self.fields = fields
        self.spec = json.dumps(fields, separators=(",", ":"))
        digest = hashlib.blake2b(self.spec.encode(), digest_size=8).digest()
        self.id = int.from_bytes(digest, "little", signed=True)
        self.names = frozenset(field.path[0] for field in fields)
        self.paths = {field.path: index for index, field in enumerate(fields)}
        self.itemsizes = [field.itemsize for field in fields]
        self.packing = Packing([field.ndim for field in fields])

    def __reduce__(self) -> tuple[Callable[[str], "Schema"], tuple[str]]:
        return parse_schema, (self.spec,)

    def has(self, paths: Iterable[FieldPath]) -> bool:
        """Whether each path is a field here, or the start of a nested one."""
        return all(selected(self.paths, [path]) for path in paths)


@functools.lru_cache(maxsize=4096)
def schema_of(fields: tuple[Field, ...]) -> Schema:
    return Schema(tuple(sorted(fields)))


@functools.lru_cache(maxsize=4096)
def parse_schema(spec: str) -> Schema:
    try:
        fields = tuple(Field(tuple(path), *rest) for path, *rest in json.loads(spec))
        for path, dtype, itemsize, ndim in fields:
            named = path and all(type(text) is str for text in (*path, dtype))
            if not (named and itemsize in (1, 2, 4, 8, 16) and ndim in range(65)):
                raise ValueError
        return schema_of(fields)
    except (ValueError, TypeError, RecursionError):
        raise DamagedError("the catalog is damaged: a schema cannot be read") from None


NO_FIELDS = schema_of(())


@functools.lru_cache(maxsize=4096)
def merger(
    old: Schema, new: Schema, dropped: frozenset[str] = frozenset()
) -> tuple[Schema, Callable[[bytes, bytes], bytes]]:
    """The schema after `new` replaces its fields in `old`, and how to make its row from theirs."""
    staying = [field for field in old.fields if field.path[0] not in new.names | dropped]
    merged = schema_of((*staying, *new.fields))
    cuts: list[list[int]] = []  # Which of the two rows, and a span of it.
    for path in merged.paths:
        side = int(path in new.paths)
        source = (old, new)[side]
        start, stop = source.packing.span(source.paths[path])
        if cuts and cuts[-1][0] == side and cuts[-1][2] == start:
            cuts[-1][2] = stop
        else:
            cuts.append([side, start, stop])
    return merged, lambda *rows: b"".join([rows[side][start:stop] for side, start, stop in cuts])


def selected(paths: Iterable[FieldPath], asked: Sequence[FieldPath] | None) -> list[FieldPath]:
    """Those of `paths` that were asked for, by their own name or one that they are nested under."""
    if asked is None:
        return list(paths)
    wanted = set(asked)
    return [
        path
        for path in paths
        if path in wanted or any(path[:depth] in wanted for depth in range(1, len(path)))
    ]


# What a partition has seen of each field, whether or not any sample still has it: the dimension
# that it was put ragged in, or None, and then its length in each dimension, or None where that has
# varied. This chooses the ragged dimension of rows that are alike.
Entry = tuple[int | None, ...]
Seen = dict[FieldPath, Entry]


def observe(seen: Seen, field: Field, dims: Sequence[Sequence[int]], ragged: int | None) -> None:
    """`dims` has each dimension's length in each of some rows."""
    lengths = [dim[0] if dim.count(dim[0]) == len(dim) else None for dim in dims]
    entry = (ragged,) if field.is_object else (ragged, *lengths)
    seen[field.path] = combined(seen.get(field.path), entry)


def add_seen(seen: Seen, new: Seen) -> None:
    for path, entry in new.items():
        seen[path] = combined(seen.get(path), entry)


def combined(old: Entry | None, new: Entry) -> Entry:
    if old is None or old == new:
        return new
    if len(old) != len(new):  # The latest ndim counts, but a stray object or vector does not.
        return new if len(new) > min(2, len(old)) else old
    same = (a if a == b else None for a, b in zip(old[1:], new[1:], strict=True))
    return (old[0] if new[0] is None else new[0], *same)


def ragged_dimension(seen: Seen, field: Field) -> int | None:
    ragged, *lengths = seen.get(field.path, (None,))
    if len(lengths) != field.ndim:
        return None
    if ragged is None and None in lengths:
        return lengths.index(None)
    return ragged
