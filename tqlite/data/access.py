"""A dataset's hold on its segments: a pin and mappings, which each process has of its own."""

import os
import weakref
from collections.abc import Iterable
from typing import Any

from tqlite.disk import arena
from tqlite.disk.locks import Identity, Pin, check_identity, identity_of
from tqlite.disk.memory import MappedSegments
from tqlite.disk.mounts import mount_of
from tqlite.disk.reader import Reader
from tqlite.engine import directory
from tqlite.errors import DamagedError

MAX_MAPPED = 8192  # Of the 65,530 mappings that Linux allows. More go through the reader's cache.


class Access:
    """`segments` has the size that each must have."""

    def __init__(self, directory: str, segments: dict[int, int], *, unmapped: bool) -> None:
        self.directory, self.segments, self._unmapped = directory, segments, unmapped
        self._pid = 0
        self._identity: Identity | None = None
        self.hold()
        weakref.finalize(self, arena.release)

    def __getstate__(self) -> dict[str, Any]:
        """On another host, the same path is another mount, and maybe of another kind."""
        kept = {name: vars(self)[name] for name in ("directory", "segments", "_unmapped")}
        return {**kept, "_pid": 0, "_identity": None}

    def lasting_mappings(self) -> MappedSegments | None:
        """Those of all its segments, if it keeps them."""
        return self._mapped

    def mapped(self) -> MappedSegments | None:
        """What to copy values from, or None to read them with `pread`."""
        return self._mapped or (None if self._unmapped else self.reader.mapped(lasting=True))

    def stop_reading_around(self) -> None:
        if self._mapped:
            self._mapped.stop_reading_around()

    def hold(self) -> None:
        """Before any reading. It pins the segments in this process too, if that is a new one."""
        if self._identity is None:
            directory.claim(self.directory, create=False)
            self.reader = Reader(self.directory, local=mount_of(self.directory).local)
            self._mapped: MappedSegments | None = None
            if len(self.segments) <= MAX_MAPPED and (mapped := self.mapped()):
                self.reader.for_each(mapped.try_to_open, list(self.segments))
                self._mapped = mapped
            self._identity = identity_of(self.directory)
        check_identity(self.directory, self._identity)
        if self._pid != os.getpid():
            self._pin = Pin(self.directory, self.segments)
            self._pid = os.getpid()

    def check(self, some: Iterable[int] | None = None) -> None:
        """Raise if a segment is gone, or too short: touching its mapping would be a bus error."""
        self.hold()
        segments = list(self.segments.keys() & (self.segments if some is None else some))
        sizes = self.reader.for_each(self.reader.size, segments)
        for segment, size in zip(segments, sizes, strict=True):
            if size < self.segments[segment]:
                raise DamagedError(
                    f"segment {segment} of the store at {self.directory!r} is truncated"
                )
