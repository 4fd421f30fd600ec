"""How batches leave a `DataLoader` worker.

torch makes a file in /dev/shm for each tensor, and passes its descriptor over a socket. Sending
them through its pipe instead is up to five times slower, and a worker that is killed in the middle
of a long message leaves the loader waiting for good. So a worker pickles each batch into a nameless
file in its own memory, and only the batch's place there goes through the pipe.
"""

import array
import contextlib
import functools
import io
import os
import pickle
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import reduce_tensor

from tqlite.disk import arena, files, libc
from tqlite.private import nested
from tqlite.tensors import convert, jagged
from tqlite.values import dtypes

_SLOT = 1 << 40  # The file is sparse, so a slot takes only what its largest batch did.
_FREE = bytes(8)  # The start of a free slot. One that is taken starts with its outbox's token.
_CLOSE_ON_EXEC = 1


class Sender:
    """In place of a worker's `collate_fn`. What it returns is unpickled as the batch."""

    def __init__(self, collate_fn: Callable[[Any], Any]) -> None:
        self.collate_fn = collate_fn
        self._reducers = dict(ForkingPickler(io.BytesIO()).dispatch_table)
        self._reducers[torch.Tensor] = _reduce_tensor
        if kind := nested.jagged_class():
            self._reducers[kind] = _reduce_jagged

    def __call__(self, samples: Any) -> "_Message":
        pickled, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
        pickler = pickle.Pickler(pickled, 5, buffer_callback=buffers.append)
        pickler.dispatch_table = self._reducers
        pickler.dump(self.collate_fn(samples))
        parts = [pickled.getbuffer(), *(each.raw() for each in buffers)]
        if outbox := _outbox(os.getpid()):
            with contextlib.suppress(OSError):  # As under a limit on the size of files.
                return _Message(_receive, *outbox.put(parts))
        return _Message(_load, *map(bytearray, parts))


class _Message:
    def __init__(self, load: Callable[..., Any], *arguments: Any) -> None:
        self._recipe = load, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._recipe


class _Outbox(NamedTuple):
    """A worker's file. Only that worker takes a slot, and only the loader's process frees it."""

    fd: int
    path: str  # By which the loader's process opens it, for as long as the worker lives.
    token: bytes  # Random, since that path may be another process's once the worker is dead.

    def put(self, parts: list[memoryview]) -> tuple[str, bytes, int, int]:
        """Returns where they are, and how many. Their sizes come first."""
        slot, sizes = 0, array.array("q", map(len, parts))
        while os.pread(self.fd, len(_FREE), slot) == self.token:
            slot += _SLOT
        files.write(self.fd, [self.token + sizes.tobytes(), *parts], slot)
        return self.path, self.token, slot, len(parts)


@functools.cache
def _outbox(pid: int) -> _Outbox | None:
    """None where there are no such files or no /proc, as on macOS and in some sandboxes."""
    fd = libc.memfd_create(b"tqlite-batches", _CLOSE_ON_EXEC) if libc.memfd_create else -1
    path = f"/proc/{pid}/fd/{fd}"
    with contextlib.suppress(OSError):
        opened = files.Descriptor(path, os.O_RDWR)
        if os.path.sameopenfile(fd, opened.fd):
            return _Outbox(fd, path, os.urandom(len(_FREE)))
    return None


def _receive(path: str, token: bytes, slot: int, count: int) -> Any:
    """torch takes an error here as a reason to look whether its workers live."""
    file = files.Descriptor(path, os.O_RDWR)
    header = os.pread(file.fd, len(token) + 8 * count, slot)
    if not header.startswith(token):
        raise ProcessLookupError("a DataLoader worker has ended before its batch was read")
    parts = list(map(arena.new_array, array.array("q", header[len(token) :])))
    files.read(file.fd, [part.data for part in parts], slot + len(header))
    os.pwrite(file.fd, _FREE, slot)
    return _load(*parts)


def _load(pickled: Any, *buffers: Any) -> Any:
    return pickle.loads(pickled, buffers=buffers)


def _reduce_jagged(tensor: torch.Tensor) -> Any:
    """torch's own way imports its compiler, which takes over a second."""
    if jagged.is_simple(tensor):
        return nested.jagged, jagged.arguments(tensor)
    return tensor.__reduce_ex__(5)


def _reduce_tensor(tensor: torch.Tensor) -> Any:
    if not _is_plain(tensor):
        return reduce_tensor(tensor)
    if not tensor.is_contiguous():
        shape, strides = tensor.shape, tensor.stride()
        span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        if span <= tensor.numel():  # It is permuted or expanded, and stays so.
            return torch.as_strided, (tensor.as_strided((span,), (1,)), tuple(shape), strides)
        tensor = tensor.contiguous()
    data, dtype = convert.as_array(tensor).data, dtypes.name_of(tensor.dtype)
    return convert.from_bytes, (pickle.PickleBuffer(data), dtype, data.itemsize, data.shape)


def _is_plain(tensor: torch.Tensor) -> bool:
    """A tensor that the program has shared stays shared."""
    if tensor.requires_grad or not convert.is_dense(tensor):
        return False
    return tensor.is_cpu and not tensor.untyped_storage().is_shared()
