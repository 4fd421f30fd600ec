"""Checking a whole store."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from tqlite.catalog import queries
from tqlite.catalog.ledger import Ledger
from tqlite.catalog.queries import Rows
from tqlite.catalog.tables import KEPT, LIVE
from tqlite.disk.locks import Pin
from tqlite.disk.segments import SIZE, slices
from tqlite.engine import buffer_files
from tqlite.engine.core import Core
from tqlite.engine.reading import ValueReader
from tqlite.errors import DamagedError
from tqlite.values import tags
from tqlite.values.layouts import Column
from tqlite.values.names import FieldPath, shown

Progress = Callable[[int, int], object]  # Bytes done, and bytes in all.


class Problem(NamedTuple):
    """Something that `verify` found. Damage to the catalog itself has only a message."""

    message: str
    partition: str | None = None
    key: str | None = None
    field: str | FieldPath | None = None

    def __str__(self) -> str:
        return self.message


def verify(core: Core, progress: Progress | None = None) -> Iterator[Problem]:
    try:
        with Pin(core.path):
            yield from _problems(core, progress or (lambda done, total: None))
    except DamagedError as error:
        yield Problem(str(error))


def _problems(core: Core, progress: Progress) -> Iterator[Problem]:
    for text in core.read(queries.integrity):
        yield Problem(f"the catalog is damaged: {text}")
    version, ledger = core.read(queries.version), Ledger()
    done, total = 0, core.read(queries.segment_totals)[2]
    for partition in core.read(queries.partitions):
        for table in (LIVE, KEPT):
            first = 0
            while (rows := core.read(queries.page, partition.id, table, first)).keys:
                first = rows.ids[-1] + 1
                ledger.count(partition.id, table == KEPT, rows.layouts, rows.extents, +1)
                yield from _damaged_tags(partition.name, rows)
                reader = ValueReader(
                    core.reader, partition.name, rows.keys.__getitem__, verify=True
                )
                for column in _pieces(rows):
                    for row, cause in reader.failures(column, lambda *_: None):
                        message = reader.located(column, row, cause)
                        yield Problem(
                            message, partition.name, rows.keys[row], shown(column.field.path)
                        )
                    done += int(column.extents[:, SIZE].sum())
                    progress(done, max(done, total))
    for name, found in core.read(buffer_files.records).items():
        for field, message in buffer_files.problems(core.path, found):
            if core.read(buffer_files.record, name) == found:
                yield Problem(message, name, None, shown(field.path))
    ledger.add_up()
    live = {segment.id: segment.live for segment in core.read(queries.segments) if segment.live}
    counts = {
        (u.part, u.cleared, u.layout): [u.samples, u.stored, u.raw]
        for u in core.read(queries.usage)
        if u.samples
    }
    agreed = (
        live == {id: size for id, size in ledger.live.items() if size} and counts == ledger.layouts
    )
    if not agreed and core.read(queries.version) == version:  # Writers move both while we count.
        yield Problem("the catalog is damaged: its totals do not match its rows")


def _pieces(rows: Rows) -> Iterator[Column]:
    table = rows.table()
    for path in table.all_paths():
        for field, positions, extents in table.columns(path):
            where = np.arange(table.size) if positions is None else positions
            for part in slices(extents[:, SIZE].clip(0, 1 << 40)):
                yield Column(field, where[part], extents[part])


def _damaged_tags(partition: str, rows: Rows) -> Iterator[Problem]:
    try:
        tags.decode(rows.tags)
    except DamagedError:
        for key, text in zip(rows.keys, rows.tags, strict=True):
            try:
                tags.decode([text])
            except DamagedError:
                yield Problem(
                    f"the tag of key {key!r} in partition {partition!r} is damaged", partition, key
                )
