"""`Buffer`: rows allocated once on disk, filled from any process, and committed as samples."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from tqlite.buffers import checks, commit
from tqlite.buffers.fields import Fields, let_go_of_deleted, numpy_index
from tqlite.buffers.mapped import BufferTensorDict, is_name, reopened
from tqlite.catalog.changes import Changes
from tqlite.disk import files
from tqlite.disk.memory import Ints
from tqlite.engine import buffer_files
from tqlite.engine.handle import Handle
from tqlite.errors import AlreadyExistsError, InvalidInputError, KeyNotFoundError, brief, listed
from tqlite.meta import KVBatchMeta
from tqlite.values import names

MAX_ROWS = 1 << 36


class Buffer:
    """Made by `Store.from_schema` and `Store.buffer`. It pickles as its store and its name."""

    def __init__(self, fields: Fields) -> None:
        self._fields = fields
        self._view: BufferTensorDict | None = None
        self.partition_id = fields.partition
        self.batch_size = torch.Size(fields.record.batch_size)
        self._forget_assigned()

    def _forget_assigned(self) -> None:
        self._assigned = np.zeros(len(self), bool)  # Untouched pages of zeros take no memory.
        self._pid = os.getpid()

    @classmethod
    def allocate(
        cls, handle: Handle, partition: str, given: Mapping[Any, Any] | None, batch_size: Any
    ) -> "Buffer":
        partition, sizes = (
            names.check_name(partition, "partition"),
            checks.dimensions(batch_size, "batch_size"),
        )
        if not sizes or not 0 < math.prod(sizes) <= MAX_ROWS:
            raise InvalidInputError(
                f"batch_size must count from 1 to {MAX_ROWS} rows, and {brief(batch_size)} does not"
            )
        fields = [] if given is None else checks.parse(given)
        core = handle.writer.core
        core.attach()
        with core.locks.buffers:
            if core.read(buffer_files.record, partition):
                raise AlreadyExistsError(
                    f"partition {brief(partition)} has a buffer already; reopen it with "
                    f"store.buffer({brief(partition)}), or delete() it first"
                )
            buffer_files.remove_unrecorded(core)
            with buffer_files.new_folder(
                core.path, buffer_files.Record("", sizes, bool(fields), ())
            ) as empty:
                record = buffer_files.add_fields(core, partition, empty, fields)
        return cls(Fields(handle, partition, record))

    @classmethod
    def open(cls, handle: Handle, partition: str) -> "Buffer":
        if not handle.options.readonly:
            handle.writer.core.attach()  # On a shared disk, only the writing host may change it.
        records = handle.read(buffer_files.records)
        if partition not in records:
            raise KeyNotFoundError(
                f"buffer {brief(partition)} was not found; there are: {listed(list(records))}"
            )
        return cls(Fields(handle, partition, records[partition]))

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

    def keys(self, *args: Any, **kwargs: Any) -> Any:
        return self.tensordict.keys(*args, **kwargs)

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
        self._fields.write(index, value)
        if self._pid != os.getpid():  # A forked child commits its own rows, not its parent's.
            self._forget_assigned()
        if type(index) is int or type(index) is slice:
            self._assigned[index] = True
        else:
            self._assigned[self._rows_of(index)] = True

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
        """Make what was written survive a power cut. It is not visible as samples until
        `commit`."""
        record = self._fields.refresh()
        for index in range(len(record.fields)):
            files.sync_path(record.file(self._fields.handle.path, index))

    def commit(
        self,
        rows: Any = None,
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
        meta = commit.commit(self._fields, chosen, keys, tags)
        self._assigned[chosen] = False
        return meta

    def delete(self) -> None:
        """Free the buffer's files. Committed samples stay."""
        core, own = self._fields.handle.writer.core, self._fields.record.id

        def change(changes: Changes) -> None:
            found = buffer_files.record(changes.db, self.partition_id)
            if found and found.id == own:
                changes.set_note(buffer_files.KIND, self.partition_id, None)

        with core.locks.buffers:
            core.write(change, freeing=True)
            core.publish()
            buffer_files.remove_unrecorded(core)
        let_go_of_deleted()


class _RowError(InvalidInputError, IndexError):
    pass


def _unpickled(handle: Handle, partition: str, id: str) -> Buffer:
    return Buffer(reopened(handle, partition, id))
