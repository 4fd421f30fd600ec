"""A buffer's mapped fields in one process: reading, writing and allocating them."""

import itertools
import mmap
import operator
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from tensordict import MemoryMappedTensor, TensorDict
from torch import Tensor

from tqlite.buffers import checks
from tqlite.disk.memory import map_file
from tqlite.engine import buffer_files
from tqlite.engine.buffer_files import BufferField, Record
from tqlite.engine.engine import Handle
from tqlite.errors import (
    ClosedError,
    DamagedError,
    FieldNotFoundError,
    InvalidInputError,
    InvalidTypeError,
    brief,
    listed,
)
from tqlite.tensors.convert import as_array, from_array
from tqlite.values.dtypes import NUMERIC, in_torch
from tqlite.values.names import FieldPath, nest, shown

_THREADED_TAKE = 1 << 17  # Bytes from which torch's threads beat NumPy's lower overhead.

_Copies = list[tuple[NDArray[Any], NDArray[Any]]]  # Targets and sources.
Copy = tuple[NDArray[Any], Any, Any]  # A target, an index of it, and a source.


def write_whole(copies: list[Copy]) -> None:
    """An interrupt does not leave rows with some of their fields new, and others old."""
    list(itertools.starmap(operator.setitem, copies))  # No handler runs within a loop in C.


class Slot(NamedTuple):
    field: BufferField
    tensor: torch.Tensor
    array: NDArray[Any]  # The same memory; NumPy indexes it several times faster.
    dtype: torch.dtype


_in_this_process: "weakref.WeakSet[Fields]" = weakref.WeakSet()


def let_go_of_deleted() -> None:
    """A deleted file's space comes back only once nothing maps it."""
    for fields in list(_in_this_process):
        try:
            fields.check()
        except (ClosedError, OSError):
            continue


class Fields:
    def __init__(self, handle: Handle, partition: str, record: Record) -> None:
        self.handle, self.partition, self.record = handle, partition, record
        self.slots: dict[FieldPath, Slot] = {}
        self.watcher: Any = None  # A weak reference to the TensorDict over these fields.
        self._by_name: dict[Any, tuple[Any, ...]] = {}
        self._readonly = handle.options.readonly
        self._counter: Any = buffer_files.counter(handle.path, record)
        self._seen: int | None = None
        self._ones = np.broadcast_to(np.True_, record.batch_size)
        self.refresh()
        _in_this_process.add(self)

    def check(self) -> None:
        if self._counter[0] != self._seen:
            self.refresh()

    def refresh(self) -> Record:
        """Catch up with the catalog: fields that others added, or the buffer's deletion."""
        seen, record = self._counter[0], self.handle.read(buffer_files.record, self.partition)
        if record is None or record.id != self.record.id:
            self.slots, self._by_name, self._seen = {}, {}, None
            self._tell_watcher()
            raise ClosedError(f"the buffer of partition {brief(self.partition)} was deleted")
        for _, problem in buffer_files.problems(self.handle.path, record):
            raise DamagedError(problem)  # Mapping it would end in a bus error, or in zeros.
        slots = dict(self.slots)
        for index, field in enumerate(record.fields):
            if field.path not in slots:
                # The tensor outlives whatever modes its first user happens to be in.
                with torch.inference_mode(False), torch.device("cpu"):
                    slots[field.path] = self._mapped(record, index)
        self.slots = dict(sorted(slots.items()))
        self._by_name = {
            shown(path): (
                array,
                array.dtype if field.dtype in NUMERIC else None,
                array.shape[1:],
                field.shape,
            )
            for path, (field, _, array, _) in self.slots.items()
        }
        self.record, self._seen = record, seen
        self._tell_watcher()
        return record

    def _tell_watcher(self) -> None:
        if self.watcher is not None and (watcher := self.watcher()) is not None:
            watcher.follow()

    def _mapped(self, record: Record, index: int) -> Slot:
        field, path = record.fields[index], record.file(self.handle.path, index)
        dtype, carrier, _ = in_torch(field.dtype, field.itemsize)
        shape, size = record.batch_size + field.shape, record.size(field)
        readonly = self.handle.options.readonly
        # A private mapping, because a write to a read-only one is a segmentation fault.
        access = mmap.ACCESS_COPY if readonly else mmap.ACCESS_WRITE
        array = np.ndarray(shape, carrier, map_file(path, size, access) if size else None)
        if readonly or not size:
            return Slot(field, from_array(array, field.dtype), array, dtype)
        return Slot(
            field, MemoryMappedTensor.from_filename(path, dtype, torch.Size(shape)), array, dtype
        )

    def read(self, index: Any) -> TensorDict:
        """Rows by an int or a slice, as views; or by a list of rows, as copies."""
        if isinstance(index, np.ndarray):
            batch = (len(index), *self.record.batch_size[1:])
            columns = {path: self._take(slot, index) for path, slot in self.slots.items()}
        else:
            batch, index = self._ones[index].shape, (index, ...)
            columns = {
                path: from_array(slot.array[index], slot.field.dtype)
                for path, slot in self.slots.items()
            }
        return TensorDict(nest(columns), batch)

    def _take(self, slot: Slot, rows: NDArray[Any]) -> torch.Tensor:
        array = slot.array
        torch_cannot = array.dtype.kind == "u" and array.itemsize > 1
        if len(rows) * array.strides[0] < _THREADED_TAKE or torch_cannot:
            return from_array(array.take(rows, 0), slot.field.dtype)
        taken = np.empty((len(rows), *array.shape[1:]), array.dtype)  # NumPy asks for huge pages.
        torch.index_select(
            torch.from_numpy(array), 0, torch.from_numpy(rows), out=torch.from_numpy(taken)
        )
        return from_array(taken, slot.field.dtype)

    def copies_for(self, index: Any, values: Any) -> list[Copy]:
        """What writes to the rows at a NumPy index, if every field fits."""
        if self._readonly:
            self.handle.writer()  # Raises.
        if self._counter[0] != self._seen:
            self.refresh()
        if type(values) is TensorDict or type(values) is dict:
            batch = None if type(index) is int else self._ones[index].shape
            ready = self._as_they_are(values, batch)
        elif checks.is_tree(values):
            ready = None
        else:
            raise InvalidTypeError(f"rows must be a TensorDict or a dict, not {brief(values)}")
        pairs = ready or self._converted(values, self._ones[index].shape)
        return [(target, index, array) for target, array in pairs]

    def _as_they_are(self, values: Any, batch: tuple[int, ...] | None) -> _Copies | None:
        """The usual case: plain tensors that fit. With no `batch`, they are one sample each."""
        ready, targets = [], self._by_name
        try:
            for name, value in values.items():
                target, dtype, of_sample, of_element = targets[name]
                array = value.numpy() if type(value) is Tensor else None
                shape = of_sample if batch is None else batch + of_element
                if array is None or array.dtype is not dtype or array.shape != shape:
                    return None
                ready.append((target, array))
        except (KeyError, TypeError, RuntimeError):
            return None
        return ready

    def _converted(self, values: Any, batch: tuple[int, ...]) -> _Copies:
        given = dict(checks.leaves(values))
        # A TensorDict says how many of its dimensions are rows; a dict has those of the index.
        leading = batch if isinstance(values, dict) else tuple(getattr(values, "batch_size", batch))
        if given.keys() - self.slots.keys():
            self.refresh()
        fresh = {
            path: checks.as_tensor(path, value, None)
            for path, value in given.items()
            if path not in self.slots
        }
        arrays = {
            path: self._fitted(path, value, batch)
            for path, value in given.items()
            if path not in fresh
        }
        if fresh:
            self._allocate([_inferred(path, fresh[path], batch, leading) for path in fresh])
            arrays |= {path: self._fitted(path, given[path], batch) for path in fresh}
        return [
            (self.slots[path].array, array)
            for path, array in arrays.items()
            if given[path] is not self.slots[path].tensor or batch != self.record.batch_size
        ]

    def _fitted(self, path: FieldPath, value: Any, batch: tuple[int, ...]) -> NDArray[Any]:
        slot = self.slots[path]
        array = as_array(checks.as_tensor(path, value, slot.dtype))
        fitting = [batch[skipped:] + slot.field.shape for skipped in range(len(batch) + 1)]
        if array.shape not in fitting:
            raise _wrong_shape(
                path, array.shape, f"these rows have shape {list(batch + slot.field.shape)}"
            )
        return array

    def _allocate(self, fields: Sequence[BufferField]) -> None:
        if self.record.fixed:
            raise FieldNotFoundError(
                f"fields {listed([shown(field.path) for field in fields])} were not found in the "
                f"buffer's schema, which has: {listed(list(self._by_name), 30)}"
            )
        engine = self.handle.writer()

        def add() -> None:
            record = self.refresh()  # Another process may have won the race.
            if new := [field for field in fields if field.path not in self.slots]:
                checks.check_names([field.path for field in (*record.fields, *new)])
                buffer_files.add_fields(engine, self.partition, record, new)
                self.refresh()

        engine.locks.buffers.run(add)


def _inferred(
    path: FieldPath, tensor: torch.Tensor, batch: tuple[int, ...], leading: tuple[int, ...]
) -> BufferField:
    shape = tuple(tensor.shape)
    rows = batch if shape[: len(batch)] == batch else leading
    if shape[: len(rows)] != rows or batch[len(batch) - len(rows) :] != rows:
        raise _wrong_shape(
            path, shape, f"its shape must start with {list(batch)}, as these rows do"
        )
    return checks.field(path, shape[len(rows) :], tensor.dtype)


def _wrong_shape(path: FieldPath, shape: Sequence[int], wanted: str) -> InvalidInputError:
    return InvalidInputError(f"field {shown(path)!r} was given shape {list(shape)}, and {wanted}")


def _dimensions_taken(index: Any) -> int:
    if isinstance(index, np.ndarray) and index.dtype == bool:
        return index.ndim
    return 0 if index is None or index is ... else 1


def numpy_index(index: Any, dimensions: int) -> Any:
    """An index of the batch dimensions, in a form that means the same on a field's array."""
    if type(index) is int or type(index) is slice:
        return index
    if isinstance(index, tuple):
        parts = [numpy_index(part, dimensions) for part in index]
        if not any(part is ... for part in parts):
            return tuple(parts)
        at = next(at for at, part in enumerate(parts) if part is ...)
        rest = dimensions - sum(map(_dimensions_taken, parts))
        return (*parts[:at], *[slice(None)] * rest, *parts[at + 1 :])
    if index is ... or index is None:
        return index
    array = index.cpu().numpy() if isinstance(index, torch.Tensor) else np.asarray(index)
    if array.size and array.dtype.kind not in "iub":
        raise InvalidTypeError(
            f"rows are chosen by an int, a slice, or a list or tensor of them, not {brief(index)}"
        )
    if array.dtype == bool:
        return array
    return array.astype(np.int64) if array.ndim else int(array)
