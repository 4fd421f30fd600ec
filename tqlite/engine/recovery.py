"""What `sync=False` leaves open: making it durable, or undoing it after a power cut."""

import os
from collections.abc import Iterable

import numpy as np

from tqlite.catalog import migration, reads
from tqlite.catalog.changes import Changes
from tqlite.catalog.connection import Database
from tqlite.catalog.reads import SegmentUsage
from tqlite.disk import files
from tqlite.disk.reader import Reader
from tqlite.errors import DamagedError
from tqlite.values.extents import slices


def sync_segments(directory: str, segments: Iterable[SegmentUsage]) -> None:
    """Sync what any process has appended and not synced."""
    for segment in segments:
        if segment.synced < segment.size and segment.live:
            path = files.segment_path(directory, segment.id)
            try:
                files.sync_path(path)
            except FileNotFoundError:
                continue  # Reclaimed since the list was read.
    files.sync_path(os.path.join(directory, "segments"))


def make_durable(directory: str, changes: Changes) -> None:
    """Let this commit, which is synced, cover every unsynced one before it."""
    sync_segments(directory, reads.segments(changes.db))
    changes.mark_synced()


def lost_data(db: Database, reader: Reader) -> bool:
    """Whether a committed value that was never synced fails its checksum."""
    since = reads.state(db).unsynced_since
    dirty = [s for s in reads.segments(db) if s.synced < s.size and s.live] if since else []
    if since is None or not dirty:
        return False
    numbers, synced = np.array([(s.id, s.synced) for s in dirty]).T
    scope = reads.Scope(commits=(since, reads.version(db)))
    for _, batch in reads.all_pages(reads.within(db), scope, reads.UNCHECKED):
        for field, _, extents in batch.all_columns():
            at = np.searchsorted(numbers, extents.segments).clip(max=len(numbers) - 1)
            beyond = extents.offsets + extents.sizes > synced[at]
            suspect = extents[beyond & (numbers[at] == extents.segments)]
            try:
                for part in slices(suspect.sizes):
                    reader.check_all(suspect[part], field.itemsize)
            except DamagedError:
                return True
    return False


def repair_copy(db: Database, reader: Reader) -> None:
    """Recover a reader's private copy of the catalog, as the next writer will the real one."""
    if lost_data(db, reader):
        migration.upgrade(db)
        changes = Changes(db, durable=True)
        changes.roll_back_unsynced()
        changes.finish()
