"""Appending a put's values to a segment, outside every lock that processes share."""

import functools
from collections.abc import Sequence
from itertools import chain
from typing import TYPE_CHECKING

from tqlite import crashpoints
from tqlite.catalog import reads
from tqlite.disk import calls, checksums, forms, threads
from tqlite.disk.appender import Lease
from tqlite.engine.put import BLOCK_BYTES, MAX_FIELDS, Block, Put
from tqlite.errors import (
    InvalidInputError,
)
from tqlite.values import extents, tags as tag_codec
from tqlite.values.batch import Batch, Partition
from tqlite.values.extents import Words
from tqlite.values.schema import NO_FIELDS, Field, Schema, Seen, observe, schema_of

if TYPE_CHECKING:
    from tqlite.engine.engine import Engine

_THREADED = 1 << 20
_JOINED = 128 << 10  # Up to here, copying all blocks into one costs less than summing each.

_Written = tuple[Field, Sequence[int], Words]  # A block's field, its rows, and their extents.
_setting = functools.lru_cache(maxsize=16)(reads.parse_json)


def stage(engine: "Engine", put: Put, lease: Lease, durable: bool) -> tuple[Batch, Seen]:
    """Append a put's values. Returns its rows, and what it has seen of their shapes."""
    count = len(put.keys)
    texts = [tag_codec.EMPTY] * count if put.tags is None else tag_codec.encode(put.tags)
    written: list[_Written] = []
    seen: Seen = {}
    waiting: list[Block] = []
    held, limit = 0, min(BLOCK_BYTES, engine.segment_limit)
    for block in put.blocks:
        observe(seen, block.field, block.dims, block.ragged)
        waiting.append(block)
        held += sum(map(len, block.data))
        if held >= limit:
            written += _append(engine, waiting, held, lease, durable)
            waiting, held = [], 0
    if waiting:
        written += _append(engine, waiting, held, lease, durable)
    crashpoints.reached("put:written")
    schemas, rows = _packed(written, count)
    tags = put.tags or [{} for _ in range(count)]
    return Batch(
        Partition(0, put.partition), count, (), put.keys, texts, schemas, rows, tags=tags
    ), seen


def _append(
    engine: "Engine", blocks: list[Block], size: int, lease: Lease, durable: bool
) -> list[_Written]:
    calls.check()
    overlapped = threads.start(_checksums, blocks, size) if size >= _THREADED else None
    try:
        setting = _setting(engine.state.compression)
        stored = [_as_stored(block, setting) for block in blocks]
        sizes = [sum(block.sizes) for block in stored]
        buffers = [buffer for block in stored for buffer in block.data]
        segment, offset = engine.appender.append(buffers, sum(sizes), lease, durable=durable)
    finally:
        by_block = overlapped.result() if overlapped else None
    written = []
    for block, block_size, sums in zip(
        stored, sizes, by_block or _checksums(blocks, size), strict=True
    ):
        words = extents.words_of(sums, segment, offset, block.sizes, block.dims)
        written.append((block.field, block.rows, words))
        offset += block_size
    return written


def _checksums(blocks: list[Block], size: int) -> list[list[int]]:
    if size > _JOINED:
        return [checksums.of_values(block.data, block.sizes) for block in blocks]
    buffers = [buffer for block in blocks for buffer in block.data]
    together = checksums.of_values(buffers, [each for block in blocks for each in block.sizes])
    return extents.split_bytes(together, [len(block.sizes) for block in blocks])


def _as_stored(block: Block, setting: bool | list[str]) -> Block:
    """`setting` is whether to compress all fields, or the names of those to compress."""
    is_tensor = not block.field.is_object
    if setting and (setting is True or block.field.path[0] in setting):
        data, sizes = forms.compressed(block.values(), with_page_sums=is_tensor)
    elif is_tensor and max(block.sizes) > checksums.LARGE:
        data, sizes = forms.paged(block.values())
    else:
        return block
    return block._replace(data=data, sizes=sizes)


def _packed(written: list[_Written], count: int) -> tuple[list[Schema], list[bytes]]:
    """Each row's schema and packed extents."""
    if not written:
        return [NO_FIELDS] * count, [b""] * count
    by_field: dict[Field, list[Words]] = {}
    for block_field, _, words in written:
        by_field.setdefault(block_field, []).append(words)
    if len(by_field) > MAX_FIELDS:
        raise InvalidInputError(
            f"a put has at most {MAX_FIELDS} fields, and this one has {len(by_field)}"
        )
    all_alike = sum(len(rows) for _, rows, _ in written) == count * len(by_field)
    if all_alike:
        schema = schema_of(tuple(by_field))
        columns = [column for each in schema.fields for column in _chained(by_field[each])]
        return [schema] * count, list(map(schema.packing.pack, *columns))
    samples: list[dict[Field, tuple[int, ...]]] = [{} for _ in range(count)]
    for block_field, rows, words in written:
        for row, extent in zip(rows, zip(*words, strict=True), strict=True):
            samples[row][block_field] = extent
    schemas = [schema_of(tuple(sample)) for sample in samples]
    return schemas, [
        schema.packing.pack(*chain.from_iterable(map(sample.__getitem__, schema.fields)))
        for schema, sample in zip(schemas, samples, strict=True)
    ]


def _chained(blocks: list[Words]) -> Words:
    if len(blocks) == 1:
        return blocks[0]
    return list(map(chain.from_iterable, zip(*blocks, strict=True)))
