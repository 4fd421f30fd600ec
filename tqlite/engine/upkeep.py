"""The work that keeps disk and descriptors in step with the live data, without being asked."""

import logging
import threading
import time

from tqlite.catalog import queries
from tqlite.disk import arena, reserve
from tqlite.engine import compaction
from tqlite.engine.core import Core
from tqlite.engine.reclaim import reclaim
from tqlite.errors import TqliteError

log = logging.getLogger("tqlite")

TICK = 1.0
IDLE = 10.0  # An open segment cannot be reclaimed by others, so an idle writer seals its own.
PUBLISH_EVERY = 2.0
_BACKGROUND_SHARE = 0.05  # Of the writer's time, for publishing and for trying again.
_SMALL_SEGMENTS = 128  # More of them are merged.
_FREE_PAGES = 2048


class Upkeep:
    """Tidies after writes, in the writer's thread, and once a second in a thread of its own."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._segments_seen = core.segments_made
        self._unfinished = False
        self._next_try = self._next_publication = 0.0
        self._stop = threading.Event()
        self._starting = threading.Lock()
        self.thread: threading.Thread | None = None

    def start(self) -> None:
        if self.thread is None:
            with self._starting:
                if self.thread is None:
                    thread = threading.Thread(target=self._run, name="tqlite-upkeep", daemon=True)
                    try:
                        thread.start()
                    except RuntimeError:  # The interpreter is exiting.
                        return
                    self.thread = thread

    def stop(self) -> None:
        self._stop.set()
        arena.release()
        if self.thread and self.thread is not threading.current_thread():
            self.thread.join()

    def after_write(self) -> None:
        self.start()
        overdue = self._unfinished and time.monotonic() > self._next_try
        core = self._core
        changed = core.emptied or core.segments_made != self._segments_seen
        if overdue or changed or core.freed > core.appender.limit // 16:
            self.tidy()

    def tidy(self) -> None:
        """The write before it is committed, so a failure here is not the caller's."""
        core, started = self._core, time.monotonic()
        freed, core.freed, core.emptied = core.freed, 0, False
        grew, self._segments_seen = core.segments_made != self._segments_seen, core.segments_made
        try:
            core.check_open()
            if grew:
                reserve.keep(core.path)
            self._unfinished = reclaim(core)
            self._compact_if_wasteful(freed)
            if core.read(queries.free_pages) > _FREE_PAGES:
                self._unfinished = True
        except (OSError, TqliteError) as error:
            self._unfinished = True
            log.debug("%s: tidying up failed, and is tried again: %s", core.path, error)
        self._next_try = started + (time.monotonic() - started) / _BACKGROUND_SHARE

    def _compact_if_wasteful(self, freed: int) -> None:
        """Keep dead bytes under the live ones plus a segment, and merge crowds of small segments.

        Emptying a segment that is half dead frees more than it copies. So copying as much as the
        last writes freed keeps up with them, and bounds what any one of them waits.
        """
        core, limit = self._core, self._core.appender.limit
        count, size, live = core.read(queries.segment_totals)
        wasteful = size - live > live + limit
        crowded = count > _SMALL_SEGMENTS + 4 * size // limit
        if not (wasteful or crowded):
            return
        if not core.locks.compaction.acquire(wait=False):  # Another is at it, maybe for minutes.
            core.freed += freed
            self._unfinished = True
            return
        try:
            sealed = [s for s in compaction.candidates(core) if not core.locks.pinned(s.id)]
            chosen = [s for s in sealed if 2 * s.live < s.size] if wasteful else []
            if crowded and not chosen:
                small = sorted((s for s in sealed if 4 * s.size < limit), key=lambda s: s.size)
                chosen = small if len(small) > _SMALL_SEGMENTS // 2 else []
            groups = list(compaction.steps(chosen, limit))
            now = groups[: 1 + freed // limit]
            if now:
                compaction.Compactor(core).run([segment for group in now for segment in group])
            self._unfinished |= len(now) < len(groups)
        finally:
            core.locks.compaction.release()

    def _run(self) -> None:
        while not self._stop.wait(TICK):
            try:
                self._tick()
            except (OSError, TqliteError) as error:
                log.debug("%s: upkeep failed, and is tried again: %s", self._core.path, error)

    def _tick(self) -> None:
        core = self._core
        core.reader.forget_deleted()
        arena.release_if_idle()
        if not core.host.writing:
            return
        core.check_open()
        if core.host.shared:
            core.host.beat()
            if (started := time.monotonic()) >= self._next_publication:
                core.publish()
                cost = time.monotonic() - started
                self._next_publication = started + max(PUBLISH_EVERY, cost / _BACKGROUND_SHARE)
        if core.appender.current and time.monotonic() - core.appender.last_used > IDLE:
            core.appender.seal()
            self._unfinished = True
        if self._unfinished or core.freed:
            self.tidy()
            self.shrink_catalog()

    def shrink_catalog(self, least: int = _FREE_PAGES) -> None:
        if self._core.read(queries.free_pages) > least:
            with self._core.locks.commit:
                self._core.checkpoint(vacuum=True)
