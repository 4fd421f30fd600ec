"""Checking a whole store."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tqlite.catalog import reads, sharing
from tqlite.catalog.ledger import Ledger
from tqlite.disk.locks import Pin
from tqlite.engine import buffer_files
from tqlite.engine.compaction import Progress
from tqlite.engine.engine import Handle
from tqlite.engine.reading import ValueReader
from tqlite.errors import DamagedError
from tqlite.values import tags
from tqlite.values.batch import Batch
from tqlite.values.extents import slices
from tqlite.values.names import FieldPath, shown


class Problem(NamedTuple):
    """Something that `Store.verify` found: a `message`, and the `partition`, `key` and `field` that
    it is about. Damage to the catalog itself has only a message."""

    message: str
    partition: str | None = None
    key: str | None = None
    field: str | FieldPath | None = None

    def __str__(self) -> str:
        return self.message


def verify(handle: Handle, progress: Progress | None = None) -> Iterator[Problem]:
    try:
        with Pin(handle.path):
            yield from _problems(handle, progress or (lambda done, total: None))
    except DamagedError as error:
        yield Problem(str(error))


def _problems(handle: Handle, progress: Progress) -> Iterator[Problem]:
    for text in handle.read(reads.integrity):
        yield Problem(f"the catalog is damaged: {text}")
    version = handle.read(reads.version)
    ledger = Ledger(counts_sharing=handle.read(sharing.is_used))
    done, total = 0, sum(used.stored for used in handle.read(reads.usage))
    rows_intact = True
    for table, page in reads.all_pages(handle.read, parts=reads.UNCHECKED):
        damaged = {row.number: row for row in handle.read(reads.damaged, page, table)}
        for row in damaged.values():
            rows_intact = False
            yield Problem(row.message, page.partition.name, row.key)
        batch = page.where(number not in damaged for number in page.numbers)
        ledger.count(table, batch, +1)
        yield from _damaged_tags(batch)
        reader = ValueReader.of(handle.engine.reader, batch, unmapped=True)
        for column in batch.all_columns():
            for piece in map(column.part, slices(column.extents.sizes.clip(0, 1 << 40))):
                for row_at, cause in reader.damaged(piece):
                    about = batch.partition.name, batch.keys[row_at], shown(column.field.path)
                    yield Problem(reader.located(column, row_at, cause), *about)
                done += int(piece.extents.sizes.sum())
                progress(done, max(done, total))
    for name, record in handle.read(buffer_files.records).items():
        for field, message in buffer_files.problems(handle.path, record):
            if handle.read(buffer_files.record, name) == record:
                yield Problem(message, name, None, shown(field.path))
    # Writers move both the rows and the totals while we count.
    if rows_intact and not handle.read(ledger.matches) and handle.read(reads.version) == version:
        yield Problem("the catalog is damaged: its totals do not match its rows")


def _damaged_tags(batch: Batch) -> Iterator[Problem]:
    if not _readable(batch.tag_texts):
        name = batch.partition.name
        for key, text in zip(batch.keys, batch.tag_texts, strict=True):
            if not _readable([text]):
                yield Problem(f"the tag of key {key!r} in partition {name!r} is damaged", name, key)


def _readable(texts: Sequence[str]) -> bool:
    try:
        tags.decode(texts)
    except DamagedError:
        return False
    return True
