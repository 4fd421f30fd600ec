"""What a partition has seen of its fields' shapes, to choose the ragged dimension of equal rows.

For each field of rank two or more: the dimension that it was put ragged in, or None, and then its
length in each dimension, or None where that has varied.
"""

import functools
import json

from tqlite.errors import DamagedError
from tqlite.values.blocks import Block
from tqlite.values.names import Path

Seen = dict[Path, tuple[int | None, ...]]


def observe(seen: Seen, block: Block) -> None:
    lengths = (dim[0] if dim.count(dim[0]) == len(dim) else None for dim in block.dims)
    _combine(seen, block.field[0], (block.ragged, *lengths))


def add(seen: Seen, new: Seen) -> None:
    for path, entry in new.items():
        _combine(seen, path, entry)


def _combine(seen: Seen, path: Path, new: tuple[int | None, ...]) -> None:
    old = seen.get(path, new)
    if old != new and len(old) == len(new):
        same = (a if a == b else None for a, b in zip(old[1:], new[1:], strict=True))
        new = (old[0] if new[0] is None else new[0], *same)
    seen[path] = new


@functools.lru_cache(maxsize=256)
def parse(text: str) -> Seen:
    try:
        return {tuple(path): tuple(entry) for path, entry in json.loads(text)}
    except (ValueError, TypeError, RecursionError):
        raise DamagedError("the catalog is damaged: a partition's shapes cannot be read") from None


def updated(text: str, new: Seen) -> str:
    seen = dict(parse(text))
    add(seen, new)
    return text if seen == parse(text) else json.dumps(list(seen.items()))


def ragged_dimension(text: str, path: Path, rank: int) -> int:
    ragged, *lengths = parse(text).get(path, (None,))
    if len(lengths) != rank:
        return 0
    return ragged if ragged is not None else lengths.index(None) if None in lengths else 0
