"""Blocks: a field's values as bytes, ready to be appended."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tqlite.disk.files import Bytes
from tqlite.errors import InvalidInputError
from tqlite.values import numbers
from tqlite.values.layouts import OBJECT
from tqlite.values.names import FieldPath, shown
from tqlite.values.objects import Encoder, RawTensor

BLOCK_BYTES = 16 << 20  # What must be converted or compressed is, this much at a time.


class Block(NamedTuple):
    """Values of one field, dtype and rank, for some rows of a put."""

    field: tuple[FieldPath, str, int, int]  # As in `Field`.
    rows: Sequence[int]
    dims: Sequence[Sequence[int]]  # For each dimension, its length in each row.
    sizes: Sequence[int]
    data: list[Bytes]  # One buffer a value, or one for all.
    ragged: int | None = None  # The dimension that the caller made ragged.


def equal_block(
    field: tuple[FieldPath, str, int, int], rows: range, shape: Sequence[int], data: Bytes
) -> Block:
    """Rows of one shape that lie back to back."""
    count = len(rows)
    return Block(
        field, rows, [[length] * count for length in shape], [len(data) // count] * count, [data]
    )


def value_blocks(
    path: FieldPath, values: Any, encoder: Encoder, ragged: int | None = None
) -> Iterator[Block]:
    """Blocks from one value a row: a `RawTensor`, or any object. `ABSENT` rows lack the field."""
    groups: dict[tuple[FieldPath, str, int, int], list[tuple[int, tuple[int, ...], Bytes]]] = {}
    held = 0
    for row, value in enumerate(values):
        value = numbers.raw(value) or value
        if type(value) is RawTensor:
            field = (path, value.dtype, value.itemsize, len(value.shape))
            shape, data = value.shape, value.data
        elif value is ABSENT:
            continue
        else:
            try:
                data = encoder.encode(value)
            except InvalidInputError as error:
                raise type(error)(f"field {shown(path)!r}, row {row}: {error}") from None
            field, shape = (path, OBJECT, 1, 1), (len(data),)
        groups.setdefault(field, []).append((row, shape, data))
        held += len(data)
        if held >= BLOCK_BYTES:
            yield from _blocks(groups, ragged)
            groups, held = {}, 0
    yield from _blocks(groups, ragged)


def _blocks(groups: dict[Any, list[Any]], ragged: int | None) -> Iterator[Block]:
    for field, members in groups.items():
        rows, shapes, data = zip(*members, strict=True)
        dims = list(zip(*shapes, strict=True))
        yield Block(field, rows, dims, list(map(len, data)), list(data), ragged)


ABSENT = object()
