"""What a partition has seen of its fields, whether or not any sample still has them.

For each field: the dimension that it was put ragged in, or None, and then its length in each
dimension, or None where that has varied. This chooses the ragged dimension of rows that are alike.
"""

import functools
import json
from collections.abc import Sequence

from tqlite.errors import DamagedError
from tqlite.values.names import FieldPath
from tqlite.values.schema import Field

Entry = tuple[int | None, ...]
Seen = dict[FieldPath, Entry]


def observe(seen: Seen, field: Field, dims: Sequence[Sequence[int]], ragged: int | None) -> None:
    """`dims` has each dimension's length in each of some rows."""
    lengths = [dim[0] if dim.count(dim[0]) == len(dim) else None for dim in dims]
    entry = (ragged,) if field.is_object else (ragged, *lengths)
    seen[field.path] = _combined(seen.get(field.path), entry)


def add(seen: Seen, new: Seen) -> None:
    for path, entry in new.items():
        seen[path] = _combined(seen.get(path), entry)


def _combined(old: Entry | None, new: Entry) -> Entry:
    if old is None or old == new:
        return new
    if len(old) != len(new):  # The latest ndim counts, but a stray object or vector does not.
        return new if len(new) > min(2, len(old)) else old
    same = (a if a == b else None for a, b in zip(old[1:], new[1:], strict=True))
    return (old[0] if new[0] is None else new[0], *same)


@functools.lru_cache(maxsize=256)
def parse(text: str) -> Seen:
    try:
        return {tuple(path): tuple(entry) for path, entry in json.loads(text)}
    except (ValueError, TypeError, RecursionError):
        raise DamagedError("the catalog is damaged: a partition's shapes cannot be read") from None


def updated(text: str, new: Seen) -> str:
    old = parse(text)
    if all(_combined(old.get(path), entry) == old.get(path) for path, entry in new.items()):
        return text
    seen = dict(old)
    add(seen, new)
    return json.dumps(list(seen.items()))


def field_names(text: str) -> set[str]:
    return {path[0] for path in parse(text)}


def _ragged(text: str, path: FieldPath, ndim: int) -> int | None:
    ragged, *lengths = parse(text).get(path, (None,))
    if len(lengths) != ndim:
        return None
    if ragged is None and None in lengths:
        return lengths.index(None)
    return ragged


def is_ragged(text: str, path: FieldPath, ndim: int) -> bool:
    return _ragged(text, path, ndim) is not None


def ragged_dimension(text: str, path: FieldPath, ndim: int) -> int:
    return _ragged(text, path, ndim) or 0
