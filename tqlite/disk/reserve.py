"""Space set aside so that a full disk can still be cleared and compacted."""

import contextlib
import os
from collections.abc import Callable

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


def spending_if_need_be[T](
    directory: str,
    attempt: Callable[[], T],
    failure: type[OSError],
    before_retry: Callable[[], object] = lambda: None,
) -> T:
    """Try once more after that kind of failure, with the reserve given up."""
    try:
        return attempt()
    except failure:
        files.remove(os.path.join(directory, _NAME))
        before_retry()
    return attempt()
