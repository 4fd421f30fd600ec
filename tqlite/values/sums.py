"""Summing the words of values that lie back to back, with a few NumPy calls for all of them.

A value is filled up with zeros to whole words, and its sum wraps around as a word does.
"""

import functools
import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tqlite.values.extents import Data, Ints, split_bytes, uniform

Word = np.dtype[Any]  # Unsigned.
Sums = NDArray[Any]  # Of words.

NARROW, WIDE = np.dtype("<u4"), np.dtype("<u8")

_PADDING = [bytes(count) for count in range(WIDE.itemsize + 1)]
_LONG = 32 << 10  # From here on, a NumPy call for each value beats padding them all.
_FIRST = np.zeros(1, np.intp)


def of_one(value: memoryview, word: Word) -> int:
    width = word.itemsize
    if len(value) <= width:
        return int.from_bytes(value, "little")
    whole = len(value) // width
    # `reduceat` starts sooner than `reduce`.
    total = int(np.add.reduceat(np.frombuffer(value, word, whole), _FIRST, 0, word)[0])
    return (total + int.from_bytes(value[whole * width :], "little")) % (1 << 8 * width)


def of_each(data: Data, sizes: Ints, word: Word) -> Sums:
    if len(data) >= _LONG * len(sizes) and not are_whole_words(sizes, word):
        return np.array(
            [of_one(each, word) for each in split_bytes(data.data, sizes.tolist())], word
        )
    words, counts = as_words(data, sizes, word)
    return np.add.reduceat(words, starts_of(counts), 0, word)


def of_alike(data: Data, count: int, word: Word) -> Sums:
    """As `of_each`, sooner, for values of one size."""
    size = len(data) // count
    if size == word.itemsize:
        return data.view(word)
    if size % word.itemsize or not size:
        return of_each(data, np.full(count, size), word)
    words = data.view(word)
    return np.add.reduceat(words, multiples(size // word.itemsize, len(words)), 0, word)


def are_whole_words(sizes: Ints, word: Word) -> bool:
    return np.count_nonzero(sizes) == len(sizes) and not np.count_nonzero(sizes & word.itemsize - 1)


def as_words(data: Data, sizes: Ints, word: Word) -> tuple[Sums, Ints]:
    """The values' words, and how many each has. An empty one has one."""
    width = word.itemsize
    if are_whole_words(sizes, word):
        return data.view(word), sizes // width
    counts = np.maximum((sizes + (width - 1)) // width, 1)
    if uniform(sizes):
        table = np.zeros((len(sizes), counts[0] * width), np.uint8)
        table[:, : sizes[0]] = data.reshape(len(sizes), sizes[0])
        return table.ravel().view(word), counts
    lacking = counts * width - sizes
    short = lacking.nonzero()[0]
    bounds, view = [0, *np.add.accumulate(sizes).take(short).tolist(), len(data)], data.data
    runs = [view[start:end] for start, end in itertools.pairwise(bounds)]
    return np.frombuffer(_with_padding(runs, lacking.take(short).tolist()), word), counts


def _with_padding(runs: list[memoryview], gaps: list[int]) -> bytes:
    if gaps.count(gaps[0]) == len(gaps):  # As between rows of 2-byte elements.
        return _PADDING[gaps[0]].join(runs)
    parts: list[Any] = [None] * (len(runs) + len(gaps))
    parts[::2], parts[1::2] = runs, map(_PADDING.__getitem__, gaps)
    return b"".join(parts)


def words_of_one(value: memoryview, word: Word) -> Sums:
    padding = _PADDING[-len(value) % word.itemsize]
    return np.frombuffer(b"".join([value, padding]) if padding else value, word)


def starts_of(counts: Ints) -> Ints:
    return np.add.accumulate(counts) - counts


def multiples(step: int, end: int) -> Ints:
    return _few_multiples(step, end) if end <= step << 10 else np.arange(0, end, step)


@functools.lru_cache(maxsize=256)
def _few_multiples(step: int, end: int) -> Ints:
    return np.arange(0, end, step)


def cut(sizes: Ints, limit: int) -> tuple[Ints, Ints]:
    """The sizes of each value's pieces, and how many it has. An empty value has one."""
    counts = np.maximum((sizes + (limit - 1)) // limit, 1)
    ends = np.add.accumulate(counts)
    pieces = np.full(ends[-1], limit)
    pieces[ends - 1] = sizes - (counts - 1) * limit
    return pieces, counts
