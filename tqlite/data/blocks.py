"""The shuffle for data that is larger than memory.

Blocks of neighbouring samples are put in a random sequence. Each rank takes one stretch of that,
and shuffles it window by window. Saved states depend on every number here.
"""

import itertools

import numpy as np

from tqlite.values.compact import Array, spans

_BLOCK_BYTES = 256 << 10  # Reads of this size, many at once, are as fast as sequential ones.
_BLOCKS_A_WINDOW = 256
WINDOW_BYTES = _BLOCK_BYTES * _BLOCKS_A_WINDOW


def block_size(count: int, raw_bytes: int) -> int:
    """In samples. A small dataset has smaller blocks, so that they still fill a window."""
    return max(1, min(_BLOCK_BYTES * count // max(1, raw_bytes), count // _BLOCKS_A_WINDOW))


def members(blocks: Array, size: int, count: int) -> Array:
    """The samples of those blocks, in their order."""
    rows = (blocks[:, None] * size + np.arange(size, dtype=blocks.dtype)).ravel()
    return rows[(rows >= 0) & (rows < count)]  # The last block is short, and may overflow.


def shuffled_windows(
    rows: Array, size: int, world: int, random: np.random.RandomState, weights: Array | None = None
) -> list[Array]:
    """The same number for each rank, and all about equal in samples, or in their `weights`."""
    count = world * max(1, -(-len(rows) // (world * size * _BLOCKS_A_WINDOW)))
    if weights is None:
        cuts = np.arange(count + 1) * len(rows) // count
    else:
        totals = weights.cumsum()
        cuts = totals.searchsorted(np.arange(count + 1) * int(totals[-1]) // count, "right")
    bounds = itertools.pairwise(cuts.tolist())
    return [random.permutation(rows[start:end]) for start, end in bounds if start < end]


def in_turns(sizes: Array, world: int) -> Array:
    """The sizes of the first rank's batches, then the next one's and so on, as the ranks' steps."""
    turns, end = np.empty_like(sizes), 0
    for rank in range(world):
        start, end = end, end + len(turns[rank::world])
        turns[rank::world] = sizes[start:end]
    return turns


def dealt(rows: Array, sizes: Array, world: int) -> Array:
    """An order in which batches of these sizes give each rank one stretch of `rows`."""
    if world == 1:
        return rows
    order, end = rows.copy(), 0
    starts = sizes.cumsum(dtype=rows.dtype) - sizes
    for rank in range(min(world, len(sizes))):
        each = sizes[rank::world]
        start, end = end, end + int(each.sum())
        order[spans(starts[rank::world], each)] = rows[start:end]
    return order
