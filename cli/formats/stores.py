"""Putting a stream of samples into a store, all or nothing."""

import contextlib
import sqlite3
from collections.abc import Iterable, Iterator
from typing import Any

from tqlite.catalog import queries
from tqlite.engine.handle import Handle
from tqlite.engine.staging import Put
from tqlite.errors import InvalidInputError, brief
from tqlite.values import tags
from tqlite.values.blocks import ABSENT, value_blocks
from tqlite.values.objects import Encoder, Pickled, RawImage, RawTensor

from ..samples import Sample

_ROWS_A_PUT, _BYTES_A_PUT = 4096, 8 << 20


def put_all(handle: Handle, samples: Iterable[Sample], refusal: str | None) -> int:
    """Each sample is put over any with its key. With a `refusal` that is an error, and this
    its"""

    def puts() -> Iterator[Put]:
        for batch in _batches(samples):
            keys = [sample.key for sample in batch]
            if (
                refusal
                and not batch[0].cleared
                and (taken := handle.read(queries.named_by_keys, batch[0].partition, keys).keys)
            ):
                raise InvalidInputError(
                    f"partition {brief(batch[0].partition)} of {handle.path} has key "
                    f"{brief(taken[0])} already; {refusal}"
                )
            own, paths = (
                [sample.tag for sample in batch],
                sorted({path for sample in batch for path in sample.fields}),
            )
            blocks = (
                block
                for path in paths
                for block in value_blocks(
                    path, [s.fields.get(path, ABSENT) for s in batch], Encoder()
                )
            )
            yield Put(
                batch[0].partition,
                keys,
                own,
                tags.encode(own),
                blocks,
                cleared=batch[0].cleared,
            )

    return handle.put_stream(puts())


def _batches(samples: Iterable[Sample]) -> Iterator[list[Sample]]:
    batch: dict[str, Sample] = {}
    size, kind = 0, None
    for sample in samples:
        full = len(batch) >= _ROWS_A_PUT or size >= _BYTES_A_PUT
        if batch and (full or sample.key in batch or kind != (sample.partition, sample.cleared)):
            yield list(batch.values())
            batch, size = {}, 0
        batch[sample.key], kind = sample, (sample.partition, sample.cleared)
        size += _size(sample.fields)
    if batch:
        yield list(batch.values())


def _size(value: Any) -> int:
    """Roughly the memory that a value takes."""
    if isinstance(value, dict | list | tuple | set):
        return 64 * len(value) + sum(
            map(_size, value.values() if isinstance(value, dict) else value)
        )
    if isinstance(value, RawTensor | RawImage | Pickled):
        return len(value.data)
    return len(value) if isinstance(value, str | bytes) else getattr(value, "nbytes", 0)


def without_repeats(source: str, placed: Iterable[tuple[str, Sample]]) -> Iterator[Sample]:
    """Refuse a key that comes twice, as the second would silently replace the first.

    The keys seen so far are in a temporary database, so that memory stays bounded.
    """
    with contextlib.closing(sqlite3.connect("")) as seen:
        seen.execute("CREATE TABLE seen (part, key, place, PRIMARY KEY (part, key)) WITHOUT ROWID")
        for place, sample in placed:
            row = (sample.partition, sample.key, place)
            if (
                not sample.cleared
                and not seen.execute("INSERT OR IGNORE INTO seen VALUES (?,?,?)", row).rowcount
            ):
                [(first,)] = seen.execute(
                    "SELECT place FROM seen WHERE part = ? AND key = ?", row[:2]
                )
                raise InvalidInputError(
                    f"{source}, {place}: key {brief(sample.key)} is a duplicate of {first}"
                )
            yield sample
