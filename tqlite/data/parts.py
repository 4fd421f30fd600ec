"""One selection of one store, with a source for each thing that it delivers."""

from typing import Any

from tqlite.data.access import Access
from tqlite.data.selection import Selection
from tqlite.data.shaped import Source, Style
from tqlite.data.sources import field_source, tag_source
from tqlite.data.views import Pick
from tqlite.disk.prefetch import Ranges
from tqlite.values.extents import Ints
from tqlite.values.names import FieldPath

_FEW_SEGMENTS = 4


def rows_in(size: int, most: int, rows: int, their_bytes: int) -> int:
    """How many of such rows make about `size` bytes."""
    return max(1, min(most, size * rows // max(1, their_bytes)))


class _Keys(Source):
    def __init__(self, selection: Selection) -> None:
        self._keys = selection.keys

    def rows(self, positions: Ints) -> list[Any]:
        return self._keys.at(positions)


class Part:
    """A dataset has one, and a mix has one for each of its sources."""

    def __init__(
        self,
        selection: Selection,
        asked: list[Pick] | None,
        access: Access,
        style: Style,
        allow_pickle: bool,
    ) -> None:
        self.selection, self.access, self.names_fields = selection, access, asked is not None
        self._recipe = asked, access, style, allow_pickle
        selection.check_complete(asked)
        access.hold()
        self.fields: list[tuple[FieldPath, Source]] = [
            (pick.name, field_source(selection, pick, access, style, allow_pickle))
            for pick in selection.picks(asked)
        ]
        self.tags: list[tuple[FieldPath, Source]] = [
            ((name,), tag_source(texts, allow_pickle)) for name, texts in selection.tags.items()
        ]
        self.keys = _Keys(selection)
        self.raw_bytes = selection.raw_bytes()

    def __len__(self) -> int:
        return len(self.selection)

    def first(self, count: int) -> "Part":
        return self if count >= len(self) else Part(self.selection.first(count), *self._recipe)

    def rows_in(self, size: int, most: int) -> int:
        return rows_in(size, most, len(self), self.raw_bytes)

    def ranges(self, positions: Ints) -> Ranges:
        """What has to be read for those samples."""
        parts = (part for _, source in self.fields for part in source.ranges(positions))
        return Ranges.concatenated(parts)

    def check_segments(self, positions: Ints) -> None:
        """For reads that have no pass to begin with such a check."""
        if len(self.access.segments) <= _FEW_SEGMENTS:
            return self.access.check()
        stored = self.selection.fields.values()
        columns = [column for field in stored for column in field.columns(positions)]
        self.access.check({each for column in columns for each in column.extents.segments.tolist()})
