"""Appending a put's values to a segment, outside every lock that processes share."""

import functools
from collections.abc import Sequence
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tqlite import crashpoints
from tqlite.catalog import reads
from tqlite.catalog.changes import Terms
from tqlite.disk import calls, checksums, forms, threads
from tqlite.disk.appender import Lease
from tqlite.engine.put import BLOCK_BYTES, MAX_FIELDS, Block, Put
from tqlite.engine.repeats import LARGE, Finder, Value
from tqlite.errors import InvalidInputError
from tqlite.values import extents, tags as tag_codec
from tqlite.values.batch import Batch, Partition
from tqlite.values.extents import Extents, Ints
from tqlite.values.schema import NO_FIELDS, Field, Schema, Seen, observe, schema_of
from tqlite.values.sums import Sums

if TYPE_CHECKING:
    from tqlite.engine.engine import Engine

_THREADED = 2 << 20  # For fewer bytes, a helper that takes their checksums only delays the sync.
# So many bytes of values are synced in a helper while their rows are written, and awaited just
# before the commit. For fewer the helper costs more, and more would hold up the other writers.
SYNCED_BESIDE = range(32 << 10, 16 << 20)
_JOINED = 128 << 10  # Up to here, copying all blocks into one costs less than summing each.

_setting = functools.lru_cache(maxsize=16)(reads.parse_json)


class Staged(NamedTuple):
    """A put's rows, what it has seen of their shapes, and how to commit them."""

    batch: Batch
    seen: Seen
    terms: Terms
    size: int  # Of the values that it has written.


def stage(engine: "Engine", put: Put, lease: Lease, durable: bool, *, begins_sync: bool) -> Staged:
    """With `begins_sync`, a helper starts to sync its values as soon as they are written."""
    count = len(put.keys)
    texts = [tag_codec.EMPTY] * count if put.tags is None else tag_codec.encode(put.tags)
    writer, seen = _Writer(engine, put, lease, durable), Seen()
    for block in put.blocks:
        observe(seen, block.field, block.dims, block.ragged)
        writer.add(block)
    writer.append(begins_sync=begins_sync)
    crashpoints.reached("put:written")
    terms, written = put.terms, writer.written
    if writer.repeats:
        terms = terms._replace(repeats=list({each.value.repeat for each in writer.repeats}))
        written += map(_Repeat.written, writer.repeats)
    schemas, rows = _packed(written, count)
    tags = put.tags or [{} for _ in range(count)]
    batch = Batch(Partition(0, put.partition), count, (), put.keys, texts, schemas, rows, tags=tags)
    return Staged(batch, seen, terms, writer.size)


class _Written(NamedTuple):
    field: Field
    rows: Sequence[int]
    extents: Extents


class _Repeat(NamedTuple):
    """A row of a block whose value is written already, or will be for another row."""

    field: Field
    row: int
    shape: list[int]
    value: Value

    def written(self) -> _Written:
        assert self.value.written
        segment, offset, size, checksum = self.value.written
        dims = [[length] for length in self.shape]
        placed = extents.placed([checksum], segment.number, offset, [size], dims)
        return _Written(self.field, [self.row], placed)


class _Waiting(NamedTuple):
    """A block to append, with what is known of its large values, by position."""

    block: Block
    large: dict[int, Value]
    page_sums: dict[int, Sums]


class _Writer:
    def __init__(self, engine: "Engine", put: Put, lease: Lease, durable: bool) -> None:
        self._engine, self._put, self._lease, self._durable = engine, put, lease, durable
        self._setting = _setting(engine.state.compression)
        self._finder: Finder | None = None
        self._waiting: list[_Waiting] = []
        self._held = self.size = 0
        self.written: list[_Written] = []
        self.repeats: list[_Repeat] = []

    def add(self, block: Block) -> None:
        size, waiting = sum(map(len, block.data)), _Waiting(block, {}, {})
        if size > LARGE and max(block.sizes) > LARGE:
            waiting = self._without_repeats(block)
            size = sum(waiting.block.sizes)
        if waiting.block.rows:
            self._waiting.append(waiting)
            self._held += size
        if self._held >= min(BLOCK_BYTES, self._engine.segment_limit):
            self.append()
        elif self._held >= _THREADED and len(waiting.block.rows) < len(block.rows):
            self.append(begins_sync=True)  # The disk can work while more repeats are compared.

    def _compresses(self, field: Field) -> bool:
        """The setting is whether to compress all fields, or the names of those to compress."""
        return bool(self._setting) and (self._setting is True or field.path[0] in self._setting)

    def _without_repeats(self, block: Block) -> _Waiting:
        put, values = self._put, block.values()
        finder = self._finder = self._finder or Finder(self._engine, put.partition, self._lease)
        form = block.field.is_object, self._compresses(block.field)
        fresh: list[int] = []
        waiting = _Waiting(block, {}, {})
        for at, (row, data) in enumerate(zip(block.rows, values, strict=True)):
            if len(data) > LARGE:
                value, is_repeat, page_sums = finder.find(data, put.keys[row], form)
                if is_repeat:
                    shape = [lengths[at] for lengths in block.dims]
                    self.repeats.append(_Repeat(block.field, row, shape, value))
                    continue
                waiting.large[len(fresh)] = value
                if page_sums is not None:
                    waiting.page_sums[len(fresh)] = page_sums
            fresh.append(at)
        if not self._waiting and not fresh:
            finder.let_go()
        return waiting if len(fresh) == len(values) else waiting._replace(block=block.some(fresh))

    def append(self, *, begins_sync: bool = False) -> None:
        """Write the blocks that wait."""
        waiting, size = self._waiting, self._held
        if not waiting:
            return
        calls.check()
        self._waiting, self._held, blocks = [], 0, [each.block for each in waiting]
        overlapped = threads.start(_checksums, blocks, size) if size >= _THREADED else None
        try:
            stored = list(map(self._as_stored, waiting))
            buffers = [buffer for block in stored for buffer in block.data]
            total, appender = sum(map(len, buffers)), self._engine.appender
            segment, offset = appender.append(buffers, total, self._lease, durable=self._durable)
            self.size += total
            if begins_sync and self._durable and total >= SYNCED_BESIDE.start:
                threads.start(segment.sync, offset + total)
        finally:
            by_block = overlapped.result() if overlapped else None
        by_block = by_block or _checksums(blocks, size)
        for block, sums, (_, large, _) in zip(stored, by_block, waiting, strict=True):
            placed = extents.placed(sums, segment.number, offset, block.sizes, block.dims)
            self.written.append(_Written(block.field, block.rows, placed))
            offset += sum(map(len, block.data))
            for at, value in large.items():
                value.written = segment, int(placed.offsets[at]), block.sizes[at], int(sums[at])
        if self._finder:
            self._finder.let_go()

    def _as_stored(self, waiting: _Waiting) -> Block:
        block, is_tensor = waiting.block, not waiting.block.field.is_object
        if self._compresses(block.field):
            data, sizes = forms.compressed(block.values(), with_page_sums=is_tensor)
        elif is_tensor and waiting.large:
            data, sizes = forms.paged(block.values(), known=waiting.page_sums)
        else:
            return block
        return block._replace(data=data, sizes=sizes)


def _checksums(blocks: list[Block], size: int) -> list[list[int] | Ints]:
    if size > _JOINED:
        return [checksums.of_values(block.data, block.sizes) for block in blocks]
    buffers = [buffer for block in blocks for buffer in block.data]
    together = checksums.of_values(buffers, [each for block in blocks for each in block.sizes])
    return extents.split_bytes(together, [len(block.sizes) for block in blocks])


def _packed(written: list[_Written], count: int) -> tuple[list[Schema], bytes | list[bytes]]:
    """Each row's schema and packed extents."""
    by_field: dict[Field, list[_Written]] = {}
    for each in written:
        by_field.setdefault(each.field, []).append(each)
    if len(by_field) > MAX_FIELDS:
        raise InvalidInputError(
            f"a put has at most {MAX_FIELDS} fields, and this one has {len(by_field)}"
        )
    if not by_field:
        return [NO_FIELDS] * count, b""
    if sum(len(each.rows) for each in written) == count * len(by_field):
        schema = schema_of(tuple(by_field))
        return [schema] * count, extents.packed([_in_order(by_field[f]) for f in schema.fields])
    samples: list[dict[Field, bytes]] = [{} for _ in range(count)]
    for field, rows, placed in written:
        for row, extent in zip(rows, placed.packed_rows(), strict=True):
            samples[row][field] = extent
    schemas = [schema_of(tuple(sample)) for sample in samples]
    return schemas, [
        b"".join(map(sample.__getitem__, schema.fields))
        for schema, sample in zip(schemas, samples, strict=True)
    ]


def _in_order(parts: list[_Written]) -> Extents:
    """Of a field that every row has. The rows of one block ascend."""
    if len(parts) == 1:
        return parts[0].extents
    rows = np.fromiter(chain.from_iterable(part.rows for part in parts), np.int64)
    return Extents.concatenated(part.extents for part in parts).take(rows.argsort(kind="stable"))
