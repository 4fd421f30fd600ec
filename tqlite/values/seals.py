"""Seals: the checksums that tie a sample's extents and its tag to its key and partition.

With them, neither a damaged row nor a damaged index passes for another sample. The catalog adds the
low bits of the schema's id to the seal of the extents.
"""

from collections.abc import Iterable, Iterator
from itertools import repeat
from zlib import crc32

SCHEMA_BITS = (1 << 31) - 1


def starts(partition: str, keys: Iterable[bytes]) -> Iterator[int]:
    """What both seals of each sample start from."""
    return map(crc32, keys, repeat(crc32(partition.encode())))


def of(starts: Iterable[int], sealed: Iterable[bytes]) -> Iterator[int]:
    return map(crc32, sealed, starts)


def of_row(partition: str, key: object, schema: object, sealed: object) -> int | None:
    """For what SQLite gives, however damaged. A tag's seal is that with the schema 0."""
    if not (isinstance(key, bytes) and isinstance(schema, int) and isinstance(sealed, bytes)):
        return None
    return next(of(starts(partition, [key]), [sealed])) + (schema & SCHEMA_BITS)
