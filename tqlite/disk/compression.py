"""One zstd frame a value."""

import itertools
from collections.abc import Sequence

import numpy as np

from tqlite.disk import threads
from tqlite.errors import DamagedError
from tqlite.values.extents import Bytes, Data

_LEVEL = 1
_SMALLEST = 64  # A frame's header eats what less could save.
_BEST_RATIO = 1 << 15  # A block of 128 KiB takes at least 4 bytes.
_THREADED = 1 << 20


def deflate(values: Sequence[Bytes]) -> list[Bytes]:
    """Each value as it should be stored: compressed, or itself where that is no larger."""
    if sum(map(len, values)) < _THREADED:
        return _deflate(values)
    return list(itertools.chain.from_iterable(threads.share(_deflate, values)))


def _deflate(values: Sequence[Bytes]) -> list[Bytes]:
    import zstandard

    compress = zstandard.ZstdCompressor(level=_LEVEL).compress
    return [v if len(v) < _SMALLEST else min(v, compress(v), key=len) for v in values]


def inflate(stored: Sequence[Bytes], sizes: Sequence[int]) -> Data:
    """Restore values of known sizes into one array. A frame that claims another size is refused."""
    import zstandard

    decompress = zstandard.ZstdDecompressor().decompress
    values = []
    try:
        for value, size in zip(stored, sizes, strict=True):
            if len(value) != size:
                possible = len(value) < size <= len(value) * _BEST_RATIO
                if not possible or zstandard.frame_content_size(value) != size:
                    raise DamagedError("its size does not match its shape")
                value = decompress(value)
            values.append(value)
    except zstandard.ZstdError as error:
        raise DamagedError(f"it does not decompress: {error}") from None
    return np.frombuffer(bytearray().join(values), np.uint8)
