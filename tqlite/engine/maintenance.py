"""Freeing space on request: a full compaction, and dropping cleared samples."""

import functools
from collections.abc import Sequence
from itertools import groupby

import numpy as np

from tqlite.catalog import queries
from tqlite.catalog.changes import Changes
from tqlite.catalog.connection import Database
from tqlite.catalog.tables import ID_BITS, ID_MASK, KEPT
from tqlite.disk.segments import SIZE, slices
from tqlite.engine import buffer_files, compaction
from tqlite.engine.core import Core
from tqlite.engine.handle import Handle
from tqlite.engine.reclaim import collect_orphans, reclaim
from tqlite.engine.verification import Progress
from tqlite.errors import SegmentMissingError
from tqlite.values import tags
from tqlite.values.where import Test


def compact(handle: Handle, *, compress: bool = False, progress: Progress | None = None) -> None:
    """Rewrite every segment that has dead bytes or is small."""
    engine = handle.writer
    core, limit = engine.core, engine.core.appender.limit
    core.attach()
    core.appender.seal()
    with core.locks.buffers:
        buffer_files.remove_unrecorded(core)
    collect_orphans(core)
    reclaim(core)
    with core.locks.compaction:
        sealed = [_measured(core, segment) for segment in compaction.candidates(core)]
        small = sum(s.live < s.size or 2 * s.size < limit for s in sealed) > 1
        chosen = [
            s for s in sealed if compress or s.live < s.size or (small and 2 * s.size < limit)
        ]
        done, total = 0, sum(segment.live for segment in chosen)

        def moved(size: int) -> None:
            nonlocal done
            done += size
            if progress:
                progress(done, total)

        compaction.Compactor(core, compress=compress).run(chosen, moved)
    engine.upkeep.tidy()
    engine.upkeep.shrink_catalog(least=0)
    engine.upkeep.start()


def _measured(core: Core, segment: queries.SegmentUsage) -> queries.SegmentUsage:
    """With what a killed writer appended and never committed."""
    try:
        return segment._replace(size=max(segment.size, core.reader.size(segment.id)))
    except SegmentMissingError:
        return segment


def drop_cleared(handle: Handle, partition: str | None, where: Test | None) -> int:
    """Forget the cleared samples that match, and count them."""
    count = 0
    for found in handle.read(queries.partitions):
        first = 0
        while partition in (None, found.name) and (
            page := handle.read(queries.tag_page, found.id, KEPT, first, queries.PAGE)
        ):
            first = (page[-1][0] & ID_MASK) + 1
            decoded = tags.decode([tag for _, tag in page])
            numbers = [
                row for (row, _), tag in zip(page, decoded, strict=True) if not where or where(tag)
            ]
            count += _drop(handle, numbers)
    return count


def trim_cleared(handle: Handle, partition: str | None, max_bytes: int) -> int:
    """Forget the oldest cleared samples until their values take at most `max_bytes`."""

    def oldest(db: Database) -> list[int]:
        found = None if partition is None else queries.partition(db, partition)
        if partition is not None and found is None:
            return []
        part = found.id if found else None
        excess = sum(used.stored for used in queries.usage(db, part) if used.cleared) - max_bytes
        if excess <= 0 and max_bytes:
            return []
        numbers = queries.oldest_cleared(db, part, 16 * queries.PAGE)
        if not max_bytes:
            return numbers
        sizes = np.array([size for run in _runs(numbers) for size in _stored_sizes(db, run)])
        return numbers[: int(sizes.cumsum().searchsorted(excess)) + 1]

    count = 0
    while numbers := handle.read(oldest):
        count += _drop(handle, numbers)
    return count


def _runs(numbers: Sequence[int]) -> list[list[int]]:
    return [list(run) for _, run in groupby(numbers, lambda number: number >> ID_BITS)]


def _stored_sizes(db: Database, numbers: list[int]) -> list[int]:
    table = queries.by_numbers(db, numbers[0] >> ID_BITS, numbers, KEPT).table()
    sizes = np.zeros(table.size, np.int64)
    for layout, positions, matrix in table.groups:
        sizes[slice(None) if positions is None else positions] = matrix[
            :, layout.starts + SIZE
        ].sum(1)
    return sizes.tolist()  # type: ignore[no-any-return]


def _drop(handle: Handle, numbers: list[int]) -> int:
    def change(some: list[int], changes: Changes) -> None:
        for run in _runs(some):
            part = run[0] >> ID_BITS
            changes.delete(part, KEPT, queries.by_numbers(changes.db, part, run, KEPT))
            changes.drop_if_unused(part)

    for part in slices(np.ones(len(numbers), np.int64), 512):  # Commits that fit a full disk.
        handle.write(functools.partial(change, numbers[part]), freeing=True)
    return len(numbers)
