"""A put, from its blocks of bytes to its commit.

First its values are appended to a segment, outside every lock that processes share. Then the
segment is synced, and then its rows are committed. Puts that are ready at the same time share both
syncs: whichever thread comes first commits them all.
"""

import collections
import functools
import pickle
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

from tqlite import crashpoints
from tqlite.catalog import reads
from tqlite.catalog.changes import USUAL, Changes, Terms
from tqlite.disk import calls, checksums, forms, threads
from tqlite.disk.appender import Lease
from tqlite.errors import (
    AlreadyExistsError,
    DamagedError,
    InvalidInputError,
    KeyNotFoundError,
    brief,
)
from tqlite.values import dtypes, extents, names, tags as tag_codec
from tqlite.values.batch import Batch, Partition
from tqlite.values.dtypes import RawTensor
from tqlite.values.extents import Bytes, Words
from tqlite.values.names import FieldPath, shown
from tqlite.values.objects import Encoder
from tqlite.values.schema import NO_FIELDS, Field, Schema, Seen, add_seen, observe, schema_of
from tqlite.values.tags import Tag

if TYPE_CHECKING:
    from tqlite.engine.engine import Engine

MAX_FIELDS = 4096
BLOCK_BYTES = 16 << 20  # What must be converted or compressed is, this much at a time.
ABSENT = object()  # In place of a value, for a row that lacks the field.

Committed = Callable[[Batch], object]  # Sees the samples as a put leaves them, in its transaction.

_THREADED = 1 << 20
_JOINED = 128 << 10  # Up to here, copying all blocks into one costs less than summing each.


class Block(NamedTuple):
    """Values of one field, dtype and number of dimensions, for some rows of a put."""

    field: Field
    rows: Sequence[int]
    dims: Sequence[Sequence[int]]  # For each dimension, its length in each row.
    sizes: Sequence[int]
    data: list[Bytes]  # One buffer for each value, or one for all.
    ragged: int | None = None  # The dimension that the caller made ragged.

    @classmethod
    def of_equal_rows(cls, field: Field, rows: range, shape: Sequence[int], data: Bytes) -> "Block":
        count = len(rows)
        dims = [[length] * count for length in shape]
        return cls(field, rows, dims, [len(data) // count] * count, [data])

    def values(self) -> Sequence[Bytes]:
        if len(self.data) == len(self.sizes):
            return self.data
        return extents.split_bytes(memoryview(self.data[0]), self.sizes)


class Put(NamedTuple):
    """Checked and distinct keys, normalised tags, and values that are converted as they go."""

    partition: str
    keys: list[str]
    tags: list[Tag] | None = None
    blocks: Iterable[Block] = ()
    terms: Terms = USUAL
    call: calls.Call | None = None  # If it can be cancelled apart from the call that commits it.

    def begun(self) -> "Put":
        """With its first blocks made. This thread makes any others while it waits for the put."""
        blocks, first, size = iter(self.blocks), [], 0
        for block in blocks:
            first.append(block)
            size += sum(map(len, block.data))
            if size >= BLOCK_BYTES:
                return self._replace(blocks=_one_by_one(first, blocks))
        return self._replace(blocks=first)

    @classmethod
    def checked(
        cls,
        keys: Any,
        partition: Any,
        tags: Any = None,
        any_object: tag_codec.Encode | None = None,
        blocks: Iterable[Block] = (),
        terms: Terms = USUAL,
    ) -> "Put":
        """From what users give. `any_object` is for `tags.normalise`."""
        partition, keys = names.check_name(partition, "partition"), names.check_keys(keys)
        names.check_distinct(keys, "key")
        if tags is None:
            return cls(partition, keys, None, blocks, terms)
        if not isinstance(tags, Sequence) or isinstance(tags, str):
            raise InvalidInputError(f"tags must be a list with one dict a key, not {brief(tags)}")
        if len(tags) != len(keys):
            raise InvalidInputError(
                f"the length of keys ({len(keys)}) does not match the length of tags ({len(tags)})"
            )
        return cls(partition, keys, tag_codec.normalise(tags, any_object), blocks, terms)


def _one_by_one(made: list[Block], rest: Iterator[Block]) -> Iterator[Block]:
    while made:
        yield made.pop(0)
    yield from calls.made_by_caller(rest)


def value_blocks(
    path: FieldPath, values: Iterable[Any], encoder: Encoder, ragged: int | None = None
) -> Iterator[Block]:
    """Blocks from one value for each row: a `RawTensor`, any object, or `ABSENT`."""
    waiting: dict[tuple[str, int, int], list[tuple[int, tuple[int, ...], Bytes]]] = {}
    held = 0

    def blocks() -> Iterator[Block]:
        for kind, members in waiting.items():
            rows, row_shapes, data = zip(*members, strict=True)
            dims = list(zip(*row_shapes, strict=True))
            yield Block(Field(path, *kind), rows, dims, list(map(len, data)), list(data), ragged)
        waiting.clear()

    for row, value in enumerate(values):
        if value is ABSENT:
            continue
        raw = value if type(value) is RawTensor else dtypes.raw_number(value)
        if raw is None:
            try:
                data = encoder.encode(value)
            except InvalidInputError as error:
                raise type(error)(f"field {shown(path)!r}, row {row}: {error}") from None
            kind, shape = (dtypes.OBJECT, 1, 1), (len(data),)
        else:
            kind, shape, data = (raw.dtype, raw.itemsize, len(raw.shape)), raw.shape, raw.data  # type: ignore[assignment]
        waiting.setdefault(kind, []).append((row, shape, data))
        held += len(data)
        if held >= BLOCK_BYTES:
            yield from blocks()
            held = 0
    yield from blocks()


# Writing the values.

_Written = tuple[Field, Sequence[int], Words]  # A block's field, its rows, and their extents.
_setting = functools.lru_cache(maxsize=16)(reads.parse_json)


def _stage(engine: "Engine", put: Put, lease: Lease, durable: bool) -> tuple[Batch, Seen]:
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


# Committing the rows.


def sync(lease: Lease) -> None:
    for segment, end in lease.items():
        segment.sync(end)
    crashpoints.reached("put:synced")


def record(changes: Changes, lease: Lease, *, synced: bool) -> None:
    for segment, end in lease.items():
        changes.ledger.appended(segment.number, end, synced=synced)


@dataclass(eq=False)
class _Pending:
    durable: bool
    terms: Terms
    call: calls.Call
    lease: Lease = field(default_factory=dict)
    batch: Batch = field(init=False)
    seen: Seen | None = None  # None until its values are written.
    outcome: Batch | BaseException | None = None


class Committer:
    """Its methods are parts of a call, so nothing interrupts them."""

    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self._queue: collections.deque[_Pending] = collections.deque()
        self._leader = threading.Lock()

    def put(self, puts: Sequence[Put], *, durable: bool) -> list[Batch | BaseException]:
        engine, call = self._engine, calls.current()
        assert call is not None
        durable = durable or engine.host.shared
        callers = [_Pending(durable, put.terms, put.call or call) for put in puts]
        try:
            for put, pending in zip(puts, callers, strict=True):
                try:
                    pending.batch, pending.seen = _stage(engine, put, pending.lease, durable)
                except Exception as error:  # Handed to the caller that it belongs to.
                    pending.outcome = error
            self._queue.extend(pending for pending in callers if pending.outcome is None)
            with self._leader:
                if any(pending.outcome is None for pending in callers):
                    group = [self._queue.popleft() for _ in range(len(self._queue))]
                    # It acts for others too, so it goes on if its own caller leaves.
                    calls.Call().run(functools.partial(self._lead, group))
            return [pending.outcome for pending in callers]  # type: ignore[misc]
        finally:
            for pending in callers:
                pending.outcome = None  # An error would be a cycle.
                engine.appender.release(pending.lease, used=pending.seen is not None)

    def _lead(self, group: list[_Pending]) -> None:
        try:
            self._commit(group)
        except BaseException as error:
            for pending in group:
                if pending.outcome is None:
                    pending.outcome = error

    def _commit(self, group: list[_Pending]) -> None:
        durable = any(pending.durable for pending in group)
        if durable:
            for pending in group:
                sync(pending.lease)
        wanted: list[_Pending] = []

        def change(changes: Changes) -> list[Batch]:
            for pending in group:
                record(changes, pending.lease, synced=durable)
                if pending.call.decide_to_commit():
                    wanted.append(pending)
                else:
                    pending.outcome = calls.Cancelled()
            return [batch for run in _combinable(wanted) for batch in _put_as_one(changes, run)]

        try:
            outcomes = self._engine.commit(change, durable=durable)
        except (KeyNotFoundError, InvalidInputError, AlreadyExistsError, DamagedError):
            if len(group) == 1:
                raise
            for pending in group:  # One of them is at fault, and the others go through.
                self._lead([pending])
            return
        except OSError:
            for segment in chain.from_iterable(pending.lease for pending in group):
                segment.retired = True
            raise
        for pending, outcome in zip(wanted, outcomes, strict=True):
            pending.outcome = outcome

    def put_stream(self, puts: Iterable[Put], *, durable: bool, each: Committed) -> int:
        """The rows wait in an unnamed file, which only this process has, until all are written."""
        engine, lease = self._engine, Lease()
        durable = durable or engine.host.shared
        sizes, all_written = [], False
        try:
            with tempfile.SpooledTemporaryFile(8 << 20, dir=engine.path) as spool:
                for put in calls.made_by_caller(map(Put.begun, puts)):
                    batch, seen = _stage(engine, put, lease, durable)
                    pickle.dump((batch.undecoded(), seen, put.terms), spool)
                    sizes.append(len(batch))
                all_written = True
                if durable:
                    sync(lease)

                def change(changes: Changes) -> None:
                    record(changes, lease, synced=durable)
                    spool.seek(0)
                    for _ in sizes:
                        calls.check()
                        each(changes.put(*pickle.load(spool)))
                    calls.commit_point()

                engine.commit(change, durable=durable)
            return sum(sizes)
        finally:
            engine.appender.release(lease, used=all_written)


def _combinable(group: list[_Pending]) -> Iterator[list[_Pending]]:
    """Runs of usual puts on different keys of one partition, which can share their statements."""
    run: list[_Pending] = []
    keys: set[str] = set()
    for pending in group:
        if run:
            last = run[-1]
            keys.update(last.batch.keys)
            usual = last.terms == pending.terms == USUAL
            neighbours = last.batch.partition.name == pending.batch.partition.name
            if not (usual and neighbours and keys.isdisjoint(pending.batch.keys)):
                yield run
                run, keys = [], set()
        run.append(pending)
    if run:
        yield run


def _put_as_one(changes: Changes, run: list[_Pending]) -> list[Batch]:
    if len(run) == 1:
        return [changes.put(run[0].batch, run[0].seen or {}, run[0].terms)]
    seen: Seen = {}
    for pending in run:
        add_seen(seen, pending.seen or {})
    batches = [pending.batch for pending in run]
    return changes.put(Batch.concatenated(batches), seen).split(list(map(len, batches)))
