"""Standing in for SQLite's locks on a catalog.

Those belong to the process, which loses them when it closes any descriptor of the file, as it does
in copying the store. Another process would then rebuild the log's index under this one's mapping,
or overwrite pages that it is reading. The byte numbers are part of SQLite's file format.
"""

import os

from tqlite.disk import byte_locks
from tqlite.disk.byte_locks import EXCLUSIVE, SHARED
from tqlite.disk.files import Descriptor

_READERS = 0x40000002  # Of the database. Each connection shares 510 from here while it is open.
_INDEX_IN_USE = 128  # Of the index. Whoever finds it free builds the index anew.
_CANARIES = 1 << 32  # Of the index, beyond what SQLite uses.


class Anchor:
    """For one connection, after its first read. Dropping it drops SQLite's locks too."""

    def __init__(self, catalog: str) -> None:
        self._database, self._index = Descriptor(catalog), Descriptor(f"{catalog}-shm")
        self._canary = _CANARIES + int.from_bytes(os.urandom(7), "little")
        self._holds_index = False
        byte_locks.try_to_take(self._database.fd, SHARED, _READERS)
        Descriptor(catalog).close()  # Only an older tqlite is now seen to hold the other 509.
        self._plant_canary()
        self.held()

    def _plant_canary(self) -> None:
        byte_locks.try_to_take(self._index.fd, SHARED, self._canary, fragile=True)
        self._sees_canary = self._canary_lives()  # Some filesystems only pretend to lock.

    def _canary_lives(self) -> bool:
        return byte_locks.held_by_others(self._index.fd, EXCLUSIVE, self._canary) is not None

    def held(self) -> bool:
        """Whether SQLite's own locks have lasted since this was last asked."""
        index = self._index.fd
        # A read-only connection uses the index only once a writer has built it.
        if not self._holds_index and byte_locks.held_by_others(index, EXCLUSIVE, _INDEX_IN_USE):
            self._holds_index = byte_locks.try_to_take(index, SHARED, _INDEX_IN_USE)
        if not self._sees_canary or self._canary_lives():
            return True
        self._plant_canary()
        return False


def older_connection(catalog: str) -> byte_locks.Held | None:
    """The lock of any connection that has no anchor."""
    file = Descriptor(catalog)
    return byte_locks.held_by_others(file.fd, EXCLUSIVE, _READERS + 1)
