"""The forms in which values lie in a segment, and reading them back, checked.

The stored size tells the forms apart. If it is less than the value's, the value is compressed. If
it is more, the sums of the value's pages follow it, so that a window is checked by itself.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from tqlite.disk import checksums, compression, memory
from tqlite.disk.checksums import LARGE, PAGE
from tqlite.disk.prefetch import Ranges
from tqlite.errors import DamagedError
from tqlite.values.extents import Bytes, Data, Extents, Ints, slices, split_bytes
from tqlite.values.sums import Sums

Stored = tuple[list[Bytes], list[int]]  # Buffers to write back to back, and each value's size.

_SUM_SIZE = 8
_FEW = 8  # Up to here, Python's loops beat NumPy's call overhead.
_MISMATCH = "its checksum does not match"


class Copier(Protocol):
    def copy(
        self, segments: Ints, offsets: Ints, sizes: Ints, watcher: memory.Watcher = None
    ) -> Data: ...


def paged(
    values: Sequence[Bytes],
    raw_sizes: Sequence[int] | None = None,
    known: Mapping[int, Sums] | None = None,
) -> Stored:
    """With page sums after each large value, unless it is smaller than its raw size. Some may be
    `known`, by the value's position."""
    buffers, sizes = [], []
    for at, (value, raw_size) in enumerate(zip(values, raw_sizes or map(len, values), strict=True)):
        buffers.append(value)
        sizes.append(len(value))
        if len(value) == raw_size > LARGE:
            sums = known[at] if known and at in known else checksums.page_sums_of_one(value)
            buffers.append(sums.view(np.uint8))
            sizes[-1] += len(buffers[-1])
    return buffers, sizes


def compressed(values: Sequence[Bytes], *, with_page_sums: bool) -> Stored:
    """A value that would not shrink stays as it is."""
    frames = compression.deflate(values)
    if with_page_sums:
        return paged(frames, list(map(len, values)))
    return frames, list(map(len, frames))


def has_page_sums(extents: Extents, itemsize: int) -> NDArray[np.bool_]:
    """Where a sum is too weak for the whole value, it is for its pages too."""
    return (extents.sizes > extents.raw_sizes(itemsize)) & (extents.checksums < 0)


def whole_values(source: Copier, extents: Extents, itemsize: int) -> Data:
    if len(extents) <= _FEW and type(source) is memory.MappedSegments:
        if (data := _few_values(source, extents.each(itemsize))) is not None:
            return data
    raw_sizes = extents.raw_sizes(itemsize)
    sizes = np.minimum(extents.sizes, raw_sizes)
    check = checksums.Check(extents.checksums, raw_sizes)
    plain = sizes.tobytes() == raw_sizes.tobytes()
    data = source.copy(extents.segments, extents.offsets, sizes, check.watching if plain else None)
    if not plain:
        data = compression.inflate(split_bytes(data.data, sizes.tolist()), raw_sizes.tolist())
    if not check.passes(data):
        raise DamagedError(_MISMATCH)
    return data


def _few_values(source: memory.MappedSegments, extents: list[Any]) -> Data | None:
    """None if any is compressed, or large enough for threads."""
    views, total = [], 0
    for segment, offset, size, raw_size, _ in extents:
        if size < raw_size or raw_size > checksums.PIECE:
            return None
        views.append(source.view(segment, offset, raw_size))
        total += raw_size
    data = memory.joined(views, total)
    copy, start = data.data, 0
    for _, _, _, raw_size, checksum in extents:
        if not checksums.matches(copy[start : start + raw_size], checksum):
            raise DamagedError(_MISMATCH)
        start += raw_size
    return data


def parts_of_values(
    source: Copier, extents: Extents, itemsize: int, starts: Ints, sizes: Ints
) -> Data:
    """One range of each value. Only those without page sums are read whole, a few at a time."""
    by_pages = has_page_sums(extents, itemsize)
    if by_pages.all():
        return _parts_by_pages(source, extents, itemsize, starts, sizes)
    if by_pages.any():
        parts: list[Any] = [None] * len(extents)
        for rows in (np.flatnonzero(by_pages), np.flatnonzero(~by_pages)):
            data = parts_of_values(source, extents[rows], itemsize, starts[rows], sizes[rows])
            for row, part in zip(rows, split_bytes(data.data, sizes[rows].tolist()), strict=True):
                parts[row] = part
        return memory.joined(parts, int(sizes.sum()))
    raw_sizes, runs = extents.raw_sizes(itemsize), []
    for some in slices(raw_sizes):
        data = whole_values(source, extents[some], itemsize)
        runs.append(_cut_from_each(data, raw_sizes[some], starts[some], sizes[some]))
    return runs[0] if len(runs) == 1 else np.concatenate(runs)


def _pages_around(
    extents: Extents, itemsize: int, starts: Ints, sizes: Ints
) -> tuple[Ints, Ranges, Ranges]:
    """The number of each range's first page, where its pages lie, and where their sums do."""
    raw_sizes, segments = extents.raw_sizes(itemsize), extents.segments
    first = np.minimum(starts, raw_sizes - 1) // PAGE
    last = np.maximum((starts + sizes - 1) // PAGE, first)
    covered = np.minimum((last + 1) * PAGE, raw_sizes) - first * PAGE
    sums_at = extents.offsets + raw_sizes + first * _SUM_SIZE
    pages = Ranges(segments, extents.offsets + first * PAGE, covered)
    return first, pages, Ranges(segments, sums_at, (last - first + 1) * _SUM_SIZE)


def _parts_by_pages(
    source: Copier, extents: Extents, itemsize: int, starts: Ints, sizes: Ints
) -> Data:
    first_pages, pages, stored_sums = _pages_around(extents, itemsize, starts, sizes)
    data = source.copy(*pages)
    sums, _ = checksums.page_sums(data, pages.sizes, first_pages)
    if source.copy(*stored_sums).tobytes() != sums.tobytes():
        raise DamagedError(_MISMATCH)
    return _cut_from_each(data, pages.sizes, starts - first_pages * PAGE, sizes)


def _cut_from_each(data: Data, whole_sizes: Ints, starts: Ints, sizes: Ints) -> Data:
    if sizes.tobytes() == whole_sizes.tobytes():
        return data
    return memory.cut_out(data, whole_sizes.cumsum() - whole_sizes + starts, sizes)


def ranges_of_values(extents: Extents) -> Ranges:
    return Ranges(extents.segments, extents.offsets, extents.sizes)


def ranges_of_parts(extents: Extents, itemsize: int, starts: Ints, sizes: Ints) -> list[Ranges]:
    """What `parts_of_values` reads."""
    paged = has_page_sums(extents, itemsize)
    _, *ranges = _pages_around(extents[paged], itemsize, starts[paged], sizes[paged])
    return [*ranges, ranges_of_values(extents[~paged])]
