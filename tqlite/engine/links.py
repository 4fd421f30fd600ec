"""Files that a store shares with another, as a deduplicating cache or `cp -al` leaves them.

Segments never change, so they may stay shared. A writer makes all the others its own.
"""

import glob
import os
import stat

from tqlite.catalog.connection import SIDE_FILES
from tqlite.disk import files
from tqlite.disk.locks import MARKER, Locks
from tqlite.errors import WriterConflictError


def _is_linked(path: str) -> bool:
    try:
        status = os.lstat(path)
    except FileNotFoundError:
        return False
    return status.st_nlink > 1 or stat.S_ISLNK(status.st_mode)


def _make_own(path: str) -> None:
    if _is_linked(path):
        draft = f"{path}.{os.urandom(4).hex()}.tmp"
        try:
            files.copy(path, draft)
            files.rename(draft, path)
        finally:
            files.remove(draft)


class _User:
    pass


def make_marker_its_own(directory: str) -> None:
    """Only while nobody else has the store open, since its locks stay with the old file."""
    marker, user = f"{directory}/{MARKER}", _User()
    if _is_linked(marker) and os.access(directory, os.W_OK):
        locks = Locks.of(directory, user)
        if locks.writable and locks.supported:
            locks.if_sole_user(lambda: _make_own(marker))
        locks.leave(user)


def check_marker(directory: str, locks: Locks) -> None:
    if _is_linked(f"{directory}/{MARKER}") and locks.used_for_another_directory():
        raise WriterConflictError(
            f"{directory!r} shares its files, by links, with another store that is open; close "
            "either one everywhere, and open this one for writing first"
        )


def make_files_its_own(directory: str, catalog: str) -> None:
    """For the first writer. The log comes last, since readers start afresh when that changes."""
    buffers = glob.glob(f"{glob.escape(directory)}/buffers/*/*")
    for path in (*buffers, catalog, *(catalog + suffix for suffix in reversed(SIDE_FILES))):
        _make_own(path)
    for path in (catalog, *(catalog + suffix for suffix in SIDE_FILES)):
        files.allocate(path, 0)  # On overlayfs, opening a lower file for writing copies it.
