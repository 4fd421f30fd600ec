"""A dataset's hold on its segments: a pin and mappings, which each process has of its own."""

import os
import weakref
from typing import Any

from tqlite.disk import arena
from tqlite.disk.locks import Pin, check_identity, identity_of
from tqlite.disk.memory import MappedSegments
from tqlite.disk.reader import Reader
from tqlite.errors import DamagedError

MAX_MAPPED = 8192  # Of the 65,530 mappings that Linux allows. More go through the reader's cache.


class Access:
    def __init__(
        self, directory: str, segments: dict[int, int], *, local: bool, verify: bool
    ) -> None:
        self.directory, self.segments = directory, segments
        self.reader = Reader(directory, local=local)
        self._verify = verify
        self.direct = local and not verify and len(segments) <= MAX_MAPPED
        self._mapped = self.reader.mapped()
        self._identity = identity_of(directory)
        self._pin: Pin | None = Pin(directory, segments)
        self._pid = os.getpid()
        weakref.finalize(self, arena.release)

    def __getstate__(self) -> dict[str, Any]:
        reader = Reader(self.directory, local=self.reader.local)
        return {**vars(self), "reader": reader, "_mapped": reader.mapped(), "_pin": None, "_pid": 0}

    def mapped(self) -> MappedSegments | None:
        """What to copy values from, or None if each is to be checked."""
        if self.direct:
            return self._mapped
        return None if self._verify else self.reader.mapped()

    def hold(self) -> None:
        """Pin the segments in this process too, if it is a worker."""
        check_identity(self.directory, self._identity)
        if self._pid != os.getpid():
            self._pin, self._pid = Pin(self.directory, self.segments), os.getpid()

    def check(self) -> None:
        """Raise if a segment is gone, or too short: touching its mapping would be a bus error."""
        self.hold()
        for segment, size in self.segments.items():
            if self.reader.size(segment) < size:
                raise DamagedError(
                    f"segment {segment} of the store at {self.directory!r} is truncated"
                )
