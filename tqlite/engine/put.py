"""A put, and the blocks of bytes that its values become."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

from tqlite.catalog.changes import USUAL, Terms
from tqlite.disk import calls, checksums, memory
from tqlite.errors import InvalidInputError, brief
from tqlite.values import dtypes, extents, names, tags as tag_codec
from tqlite.values.dtypes import RawTensor
from tqlite.values.extents import Bytes
from tqlite.values.names import FieldPath, shown
from tqlite.values.objects import Encoder
from tqlite.values.schema import Field
from tqlite.values.tags import Tag

MAX_FIELDS = 4096
BLOCK_BYTES = 16 << 20  # What must be converted or compressed is, this much at a time.
_LARGE_OBJECT = 1 << 20
_MOST_JOINED = 256 << 10  # Bytes. A larger put is written by itself.
ABSENT = object()  # In place of a value, for a row that lacks the field.


class Block(NamedTuple):
    """Values of one field, dtype and number of dimensions, for some rows of a put, ascending."""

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

    @classmethod
    def of_objects(
        cls, path: FieldPath, rows: Sequence[int], sizes: list[int], data: list[Bytes]
    ) -> "Block":
        return cls(Field(path, dtypes.OBJECT, 1, 1), rows, [sizes], sizes, data)

    @classmethod
    def joined(cls, blocks: Sequence["Block"]) -> "Block":
        """Of one field, from puts in which every row has it."""
        sizes = [size for block in blocks for size in block.sizes]
        data = [value for block in blocks for value in block.values()]
        by_dimension = zip(*(block.dims for block in blocks), strict=True)
        dims = [list(chain.from_iterable(lengths)) for lengths in by_dimension]
        return cls(blocks[0].field, range(len(sizes)), dims, sizes, data, blocks[0].ragged)

    def values(self) -> Sequence[Bytes]:
        if len(self.data) == len(self.sizes):
            return self.data
        return extents.split_bytes(memoryview(self.data[0]), self.sizes)

    def some(self, positions: Sequence[int]) -> "Block":
        columns = self.rows, self.sizes, self.values(), *self.dims
        rows, sizes, data, *dims = ([column[at] for at in positions] for column in columns)
        return Block(self.field, rows, dims, sizes, data, self.ragged)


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

    def kind_if_small(self) -> Hashable:
        """For a put that is `begun`. Those of one kind can be `joined`."""
        if not isinstance(self.blocks, list) or self.terms != USUAL:
            return None
        sizes = [size for block in self.blocks for size in block.sizes]
        if len(sizes) < len(self.keys) * len(self.blocks):  # Its rows differ in their fields.
            return None
        may_repeat = max(sizes, default=0) > checksums.LARGE  # That would change its terms.
        if may_repeat or sum(sizes) > _MOST_JOINED:
            return None
        fields = tuple((block.field, block.ragged) for block in self.blocks)
        return self.partition, self.tags is None, fields

    @classmethod
    def joined(cls, puts: Sequence["Put"]) -> "Put":
        """Only for writing their values, since a key may be in several."""
        keys = [key for put in puts for key in put.keys]
        tags = [tag for put in puts for tag in put.tags or ()]
        by_field = zip(*(put.blocks for put in puts), strict=True)
        return cls(puts[0].partition, keys, tags or None, list(map(Block.joined, by_field)))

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


class _Joiner:
    """Rollouts of one prompt come in a row, and comparing their objects costs less than joining."""

    def __init__(self) -> None:
        self._parts: list[Bytes] = []
        self._joined: Bytes = b""

    def joined(self, parts: list[Bytes]) -> Bytes:
        size = sum(map(len, parts))
        if size < _LARGE_OBJECT:
            return b"".join(parts)
        if len(parts) != len(self._parts) or not all(map(memory.are_equal, parts, self._parts)):
            self._parts = parts
            self._joined = memory.joined([memoryview(part) for part in parts], size)
        return self._joined


def value_blocks(
    path: FieldPath, values: Iterable[Any], encoder: Encoder, ragged: int | None = None
) -> Iterator[Block]:
    """Blocks from one value for each row: a `RawTensor`, any object, or `ABSENT`."""
    waiting: dict[tuple[str, int, int], list[tuple[int, tuple[int, ...], Bytes]]] = {}
    held, joiner = 0, _Joiner()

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
                parts = encoder.parts(value)
            except InvalidInputError as error:
                raise type(error)(f"field {shown(path)!r}, row {row}: {error}") from None
            data = parts[0] if len(parts) == 1 else joiner.joined(parts)
            kind, shape = (dtypes.OBJECT, 1, 1), (len(data),)
        else:
            kind, shape, data = (raw.dtype, raw.itemsize, len(raw.shape)), raw.shape, raw.data  # type: ignore[assignment]
        waiting.setdefault(kind, []).append((row, shape, data))
        held += len(data)
        if held >= BLOCK_BYTES:
            yield from blocks()
            held = 0
    yield from blocks()
