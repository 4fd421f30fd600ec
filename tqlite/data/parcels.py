"""How batches leave a `DataLoader` worker.

torch makes a file in /dev/shm for each tensor, and passes its descriptor over a socket. Here each
worker has one nameless file in memory, which the loader's process made. Each message is copied
into it and out again, and only its place goes through torch's pipe.
"""

import array
import contextlib
import io
import itertools
import os
import pickle
import weakref
from multiprocessing import context, reduction
from typing import Any

import torch
from torch.multiprocessing.reductions import reduce_tensor
from torch.utils.data import get_worker_info

from tqlite.data import callers
from tqlite.disk import arena, files, forks, libc
from tqlite.tensors import assemble, private
from tqlite.tensors.encode import as_array
from tqlite.values import dtypes
from tqlite.values.extents import Data

_SLOT = 1 << 40  # The file is sparse, so a slot takes only what its largest parcel did.
_FREE, _TAKEN = b"\0", b"\1"  # A slot's first byte.
_CLOSE_ON_EXEC = 1

Recipe = tuple[Any, ...]


class Route:
    """One worker's file. Only that worker takes a slot, and only the loader's process frees it."""

    def __init__(self, number: int, fd: int, loader_pid: int) -> None:
        self.number, self._fd, self._loader_pid = number, fd, loader_pid
        weakref.finalize(self, _close, fd, loader_pid).atexit = False

    def __reduce__(self) -> Recipe:
        return _adopt, (self.number, reduction.DupFd(self._fd), self._loader_pid)

    def put(self, parts: list[memoryview]) -> tuple[int, int]:
        """Returns where they are, and how many. Their sizes come first."""
        slot, sizes = 0, array.array("q", map(len, parts))
        while os.pread(self._fd, 1, slot) == _TAKEN:
            slot += _SLOT
        files.write(self._fd, [sizes.tobytes(), *parts], slot + 1)
        os.pwrite(self._fd, _TAKEN, slot)
        return slot, len(parts)

    def take(self, slot: int, count: int) -> list[Data]:
        sizes = array.array("q", os.pread(self._fd, 8 * count, slot + 1))
        parts = list(map(arena.new_array, sizes))
        files.read(self._fd, [part.data for part in parts], slot + 1 + 8 * count)
        os.pwrite(self._fd, _FREE, slot)
        return parts


def _close(fd: int, loader_pid: int) -> None:
    if os.getpid() == loader_pid:
        os.ftruncate(fd, 0)  # Whatever was forked meanwhile has it open too.
    os.close(fd)


_numbers = itertools.count()
_by_number: "weakref.WeakValueDictionary[int, Route]" = weakref.WeakValueDictionary()
_by_queue: "weakref.WeakKeyDictionary[Any, dict[int, Route]]" = weakref.WeakKeyDictionary()
_adopted: list[Route] = []


def _for_new_worker() -> Route | None:
    """If a loader is starting one in this thread. It lasts as long as that loader's queue."""
    iterator = None if get_worker_info() else callers.starting_workers()
    if iterator is None:
        return None
    queue, worker = private.next_worker(iterator)
    routes = _by_queue.setdefault(queue, {})
    if worker not in routes:
        fd = libc.memfd_create(b"tqlite-batches", _CLOSE_ON_EXEC) if libc.memfd_create else -1
        if fd < 0:  # Only Linux has it, and a sandbox may forbid it.
            return None
        route = routes[worker] = Route(next(_numbers), fd, os.getpid())
        _by_number[route.number] = route
    return routes[worker]


forks.before[forks.Stage.PARCELS] = _for_new_worker


def for_spawned_worker() -> Route | None:
    """For a dataset to add to its pickled state."""
    return _for_new_worker() if context.get_spawning_popen() else None


def _adopt(number: int, duplicate: Any, loader_pid: int) -> None:
    _adopted.append(Route(number, duplicate.detach(), loader_pid))


def use_in_worker(queue: Any, worker: int) -> None:
    """Make parcels of all that this worker sends to its loader."""
    route = _adopted[0] if _adopted else _by_queue.get(queue, {}).get(worker)
    reducers = private.process_reducers()
    reducers |= {torch.Tensor: _reduce_tensor, private.Jagged: private.reduce_jagged}
    # What a route leaves for the pipe is too short to fill it, and so needs no thread to wait.
    send = private.sender_without_thread(queue) if route else queue.put
    queue.put = lambda message: send(_Parcel(message, route, reducers))


class _Parcel:
    """It is unpickled as the message itself. Without a route, all of it goes through the pipe."""

    def __init__(self, message: Any, route: Route | None, reducers: dict[type, Any]) -> None:
        buffers: list[pickle.PickleBuffer] = []
        pickled = io.BytesIO()
        pickler = pickle.Pickler(pickled, 5, buffer_callback=buffers.append)
        pickler.dispatch_table = reducers
        pickler.dump(message)
        self._recipe = _packed([pickled.getbuffer(), *(each.raw() for each in buffers)], route)

    def __reduce__(self) -> Recipe:
        return self._recipe


def _packed(parts: list[memoryview], route: Route | None) -> Recipe:
    if route:
        with contextlib.suppress(OSError):
            return _unpack, (route.number, *route.put(parts))
    return _load, tuple(map(bytearray, parts))


def _unpack(number: int, slot: int, count: int) -> Any:
    return _load(*_by_number[number].take(slot, count))


def _load(pickled: Any, *buffers: Any) -> Any:
    return pickle.loads(pickled, buffers=buffers)


def _reduce_tensor(tensor: torch.Tensor) -> Any:
    if not _is_plain(tensor):
        return reduce_tensor(tensor)  # type: ignore[no-untyped-call]
    if not tensor.is_contiguous():
        shape, strides = tensor.shape, tensor.stride()
        span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        if span <= tensor.numel():  # It is permuted or expanded, and stays so.
            return torch.as_strided, (tensor.as_strided((span,), (1,)), tuple(shape), strides)
        tensor = tensor.contiguous()
    data, dtype = as_array(tensor).data, dtypes.name_of(tensor.dtype)
    return assemble.from_bytes, (pickle.PickleBuffer(data), dtype, data.itemsize, data.shape)


def _is_plain(tensor: torch.Tensor) -> bool:
    """A tensor that the program has shared stays shared."""
    special = tensor.requires_grad or tensor.is_nested or tensor.is_quantized
    return tensor.is_cpu and tensor.layout is torch.strided and not (special or tensor.is_shared())
