"""`Buffer`: rows allocated once on disk, filled from any process, and committed as samples."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from tqlite.buffers import checks, commit
from tqlite.buffers.fields import Fields, let_go_of_deleted, numpy_index, write_whole
from tqlite.buffers.mapped import BufferTensorDict, is_name, reopened
from tqlite.catalog.changes import Changes
from tqlite.engine import buffer_files
from tqlite.engine.engine import Handle
from tqlite.errors import AlreadyExistsError, InvalidInputError, KeyNotFoundError, brief, listed
from tqlite.meta import KVBatchMeta
from tqlite.values import names
from tqlite.values.extents import Ints

MAX_ROWS = 1 << 36


class Buffer:
    """Made by `Store.from_schema` and `Store.buffer`. It pickles as its store and its name.

    `buffer[rows] = {"name": tensor}` writes to the mapped files, and `buffer[rows]` reads them.
    """

    def __init__(self, fields: Fields) -> None:
        self._fields = fields
        self._view: BufferTensorDict | None = None
        self.partition_id = fields.partition
        self.batch_size = torch.Size(fields.record.batch_size)
        self._forget_assigned()

    def _forget_assigned(self) -> None:
        self._assigned = np.zeros(len(self), bool)  # Untouched pages of zeros take no memory.
        self._pid = os.getpid()

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self._fields.handle, self.partition_id, self._fields.record.id)

    def __len__(self) -> int:
        return self.batch_size[0]

    def __repr__(self) -> str:
        fields = listed([names.shown(field.path) for field in self._fields.record.fields])
        return (
            f"<tqlite.Buffer {self.partition_id!r}, batch size {list(self.batch_size)}, fields: "
            f"{fields}>"
        )

    @property
    def tensordict(self) -> TensorDict:
        """A TensorDict over the mapped files. Rows written through it need `commit(rows=...)`."""
        self._fields.check()
        if self._view is None:
            self._view = BufferTensorDict.over(self._fields)
        return self._view

    def keys(
        self, include_nested: bool = False, leaves_only: bool = False
    ) -> Iterable[str | tuple[str, ...]]:
        """The names of its fields, as `TensorDict.keys` gives them."""
        return self.tensordict.keys(include_nested, leaves_only)  # type: ignore[no-any-return]

    def __contains__(self, name: Any) -> bool:
        return name in self.tensordict

    def __getitem__(self, index: Any) -> Any:
        self._fields.check()
        if type(index) is int or (type(index) is slice and (index.step or 1) > 0):
            return self._fields.read(index)
        if getattr(index, "ndim", None) == 1 or type(index) is list:
            return self._fields.read(self._rows(index))
        return self.tensordict[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        if type(index) is not int:
            index, value = (slice(None), {index: value}) if is_name(index) else (index, value)
            index = numpy_index(index, len(self.batch_size))
        copies = self._fields.copies_for(index, value)
        if self._pid != os.getpid():  # A forked child commits its own rows, not its parent's.
            self._forget_assigned()
        rows = index if type(index) is int or type(index) is slice else self._rows_of(index)
        write_whole([*copies, (self._assigned, rows, True)])

    def _rows_of(self, index: Any) -> Any:
        """The samples that an index of several batch dimensions reaches."""
        parts = index if isinstance(index, tuple) else (index,)
        if parts and all(type(part) in (int, slice) for part in parts):
            return parts[0]
        first, *_ = np.indices(self.batch_size, sparse=True)
        return np.broadcast_to(first, self.batch_size)[index]

    def _rows(self, rows: Any) -> Ints:
        index, count = numpy_index(rows, 1), len(self)
        if isinstance(index, slice):
            return np.arange(*index.indices(count))
        chosen = np.asarray(index).ravel()
        if chosen.dtype == bool and len(chosen) == count:
            return np.flatnonzero(chosen)
        lowest, highest = (chosen.min(), chosen.max()) if len(chosen) else (0, 0)
        if chosen.dtype != np.int64 or not -count <= lowest <= highest < count:
            raise _RowError(f"rows {brief(rows)} are out of range for a buffer of {count} rows")
        return chosen if lowest >= 0 else chosen % count

    def flush(self) -> None:
        """Make what was written survive a power cut. Only `commit` makes samples of it."""
        buffer_files.sync(self._fields.handle.path, self._fields.refresh())

    def commit(
        self,
        rows: int | slice | Sequence[int] | Ints | torch.Tensor | None = None,
        keys: Sequence[str] | None = None,
        tags: Sequence[Mapping[str, Any]] | None = None,
    ) -> KVBatchMeta:
        """Put rows as samples, atomically: by default those assigned through this handle since its
        last commit, in ascending order, under the keys `str(row)`. Those keys never replace a
        stored field, so rows that were filled again need `keys`."""
        self._fields.check()
        if self._pid != os.getpid():
            self._forget_assigned()
        chosen = np.flatnonzero(self._assigned) if rows is None else self._rows(rows)
        if not len(chosen):
            raise InvalidInputError(
                "there is nothing to commit: no rows were assigned through this handle since its "
                "last commit; for rows written through .tensordict or by other processes, pass "
                "rows="
            )

        def unassign() -> None:
            self._assigned[chosen] = False

        return commit.commit(self._fields, chosen, keys, tags, unassign)

    def delete(self) -> None:
        """Free the buffer's files. Committed samples stay."""
        handle = self._fields.handle

        def change(changes: Changes) -> None:
            stored = buffer_files.record(changes.db, self.partition_id)
            if stored and stored.id == self._fields.record.id:
                changes.set_note(buffer_files.KIND, self.partition_id, None)

        def delete() -> None:
            handle.write(change, durable=True, freeing=True)
            handle.engine.publish()
            buffer_files.remove_unrecorded(handle.engine)

        handle.writer().locks.buffers.run(delete)
        let_go_of_deleted()


def allocate(
    handle: Handle,
    partition: str,
    schema: Mapping[Any, Any] | None,
    batch_size: Any,
    existsok: bool,
) -> Buffer:
    sizes = checks.dimensions(batch_size, "batch_size")
    if not sizes or not 0 < math.prod(sizes) <= MAX_ROWS:
        raise InvalidInputError(
            f"batch_size must count from 1 to {MAX_ROWS} rows, and {brief(batch_size)} does not"
        )
    fields = [] if schema is None else checks.parse(schema)
    engine = handle.writer()

    def create() -> buffer_files.Record:
        if stored := engine.read(buffer_files.record, partition):
            has_schema = set(stored.fields) == set(fields) if fields else not stored.fixed
            if existsok and has_schema and stored.batch_size == sizes:
                return stored
            other = " of another schema or batch size" if existsok else ""
            raise AlreadyExistsError(
                f"partition {brief(partition)} has a buffer{other} already; reopen it with "
                f"store.buffer({brief(partition)}), or delete() it first"
            )
        buffer_files.remove_unrecorded(engine)
        like = buffer_files.Record("", sizes, bool(fields), ())
        with buffer_files.new_folder(engine.path, like) as empty:
            return buffer_files.add_fields(engine, partition, empty, fields)

    return Buffer(Fields(handle, partition, engine.locks.buffers.run(create)))


def reopen(handle: Handle, partition: str) -> Buffer:
    if handle.options.readonly:
        handle.engine.host.check_no_writer_elsewhere()
    else:
        handle.writer()  # On a shared disk, only the writing host may change it.
    records = handle.read(buffer_files.records)
    if partition not in records:
        raise KeyNotFoundError(
            f"buffer {brief(partition)} was not found; there are: {listed(list(records))}"
        )
    return Buffer(Fields(handle, partition, records[partition]))


class _RowError(InvalidInputError, IndexError):
    pass


def _unpickled(handle: Handle, partition: str, id: str) -> Buffer:
    return Buffer(reopened(handle, partition, id))
