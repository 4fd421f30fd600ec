"""What a dataset delivers under one name, and how rows with known shapes become one tensor."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tqlite.disk import memory
from tqlite.disk.prefetch import Ranges
from tqlite.errors import InvalidInputError
from tqlite.tensors import assemble
from tqlite.tensors.assemble import SharedOffsets
from tqlite.values import compact, dtypes, lists, sums
from tqlite.values.compact import Compact
from tqlite.values.extents import Data, Ints
from tqlite.values.names import FieldPath, check_choice, check_count
from tqlite.values.schema import Field, Seen, ragged_dimension

Stacked = tuple[compact.Array, str]  # With the dtype that the array carries.


@dataclass(frozen=True)
class Style:
    layout: str = "auto"
    pad_value: assemble.PadValue = 0
    with_keys: bool = False
    with_lengths: bool = False
    by_tokens: bool = False  # Batches are made by `max_tokens`.
    max_length: int | None = None
    pad_side: str = "right"
    with_masks: bool = False
    pack: int | None = None

    def __post_init__(self) -> None:
        check_choice("layout", self.layout, ("auto", *assemble.LAYOUTS))
        check_choice("pad_side", self.pad_side, ("right", "left"))
        for name in ("max_length", "pack"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, check_count(name, getattr(self, name), 1))
        if self.pack and (self.by_tokens or self.layout == "jagged" or self.pad_side == "left"):
            raise InvalidInputError(
                "pack makes dense rows of one length, so it does not go with max_tokens, "
                "layout='jagged' or pad_side='left'"
            )
        if self.with_masks or self.pad_side == "left":
            if self.layout == "jagged":
                raise InvalidInputError("with_masks and pad_side are for layout='padded'")
            object.__setattr__(self, "layout", "padded" if self.layout == "auto" else self.layout)

    @property
    def needs_tensors(self) -> bool:
        """Whether lists of numbers are to become tensors."""
        return self.layout != "auto" or bool(self.by_tokens or self.max_length or self.pack)


class Source:
    """Values that have no layout: a batch of them is a list."""

    ragged = False

    def rows(self, positions: Ints) -> list[Any]:
        raise NotImplementedError

    def batch(self, positions: Ints, offsets: SharedOffsets) -> Any:
        return self.rows(positions)

    def stacked(self, positions: Ints) -> Stacked | None:
        """Its rows in one array, if all have one dtype and shape."""
        return None

    def ranges(self, positions: Ints) -> list[Ranges]:
        """The bytes of segments that those rows need."""
        return []


class Shaped(Source):
    """Tensors of one dtype and ndim. `seen` is what their partition has seen of shapes."""

    def __init__(self, field: Field, shapes: Compact, seen: Seen) -> None:
        self.ndim, self.ragged = len(shapes.least), not shapes.alike
        self.field, self.shapes, self.seen = field._replace(ndim=self.ndim), shapes, seen
        # The one that a row's length is measured in.
        self.dimension = min(shapes.excess, default=ragged_dimension(seen, self.field) or 0)

    def choose_form(self, style: Style, name: FieldPath) -> None:
        """Before the first batch."""
        extremes = np.stack([self.shapes.least, self.shapes.most])
        form = assemble.choose_form(
            self.field, extremes, style.layout, style.pad_value, self.seen, name
        )
        self._form = form._replace(left=style.pad_side == "left")

    @property
    def carrier(self) -> np.dtype[Any]:
        return dtypes.in_torch(self.field.dtype, self.field.itemsize)[1]

    def lengths(self, positions: Ints) -> Ints:
        return np.ascontiguousarray(self.shapes.at(positions)[:, self.dimension])

    def sizes_of(self, shapes: Ints) -> Ints:
        counts = shapes[:, 0] if self.ndim == 1 else shapes.prod(1)
        return counts * self.field.itemsize

    def data(self, positions: Ints, shapes: Ints) -> Data:
        """The bytes of those rows, which have these shapes, back to back."""
        raise NotImplementedError

    def pieces(self, positions: Ints, starts: Ints, sizes: Ints) -> Data:
        """One range of the bytes of each row."""
        shapes = self.shapes.at(positions)
        data, whole = self.data(positions, shapes), self.sizes_of(shapes)
        if len(data) == sizes.sum():
            return data
        return memory.cut_out(data, sums.starts_of(whole) + starts, sizes)

    def rows(self, positions: Ints) -> list[Any]:
        shapes = self.shapes.at(positions)
        return assemble.tensors(self.field, shapes, self.data(positions, shapes))

    def batch(self, positions: Ints, offsets: SharedOffsets) -> Any:
        shapes = self.shapes.at(positions)
        return self._form.build(shapes, self.data(positions, shapes), offsets)

    def stacked(self, positions: Ints) -> Stacked | None:
        if self.ragged:
            return None
        shapes = self.shapes.at(positions)
        elements = self.data(positions, shapes).view(self.carrier)
        return elements.reshape(len(shapes), *shapes[0].tolist()), self.field.dtype


class Clipped(Shaped):
    """The rows of another, cut to a length."""

    def __init__(self, whole: Shaped, length: int) -> None:
        most = whole.shapes.most.copy()
        most[whole.dimension] = length
        shapes = Compact.joined(np.minimum(run, most) for run in whole.shapes.runs())
        super().__init__(whole.field, shapes, whole.seen)
        self._whole, self._length, self.dimension = whole, length, whole.dimension

    def data(self, positions: Ints, shapes: Ints) -> Data:
        if not self.dimension:
            return self.pieces(positions, np.zeros(len(shapes), np.int64), self.sizes_of(shapes))
        whole = self._whole.shapes.at(positions)
        rows = assemble.arrays(self.field, whole, self._whole.data(positions, whole))
        cut = (*[slice(None)] * self.dimension, slice(self._length))
        return lists.joined((row[cut] for row in rows), self.carrier)

    def pieces(self, positions: Ints, starts: Ints, sizes: Ints) -> Data:
        return self._whole.pieces(positions, starts, sizes)
