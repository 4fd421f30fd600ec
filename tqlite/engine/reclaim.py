"""Unlinking the segments that hold nothing live."""

import contextlib
import os
import time
from typing import TYPE_CHECKING

from tqlite import crashpoints
from tqlite.catalog import reads
from tqlite.catalog.reads import SegmentUsage
from tqlite.disk import files, reserve
from tqlite.disk.files import segment_files, segment_path

if TYPE_CHECKING:
    from tqlite.engine.engine import Engine

GRACE = 3600.0  # Seconds that other hosts' readers get, where their pins cannot be seen.
_DEAD = "live = 0"
_WORTH_SEALING = 1 << 20
_STALE_DRAFT = 3600.0


def reclaim(engine: "Engine") -> bool:
    """Unlink dead segments that nobody appends to or pins. Returns whether any must wait."""
    dead = engine.read(reads.segments, _DEAD)
    current = engine.appender.current
    if current and current.size >= min(_WORTH_SEALING, engine.segment_limit // 4):
        if not current.leases and any(segment.id == current.number for segment in dead):
            engine.appender.seal()
    sealed = [segment for segment in dead if not engine.locks.appending(segment.id)]
    unpinned = [s.id for s in _past_grace(engine, sealed) if not engine.locks.pinned(s.id)]
    with contextlib.ExitStack() as stack:
        due = set()
        for number in filter(engine.locks.start_reclaiming, unpinned):
            stack.callback(engine.locks.stop_reclaiming, number)
            due.add(number)
        return (_unlink(engine, due) if due else 0) < len(sealed)


def _unlink(engine: "Engine", due: set[int]) -> int:
    """Read again which are dead, now that none can gain a value, and count those freed."""
    dead = [segment for segment in engine.read(reads.segments, _DEAD) if segment.id in due]
    if engine.host.shared or any(segment.synced for segment in dead):
        # What a power cut returns to, and what other hosts read, must not name them. One that was
        # never synced is in no such state, so scratch data is freed without ever reaching the disk.
        reserve.spending_if_need_be(engine.path, engine.flush, OSError)
    free = [segment.id for segment in dead if not engine.locks.pinned(segment.id)]
    for number in free:
        files.remove(segment_path(engine.path, number))
        crashpoints.reached("reclaim:unlinked")
    engine.reader.forget(free)
    if free:
        engine.commit(lambda changes: changes.forget_segments(free), durable=False, freeing=True)
        reserve.keep(engine.path)
    return len(free)


def _past_grace(engine: "Engine", dead: list[SegmentUsage]) -> list[SegmentUsage]:
    if engine.host.mount.locks_trusted:
        return dead
    now = time.time()
    if unmarked := [segment.id for segment in dead if segment.died is None]:
        engine.commit(lambda changes: changes.mark_dead(unmarked, now), freeing=True)
    grace = float(os.environ.get("TQLITE_GRACE", GRACE))
    return [s for s in dead if now - (now if s.died is None else s.died) >= grace]


def collect_orphans(engine: "Engine") -> None:
    """Remove what crashes left: segments that the catalog does not know, and half-made files."""
    on_disk = segment_files(engine.path)  # First: a segment is in the catalog before it is on disk.
    known = {segment.id for segment in engine.read(reads.segments)}
    for number in set(on_disk) - known:
        if not engine.locks.appending(number) and not engine.locks.pinned(number):
            files.remove(segment_path(engine.path, number))
    for folder in (engine.path, os.path.join(engine.path, "hosts")):
        with contextlib.suppress(FileNotFoundError):
            for draft in [entry for entry in os.scandir(folder) if entry.name.endswith(".tmp")]:
                if time.time() - draft.stat().st_mtime > _STALE_DRAFT:
                    files.remove(draft.path)
