"""The first half of a put, outside every lock that processes share: values go to a segment."""

import functools
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, repeat
from typing import Any

from tqlite import crashpoints
from tqlite.catalog import queries
from tqlite.catalog.changes import Staged
from tqlite.disk import compression, threads
from tqlite.disk.appender import Lease
from tqlite.disk.files import Bytes
from tqlite.disk.segments import split
from tqlite.engine.core import Core
from tqlite.errors import InvalidInputError, brief
from tqlite.values import names, shapes, tags
from tqlite.values.blocks import BLOCK_BYTES, Block
from tqlite.values.layouts import NO_FIELDS, Layout, layout_of
from tqlite.values.tags import Encode

MAX_FIELDS = 4096

_THREADED = 1 << 20

# A block's field and rows, and for each word of an extent, its value in those rows.
_Placed = tuple[tuple[names.FieldPath, str, int, int], Sequence[int], list[Iterable[int]]]


@dataclass
class Put:
    """Checked keys and tags, and values that are converted as they are written."""

    partition: str
    keys: list[str]
    tags: list[tags.Tag]
    tag_texts: list[str]
    blocks: Iterable[Block] = ()
    ids: Sequence[int] | None = None  # See `Staged`.
    cleared: bool = False
    tags_read: Sequence[str | None] | None = None
    replacing_refused: str | None = None

    @classmethod
    def checked(
        cls,
        keys: Any,
        partition: Any,
        given_tags: Any = None,
        any_object: Encode | None = None,
    ) -> "Put":
        partition = names.check_name(partition, "partition")
        keys = names.check_keys(keys)
        names.check_distinct(keys, "key")
        if given_tags is None:
            return cls(partition, keys, [{} for _ in keys], [tags.EMPTY] * len(keys))
        if not isinstance(given_tags, Sequence) or isinstance(given_tags, str):
            raise InvalidInputError(
                f"tags must be a list with one dict a key, not {brief(given_tags)}"
            )
        if len(given_tags) != len(keys):
            raise InvalidInputError(
                f"the length of keys ({len(keys)}) does not match the length of tags "
                f"({len(given_tags)})"
            )
        normal = tags.normalise(given_tags, any_object)
        return cls(partition, keys, normal, tags.encode(normal))


_setting = functools.lru_cache(maxsize=16)(queries.parse_json)


def stage(core: Core, put: Put, lease: Lease, *, durable: bool) -> Staged:
    core.attach()
    compressed = _setting(core.state.compression)
    placed: list[_Placed] = []
    seen: shapes.Seen = {}
    waiting: list[Block] = []
    held, limit = 0, min(BLOCK_BYTES, core.appender.limit)
    for block in put.blocks:
        shapes.observe(seen, block)
        waiting.append(block)
        held += sum(map(len, block.data))
        if held >= limit:
            placed += _append(core, waiting, held, compressed, lease, durable)
            waiting, held = [], 0
    if waiting:
        placed += _append(core, waiting, held, compressed, lease, durable)
    crashpoints.reached("put:written")
    layouts, extents = _pack(placed, len(put.keys))
    return Staged(
        put.partition,
        put.keys,
        put.tags,
        put.tag_texts,
        layouts,
        extents,
        seen,
        put.ids,
        put.cleared,
        put.tags_read,
        put.replacing_refused,
    )


def _values(block: Block) -> Sequence[Bytes]:
    return block.data if len(block.data) == len(block.sizes) else split(block.data[0], block.sizes)


def _checksums(blocks: list[Block]) -> list[list[int]]:
    return [list(map(zlib.crc32, _values(block))) for block in blocks]


def _checksums_letting_go(blocks: list[Block]) -> list[list[int]]:
    """A pool's thread keeps its arguments for a while, and a block may map a buffer's file."""
    try:
        return _checksums(blocks)
    finally:
        blocks.clear()


def _append(
    core: Core, blocks: list[Block], size: int, compressed: Any, lease: Lease, durable: bool
) -> list[_Placed]:
    overlapped = threads.start(_checksums_letting_go, list(blocks)) if size >= _THREADED else None
    stored = blocks
    if compressed:
        stored = [
            _compressed(b) if compressed is True or b.field[0][0] in compressed else b
            for b in blocks
        ]
        size = sum(sum(block.sizes) for block in stored)
    buffers = [buffer for block in stored for buffer in block.data]
    try:
        segment, offset = core.appender.append(buffers, size, lease, durable=durable)
    finally:
        all_checksums = overlapped.result() if overlapped else None
    placed: list[_Placed] = []
    for block, checksums in zip(stored, all_checksums or _checksums(blocks), strict=True):
        offsets = list(accumulate(block.sizes, initial=offset))
        offset = offsets.pop()
        words = [checksums, repeat(segment, len(offsets)), offsets, block.sizes, *block.dims]
        placed.append((block.field, block.rows, words))
    return placed


def _compressed(block: Block) -> Block:
    data = compression.deflate(_values(block))
    return block._replace(data=data, sizes=list(map(len, data)))


def _pack(placed: list[_Placed], count: int) -> tuple[list[Layout], list[bytes]]:
    """Each row's layout and packed extents."""
    if not placed:
        return [NO_FIELDS] * count, [b""] * count
    parts: dict[Any, list[_Placed]] = {}
    for entry in placed:
        parts.setdefault(entry[0], []).append(entry)
    if len(parts) > MAX_FIELDS:
        raise InvalidInputError(
            f"a put has at most {MAX_FIELDS} fields, and this one has {len(parts)}"
        )
    if sum(len(entry[1]) for entry in placed) == count * len(parts):  # All rows are alike.
        layout = layout_of(tuple(parts))
        words = [word for field in layout.fields for word in _joined(parts[field])]
        return [layout] * count, list(map(layout.pack, *words))
    cells: list[dict[Any, tuple[int, ...]]] = [{} for _ in range(count)]
    for field, rows, block_words in placed:
        for row, extent in zip(rows, zip(*block_words, strict=True), strict=True):
            cells[row][field] = extent
    layouts = [layout_of(tuple(row)) for row in cells]
    return layouts, [
        layout.pack(*chain.from_iterable(map(row.__getitem__, layout.fields)))
        for layout, row in zip(layouts, cells, strict=True)
    ]


def _joined(entries: list[_Placed]) -> list[Iterable[int]]:
    if len(entries) == 1:
        return entries[0][2]
    return [
        chain.from_iterable(word) for word in zip(*(entry[2] for entry in entries), strict=True)
    ]
