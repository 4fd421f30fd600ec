"""`buffer.tensordict`: a TensorDict over the mapped files, whose writes land in them."""

import weakref
from typing import Any

import torch
from tensordict import TensorDict

from tqlite.buffers import checks
from tqlite.buffers.fields import Fields, numpy_index, write_whole
from tqlite.engine import buffer_files
from tqlite.engine.engine import Handle
from tqlite.errors import ClosedError
from tqlite.private import tensordicts


def is_name(index: Any) -> bool:
    first = index[0] if isinstance(index, tuple) and index else index
    return isinstance(first, str)


def reopened(handle: Handle, partition: str, id: str) -> Fields:
    """The very buffer that was pickled, and not another that has taken its name."""
    record = handle.read(buffer_files.record, partition)
    if record is None or record.id != id:
        raise ClosedError(f"the buffer of partition {partition!r} was deleted")
    return Fields(handle, partition, record)


def _unpickled(handle: Handle, partition: str, id: str) -> "BufferTensorDict":
    return BufferTensorDict.over(reopened(handle, partition, id))


class BufferTensorDict(TensorDict):
    """Locked, as a memmap TensorDict is, but a write never replaces a tensor, and may allocate one.

    Copies and slices that tensordict makes of it have no `_fields`, and behave as any TensorDict.
    """

    _fields: Fields | None = None

    @classmethod
    def over(cls, fields: Fields) -> "BufferTensorDict":
        view = cls(batch_size=torch.Size(fields.record.batch_size), device="cpu")
        view._fields, fields.watcher = fields, weakref.ref(view)
        view.follow()
        return view

    def follow(self) -> None:
        """Hold the tensors that the buffer has now: more than before, or none once deleted."""
        assert self._fields is not None
        slots = self._fields.slots
        self.unlock_()
        if not slots:
            self.clear()
        for path, slot in slots.items():
            super().set(path, slot.tensor)
        tensordicts.lock_as_mapped(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        fields = self._fields
        if fields is None:
            return super().__reduce_ex__(protocol)
        return _unpickled, (fields.handle, fields.partition, fields.record.id)

    def __getitem__(self, index: Any) -> Any:
        if self._fields is not None:
            self._fields.check()
        return super().__getitem__(index)

    def get(self, *args: Any, **kwargs: Any) -> Any:
        if self._fields is not None:
            self._fields.check()
        return super().get(*args, **kwargs)

    def _landed(self, index: Any, values: Any) -> bool:
        if self._fields is None or not checks.is_tree(values):
            return False
        write_whole(self._fields.copies_for(numpy_index(index, self.batch_dims), values))
        return True

    def __setitem__(self, index: Any, value: Any) -> None:
        rows, values = (slice(None), {index: value}) if is_name(index) else (index, value)
        if not self._landed(rows, values):
            super().__setitem__(index, value)

    def set(self, key: Any, item: Any, *args: Any, **kwargs: Any) -> Any:
        if self._landed(slice(None), {key: item}):
            return self
        return super().set(key, item, *args, **kwargs)

    def set_(self, key: Any, item: Any, **kwargs: Any) -> Any:
        return self if self._landed(slice(None), {key: item}) else super().set_(key, item, **kwargs)

    def set_at_(self, key: Any, value: Any, index: Any, **kwargs: Any) -> Any:
        new = self._fields is not None and self.get(key, None) is None
        if new and self._landed(index, {key: value}):
            return self
        return super().set_at_(key, value, index, **kwargs)

    def update(self, input_dict_or_td: Any, *args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("keys_to_update") and self._landed(slice(None), input_dict_or_td):
            return self
        return super().update(input_dict_or_td, *args, **kwargs)

    def update_at_(self, input_dict_or_td: Any, idx: Any, *args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("keys_to_update") and self._landed(idx, input_dict_or_td):
            return self
        return super().update_at_(input_dict_or_td, idx, *args, **kwargs)
