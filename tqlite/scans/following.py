"""`Store.follow`: the samples that are there, and then those that are put or changed."""

from collections.abc import Iterator

from tqlite.catalog import reads
from tqlite.disk.locks import Pin
from tqlite.engine import lookups, waiting
from tqlite.engine.engine import Handle
from tqlite.errors import SegmentMissingError
from tqlite.scans import samples
from tqlite.values.batch import Batch
from tqlite.values.expressions import Expression
from tqlite.values.sample import Sample


def follow(
    handle: Handle, name: str, where: Expression | None, limit: int | None, *, kept: bool
) -> Iterator[list[Sample]]:
    for page in samples.limited(_changes(handle, name, where, kept), limit):
        yield samples.of_batch(handle.engine.reader, page, [])


def _changes(handle: Handle, name: str, where: Expression | None, kept: bool) -> Iterator[Batch]:
    seen = 0

    def newer() -> int | None:
        version = handle.read(reads.version)
        return None if version == seen else version

    while True:
        version = waiting.until(handle, newer, None, "a change")
        scope = reads.Scope(reads.tables_for(kept=kept), commits=(seen + 1, version))
        partition = handle.read(reads.partition, name)
        for page in reads.pages(handle.read, partition, scope, reads.STAMPED):
            if matches := _matching(handle, page, scope, where):
                yield matches
        seen = version


def _matching(handle: Handle, page: Batch, scope: reads.Scope, where: Expression | None) -> Batch:
    reader = handle.engine.reader
    try:
        return lookups.matching(reader, page, where)
    except SegmentMissingError:  # Compaction has moved a value since the page was read.
        same = scope._replace(ids=(page.ids[0], page.ids[-1]))
    with Pin(handle.path):
        again = reads.pages(handle.read, page.partition, same, reads.STAMPED)
        return reads.merged([Batch(page.partition), *samples.matching(reader, again, where)])
