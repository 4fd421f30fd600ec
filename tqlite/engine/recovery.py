"""What `sync=False` leaves open: making it durable, and undoing it if a power cut got there
first."""

import os
from collections.abc import Iterable

import numpy as np

from tqlite.catalog import queries
from tqlite.catalog.changes import Changes
from tqlite.catalog.connection import Database
from tqlite.catalog.queries import SegmentUsage
from tqlite.disk import files
from tqlite.disk.segments import HEAD, OFFSET, SIZE, Reader, segment_path, slices
from tqlite.errors import DamagedError


def sync_segments(directory: str, segments: Iterable[SegmentUsage]) -> None:
    """Sync what any process has appended and not synced."""
    for segment in segments:
        if segment.synced < segment.size and segment.live:
            path = segment_path(directory, segment.id)
            try:
                files.sync_path(path)
            except FileNotFoundError:
                continue  # Reclaimed since the list was read.
    files.sync_path(os.path.join(directory, "segments"))


def make_durable(directory: str, changes: Changes) -> None:
    """Let this commit, which is synced, cover every unsynced one before it."""
    sync_segments(directory, queries.segments(changes.db))
    changes.mark_synced()


def lost_data(db: Database, reader: Reader) -> bool:
    """Whether a committed value that was never synced fails its checksum."""
    since = queries.state(db).unsynced_since
    dirty = [s for s in queries.segments(db) if s.synced < s.size and s.live] if since else []
    if since is None or not dirty:
        return False
    numbers, synced = np.array([(s.id, s.synced) for s in dirty]).T
    for rows in queries.written_since(db, since):
        table = rows.table()
        for path in table.all_paths():
            for field, _, extents in table.columns(path):
                at = np.searchsorted(numbers, extents[:, HEAD] >> 32).clip(max=len(numbers) - 1)
                beyond = extents[:, OFFSET] + extents[:, SIZE] > synced[at]
                suspect = extents[beyond & (numbers[at] == extents[:, HEAD] >> 32)]
                try:
                    for part in slices(suspect[:, SIZE]):
                        reader.read(suspect[part], field.itemsize, verify=True)
                except DamagedError:
                    return True
    return False


def roll_back(changes: Changes) -> None:
    changes.roll_back_unsynced()
    changes.mark_synced()


def repair_copy(db: Database, reader: Reader) -> None:
    """Recover a reader's private copy of the catalog, as the next writer will recover the
    real one."""
    if lost_data(db, reader):
        changes = Changes(db, durable=True)
        roll_back(changes)
        changes.finish()
