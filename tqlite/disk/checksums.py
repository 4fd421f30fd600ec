"""The checksums of values. docs/format.md defines them, and docs/guarantees.md says what they find.

A value's checksum is the sum of its 64-bit words, which NumPy takes for many values at once and at
the speed of memory. Lost pages read as zeros, and a sum wraps around, so it could miss the loss of
words whose low bits are all zero, such as float64 ones. Such a value gets a CRC-32 instead.
"""

import functools
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tqlite.disk import threads
from tqlite.values.extents import SUMMED, Bytes, Data, Ints, slices, split_bytes, uniform

Sums = NDArray[np.uint64]

PRIME = 2654435761  # No change to a single byte of a sum is a multiple of it.
PAGE = 4096
PAGED_ABOVE = 64 << 10  # A larger value is followed by a sum for each page, to check windows by.

_WORD, _ALL_BITS = 8, (1 << 64) - 1
_BLOCK_WORDS = 64
_LOW_BITS = (1 << 44) - 1
_PRIME, _SUMMED = np.array(PRIME, np.uint64), np.array(SUMMED)  # NumPy takes these fastest.
_UNSIGNED = {size: np.dtype(f"<u{size}") for size in (1, 2, 4, _WORD)}
_FIRST = np.zeros(1, np.intp)  # `reduceat` starts sooner than `reduce`.
_FEW, _SMALL = 8, 128 << 10
_SALT = np.uint64(0x9E3779B97F4A7C15)
PIECE = 4 << 20
_PADDING = [bytes(count) for count in range(_WORD + 1)]
_LONG = 32 << 10  # From here on, a NumPy call for each value beats padding them all.


def of_values(buffers: Sequence[Bytes], sizes: Sequence[int]) -> list[int]:
    """For values that lie back to back in the buffers, and each within one."""
    if len(buffers) == len(sizes) <= _FEW and sum(sizes) <= _SMALL:
        return [_of_small_value(memoryview(value)) for value in buffers]
    if len(buffers) == len(sizes) > 1 and sum(sizes) > PIECE // 4:
        half = len(sizes) // 2  # Joining them would take too much memory.
        return of_values(buffers[:half], sizes[:half]) + of_values(buffers[half:], sizes[half:])
    data = np.frombuffer(buffers[0] if len(buffers) == 1 else b"".join(buffers), np.uint8)
    lengths = np.array(sizes, np.int64)
    sums, weakness = _in_pieces(_sums_and_weakness, data, lengths)
    checksums = (sums % _PRIME).view(np.int64) | SUMMED
    if weakness.any():
        weak = np.flatnonzero(weakness > 1)
        checksums[weak] = _crcs(data, lengths, weak)
    return checksums.tolist()


def _of_small_value(value: memoryview) -> int:
    """As `_sums_and_weakness` would have it, without the cost of its many arrays."""
    if len(value) <= _WORD:
        return int.from_bytes(value, "little") % PRIME | SUMMED
    padding = _PADDING[-len(value) % _WORD]
    words = np.frombuffer(b"".join([value, padding]) if padding else value, "<u8")
    starts = _multiples(_BLOCK_WORDS, len(words))
    sums = np.add.reduceat(words, starts).tolist()
    if not all(map(_LOW_BITS.__and__, sums)):
        blocks = zip(sums, np.bitwise_or.reduceat(words, starts).tolist(), strict=True)
        if sum((not each & _LOW_BITS) + (not each) for each, filled in blocks if filled) > 1:
            return zlib.crc32(value)
    return (sum(sums) & _ALL_BITS) % PRIME | SUMMED


def match(data: Data, sizes: Ints, checksums: Ints) -> bool:
    if checksums[0] >= 0 and checksums.min() >= 0:
        return list(map(zlib.crc32, split_bytes(data.data, sizes.tolist()))) == checksums.tolist()
    sums = folded_sums_of_alike(data, len(sizes)) if uniform(sizes) else folded_sums(data, sizes)
    computed = sums.view(np.int64) | _SUMMED
    if computed.tobytes() == checksums.tobytes():
        return True
    differing = np.flatnonzero(computed != checksums)
    return _crcs(data, sizes, differing) == checksums[differing].tolist()


def matches(value: memoryview, checksum: int) -> bool:
    """As `match`, for one value, without the cost of arrays."""
    if checksum >= 0:
        return zlib.crc32(value) == checksum
    return _sum_of_one(value) % PRIME | SUMMED == checksum


def folded_sums(data: Data, sizes: Ints) -> Sums:
    return _in_pieces(_sums, data, sizes) % _PRIME


def folded_sums_of_alike(data: Data, count: int) -> Sums:
    """As `folded_sums`, sooner, for values of one size."""
    size = len(data) // count
    if size in _UNSIGNED:
        return data.view(_UNSIGNED[size]).astype(np.uint64, copy=False) % _PRIME
    if size % _WORD or not 0 < len(data) <= PIECE:
        return folded_sums(data, np.full(count, size))
    words = data.view(_UNSIGNED[_WORD])
    return np.add.reduceat(words, _multiples(size // _WORD, len(words))) % _PRIME


@functools.lru_cache(maxsize=64)
def _multiples(step: int, end: int) -> Ints:
    return np.arange(0, end, step)


def page_sums(data: Data, sizes: Ints, first_pages: Ints | int = 0) -> tuple[Sums, Ints]:
    """Of each page of runs that begin at those pages of their values, and how many each has.

    They are salted by the page's number, so that zeros do not vouch for zeros.
    """
    page_sizes, counts = _cut(sizes, PAGE)
    numbers = np.arange(1, len(page_sizes) + 1) - np.repeat(_starts(counts) - first_pages, counts)
    return _in_pieces(_sums, data, page_sizes) + numbers.view(np.uint64) * _SALT, counts


def page_sums_of_one(value: Bytes) -> Sums:
    """As `page_sums`, sooner."""
    whole = len(value) // PAGE * PAGE
    sums = np.add.reduce(np.frombuffer(value, "<u8", whole // _WORD).reshape(-1, PAGE // _WORD), 1)
    if whole < len(value):
        sums = np.append(sums, np.uint64(_sum_of_one(memoryview(value)[whole:])))
    return sums + np.arange(1, len(sums) + 1, dtype=np.uint64) * _SALT


def _crcs(data: Data, sizes: Ints, chosen: Ints) -> list[int]:
    ends, view = sizes.cumsum()[chosen], data.data
    spans = zip((ends - sizes[chosen]).tolist(), ends.tolist(), strict=True)
    return [zlib.crc32(view[start:end]) for start, end in spans]


def _starts(counts: Ints) -> Ints:
    return np.add.accumulate(counts) - counts


def _cut(sizes: Ints, limit: int) -> tuple[Ints, Ints]:
    """The sizes of each value's pieces, and how many it has. An empty value has one."""
    counts = np.maximum((sizes + (limit - 1)) // limit, 1)
    ends = np.add.accumulate(counts)
    pieces = np.full(ends[-1], limit)
    pieces[ends - 1] = sizes - (counts - 1) * limit
    return pieces, counts


def _in_pieces(measure: Callable[[Data, Ints], Sums], data: Data, sizes: Ints) -> Sums:
    """Add up a measure over pieces of each value, in threads and in bounded memory."""
    if len(data) <= PIECE:
        return measure(data, sizes)
    pieces, counts = _cut(sizes, PIECE)
    bounds = np.concatenate([[0], pieces.cumsum()])
    jobs = [(data[bounds[at.start] : bounds[at.stop]], pieces[at]) for at in slices(pieces, PIECE)]
    shares = threads.share(lambda some: [measure(*job) for job in some], jobs)
    measures = np.concatenate([each for share in shares for each in share], -1)
    return np.add.reduceat(measures, _starts(counts), -1)


def _sum_of_one(value: memoryview) -> int:
    whole = len(value) // _WORD
    if len(value) <= _WORD:
        return int.from_bytes(value, "little")
    total = int(np.add.reduceat(np.frombuffer(value, _UNSIGNED[_WORD], whole), _FIRST)[0])
    return (total + int.from_bytes(value[whole * _WORD :], "little")) & _ALL_BITS


def _sums(data: Data, sizes: Ints) -> Sums:
    if len(data) >= _LONG * len(sizes) and not _are_whole_words(sizes):
        return np.array(list(map(_sum_of_one, split_bytes(data.data, sizes.tolist()))), np.uint64)
    words, counts = _as_words(data, sizes)
    return np.add.reduceat(words, _starts(counts))


def _are_whole_words(sizes: Ints) -> bool:
    return not np.bitwise_or.reduce(sizes) % _WORD and np.count_nonzero(sizes) == len(sizes)


def _as_words(data: Data, sizes: Ints) -> tuple[Sums, Ints]:
    """Each value filled up with zeros to whole words, and to at least one; and how many it has."""
    if _are_whole_words(sizes):
        return data.view("<u8"), sizes // _WORD
    counts = np.maximum((sizes + (_WORD - 1)) // _WORD, 1)
    if uniform(sizes):
        table = np.zeros((len(sizes), counts[0] * _WORD), np.uint8)
        table[:, : sizes[0]] = data.reshape(len(sizes), sizes[0])
        return table.ravel().view("<u8"), counts
    parts: list[Any] = [None] * (2 * len(sizes))
    parts[::2] = split_bytes(data.data, sizes.tolist())
    parts[1::2] = map(_PADDING.__getitem__, (counts * _WORD - sizes).tolist())
    return np.frombuffer(b"".join(parts), "<u8"), counts


def _sums_and_weakness(data: Data, sizes: Ints) -> Sums:
    """A block of words that are not all zero weakens the sum by one if it leaves its low bits as
    they are, and by two if it leaves them all."""
    words, counts = _as_words(data, sizes)
    block_sizes, blocks = _cut(counts, _BLOCK_WORDS)
    block_starts = _starts(block_sizes)
    measures = np.zeros((2, len(block_sizes)), np.uint64)
    sums = np.add.reduceat(words, block_starts, out=measures[0])
    if np.count_nonzero(low := sums & np.uint64(_LOW_BITS)) < len(low):
        filled = np.bitwise_or.reduceat(words, block_starts) != 0
        measures[1] = filled * ((low == 0).view(np.uint8) + (sums == 0))
    return np.add.reduceat(measures, _starts(blocks), 1)
