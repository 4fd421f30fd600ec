"""Dense rows that are cut from the stream of an epoch's samples."""

import functools
import logging
from typing import Any, NamedTuple

import numpy as np
import torch

from tqlite.data.batching import Batcher, Names, groups_of, measured
from tqlite.data.order import Stream
from tqlite.data.parts import rows_in
from tqlite.data.shaped import Shaped
from tqlite.disk import memory
from tqlite.errors import InvalidInputError, brief, listed
from tqlite.tensors import assemble, convert
from tqlite.values import compact
from tqlite.values.compact import Array
from tqlite.values.extents import Ints, split_bytes
from tqlite.values.names import FieldPath, shown

log = logging.getLogger("tqlite")

_POSITIONS = ("position_ids",)


class Packer:
    """The fields that are packed side by side, which must be equally long in each sample."""

    def __init__(self, batcher: Batcher) -> None:
        style = batcher.style
        assert style.pack
        self.batcher, self.width = batcher, style.pack
        self.fields = _packable(batcher)
        self.lengths = _common_lengths(batcher, self.fields)
        self.fills = [
            assemble.fill_of(each.field, name, style.pad_value) for name, each in self.fields
        ]
        names = [*(name for name, _ in self.fields), _POSITIONS]
        if style.with_keys:
            names.append(("_key",))
        for group in groups_of(style):
            names += [(group, *name) for name, _ in self.fields]
        self.names = Names(names)

    @functools.cached_property
    def counting(self) -> Ints:
        return np.arange(self.width)


def _packable(batcher: Batcher) -> list[tuple[FieldPath, Shaped]]:
    fields = [
        (name, source)
        for name, source in measured(batcher.fields)
        if not source.dimension and source.shapes.excess.keys() <= {0}
    ]
    others = [
        shown(name) for name, _ in (*batcher.fields, *batcher.tags) if name not in dict(fields)
    ]
    if others and (not fields or batcher.tags or any(part.names_fields for part in batcher.parts)):
        raise InvalidInputError(
            f"{listed(others)} cannot be packed: that takes tensors, or lists of numbers, of one "
            "dtype that vary only in their first dimension"
        )
    if not fields:
        raise InvalidInputError("pack needs a field of tensors, and none is selected")
    if others:
        log.info("tqlite: packing leaves out %s, which are no sequences", listed(others))
    return fields


def _common_lengths(batcher: Batcher, fields: list[tuple[FieldPath, Shaped]]) -> Array:
    (name, first), *others = fields
    lengths = np.empty(len(batcher), compact.index_type(int(first.shapes.most[0])))
    for positions in compact.position_runs(len(lengths)):
        lengths[positions] = first.lengths(positions)
        for other_name, other in others:
            if len(odd := positions[other.lengths(positions) != lengths[positions]]):
                raise InvalidInputError(
                    f"fields {shown(name)!r} and {shown(other_name)!r} of key "
                    f"{brief(batcher.key(odd[0]))} differ in length, so they cannot be packed side "
                    "by side; choose among them with fields="
                )
    if not lengths.any():
        raise InvalidInputError(
            f"the dataset would be empty: field {shown(name)!r} has no elements"
        )
    return lengths


class _Pieces(NamedTuple):
    """The parts of samples that some rows are made of, in order."""

    positions: Ints
    starts: Ints
    lengths: Ints
    counts: Ints  # By row.
    filled: Ints  # By row, the elements that are not padding.

    def to_read(self) -> tuple[Ints, Ints, Ints]:
        """A sample that goes on in the next row is read once."""
        ends = self.starts + self.lengths
        goes_on = (self.positions[1:] == self.positions[:-1]) & (self.starts[1:] == ends[:-1])
        firsts = np.flatnonzero(np.concatenate([[True], ~goes_on]))
        return self.positions[firsts], self.starts[firsts], np.add.reduceat(self.lengths, firsts)


class PackedRows:
    """As a `Batcher`, for the rows of one epoch."""

    def __init__(self, packer: Packer, stream: Stream) -> None:
        self._packer, self._stream, self._style = packer, stream, packer.batcher.style

    def __len__(self) -> int:
        return len(self._stream.row_starts)

    def rows_in(self, size: int, most: int) -> int:
        element = sum(_step(source) for _, source in self._packer.fields) + 8
        return rows_in(size, most, 1, element * self._packer.width)

    def _pieces(self, rows: Ints) -> _Pieces:
        stream = self._stream
        row_starts, row_ends = stream.row_starts[rows], stream.row_ends[rows]
        firsts = stream.bounds.searchsorted(row_starts, "right") - 1
        counts = stream.bounds.searchsorted(row_ends, "left") - firsts
        places = compact.spans(firsts, counts)
        sample_starts = stream.bounds[places]
        starts = np.maximum(sample_starts, row_starts.repeat(counts))
        ends = np.minimum(stream.bounds[places + 1], row_ends.repeat(counts))
        positions = stream.samples[places].astype(np.int64)
        return _Pieces(
            positions, starts - sample_starts, ends - starts, counts, row_ends - row_starts
        )

    def positions(self, rows: Ints) -> Ints:
        return self._pieces(rows).to_read()[0]

    def _dense(self, elements: Array, filled: Ints, padding: Any) -> Array:
        width = self._packer.width
        if len(elements) == len(filled) * width:
            return elements.reshape(len(filled), width, *elements.shape[1:])
        rows = np.empty((len(filled), width, *elements.shape[1:]), elements.dtype)
        rows[...] = padding
        rows[assemble.mask(filled, width)] = elements
        return rows

    def _columns(self, rows: Ints) -> list[tuple[Any, str | None]]:
        """In the order of the packer's names, each an array with its dtype, or a list."""
        packer, pieces = self._packer, self._pieces(rows)
        positions, starts, lengths = pieces.to_read()
        columns: list[tuple[Any, str | None]] = []
        for (_, source), fill in zip(packer.fields, packer.fills, strict=True):
            data = source.pieces(positions, starts * _step(source), lengths * _step(source))
            elements = data.view(source.carrier).reshape(lengths.sum(), *source.shapes.most[1:])
            columns.append((self._dense(elements, pieces.filled, fill), source.field.dtype))
        counting, from_start = packer.counting, np.zeros(len(pieces.lengths), np.int64)
        counted = memory.cut_out(counting.view(np.uint8), from_start, 8 * pieces.lengths)
        # Padding counts from 0 too, as a piece of its own.
        padding = counting - pieces.filled[:, None] if pieces.filled.min() < packer.width else 0
        columns.append((self._dense(counted.view(np.int64), pieces.filled, padding), "int64"))
        if self._style.with_keys:
            keys = packer.batcher.keys.rows(pieces.positions)
            columns.append((split_bytes(keys, pieces.counts.tolist()), None))
        if self._style.with_lengths:
            columns += [(pieces.filled.copy(), "int64") for _ in packer.fields]
        if self._style.with_masks:
            columns += [(assemble.mask(pieces.filled, packer.width), "bool") for _ in packer.fields]
        return columns

    def _items(self, rows: Ints, cuts: list[Any]) -> list[dict[str, Any]]:
        """One for each slice or index of the rows."""

        def cut_up(column: Any, dtype: str | None) -> list[Any]:
            if dtype is None:
                return [column[cut] for cut in cuts]
            return [convert.from_array(column[cut, ...], dtype) for cut in cuts]

        with torch.inference_mode(False):  # They are read ahead, and may be used outside that mode.
            columns = [cut_up(*column) for column in self._columns(rows)]
        return list(map(self._packer.names.of, zip(*columns, strict=True)))

    def batches(self, rows: Ints, sizes: list[int]) -> list[dict[str, Any]]:
        ends = np.cumsum(sizes).tolist()
        return self._items(
            rows, [slice(end - size, end) for size, end in zip(sizes, ends, strict=True)]
        )

    def collated(self, rows: Ints, size: int, may_be_ragged: bool) -> list[dict[str, Any]]:
        return self._items(rows, list(compact.runs(len(rows), size)))

    def samples(self, rows: Ints) -> list[dict[str, Any]]:
        return self._items(rows, list(range(len(rows))))


def _step(source: Shaped) -> int:
    """The bytes of one element along the packed dimension."""
    return int(source.shapes.most[1:].prod()) * source.field.itemsize
