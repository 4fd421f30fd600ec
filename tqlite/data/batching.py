"""From positions in a selection to the dicts that a dataset yields."""

from collections import Counter
from typing import Any

import numpy as np
import torch

from tqlite.data import collation
from tqlite.data.access import Access
from tqlite.data.selection import Selection
from tqlite.data.sources import Source, Stacked, Style, TensorSource, field_source, tag_source
from tqlite.data.views import Pick
from tqlite.disk.prefetch import Ranges
from tqlite.errors import InvalidInputError, brief
from tqlite.tensors import assemble
from tqlite.tensors.assemble import SharedOffsets
from tqlite.values import compact
from tqlite.values.extents import Ints
from tqlite.values.names import FieldPath, nest, shown

_FEW_SEGMENTS = 4


class _Keys(Source):
    def __init__(self, selection: Selection) -> None:
        self._keys = selection.keys

    def rows(self, positions: Ints) -> list[Any]:
        return self._keys.at(positions)


class _Lengths(Source):
    def __init__(self, measured: TensorSource) -> None:
        self._lengths = measured.lengths

    def rows(self, positions: Ints) -> list[Any]:
        return [torch.tensor(length, device="cpu") for length in self._lengths(positions).tolist()]

    def batch(self, positions: Ints, offsets: SharedOffsets) -> Any:
        return torch.from_numpy(self._lengths(positions))

    def stacked(self, positions: Ints) -> Stacked:
        return self._lengths(positions), "int64"


class Batcher:
    def __init__(
        self,
        selection: Selection,
        asked: list[Pick] | None,
        access: Access,
        style: Style,
        allow_pickle: bool,
    ) -> None:
        self.selection, self.access = selection, access
        self._recipe = asked, access, style, allow_pickle
        selection.check_complete(asked)
        access.hold()
        self._fields = [
            (pick.name, field_source(selection, pick, access, style, allow_pickle))
            for pick in selection.picks(asked)
        ]
        named = list(self._fields)
        for name, texts in selection.tags.items():
            named.append(((name,), tag_source(texts, allow_pickle)))
        if style.with_keys:
            named.append((("_key",), _Keys(selection)))
        if style.with_lengths:
            named += [(("_lengths", *path), _Lengths(source)) for path, source in self._measured()]
        self._names, self._sources = [name for name, _ in named], [source for _, source in named]
        _check_names(self._names)
        is_flat = all(len(name) == 1 for name in self._names)
        self._flat = [name[0] for name in self._names] if is_flat else None
        self._no_lengths = style.with_lengths and all(name[0] != "_lengths" for name in self._names)
        self.raw_bytes = selection.raw_bytes()

    def rows_in(self, size: int, most: int) -> int:
        """How many rows make about that many bytes."""
        return max(1, min(most, size * len(self.selection) // max(1, self.raw_bytes)))

    def first(self, count: int) -> "Batcher":
        if count >= len(self.selection):
            return self
        return Batcher(self.selection.first(count), *self._recipe)

    def _measured(self) -> list[tuple[FieldPath, TensorSource]]:
        """The fields whose rows have a length."""
        tensors = [(path, each) for path, each in self._fields if isinstance(each, TensorSource)]
        return [(path, source) for path, source in tensors if source.ndim]

    def _dict(self, values: Any) -> dict[str, Any]:
        if self._flat is not None and not self._no_lengths:
            return dict(zip(self._flat, values, strict=True))
        tree = nest(dict(zip(self._names, values, strict=True)))
        return {**tree, "_lengths": {}} if self._no_lengths else tree

    def batch(self, positions: Ints) -> dict[str, Any]:
        offsets: SharedOffsets = {}
        return self._dict([source.batch(positions, offsets) for source in self._sources])

    def collated(self, positions: Ints, size: int, may_be_ragged: bool) -> list[dict[str, Any]]:
        """Batches of `size`, as a `DataLoader` makes of these samples where it can."""
        batches = list(compact.runs(len(positions), size))
        offsets: list[SharedOffsets] = [{} for _ in batches]

        def column(source: Source) -> list[Any]:
            if may_be_ragged and source.ragged:
                return list(map(source.batch, map(positions.__getitem__, batches), offsets))
            if stacked := source.stacked(positions):
                array, dtype = stacked
                return [assemble.from_array(array[rows], dtype) for rows in batches]
            values = source.rows(positions)
            return [collation.collate(values[rows]) for rows in batches]

        with torch.inference_mode(False):  # As in `samples`.
            return list(map(self._dict, zip(*map(column, self._sources), strict=True)))

    def ranges(self, positions: Ints) -> Ranges:
        """What has to be read for those samples."""
        parts = (part for _, source in self._fields for part in source.ranges(positions))
        return Ranges.concatenated(parts)

    def check_segments(self, positions: Ints) -> None:
        """For reads that have no pass to begin with such a check."""
        if len(self.access.segments) <= _FEW_SEGMENTS:
            return self.access.check()
        stored = self.selection.fields.values()
        columns = [column for field in stored for column in field.columns(positions)]
        self.access.check({each for column in columns for each in column.extents.segments.tolist()})

    def samples(self, positions: Ints) -> list[dict[str, Any]]:
        with torch.inference_mode(False):  # They are read ahead, and may be used outside that mode.
            columns = [source.rows(positions) for source in self._sources]
        return list(map(self._dict, zip(*columns, strict=True)))

    def token_lengths(self, max_tokens: int) -> Ints:
        """Each sample's longest ragged field, or where none is ragged, its longest field."""
        measured = [source for _, source in self._measured()]
        deciding = [source for source in measured if source.ragged] or measured
        if not deciding:
            raise InvalidInputError(
                "max_tokens needs a tensor field with a length, and none is selected"
            )
        lengths = np.empty(len(self.selection), np.int64)
        for positions in compact.position_runs(len(lengths)):
            lengths[positions] = np.max([source.lengths(positions) for source in deciding], 0)
        if lengths.max() > max_tokens:
            raise InvalidInputError(
                f"key {brief(self.selection.key(int(lengths.argmax())))} has length "
                f"{lengths.max()}, which is over max_tokens={max_tokens}; raise it, or leave long "
                "samples out with where="
            )
        return lengths


def _check_names(names: list[FieldPath]) -> None:
    if not names:
        raise InvalidInputError(
            "the dataset would deliver nothing: select a field, a tag or with_keys"
        )
    parents = {name[:depth] for name in names for depth in range(1, len(name))}
    for name, count in Counter(names).items():
        if count > 1 or name in parents:
            raise InvalidInputError(
                f"{shown(name)!r} names two things among the fields and tags; rename the field, "
                "as in fields={'new_name': 'name'}"
            )
