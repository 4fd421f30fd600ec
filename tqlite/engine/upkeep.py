"""The work that keeps disk and descriptors in step with the live data, without being asked."""

import collections
import contextlib
import functools
import logging
import sys
import threading
import time
from typing import TYPE_CHECKING

from tqlite.catalog import reads
from tqlite.disk import arena, calls, reserve
from tqlite.engine import buffer_files, compaction
from tqlite.engine.reclaim import collect_orphans, reclaim
from tqlite.errors import TqliteError

if TYPE_CHECKING:
    from tqlite.engine.engine import Engine

log = logging.getLogger("tqlite")

TICK = 1.0
IDLE = 10.0  # An open segment cannot be reclaimed by others, so an idle writer seals its own.
PUBLISH_EVERY = 2.0
_BACKGROUND_SHARE = 0.05  # Of the writer's time, for publishing and for trying again.
_SMALL_SEGMENTS = 128  # More of them are merged.
_FREE_PAGES = 2048
_LOUD_FAILURES = {3 * 10**n for n in range(9)}


class Upkeep:
    """Tidies after writes, in the writer's thread, and once a second in a thread of its own."""

    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        # What commits have done since the last tidying: made a segment, emptied one, freed bytes.
        self.grew, self.emptied, self.freed = False, False, 0
        self._unfinished = False
        self._next_try = self._next_publication = 0.0
        self._failures = collections.Counter[str]()  # In a row, by the kind of work.
        self._stops: dict[None, threading.Event] = {}  # Of the running thread. One step sets it.
        self._ticking = threading.Lock()
        self._last_tick = calls.Call()

    def start(self) -> None:
        if not self._stops:
            self._start()

    @calls.shielded
    def _start(self) -> None:
        stop = threading.Event()
        if self._stops.setdefault(None, stop) is stop and not sys.is_finalizing():
            thread = threading.Thread(
                target=self._run, args=[stop], name="tqlite-upkeep", daemon=True
            )
            with contextlib.suppress(RuntimeError):  # The interpreter is exiting.
                thread.start()

    def stop(self) -> None:
        if stop := self._stops.pop(None, None):
            stop.set()
            self._last_tick.cancel()
        arena.release()

    def finish(self) -> None:
        """As the last handle that writes closes."""
        self.stop()
        with self._ticking, contextlib.suppress(OSError, TqliteError):  # The flush matters more.
            self._engine.appender.seal()
            if self._engine.host.writing:
                self.tidy()
                self._engine.shrink_catalog(_FREE_PAGES)

    def after_write(self) -> None:
        self.start()
        overdue = self._unfinished and time.monotonic() > self._next_try
        if overdue or self.grew or self.emptied or self.freed > self._engine.segment_limit // 16:
            self.tidy()

    @calls.shielded
    def compact(self, compress: bool, progress: compaction.Progress | None) -> None:
        """Free all dead space now."""
        engine = self._engine
        engine.appender.seal()
        engine.locks.buffers.run(lambda: buffer_files.remove_unrecorded(engine))
        collect_orphans(engine)
        reclaim(engine)
        engine.locks.compaction.run(lambda: compaction.compact_all(engine, compress, progress))
        self.tidy()
        engine.shrink_catalog(0)
        self.start()

    def tidy(self) -> None:
        """The write before it is committed, so a failure here is not the caller's."""
        engine, started = self._engine, time.monotonic()
        grew, freed = self.grew, self.freed
        self.grew, self.emptied, self.freed = False, False, 0
        try:
            engine.check_open()
            if grew:
                reserve.keep(engine.path)
            self._unfinished = reclaim(engine)
            self._compact_if_wasteful(freed)
            if engine.read(reads.free_pages) > _FREE_PAGES:
                self._unfinished = True
            self._failures.pop("freeing space", None)
        except (OSError, TqliteError) as error:
            self._unfinished = True
            self._failed("freeing space", error)
        self._next_try = started + (time.monotonic() - started) / _BACKGROUND_SHARE

    def _compact_if_wasteful(self, freed: int) -> None:
        """Keep dead bytes under the live ones plus a segment, and merge crowds of small segments.

        Emptying a segment that is half dead frees more than it copies. So copying as much as the
        last writes freed keeps up with them, and bounds what any one of them waits.
        """
        engine, limit = self._engine, self._engine.segment_limit
        count, size, live, _ = engine.read(reads.segment_totals)
        wasteful = size - live > live + limit
        crowded = count > _SMALL_SEGMENTS + 4 * size // limit

        def compact() -> None:
            sealed = [s for s in compaction.candidates(engine) if not engine.locks.pinned(s.id)]
            chosen = [s for s in sealed if 2 * s.occupied < s.size] if wasteful else []
            if crowded and not chosen:
                small = sorted((s for s in sealed if 4 * s.size < limit), key=lambda s: s.size)
                chosen = small if len(small) > _SMALL_SEGMENTS // 2 else []
            groups = list(compaction.steps(chosen, limit))
            now = groups[: 1 + freed // limit]
            if now:
                compaction.Compactor(engine).run([segment for group in now for segment in group])
            self._unfinished |= len(now) < len(groups)

        def postpone() -> None:  # Another is at it, maybe for minutes.
            self.freed += freed
            self._unfinished = True

        if wasteful or crowded:
            engine.locks.compaction.run(compact, if_busy=postpone)

    def _failed(self, work: str, error: Exception) -> None:
        self._failures[work] += 1
        count = self._failures[work]
        level = logging.WARNING if count in _LOUD_FAILURES else logging.DEBUG
        message = "%s: %s has failed %d times in a row, and is tried again: %s"
        log.log(level, message, self._engine.path, work, count, error)

    def _run(self, stop: threading.Event) -> None:
        while not stop.wait(TICK):
            call = self._last_tick = calls.Call()
            try:
                call.run(functools.partial(self._tick_unless_stopped, stop))
                self._failures.pop("upkeep", None)
            except calls.Cancelled:
                return
            except Exception as error:
                self._failed("upkeep", error)

    def _tick_unless_stopped(self, stop: threading.Event) -> None:
        with self._ticking:
            if not stop.is_set():
                self._tick()

    def _tick(self) -> None:
        engine = self._engine
        engine.reader.forget_deleted()
        engine.locks.drop_released_pins()
        arena.release_if_idle()
        if not engine.host.writing:
            return
        engine.check_open()
        if engine.host.shared:
            engine.host.beat()
            if (started := time.monotonic()) >= self._next_publication:
                engine.publish()
                cost = time.monotonic() - started
                self._next_publication = started + max(PUBLISH_EVERY, cost / _BACKGROUND_SHARE)
        if engine.appender.current and time.monotonic() - engine.appender.last_used > IDLE:
            engine.appender.seal()
            self._unfinished = True
        if self._unfinished or self.freed:
            self.tidy()
            engine.shrink_catalog(_FREE_PAGES)
