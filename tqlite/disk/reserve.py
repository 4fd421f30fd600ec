"""Space set aside so that a full disk can still be cleared and compacted."""

import contextlib
import os

from tqlite.disk import files
from tqlite.disk.appender import segment_limit

_NAME = "reserve"
_USUAL = 256 << 10
_NEARLY_FULL = 1 << 30


def keep(directory: str) -> None:
    """Hold room for a commit; on a disk that is nearly full, also for moving one segment."""
    with contextlib.suppress(OSError):  # With no room for it, the store does without.
        disk = os.statvfs(directory)
        limit, free = segment_limit(directory), disk.f_bavail * disk.f_frsize
        size = _USUAL if free > _NEARLY_FULL else limit + min(8 << 20, 2 * limit)
        path = os.path.join(directory, _NAME)
        held = os.path.getsize(path) if os.path.exists(path) else 0
        if held < size and free > size - held + _USUAL:
            files.allocate(path, size)


def spend(directory: str) -> None:
    files.remove(os.path.join(directory, _NAME))
