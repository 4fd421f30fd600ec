"""Layouts: which fields a sample has, and where each one's extent lies in its packed row."""

import functools
import hashlib
import json
import math
import struct
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from tqlite.disk.memory import Ints
from tqlite.disk.segments import SHAPE, raw_sizes
from tqlite.errors import DamagedError
from tqlite.values.names import FieldPath

OBJECT = "object"  # The dtype of an encoded object: a row of bytes.
_MISFIT = "the catalog is damaged: a row does not fit its layout"


def joined(rows: Sequence[bytes]) -> bytes:
    try:
        return b"".join(rows)
    except TypeError:
        raise DamagedError(_MISFIT) from None


class Field(NamedTuple):
    path: FieldPath
    dtype: str
    itemsize: int
    rank: int

    @property
    def is_tensor(self) -> bool:
        return self.dtype != OBJECT and ":" not in self.dtype

    @property
    def element(self) -> str:
        """The dtype without the prefix that `tqlite.values.numbers` gives."""
        return self.dtype.rpartition(":")[2]


class Layout:
    """Fields sorted by name. Its id is a hash of them, so no cache of layouts can go stale."""

    def __init__(self, fields: tuple[Field, ...]) -> None:
        self.fields = fields
        self.spec = json.dumps(fields, separators=(",", ":"))
        digest = hashlib.blake2b(self.spec.encode(), digest_size=8).digest()
        self.id = int.from_bytes(digest, "little", signed=True)
        self.names = frozenset(field.path[0] for field in fields)
        self.places: dict[FieldPath, tuple[Field, slice]] = {}
        self.width = 0
        for field in fields:
            self.places[field.path] = field, slice(self.width, self.width + SHAPE + field.rank)
            self.width += SHAPE + field.rank
        self.starts = np.array([place.start for _, place in self.places.values()], np.int64)
        # For each field: checksum, segment, offset, stored size, shape.
        self.pack = struct.Struct("<" + "".join(f"II{2 + f.rank}q" for f in fields)).pack

    def __reduce__(self) -> tuple[Callable[[str], "Layout"], tuple[str]]:
        return parse_layout, (self.spec,)

    def has(self, paths: Iterable[FieldPath]) -> bool:
        """Whether each path is a field here, or the start of a nested one."""
        return all(any(own[: len(path)] == path for own in self.places) for path in paths)

    def unpack(self, packed: bytes, count: int) -> Ints:
        """Packed rows of this layout as one matrix, a row a sample."""
        if len(packed) != 8 * self.width * count:
            raise DamagedError(_MISFIT)
        return np.ndarray((count, self.width), "<i8", packed)

    def raw_bytes(self, matrix: Ints) -> int:
        """The size of all the values in these rows, before any compression."""
        if len(matrix) > 1:
            parts = (raw_sizes(matrix[:, at], field.itemsize) for field, at in self.places.values())
            return sum(int(part.sum()) for part in parts)
        [words] = matrix.tolist()
        return sum(f.itemsize * math.prod(words[at][SHAPE:]) for f, at in self.places.values())

    def repack(self, matrix: Ints) -> list[bytes]:
        packed, size = matrix.tobytes(), 8 * self.width
        return [packed[at * size : (at + 1) * size] for at in range(len(matrix))]


@functools.lru_cache(maxsize=4096)
def layout_of(fields: tuple[tuple[FieldPath, str, int, int], ...]) -> Layout:
    return Layout(tuple(sorted(Field(*field) for field in fields)))


@functools.lru_cache(maxsize=4096)
def parse_layout(spec: str) -> Layout:
    try:
        fields = tuple((tuple(path), *rest) for path, *rest in json.loads(spec))
        for path, dtype, itemsize, rank in fields:
            texts = path and all(type(text) is str for text in (*path, dtype))
            if not (texts and itemsize in (1, 2, 4, 8, 16) and rank in range(65)):
                raise ValueError
        return layout_of(fields)
    except (ValueError, TypeError, RecursionError, struct.error):
        raise DamagedError("the catalog is damaged: a layout cannot be read") from None


NO_FIELDS = layout_of(())


@functools.lru_cache(maxsize=4096)
def merger(
    old: Layout, new: Layout, dropped: frozenset[str] = frozenset()
) -> tuple[Layout, Callable[[bytes, bytes], bytes]]:
    """The layout after `new` replaces its fields in `old`, and how to build that row from both."""
    sources = {path: (0, *place) for path, place in old.places.items()}
    sources = {p: s for p, s in sources.items() if p[0] not in new.names and p[0] not in dropped}
    sources |= {path: (1, *place) for path, place in new.places.items()}
    merged = layout_of(tuple(field for _, field, _ in sources.values()))
    cuts: list[list[int]] = []
    for side, _, place in map(sources.__getitem__, merged.places):
        if cuts and cuts[-1][0] == side and cuts[-1][2] == 8 * place.start:
            cuts[-1][2] = 8 * place.stop
        else:
            cuts.append([side, 8 * place.start, 8 * place.stop])
    return merged, lambda *rows: b"".join([rows[side][start:stop] for side, start, stop in cuts])


class Column(NamedTuple):
    """The extents of one field, for those rows of a batch in which it has one dtype and rank."""

    field: Field
    rows: Ints | None  # None: all of them, in order.
    extents: Ints


class Table:
    """The extents of a batch of samples, grouped by layout."""

    def __init__(self, layouts: Sequence[Layout], packed: bytes) -> None:
        """`packed` is the samples' packed rows, back to back."""
        self.size = len(layouts)
        self.groups: list[tuple[Layout, Ints | None, Ints]] = []
        if not layouts or layouts.count(layouts[0]) == self.size:
            self.groups += [
                (layout, None, layout.unpack(packed, self.size)) for layout in layouts[:1]
            ]
            return
        numbers = {layout: number for number, layout in enumerate(dict.fromkeys(layouts))}
        kinds = np.fromiter(map(numbers.__getitem__, layouts), np.int64, self.size)
        widths = np.array([layout.width for layout in numbers])[kinds]
        ends, order = widths.cumsum(), kinds.argsort(kind="stable")
        if 8 * ends[-1] != len(packed):
            raise DamagedError(_MISFIT)
        words, starts = np.frombuffer(packed, "<i8"), ends - widths
        for layout, rows in zip(
            numbers, np.split(order, np.bincount(kinds).cumsum()[:-1]), strict=True
        ):
            self.groups.append((layout, rows, words[starts[rows, None] + np.arange(layout.width)]))

    def common_paths(self) -> list[FieldPath]:
        """The fields that every sample has, sorted."""
        first, *others = (layout.places for layout, _, _ in self.groups)
        return (
            [path for path in first if all(path in other for other in others)]
            if others
            else [*first]
        )

    def all_paths(self) -> list[FieldPath]:
        return sorted({path for layout, _, _ in self.groups for path in layout.places})

    def columns(self, path: FieldPath) -> list[Column]:
        """One column for each dtype and rank that the field has here."""
        found: dict[Field, list[tuple[Ints, Ints]]] = {}
        for layout, rows, matrix in self.groups:
            if path in layout.places:
                field, place = layout.places[path]
                if rows is None:
                    return [Column(field, None, matrix[:, place])]
                found.setdefault(field, []).append((rows, matrix[:, place]))
        columns = []
        for field, parts in found.items():
            rows, extents = map(np.concatenate, zip(*parts, strict=True))
            order = rows.argsort(kind="stable")
            whole = len(rows) == self.size
            columns.append(Column(field, None if whole else rows[order], extents[order]))
        return columns


def selected(paths: Iterable[FieldPath], asked: Sequence[FieldPath]) -> list[FieldPath]:
    """Those of `paths` that were asked for, by their own name or one that they are nested under."""
    wanted = set(asked)
    return [p for p in paths if p in wanted or any(p[:n] in wanted for n in range(1, len(p)))]
