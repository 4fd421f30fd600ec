"""Finding the large values of a put that this process has written lately, to store them once.

A glance at a few of a value's bytes finds the one candidate, so a value that repeats nothing costs
next to nothing. Only a comparison of all the bytes makes it a repeat.
"""

import collections
import contextlib
from collections.abc import Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tqlite.catalog.sharing import Repeat, Shared
from tqlite.disk import checksums, memory
from tqlite.disk.appender import Lease, Segment
from tqlite.values.extents import Bytes, Extents
from tqlite.values.sums import Sums

if TYPE_CHECKING:
    from tqlite.engine.engine import Engine

LARGE = checksums.LARGE

_REMEMBERED = 4096  # Values.
_GLANCE = 32  # Bytes.
_MOST_HELD = 64 << 20  # Of a put's values, kept for comparing after they were written.


Written = tuple[Segment, int, int, int]  # With the offset, the stored size and the checksum.


@dataclass(slots=True, eq=False)
class Value:
    """A large value, and the sample that it was first put for."""

    partition: str
    key: str
    written: Written | None = None
    is_ambiguous: bool = False  # Another value looks the same at a glance.

    @property
    def repeat(self) -> Repeat:
        assert self.written
        segment, offset, size, _ = self.written
        return Repeat(Shared(segment.number, offset, size), self.partition, self.key)


Recent = collections.OrderedDict[Hashable, Value]  # A process's threads share it without a lock.


class Finder:
    """For one put. Its `lease` comes to guard the values that it repeats."""

    def __init__(self, engine: "Engine", partition: str, lease: Lease) -> None:
        self._engine, self._partition, self._lease = engine, partition, lease
        self._recent = engine.recent
        self._held: dict[Value, Bytes] = {}

    def find(self, data: Bytes, key: str, form: Hashable) -> tuple[Value, bool, Sums | None]:
        """The value, whether it is a repeat, and its page sums if those were needed. Only values
        that are stored in the same `form` are shared."""
        size, page_sums = len(data), None
        name: Hashable = form, size, bytes(data[:: size // _GLANCE | 1])
        known = self._recent.get(name)
        if known and not known.is_ambiguous:
            earlier = self._bytes_of(known, size)
            if earlier is not None and memory.are_equal(earlier, data):
                return self._remember(name, known, data), True, None
            if earlier is not None:
                known.is_ambiguous = True
                self._recent[_exact_name(form, checksums.page_sums_of_one(earlier))] = known
        if known and known.is_ambiguous:
            name = _exact_name(form, page_sums := checksums.page_sums_of_one(data))
            earlier = (known := self._recent.get(name)) and self._bytes_of(known, size)
            if known and earlier is not None and memory.are_equal(earlier, data):
                return self._remember(name, known, data), True, None
        return self._remember(name, Value(self._partition, key), data), False, page_sums

    def _remember(self, name: Hashable, value: Value, data: Bytes) -> Value:
        self._recent.pop(name, None)
        self._recent[name], self._held[value] = value, data
        return value

    def _bytes_of(self, value: Value, size: int) -> Bytes | None:
        """None if they cannot be shared: they are gone, damaged or not yet written."""
        if value in self._held:
            return self._held[value]
        if not value.written:
            return None
        segment, offset, stored_size, checksum = value.written
        if not self._engine.appender.lease_again(segment, offset + stored_size, self._lease):
            return None
        reader, whole = self._engine.reader, (np.array([0]), np.array([size]))
        extent = Extents.of_bytes(checksum, segment.number, offset, stored_size, size)
        with contextlib.suppress(OSError):
            return reader.read_parts(extent, 1, whole, patient=False)
        return None

    def let_go(self) -> None:
        """Call it when all that was found is written."""
        total = 0
        for value, data in reversed(list(self._held.items())):
            if total > _MOST_HELD:
                del self._held[value]
            total += len(data)
        with contextlib.suppress(KeyError):
            for _ in range(len(self._recent) - _REMEMBERED):
                self._recent.popitem(last=False)


def _exact_name(form: Hashable, page_sums: Sums) -> Hashable:
    return form, hash(page_sums.tobytes())
