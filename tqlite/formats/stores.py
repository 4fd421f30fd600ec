"""Putting a stream of samples into a store, all or nothing."""

from collections.abc import Iterable, Iterator
from typing import Any

from tqlite.catalog import reads
from tqlite.catalog.changes import Terms
from tqlite.catalog.connection import Database
from tqlite.catalog.copying import Scratch
from tqlite.engine.engine import Handle
from tqlite.engine.put import ABSENT, Block, Put, value_blocks
from tqlite.errors import AlreadyExistsError, InvalidInputError, brief
from tqlite.formats.records import Placed
from tqlite.values.objects import Encoder, Raw
from tqlite.values.sample import Sample
from tqlite.values.stamps import UNKNOWN

NO_REPLACING = "to put over it, pass replace=True (--force in a shell)"
NUMBERED = (
    "with no key column, rows are keyed by their number; name one with key= (--key in a shell), "
    "or use another partition"
)

_ROWS_A_PUT, _BYTES_A_PUT = 4096, 8 << 20
_SEEN = "BEGIN; CREATE TABLE seen (part, key, place, PRIMARY KEY (part, key)) WITHOUT ROWID"


def put_all(handle: Handle, samples: Iterable[Sample], refusal: str | None) -> int:
    """Put each sample over any with its key. Given a `refusal`, raise with that advice instead."""

    def put(batch: list[Sample]) -> Put:
        name, kept, keys = batch[0].partition, batch[0].cleared, [sample.key for sample in batch]
        if refusal and not kept:
            if taken := handle.read(reads.any_by_keys, name, keys):
                raise AlreadyExistsError(
                    f"partition {brief(name)} of {handle.path} has key {brief(taken.keys[0])} "
                    f"already; {refusal}"
                )
        stamps = [sample._stamps for sample in batch] if _is_stamped(batch[0]) else ()
        # The refusal is for a key that is put meanwhile.
        terms = Terms(replacing_refused=refusal, kept=kept, stamps=stamps)
        return Put(name, keys, [sample._tag for sample in batch], _blocks(batch), terms)

    return handle.put_stream(map(put, _batches(samples)))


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
    if isinstance(value, dict | list | tuple | set):
        items = value.values() if isinstance(value, dict) else value
        return 64 * len(value) + sum(map(_size, items))
    if isinstance(value, Raw) and hasattr(value, "data"):
        return len(value.data)
    return len(value) if isinstance(value, str | bytes) else getattr(value, "nbytes", 0)


def without_repeats(source: str, placed: Placed) -> Iterator[Sample]:
    """Refuse a key that comes twice, as the second would silently replace the first.

    The keys seen so far are in a temporary database, so that memory stays bounded.
    """
    seen = Scratch()
    seen.run(lambda db: db.executescript(_SEEN))
    waiting: list[tuple[str, str, str]] = []
    for place, sample in placed:
        if not sample.cleared:
            waiting.append((sample.partition, sample.key, place))
        if len(waiting) >= _ROWS_A_PUT:
            seen.run(_remember, source, waiting)
            waiting = []
        yield sample
    seen.run(_remember, source, waiting)


def _remember(db: Database, source: str, keys: list[tuple[str, str, str]]) -> None:
    for row in keys:
        if not db.execute("INSERT OR IGNORE INTO seen VALUES (?,?,?)", row).rowcount:
            sql = "SELECT place FROM seen WHERE part = ? AND key = ?"
            [(first,)] = db.execute(sql, row[:2]).fetchall()
            _, key, place = row
            raise InvalidInputError(
                f"{source}, {place}: key {brief(key)} is a duplicate of {first}"
            )
