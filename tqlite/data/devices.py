"""Bringing a `Loader`'s batches to a device.

While a CUDA graph is being captured, no other thread may allocate or synchronise. So only the
consumer's thread does, while it asks for a batch. It allocates pinned buffers, which the producers
fill, and starts the copies from those on a stream of their own, beside the trainer's work.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from tqlite.data import containers
from tqlite.errors import InvalidInputError
from tqlite.tensors import accelerators, convert

_ALIGNMENT = 64  # Of each tensor in a pinned buffer.
_ON_MPS = {torch.float64: torch.float32, torch.complex128: torch.complex64}  # It has no doubles.


def check_device(device: Any) -> None:
    """It does not start the accelerator, since the program may yet fork."""
    try:
        asked = torch.device(device)
        if not _is_accelerator(asked):
            torch.empty(0, device=asked)
        elif (asked.index or 0) >= (count := torch.accelerator.device_count()):
            raise RuntimeError(f"torch finds {count} of that kind")
    except Exception as error:  # torch raises another kind for each device.
        cause = str(error).partition("\n")[0]
        raise InvalidInputError(f"device {device!r} cannot be used: {cause}") from None


def _is_accelerator(device: torch.device) -> bool:
    kind = torch.accelerator.current_accelerator()
    return kind is not None and kind.type == device.type


@functools.cache
def _side_stream(device: torch.device) -> torch.Stream:
    """One for the process's life, since memory that is cached for one stream serves no other."""
    return torch.Stream(device)


class Staged(NamedTuple):
    """A batch as a producer hands it on."""

    item: Any
    unmet: int = 0  # The bytes that it needs to be pinned, if its buffer was too small.


class Mover:
    """For one iteration. Only `enter_thread` and `stage` are for the producers' threads."""

    def __init__(self, device: Any, pin_memory: bool | None) -> None:
        self._device = None if device is None else torch.device(device)
        to_accelerator = self._device is not None and _is_accelerator(self._device)
        wants_pinning = to_accelerator if pin_memory is None else pin_memory
        self._stream: torch.Stream | None = None
        if (to_accelerator or wants_pinning) and torch.accelerator.is_available():
            torch.accelerator.current_device_index()  # This starts it.
        if accelerators.with_streams():
            trainers = torch.accelerator.current_stream(self._device if to_accelerator else None)
            self._stream = _side_stream(trainers.device)
            self._stream.wait_stream(trainers)  # A transform may use what the program has set up.
            self._device = trainers.device if to_accelerator else self._device
        self._pins = wants_pinning and self._stream is not None
        self.copies_async = to_accelerator and self._stream is not None
        self._buffer_size = 0  # What the largest batch so far has needed.

    def enter_thread(self) -> None:
        """A new thread is on device 0 and on the default stream, behind the trainer's work."""
        if self._stream is not None:
            torch.accelerator.set_stream(self._stream)

    @contextlib.contextmanager
    def _on_side_stream(self) -> Iterator[None]:
        """And outside inference mode, whose tensors no producer could write to."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            if self._stream is not None:
                stack.enter_context(torch.accelerator.device_index(self._stream.device.index))
                stack.callback(torch.accelerator.set_stream, torch.accelerator.current_stream())
                torch.accelerator.set_stream(self._stream)
            yield

    def new_buffer(self) -> torch.Tensor | None:
        """For one batch. torch uses its memory again once the copy from it has ended."""
        if not self._buffer_size:
            return None
        with self._on_side_stream():  # Pinning alone takes memory on the current device.
            return torch.empty(self._buffer_size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def stage(self, item: Any, buffer: torch.Tensor | None) -> Staged:
        """Copy the batch, whose source may change it next: into the pinned buffer if it fits."""
        if self._device is not None and not self.copies_async:
            item = containers.changed(item, self._moved, self._device)
        if not (self._pins or self.copies_async):
            return Staged(item)
        used, room = 0, 0 if buffer is None else len(buffer)

        def copied(tensor: torch.Tensor) -> torch.Tensor:
            nonlocal used
            if self._pins and _can_be_pinned(tensor):
                start, used = used, used + -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
                if buffer is not None and used <= room:
                    return _copied_into(buffer[start:used], tensor)
            return tensor.clone() if tensor.is_cpu else tensor

        item = containers.changed(item, copied)
        return Staged(item, used if used > room else 0)

    def start(self, staged: Staged) -> Any:
        """Begin the copy to the accelerator."""
        item = staged.item
        if staged.unmet:
            # With an eighth to spare, so that few later batches are larger.
            self._buffer_size = max(self._buffer_size, staged.unmet + staged.unmet // 8)
            item = self.stage(item, self.new_buffer()).item
        if not self.copies_async:
            return item
        with self._on_side_stream():
            return containers.changed(item, self._moved, self._device)

    def _moved(self, tensor: torch.Tensor) -> torch.Tensor:
        assert self._device is not None
        dtype = _ON_MPS.get(tensor.dtype) if self._device.type == "mps" else None
        return tensor.to(self._device, dtype, non_blocking=self.copies_async)

    def finish(self, item: Any) -> None:
        """Make the consumer's stream wait for the copy, and for a transform. Their stream must not
        use the memory again while the consumer's still reads it."""
        if self._stream is not None:
            device = self._stream.device
            consumers = torch.accelerator.current_stream(device)
            consumers.wait_stream(self._stream)
            for tensor in containers.all_tensors(item):
                if tensor.device == device:
                    tensor.record_stream(consumers)


def _can_be_pinned(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) is torch.Tensor and convert.is_dense(tensor)
    return is_plain and tensor.is_cpu and not tensor.requires_grad and tensor.numel() > 0


def _copied_into(memory: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """As `clone`, into those bytes: a permuted tensor stays so, and an expanded one does not."""
    like = tensor if tensor.is_contiguous() else torch.empty_like(tensor, device="meta")
    return memory.view(tensor.dtype).as_strided(tensor.shape, like.stride()).copy_(tensor)
