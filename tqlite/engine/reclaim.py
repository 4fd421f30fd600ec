"""Unlinking the segments that hold nothing live."""

import contextlib
import os
import time

from tqlite import crashpoints
from tqlite.catalog import queries
from tqlite.catalog.queries import SegmentUsage
from tqlite.disk import files, reserve
from tqlite.disk.segments import segment_files, segment_path
from tqlite.engine.core import Core

GRACE = 3600.0  # Seconds that other hosts' readers get, where their pins cannot be seen.
_WORTH_SEALING = 1 << 20
_STALE_DRAFT = 3600.0


def reclaim(core: Core) -> bool:
    """Unlink dead segments that nobody appends to or pins. Returns whether any must wait."""
    dead = core.read(queries.dead_segments)
    own = core.appender.current
    if own and own.size >= min(_WORTH_SEALING, core.appender.limit // 4) and not own.leases:
        if any(segment.id == own.number for segment in dead):
            core.appender.seal()
    sealed = [segment for segment in dead if not core.locks.appending(segment.id)]
    due = {s.id for s in _past_grace(core, sealed) if not core.locks.pinned(s.id)}
    if not due:
        return bool(sealed)
    # Read again, now that they can no longer gain a value.
    dead = [segment for segment in core.read(queries.dead_segments) if segment.id in due]
    if core.host.shared or any(segment.synced for segment in dead):
        # What a power cut returns to, and what other hosts read, must not name them. One that was
        # never synced is in no such state, so scratch data is freed without ever reaching the disk.
        _flush_making_room(core)
    free = [segment.id for segment in dead if not core.locks.pinned(segment.id)]
    for number in free:
        files.remove(segment_path(core.path, number))
        crashpoints.reached("reclaim:unlinked")
    core.reader.forget(free)
    if free:
        core.write(lambda changes: changes.forget_segments(free), durable=False, freeing=True)
        reserve.keep(core.path)
    return len(free) < len(sealed)


def _flush_making_room(core: Core) -> None:
    try:
        core.flush()
    except OSError:
        reserve.spend(core.path)
        core.flush()


def _past_grace(core: Core, dead: list[SegmentUsage]) -> list[SegmentUsage]:
    if core.host.mount.locks_trusted:
        return dead
    now = time.time()
    if unmarked := [segment.id for segment in dead if segment.died is None]:
        core.write(lambda changes: changes.mark_dead(unmarked, now), freeing=True)
    grace = float(os.environ.get("TQLITE_GRACE", GRACE))
    return [s for s in dead if now - (now if s.died is None else s.died) >= grace]


def collect_orphans(core: Core) -> None:
    """Remove what crashes left: segments that the catalog does not know, and half-made files."""
    on_disk = segment_files(core.path)  # First: a segment is in the catalog before it is on disk.
    known = {segment.id for segment in core.read(queries.segments)}
    for number in on_disk:
        if (
            number not in known
            and not core.locks.appending(number)
            and not core.locks.pinned(number)
        ):
            files.remove(segment_path(core.path, number))
    for folder in (core.path, os.path.join(core.path, "hosts")):
        with contextlib.suppress(FileNotFoundError):
            for entry in list(os.scandir(folder)):
                if (
                    entry.name.endswith(".tmp")
                    and time.time() - entry.stat().st_mtime > _STALE_DRAFT
                ):
                    files.remove(entry.path)
