"""From positions among a dataset's samples to the dicts that it yields."""

import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tqlite.data import collation, unions
from tqlite.data.parts import Part, rows_in
from tqlite.data.selection import Snapshot
from tqlite.data.shaped import Clipped, Shaped, Source, Stacked, Style
from tqlite.errors import InvalidInputError, brief, listed
from tqlite.tensors import assemble, convert
from tqlite.tensors.assemble import SharedOffsets
from tqlite.values import compact
from tqlite.values.extents import Ints
from tqlite.values.names import FieldPath, nest, shown

Named = list[tuple[FieldPath, Source]]


class _Lengths(Source):
    def __init__(self, measured: Shaped) -> None:
        self._lengths = measured.lengths

    def rows(self, positions: Ints) -> list[Any]:
        return [torch.tensor(length, device="cpu") for length in self._lengths(positions).tolist()]

    def batch(self, positions: Ints, offsets: SharedOffsets) -> Any:
        return torch.from_numpy(self._lengths(positions))

    def stacked(self, positions: Ints) -> Stacked:
        return self._lengths(positions), "int64"


class _Masks(Source):
    def __init__(self, measured: Shaped, *, left: bool) -> None:
        self._lengths, self._left, self.ragged = measured.lengths, left, measured.ragged

    def rows(self, positions: Ints) -> list[Any]:
        return [torch.from_numpy(np.ones(n, bool)) for n in self._lengths(positions).tolist()]

    def batch(self, positions: Ints, offsets: SharedOffsets) -> Any:
        lengths = self._lengths(positions)
        return torch.from_numpy(assemble.mask(lengths, int(lengths.max()), left=self._left))


class Names:
    """Makes a dataset's dicts of their values. A `group` is there even if nothing is in it."""

    def __init__(self, names: list[FieldPath], groups: Sequence[str] = ()) -> None:
        if not names:
            raise InvalidInputError(
                "the dataset would deliver nothing: select a field, a tag or with_keys"
            )
        parents = {name[:depth] for name in names for depth in range(1, len(name))}
        for name, count in Counter(names).items():
            if count > 1 or name in parents:
                raise InvalidInputError(
                    f"{shown(name)!r} names two things among the fields and tags; rename the "
                    "field, as in fields={'new_name': 'name'}"
                )
        self._names = names
        self._empty = [group for group in groups if (group,) not in parents]
        self._flat = None if parents or self._empty else [name[0] for name in names]

    def of(self, values: Any) -> dict[str, Any]:
        if self._flat is not None:
            return dict(zip(self._flat, values, strict=True))
        tree = nest(dict(zip(self._names, values, strict=True)))
        return tree | {group: {} for group in self._empty}


def groups_of(style: Style) -> list[str]:
    wanted = {"_lengths": style.with_lengths, "_masks": style.with_masks}
    return [group for group, is_wanted in wanted.items() if is_wanted]


class Batcher:
    def __init__(self, parts: Sequence[Part], style: Style) -> None:
        self.parts, self.style = parts, style
        self.bounds = np.cumsum([0, *map(len, parts)])
        self.raw_bytes = sum(part.raw_bytes for part in parts)
        self.fields = _clipped(self._joined([part.fields for part in parts]), style.max_length)
        self.tags = self._joined([part.tags for part in parts])
        self.keys = unions.of([part.keys for part in parts], self.bounds, ("_key",), "auto")
        if not style.pack:
            self._deliver()

    def _joined(self, of_parts: list[Named]) -> Named:
        first, *others = [[name for name, _ in named] for named in of_parts]
        for names in others:
            if odd := set(names).symmetric_difference(first):
                raise InvalidInputError(
                    f"only some of the mix's sources deliver {listed(sorted(map(shown, odd)))}; "
                    "give each the same names, with fields= and tags="
                )
        by_name, layout = list(map(dict, of_parts)), self.style.layout
        return [
            (name, unions.of([each[name] for each in by_name], self.bounds, name, layout))
            for name in dict.fromkeys(first)
            for _ in range(first.count(name))  # A name that is there twice is refused later.
        ]

    def _deliver(self) -> None:
        style, named = self.style, [*self.fields, *self.tags]
        for name, source in self.fields:
            if isinstance(source, Shaped):
                source.choose_form(style, name)
        if style.with_keys:
            named.append((("_key",), self.keys))
        for path, source in measured(self.fields):
            if style.with_lengths:
                named.append((("_lengths", *path), _Lengths(source)))
            if style.with_masks:
                named.append((("_masks", *path), _Masks(source, left=style.pad_side == "left")))
        self._dict = Names([name for name, _ in named], groups_of(style)).of
        self._sources = [source for _, source in named]

    def __len__(self) -> int:
        return int(self.bounds[-1])

    @property
    def partitions(self) -> str:
        """For messages."""
        return listed(list(dict.fromkeys(part.selection.partition for part in self.parts)))

    def key(self, position: int) -> str:
        return self.keys.rows(np.array([position]))[0]  # type: ignore[no-any-return]

    @functools.cached_property
    def snapshot(self) -> Snapshot:
        """That of a mix holds those of its parts."""
        each = [part.selection.snapshot() for part in self.parts]
        digest = "+".join(f"{samples}:{digest}" for samples, digest in each)
        return each[0] if len(each) == 1 else Snapshot(len(self), digest)

    def as_of(self, snapshot: Snapshot) -> "Batcher":
        """Without the samples that were appended since, if that is of the same parts."""
        counts = [snapshot.samples]
        if len(self.parts) > 1:
            texts = [part.partition(":")[0] for part in str(snapshot.digest).split("+")]
            counts = [int(text) for text in texts if text.isdecimal()]
        if len(counts) != len(self.parts) or counts == list(map(len, self.parts)):
            return self
        cut = [part.first(max(1, count)) for part, count in zip(self.parts, counts, strict=True)]
        return Batcher(cut, self.style)

    def rows_in(self, size: int, most: int) -> int:
        return rows_in(size, most, len(self), self.raw_bytes)

    def positions(self, rows: Ints) -> Ints:
        """The samples that those rows are made of."""
        return rows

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
                return [convert.from_array(array[rows], dtype) for rows in batches]
            values = source.rows(positions)
            return [collation.collate(values[rows]) for rows in batches]

        with torch.inference_mode(False):  # As in `samples`.
            return list(map(self._dict, zip(*map(column, self._sources), strict=True)))

    def samples(self, positions: Ints) -> list[dict[str, Any]]:
        with torch.inference_mode(False):  # They are read ahead, and may be used outside that mode.
            columns = [source.rows(positions) for source in self._sources]
        return list(map(self._dict, zip(*columns, strict=True)))

    def token_lengths(self, max_tokens: int) -> Ints:
        """Each sample's longest ragged field, or where none is ragged, its longest field."""
        sources = [source for _, source in measured(self.fields)]
        deciding = [each for each in sources if each.ragged or type(each) is Clipped] or sources
        if not deciding:
            raise InvalidInputError(
                "max_tokens needs a tensor field with a length, and none is selected"
            )
        lengths = np.empty(len(self), np.int64)
        for positions in compact.position_runs(len(lengths)):
            lengths[positions] = np.max([source.lengths(positions) for source in deciding], 0)
        if lengths.max() > max_tokens:
            raise InvalidInputError(
                f"key {brief(self.key(int(lengths.argmax())))} has length {lengths.max()}, which "
                f"is over max_tokens={max_tokens}; raise it, cut long samples with max_length=, "
                "or leave them out with where="
            )
        return lengths


def measured(fields: Named) -> list[tuple[FieldPath, Shaped]]:
    """The fields whose rows have a length."""
    return [(path, each) for path, each in fields if isinstance(each, Shaped) and each.ndim]


def _clipped(fields: Named, length: int | None) -> Named:
    """It cuts the ragged fields, or where none is ragged, the vectors."""
    if length is None:
        return fields
    sources = [source for _, source in measured(fields)]
    cut = [each for each in sources if each.ragged] or [each for each in sources if each.ndim == 1]
    if not cut:
        raise InvalidInputError("max_length needs a ragged field or a vector, and none is selected")
    clipped = {
        each: Clipped(each, length) for each in cut if each.shapes.most[each.dimension] > length
    }
    return [(name, clipped.get(source, source)) for name, source in fields]  # type: ignore[call-overload]
