"""Appending to segments. Only its creator appends to a segment, and no committed byte changes."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Sequence

from tqlite.disk import calls, files, threads
from tqlite.disk.locks import Locks, check_identity
from tqlite.values.extents import Bytes

_LARGEST_SEGMENT = 64 << 20
_SMALL_WRITE, _MOST_PADDING = 1 << 15, 1 << 18


def segment_limit(directory: str) -> int:
    """The size at which a segment is full. A small disk gets small ones, which it can compact."""
    disk = os.statvfs(directory)
    capacity = disk.f_blocks * disk.f_frsize or 32 * _LARGEST_SEGMENT
    return max(1 << 18, min(_LARGEST_SEGMENT, capacity // 32))


class Segment:
    """A segment that this process appends to, or that holds a put of its own in flight."""

    def __init__(self, directory: str, number: int) -> None:
        self.number, self.size, self.leases = number, 0, 0
        self.padded = 0
        self.used = 0  # No commit names a byte from here on.
        self._path = files.segment_path(directory, number)
        self.file: files.Descriptor | None = files.Descriptor(
            self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL
        )
        self._synced = -1
        self._syncing = threading.Lock()
        self._failure: OSError | None = None
        self.retired = False  # After any I/O error, nothing more is appended.

    @calls.shielded
    def sync(self, end: int) -> None:
        with self._syncing:
            # After a failed sync the kernel has dropped the pages, and a second one would succeed.
            if self._failure:
                raise self._failure
            if self._synced < end:
                size, file = self.size, self.file or files.Descriptor(self._path)
                try:
                    files.sync(file.fd)
                    if self._synced < 0:
                        files.sync_path(os.path.dirname(self._path))
                except OSError as error:
                    self._failure, self.retired = error, True
                    raise
                self._synced = size

    def trim(self) -> None:
        """Give back the padding and what failed puts left at the end.

        No commit names those bytes, so no reader can have been sent to them.
        """
        if os.path.getsize(self._path) > self.used:
            os.truncate(self._path, self.used)


Lease = dict[Segment, int]  # The segments that hold one put, and where it ends in each.


class Appender:
    """One open segment at a time, shared by the threads of a process."""

    def __init__(
        self, directory: str, locks: Locks, new_number: Callable[[], int], limit: int, *, pads: bool
    ) -> None:
        self._directory, self._locks, self._new_number = directory, locks, new_number
        self._limit, self._pads = limit, pads
        self._lock = threading.RLock()
        self.current: Segment | None = None
        self.last_used = time.monotonic()

    def append(
        self, buffers: Sequence[Bytes], size: int, lease: Lease, *, durable: bool
    ) -> tuple[Segment, int]:
        """Write the buffers, which `lease` then guards. Returns their segment and offset."""
        with self._lock:
            if self.current and self.current.retired:
                self.seal()
            segment = self.current = self.current or self._create()
            assert segment.file is not None
            offset = segment.size
            if durable and self._pads and size < _SMALL_WRITE and offset + size > segment.padded:
                # A sync that does not change the file's length is about twice as fast. The zeros
                # grow with the segment, and are cut off when it is sealed.
                buffers = [*buffers, bytes(min(offset, _MOST_PADDING, self._limit // 16))]
                segment.padded = offset + size + len(buffers[-1])
            try:
                write = files.write_for_sync if durable and size > files.PIECE else files.write
                write(segment.file.fd, buffers, offset)
            except BaseException:
                self.seal()
                raise
            segment.size += size
            segment.leases += segment not in lease
            lease[segment] = segment.size
            self.last_used = time.monotonic()
            if segment.size >= self._limit:
                if durable:  # The disk starts on it while the rest is written.
                    threads.start(segment.sync, segment.size)
                self.seal()
            return segment, offset

    def lease_again(self, segment: Segment, end: int, lease: Lease) -> bool:
        """Guard what was written up to `end` for one more put. False if it may be gone."""
        with self._lock:
            if segment.retired:
                return False
            if segment is not self.current and not segment.leases:
                if end > segment.used or not self._locks.resume_appending(segment.number):
                    return False
                if not os.path.exists(files.segment_path(self._directory, segment.number)):
                    self._locks.stop_appending(segment.number)
                    return False
            segment.leases += segment not in lease
            lease[segment] = max(end, lease.get(segment, 0))
            return True

    def _create(self) -> Segment:
        while True:
            number = self._new_number()
            try:
                return Segment(self._directory, number)
            except BaseException as error:
                self._locks.stop_appending(number)
                # A power cut can leave a file whose number the catalog forgot having given out.
                if not isinstance(error, FileExistsError):
                    raise

    def release(self, lease: Lease, *, used: bool = True) -> None:
        """Without `used`, no commit names what the lease holds, and none ever will."""
        with self._lock:
            if lease and (not used or (self.current and self.current.retired)):
                self.seal()
            while lease:
                segment, end = lease.popitem()
                # In this order, so that an interrupt between them cannot let `trim` cut a put.
                segment.used = max(segment.used, end if used else 0)
                segment.leases -= 1
                self._unlock_if_done(segment)

    def seal(self) -> None:
        """Append no more to the open segment."""
        with self._lock:
            segment, self.current = self.current, None
            if segment:
                segment.file = None
                self._unlock_if_done(segment)

    def _unlock_if_done(self, segment: Segment) -> None:
        if segment is not self.current and not segment.leases:
            with contextlib.suppress(OSError):
                check_identity(self._directory, self._locks.identity)
                segment.trim()
            self._locks.stop_appending(segment.number)
