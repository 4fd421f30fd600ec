"""Puts of the samples that another store has, or that an export has from one."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tqlite.catalog import reads
from tqlite.catalog.changes import Terms
from tqlite.engine.engine import Handle
from tqlite.engine.put import ABSENT, Block, Put, value_blocks
from tqlite.errors import AlreadyExistsError, brief
from tqlite.values.objects import Encoder, Raw
from tqlite.values.sample import Sample
from tqlite.values.stamps import UNKNOWN

NO_REPLACING = "to put over it, pass replace=True (--force in a shell)"

_ROWS_A_PUT, _BYTES_A_PUT = 4096, 8 << 20


def puts(samples: Iterable[Sample], partition: str | None = None) -> Iterator[Put]:
    """Into that partition, or else each into its own."""
    for batch in _batches(samples):
        stamps = [sample._stamps for sample in batch] if _is_stamped(batch[0]) else ()
        keys, tags = [sample.key for sample in batch], [sample._tag for sample in batch]
        name = batch[0].partition if partition is None else partition
        yield Put(name, keys, tags, _blocks(batch), Terms(kept=batch[0].cleared, stamps=stamps))


def check_free(handle: Handle, put: Put, advice: str) -> None:
    if not put.terms.kept and (taken := handle.read(reads.any_by_keys, put.partition, put.keys)):
        raise AlreadyExistsError(
            f"partition {brief(put.partition)} of {handle.path} has key {brief(taken.keys[0])} "
            f"already; {advice}"
        )


def put_all(handle: Handle, samples: Iterable[Sample], *, replace: bool) -> int:
    def checked(put: Put) -> Put:
        check_free(handle, put, NO_REPLACING)
        # And for a key that is put meanwhile:
        return put._replace(terms=put.terms._replace(replacing_refused=NO_REPLACING))

    return handle.put_stream(puts(samples) if replace else map(checked, puts(samples))).samples


def _is_stamped(sample: Sample) -> bool:
    return sample._stamps != UNKNOWN


def _blocks(batch: list[Sample]) -> Iterator[Block]:
    for path in sorted({path for sample in batch for path in sample._values}):
        values = [sample._values.get(path, ABSENT) for sample in batch]
        yield from value_blocks(path, values, Encoder())


def _batches(samples: Iterable[Sample]) -> Iterator[list[Sample]]:
    batch: dict[str, Sample] = {}
    size, kind = 0, None
    for sample in samples:
        full = len(batch) >= _ROWS_A_PUT or size >= _BYTES_A_PUT
        its_kind = sample.partition, sample.cleared, _is_stamped(sample)
        if batch and (full or sample.key in batch or kind != its_kind):
            yield list(batch.values())
            batch, size = {}, 0
        batch[sample.key], kind = sample, its_kind
        size += _size(sample._values)
    if batch:
        yield list(batch.values())


def _size(value: Any) -> int:
    """Roughly the memory that a value takes."""
    if isinstance(value, Mapping | list | tuple | set):
        items = value.values() if isinstance(value, Mapping) else value
        are_numbers = {int, float}.issuperset(map(type, items))
        return 64 * len(value) + (0 if are_numbers else sum(map(_size, items)))
    if isinstance(value, Raw) and hasattr(value, "data"):
        return len(value.data)
    return len(value) if isinstance(value, str | bytes) else getattr(value, "nbytes", 0)
