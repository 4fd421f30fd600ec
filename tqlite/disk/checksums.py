"""The checksums of values. docs/format.md defines them, and docs/guarantees.md says what they find.

A checksum is a sum of the value's words, which NumPy takes at the speed of memory. Lost pages read
as zeros, and a sum wraps around, so it could miss the loss of words whose low bits are all zero,
such as floats that are all 1. So the writer tries each `Kind` of sum, and takes the first that is
not weak for that value, or else a CRC-32.
"""

import itertools
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tqlite.disk import threads
from tqlite.disk.memory import CHUNK, AfterChunk
from tqlite.values import sums
from tqlite.values.extents import (
    CHECKSUM_KINDS,
    NARROW_SUM,
    WIDE_SUM,
    Bytes,
    Data,
    Ints,
    slices,
    split_bytes,
    uniform,
)
from tqlite.values.sums import NARROW, WIDE, Sums, Word

PRIME = 2654435761  # No change to a single byte of a wide sum is a multiple of it.
PAGE = 4096
LARGE = 64 << 10  # A larger value has no narrow sum, and is followed by a sum for each page.
PIECE = 4 << 20  # What one thread takes at a time.

_BLOCK = 512
_SALT = np.uint64(0x9E3779B97F4A7C15)
_FEW = 8  # Up to here, Python's loops beat NumPy's call overhead.


class Kind(NamedTuple):
    mark: int
    word: Word
    low_bits: int  # A block whose sum has none of these weakens the value's.

    def checksum(self, total: int) -> int:
        return self.mark | (total if self.word is NARROW else total % PRIME)

    def checksums(self, totals: Sums) -> Ints:
        return self.mark | (totals if self.word is NARROW else totals % PRIME).astype(np.int64)


# Narrow words come first, since ragged rows of int32 or float32 are whole numbers of them.
_NARROW, _WIDE = Kind(NARROW_SUM, NARROW, (1 << 16) - 1), Kind(WIDE_SUM, WIDE, (1 << 44) - 1)
_KINDS = {kind.mark: kind for kind in (_NARROW, _WIDE)}


# Writing.


def of_values(buffers: Sequence[Bytes], sizes: Sequence[int]) -> list[int] | Ints:
    """For values that lie back to back in the buffers, and each within one."""
    if len(buffers) == len(sizes) <= _FEW and max(sizes) <= LARGE:
        return [_of_small_value(memoryview(value)) for value in buffers]
    if len(buffers) == len(sizes) > 1 and sum(sizes) > PIECE // 4:
        half = len(sizes) // 2  # Joining them all would take fresh memory.
        halves = of_values(buffers[:half], sizes[:half]), of_values(buffers[half:], sizes[half:])
        return np.concatenate(halves)
    data = np.frombuffer(buffers[0] if len(buffers) == 1 else b"".join(buffers), np.uint8)
    lengths = np.array(sizes, np.int64)
    checksums, undecided = np.zeros(len(sizes), np.int64), np.ones(len(sizes), bool)
    for kind, may_have_it in ((_NARROW, lengths <= LARGE), (_WIDE, True)):
        if (trying := undecided & may_have_it).any():
            totals, weakness = _in_pieces(_sums_and_weakness, data, lengths, kind)
            np.copyto(checksums, kind.checksums(totals), where=trying)
            undecided &= ~trying | (weakness > 1)
    if undecided.any():
        checksums[undecided] = list(map(zlib.crc32, _chosen(data, lengths, undecided)))
    return checksums


def _sums_and_weakness(data: Data, sizes: Ints, kind: Kind) -> Sums:
    """A block that is not all zeros weakens a sum by one if it leaves its low bits as they are,
    and by two if it leaves them all. Weakened by two, it is not used."""
    words, counts = sums.as_words(data, sizes, kind.word)
    block_sizes, blocks = sums.cut(counts, _BLOCK // words.itemsize)
    block_starts = sums.starts_of(block_sizes)
    measures = np.zeros((2, len(block_sizes)), kind.word)
    totals = np.add.reduceat(words, block_starts, 0, kind.word, out=measures[0])
    low = totals & kind.word.type(kind.low_bits)
    if np.count_nonzero(low) < len(low):
        filled = np.bitwise_or.reduceat(words, block_starts) != 0
        measures[1] = filled * ((low == 0).view(np.uint8) + (totals == 0))
    return np.add.reduceat(measures, sums.starts_of(blocks), 1, kind.word)


def _of_small_value(value: memoryview) -> int:
    """By the same rule, without the cost of its many arrays."""
    if len(value) <= NARROW.itemsize:
        return _NARROW.checksum(int.from_bytes(value, "little"))
    for kind in (_NARROW, _WIDE):
        words = sums.words_of_one(value, kind.word)
        block_starts = sums.multiples(_BLOCK // words.itemsize, len(words))
        totals = np.add.reduceat(words, block_starts, 0, kind.word).tolist()
        if not all(map(kind.low_bits.__and__, totals)):
            filled = np.bitwise_or.reduceat(words, block_starts).tolist()
            counted = itertools.compress(totals, filled)
            if sum((not total & kind.low_bits) + (not total) for total in counted) > 1:
                continue
        return kind.checksum(sum(totals) % (1 << 8 * words.itemsize))
    return zlib.crc32(value)


# Reading.


def matches(value: memoryview, checksum: int) -> bool:
    kind = _KINDS.get(checksum & CHECKSUM_KINDS)
    return checksum == (kind.checksum(sums.of_one(value, kind.word)) if kind else zlib.crc32(value))


def are_narrow(checksums: Ints) -> bool:
    return bool((checksums & CHECKSUM_KINDS == NARROW_SUM).all())


def match_narrow_sums(data: Data, sizes: Ints | None, low_halves: Sums) -> bool:
    """As `Check`, sooner, for checksums that `are_narrow`."""
    return _totals(data, sizes, len(low_halves), _NARROW).tobytes() == low_halves.tobytes()


def _totals(data: Data, sizes: Ints | None, count: int, kind: Kind) -> Sums:
    if len(data) <= PIECE and (sizes is None or uniform(sizes)):
        return sums.of_alike(data, count, kind.word)
    return _in_pieces(_sums, data, _sizes_in(data, sizes, count), kind)


def _sizes_in(data: Data, sizes: Ints | None, count: int) -> Ints:
    return np.full(count, len(data) // count) if sizes is None else sizes


class Check:
    """Of values that are being copied to lie back to back. No `sizes` means that all have one."""

    def __init__(self, checksums: Ints, sizes: Ints | None) -> None:
        self._checksums, self._sizes = checksums, sizes
        self._kind = _KINDS.get(int(checksums[0]) & CHECKSUM_KINDS)  # Most likely that of all.
        self._totals: Callable[[], Sums] | None = None

    def watching(self, data: Data) -> AfterChunk | None:
        """What sums each chunk of a large copy while it is still in the processor's cache."""
        sizes = self._sizes_in(data)
        if self._kind is None or not sums.are_whole_words(sizes, self._kind.word):
            return None
        word = self._kind.word
        words, step = data.view(word), CHUNK // word.itemsize
        starts = sums.starts_of(sizes) // word.itemsize
        cuts = np.union1d(starts, np.arange(0, len(words), step))
        firsts = cuts.searchsorted(np.arange(0, len(words) + step, step)).tolist()
        within, parts = cuts % step, np.zeros(len(cuts), word)

        def after_chunk(number: int) -> None:
            these = slice(firsts[number], firsts[number + 1])
            chunk = words[number * step : (number + 1) * step]
            np.add.reduceat(chunk, within[these], 0, word, out=parts[these])

        self._totals = lambda: np.add.reduceat(parts, cuts.searchsorted(starts), 0, word)
        return after_chunk

    def _sizes_in(self, data: Data) -> Ints:
        return _sizes_in(data, self._sizes, len(self._checksums))

    def passes(self, data: Data) -> bool:
        expected, kind = self._checksums, self._kind
        if kind is None:
            values = split_bytes(data.data, self._sizes_in(data).tolist())
            computed = np.fromiter(map(zlib.crc32, values), np.int64, len(values))
        elif self._totals:
            computed = kind.checksums(self._totals())
        else:
            computed = kind.checksums(_totals(data, self._sizes, len(expected), kind))
        if computed.tobytes() == expected.tobytes():
            return True
        others = computed != expected
        return all(
            map(matches, _chosen(data, self._sizes_in(data), others), expected[others].tolist())
        )


# Pages. Their sums are salted by their number, so that zeros do not vouch for zeros.


def page_sums(data: Data, sizes: Ints, first_pages: Ints | int = 0) -> tuple[Sums, Ints]:
    """Of each page of runs that begin at those pages of their values, and how many each has."""
    page_sizes, counts = sums.cut(sizes, PAGE)
    before = np.repeat(sums.starts_of(counts) - first_pages, counts)
    numbers = np.arange(1, len(page_sizes) + 1) - before
    return _in_pieces(_sums, data, page_sizes, _WIDE) + numbers.view(WIDE) * _SALT, counts


def page_sums_of_one(value: Bytes) -> Sums:
    """As `page_sums`, sooner."""
    whole = len(value) // PAGE * PAGE if len(value) % WIDE.itemsize else len(value)
    words = np.frombuffer(value, WIDE, whole // WIDE.itemsize)
    totals = _SALT * np.arange(1, -(-len(value) // PAGE) + 1, dtype=WIDE)
    starts = sums.multiples(PAGE // WIDE.itemsize, len(words))
    totals[: len(starts)] += np.add.reduceat(words, starts)
    if whole < len(value):
        totals[-1:] += np.uint64(sums.of_one(memoryview(value)[whole:], WIDE))
    return totals


def _sums(data: Data, sizes: Ints, kind: Kind) -> Sums:
    return sums.of_each(data, sizes, kind.word)


def _in_pieces(
    measure: Callable[[Data, Ints, Kind], Sums], data: Data, sizes: Ints, kind: Kind
) -> Sums:
    """Add up a measure over pieces of each value, in threads and in bounded memory."""
    if len(data) <= PIECE:
        return measure(data, sizes, kind)
    pieces, counts = sums.cut(sizes, PIECE)
    bounds = np.concatenate([[0], pieces.cumsum()])
    jobs = [(data[bounds[at.start] : bounds[at.stop]], pieces[at]) for at in slices(pieces, PIECE)]
    shares = threads.share(
        lambda some: [measure(part, lengths, kind) for part, lengths in some], jobs
    )
    measures = np.concatenate([each for share in shares for each in share], -1)
    return np.add.reduceat(measures, sums.starts_of(counts), -1, kind.word)


def _chosen(data: Data, sizes: Ints, mask: Any) -> list[memoryview]:
    ends, view = sizes.cumsum()[mask], data.data
    spans = zip((ends - sizes[mask]).tolist(), ends.tolist(), strict=True)
    return [view[start:end] for start, end in spans]
