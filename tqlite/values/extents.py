"""Extents: where each value lies in a segment. No other module knows how they are packed.

An extent is a row of int64. From the top, its first word holds the kind of its checksum, the
segment, and the raw value's checksum. The offset, the stored size and the shape follow.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tqlite.errors import DamagedError
from tqlite.values.compact import Compact

Ints = NDArray[np.int64]
Data = NDArray[np.uint8]
Bytes = Any  # bytes, a bytearray, a memoryview of bytes or a flat uint8 array.

_HEAD, _OFFSET, _SIZE, _SHAPE = 0, 1, 2, 3
_CHECKSUM_BITS = 32
# The top two bits of a checksum say which kind it is. A CRC-32 has neither.
WIDE_SUM, NARROW_SUM = -2 << 62, -1 << 62
CHECKSUM_KINDS = WIDE_SUM | NARROW_SUM
_CHECKSUM_MASK = CHECKSUM_KINDS | (1 << _CHECKSUM_BITS) - 1
_SEGMENT_MASK = (1 << 30) - 1
MISFIT = "the catalog is damaged: a row does not fit its schema"


def _segment(head: Any) -> Any:
    return head >> _CHECKSUM_BITS & _SEGMENT_MASK


class Extents:
    """Those of one field, dtype and number of dimensions, in some samples."""

    __slots__ = ("_words",)

    def __init__(self, words: Ints) -> None:
        self._words = words

    @classmethod
    def concatenated(cls, parts: Iterable["Extents"]) -> "Extents":
        return cls(np.concatenate([part._words for part in parts]))

    @classmethod
    def of_bytes(cls, checksum: int, segment: int, offset: int, size: int, raw: int) -> "Extents":
        """Of one value, taken as a vector of `raw` bytes."""
        return cls(np.array([[segment << _CHECKSUM_BITS | checksum, offset, size, raw]], np.int64))

    def __len__(self) -> int:
        return len(self._words)

    def __getitem__(self, rows: Any) -> "Extents":
        return Extents(self._words[rows])

    def take(self, positions: Ints) -> "Extents":
        """Faster than indexing, for extents that have an array of their own."""
        return Extents(self._words.take(positions, 0))

    def packed_rows(self) -> list[bytes]:
        return np.frombuffer(self._words.tobytes(), f"V{self._words[0].nbytes}").tolist()

    def compacted(self) -> Compact:
        """By halves of words, since most of those are the same in all rows, or nearly so."""
        return Compact.of(self._words.view(np.int32))

    @classmethod
    def among(cls, compacted: Compact, rows: Ints | slice) -> "Extents":
        return cls(compacted.at(rows).view(np.int64))

    @property
    def segments(self) -> Ints:
        return _segment(self._words[:, _HEAD])

    @property
    def checksums(self) -> Ints:
        return self._words[:, _HEAD] & _CHECKSUM_MASK

    @property
    def offsets(self) -> Ints:
        return self._words[:, _OFFSET]

    @property
    def sizes(self) -> Ints:
        """As stored: less than the raw size if compressed, and more if page sums follow."""
        return self._words[:, _SIZE]

    @property
    def shapes(self) -> Ints:
        return self._words[:, _SHAPE:]

    def raw_sizes(self, itemsize: int) -> Ints:
        if self._words.shape[1] == _SHAPE:
            return np.full(len(self._words), itemsize)
        sizes = self._words[:, _SHAPE] * itemsize
        for dimension in range(_SHAPE + 1, self._words.shape[1]):
            sizes *= self._words[:, dimension]
        return sizes

    def each(self, itemsize: int) -> list[tuple[int, int, int, int, int]]:
        """Segment, offset, stored size, raw size and checksum, for a loop over a few."""
        each = []
        for head, offset, size, *shape in self._words.tolist():
            raw_size = math.prod(shape) * itemsize
            each.append((_segment(head), offset, size, raw_size, head & _CHECKSUM_MASK))
        return each

    def places(self) -> list[tuple[int, int]]:
        """The segment and the offset of each."""
        return list(zip(self.segments.tolist(), self.offsets.tolist(), strict=True))

    def forget_places(self) -> None:
        """Leave what stays the same wherever the values are copied to."""
        self._words[:, _HEAD] = self.checksums
        self._words[:, _OFFSET:_SHAPE] = 0

    def stored_in(self, segments: Ints) -> NDArray[np.bool_]:
        """An empty value is in no segment."""
        return np.isin(self.segments, segments) & (self.sizes > 0)

    def relocate(self, rows: Ints, segment: int, offset: int, sizes: Ints) -> None:
        """Point these rows at copies that lie back to back. A checksum moves with its value."""
        self._words[rows, _HEAD] = self[rows].checksums | (segment << _CHECKSUM_BITS)
        self._words[rows, _OFFSET] = offset + sizes.cumsum() - sizes
        self._words[rows, _SIZE] = sizes

    def renumber(self, numbers: Mapping[int, int]) -> None:
        """Only an empty value can name a segment that has no new number."""
        old, positions = np.unique(self.segments, return_inverse=True)
        new = np.array([numbers.get(number, 0) for number in old.tolist()], np.int64)
        self._words[:, _HEAD] = self.checksums | (new[positions] << _CHECKSUM_BITS)


def placed(
    checksums: Sequence[int] | Ints,
    segment: int,
    offset: int,
    sizes: Sequence[int],
    dims: Sequence[Sequence[int]],
) -> Extents:
    """Of values that lie back to back. `dims` has each dimension's length in each value."""
    head = segment << _CHECKSUM_BITS
    if len(sizes) == 1:
        row = [head | checksums[0], offset, sizes[0], *[lengths[0] for lengths in dims]]
        return Extents(np.array([row], np.int64))
    words = np.empty((len(sizes), _SHAPE + len(dims)), np.int64)
    for at, column in enumerate([sizes, *dims], _SIZE):
        is_constant = column[0] == column[-1] and column.count(column[0]) == len(column)
        words[:, at] = column[0] if is_constant else column
    words[:, _HEAD] = np.bitwise_or(checksums, head)
    words[:, _OFFSET] = np.add.accumulate(words[:, _SIZE]) - words[:, _SIZE] + offset
    return Extents(words)


def packed(by_field: Sequence[Extents]) -> bytes:
    """The rows of samples that have those fields, back to back."""
    return np.concatenate([each._words for each in by_field], 1).tobytes()


class Packing:
    """How the extents of a sample's fields lie in one row of bytes, or of a matrix of int64."""

    def __init__(self, ndims: Sequence[int]) -> None:
        bounds = list(itertools.accumulate((_SHAPE + ndim for ndim in ndims), initial=0))
        self._places = list(itertools.starmap(slice, itertools.pairwise(bounds)))
        self._without_shapes = np.add.outer(bounds[:-1], range(_SHAPE)).ravel().astype(np.int64)
        self._width = bounds[-1]
        self.row_size = 8 * self._width

    def unpack(self, packed: bytes, count: int) -> Ints:
        if len(packed) != self.row_size * count:
            raise DamagedError(MISFIT)
        return np.ndarray((count, self._width), "<i8", packed)

    def split(self, packed: bytes, count: int) -> list[bytes]:
        if len(packed) != self.row_size * count:
            raise DamagedError(MISFIT)
        if count == 1 or not packed:
            return [packed] * count
        return np.frombuffer(packed, f"V{self.row_size}").tolist()

    def repack(self, matrix: Ints) -> list[bytes]:
        return self.split(matrix.tobytes(), len(matrix))

    def of_field(self, matrix: Ints, field: int) -> Extents:
        """A view, so changing it changes the matrix."""
        return Extents(matrix[:, self._places[field]])

    def stored_bytes(self, matrix: Ints) -> Iterable[tuple[int, int]]:
        """Pairs of a segment and a number of bytes in it, which add up to all the values."""
        if len(matrix) == 1:
            [words] = matrix.tolist()
            return [(_segment(words[at][_HEAD]), words[at][_SIZE]) for at in self._places]
        extents = Extents(matrix.take(self._without_shapes, 1).reshape(-1, _SHAPE))
        segments = extents.segments
        if uniform(segments):
            return [(int(segments[0]), int(extents.sizes.sum()))]
        distinct, positions = np.unique(segments, return_inverse=True)
        sizes = np.bincount(positions, extents.sizes).astype(np.int64)
        return zip(distinct.tolist(), sizes.tolist(), strict=True)

    def raw_bytes(self, matrix: Ints, itemsizes: Sequence[int]) -> int:
        """The size of all the values, before any compression."""
        fields = zip(self._places, itemsizes, strict=True)
        if len(matrix) > 1:
            return sum(int(Extents(matrix[:, at]).raw_sizes(size).sum()) for at, size in fields)
        [words] = matrix.tolist()
        return sum(math.prod(words[at][_SHAPE:]) * size for at, size in fields)

    def span(self, field: int) -> tuple[int, int]:
        """The bytes of a row that are one field's."""
        place = self._places[field]
        return 8 * place.start, 8 * place.stop


def unpack_mixed(
    packed: bytes, packings: Sequence[Packing], kinds: Ints
) -> list[tuple[Ints, Ints]]:
    """For each packing, the rows that are of its kind, and their matrix."""
    widths = np.array([packing._width for packing in packings])[kinds]
    ends = widths.cumsum()
    if 8 * ends[-1] != len(packed):
        raise DamagedError(MISFIT)
    words = np.frombuffer(packed, "<i8")
    starts = ends - widths
    by_kind = np.split(kinds.argsort(kind="stable"), np.bincount(kinds).cumsum()[:-1])
    return [
        (rows, words[starts[rows, None] + np.arange(packing._width)])
        for packing, rows in zip(packings, by_kind, strict=True)
    ]


def split_bytes(data: Any, sizes: Sequence[int]) -> list[Any]:
    """The parts that lie back to back in `data`. Those of a memoryview are views."""
    bounds = itertools.accumulate(sizes, initial=0)
    return [data[start:end] for start, end in itertools.pairwise(bounds)]


def slices(sizes: Ints, limit: int = 16 << 20) -> Iterator[slice]:
    """Cut a run of values into parts of at most `limit` bytes, or of one larger value."""
    ends = sizes.cumsum()
    start = 0
    while start < len(sizes):
        last_byte = ends[start] - sizes[start] + limit
        stop = max(start + 1, int(ends.searchsorted(last_byte, "right")))
        yield slice(start, stop)
        start = stop


def uniform(values: NDArray[Any]) -> bool:
    """Whether all rows are equal. Comparing bytes is several times faster than a reduction."""
    packed = values.tobytes()
    return packed == packed[: len(packed) // len(values)] * len(values)
