"""How many samples a task has finished, and how fast lately."""

from typing import NamedTuple

from tqlite.values import stamps

_WINDOW = 60_000_000  # A minute.


class Progress(NamedTuple):
    """The rate is measured from the older of two marks, each a time and a count. A new mark is set
    once the newer is a minute old, so the rate covers at least that, and at least one batch."""

    finished: int = 0
    finished_at: int = 0
    older_at: int = 0
    older: int = 0
    newer_at: int = 0
    newer: int = 0

    def after(self, count: int, since: int, now: int) -> "Progress":
        """With a batch more, which was held `since` then."""
        if not self.older_at:
            first_mark = max(1, since), self.finished
            return Progress(self.finished, 0, *first_mark, *first_mark).after(count, since, now)
        finished, now = self.finished + count, max(now, self.finished_at)
        if now - self.newer_at < _WINDOW:
            return self._replace(finished=finished, finished_at=now)
        return Progress(finished, now, self.newer_at, self.newer, now, finished)

    def rate(self, until: int) -> float | None:
        """In samples a second."""
        if not self.older_at or until <= self.older_at:
            return None
        return (self.finished - self.older) / stamps.in_seconds(until - self.older_at)
