"""What a value's checksum finds, and that all ways of computing it agree."""

import random
import zlib

import numpy as np
import pytest

from tqlite.disk import checksums, memory
from tqlite.values import sums
from tqlite.values.extents import NARROW_SUM, WIDE_SUM, split_bytes

PATTERNS = [
    np.float64(2.0),
    np.float64(1.0),
    np.float64(-np.inf),
    np.float32(1.0),
    np.array([0, 0, 0, 1], np.float32),
    np.array([0, 0, 0, 0, 0, 0, 0, 1], bool),
    np.array([1, -1], np.int64),
    np.int64(-(1 << 63)),
    np.int64(1),
    np.uint8(128),
    np.int32(-(1 << 31)),
    np.array([1, -1], np.int32),
]


def by_definition(value):
    """As docs/format.md has it."""
    for width, low_bits, mark in [(4, 16, NARROW_SUM), (8, 44, WIDE_SUM)]:
        words = [int.from_bytes(word, "little") for word in split_into(value, width)]
        blocks = [
            sum(block) % 256**width for block in split_into(words, 512 // width) if any(block)
        ]
        weakness = sum((block % 2**low_bits == 0) + (block == 0) for block in blocks)
        if weakness < 2 and (width == 8 or len(value) <= 65536):
            total = sum(words) % 256**width
            return mark + (total % 2654435761 if width == 8 else total)
    return zlib.crc32(value)


def split_into(items, size):
    return [items[at : at + size] for at in range(0, len(items), size)]


def is_accepted(value, checksum):
    data = np.frombuffer(value, np.uint8)
    together = checksums.Check(np.array([checksum]), None).passes(data)
    assert checksums.matches(data.data, checksum) == together
    return together


def test_every_way_agrees_with_the_definition(monkeypatch):
    rng = random.Random(0)
    for round in range(300):
        monkeypatch.setattr(checksums, "PIECE", rng.choice([4096, 4 << 20]))
        monkeypatch.setattr(sums, "_LONG", rng.choice([100, 32 << 10]))
        choices = [0, 1, 2, 4, 8, 9, 16, 512, 1027, 4096, 9004]
        choices = rng.choice([choices, [8, 12, 16, 516, 9004], [8, 512, 4096], [2, 4, 6, 514]])
        sizes = rng.choices(choices, k=rng.choice([1, 3, 20]))
        sizes = sizes if round % 3 else sizes[:1] * len(sizes)
        sources = [rng.randbytes(9004), bytes(9004), rng.choice(PATTERNS).tobytes() * 9004]
        values = [rng.choice(sources)[:size] for size in sizes]
        expected, joined = list(map(by_definition, values)), b"".join(values)
        assert list(checksums.of_values(values, sizes)) == expected
        assert list(checksums.of_values([joined], sizes)) == expected
        data = np.frombuffer(joined, np.uint8)
        assert checksums.Check(np.array(expected), np.array(sizes)).passes(data)
        assert all(map(checksums.matches, split_bytes(data.data, sizes), expected))
        for value in filter(None, values):
            by_runs, _ = checksums.page_sums(np.frombuffer(value, np.uint8), np.array([len(value)]))
            assert checksums.page_sums_of_one(value).tolist() == by_runs.tolist()


@pytest.mark.parametrize("size", [20_000, 70_000, 70_001, 3_000_000])
def test_a_large_copy_is_checked_as_it_goes(size):
    rng = np.random.default_rng(0)
    sizes = [size + 8 * n for n in range(6_000_000 // size)]
    source = rng.integers(0, 255, sum(sizes), np.uint8)
    expected = np.array(checksums.of_values([source], sizes))
    for place in (None, 0, memory.CHUNK - 1, memory.CHUNK, -1):
        copy = source.copy()
        if place is not None:
            copy[place] ^= 1
        check = checksums.Check(expected, np.array(sizes))
        data = memory.joined(split_bytes(copy.data, sizes), len(copy), check.watching)
        assert (np.array_equal(data, copy), check.passes(data)) == (True, place is None)


def test_no_change_to_one_byte_can_be_missed():
    """It changes the sum by a multiple of a power of 256, with or without a wrap."""
    changes = [by * 256**place for place in range(8) for by in range(1, 256)]
    assert all(each % checksums.PRIME and (2**64 - each) % checksums.PRIME for each in changes)


@pytest.mark.parametrize("pattern", PATTERNS, ids=repr)
@pytest.mark.parametrize(("before", "size"), [(0, 1 << 16), (1000, 60_000), (0, 1 << 17)])
def test_lost_pages_and_tails_of_regular_data_are_found(pattern, before, size):
    value = random.Random(0).randbytes(before) + pattern.tobytes() * (size // pattern.nbytes)
    [checksum] = checksums.of_values([value], [len(value)])
    assert is_accepted(value, checksum)
    for pages in range(1, size // 4096):
        lost = 4096 * pages
        assert not is_accepted(value[:-lost] + bytes(lost), checksum)
        assert not is_accepted(value[:4096] + bytes(lost) + value[4096 + lost :], checksum)
    for short in (pattern.tobytes() * count for count in (1, 4, 64)):
        assert not is_accepted(bytes(len(short)), checksums.of_values([short], [len(short)])[0])


def test_usual_data_gets_the_fast_kind():
    rng = np.random.default_rng(0)
    left_padded = np.arange(5000) > 1234
    image = np.pad(rng.integers(0, 255, (20, 20), np.uint8), 40)
    usual = [rng.random(5000), np.ones(5000, np.float32), np.zeros(5000), np.arange(5000), image]
    for array in (*usual, left_padded, left_padded.astype(np.float32)):
        assert checksums.of_values([array.tobytes()], [array.nbytes])[0] < 0
