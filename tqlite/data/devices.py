"""Measuring a batch, and moving it to a device."""

import threading
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch

from tqlite.columns import shortcuts
from tqlite.errors import InvalidInputError


def size_of(item: Any) -> int:
    """The bytes of the tensors, arrays and text in a batch."""
    if type(item) is torch.Tensor:
        return item.numel() * item.element_size()
    if shortcuts.is_jagged(item):
        return size_of(shortcuts.jagged_values(item))
    if isinstance(item, Mapping):
        return sum(map(size_of, item.values()))
    if isinstance(item, list | tuple):
        return sum(map(size_of, item))
    return len(item) if isinstance(item, str | bytes) else getattr(item, "nbytes", 0)


def _mapped(item: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    if isinstance(item, torch.Tensor):
        return change(item)
    if isinstance(item, MutableMapping):  # In place, so that a tokenizer's own type is kept.
        for name in list(item.keys()):
            item[name] = _mapped(item[name], change)
    elif isinstance(item, list | tuple):
        parts = [_mapped(part, change) for part in item]
        return type(item)(*parts) if hasattr(item, "_fields") else type(item)(parts)
    return item


class Mover:
    """Pins and copies in the producer's thread, on a stream of its own so that it overlaps"""

    def __init__(self, device: Any, pin_memory: bool | None) -> None:
        self._device = None if device is None else torch.device(device)
        cuda = self._device is not None and self._device.type == "cuda"
        if cuda and not torch.cuda.is_available():
            raise InvalidInputError(
                f"device {device!r} was asked for, and torch finds no CUDA device"
            )
        if (
            cuda and self._device is not None and self._device.index is None
        ):  # Threads start on device 0.
            self._device = torch.device("cuda", torch.cuda.current_device())
        self._cuda = cuda
        self._pin = (cuda if pin_memory is None else pin_memory) and torch.cuda.is_available()
        self._streams = threading.local()

    def send(self, item: Any) -> Any:
        if self._device is None and not self._pin:
            return item
        if not self._cuda:
            return self._moved(item)
        if not hasattr(self._streams, "own"):
            self._streams.own = torch.cuda.Stream(self._device)  # type: ignore[no-untyped-call]
        with torch.cuda.stream(self._streams.own):
            item = self._moved(item)
        self._streams.own.synchronize()
        return item

    def _moved(self, item: Any) -> Any:
        offsets: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

        def plain(tensor: torch.Tensor) -> torch.Tensor:
            if self._pin and tensor.device.type == "cpu":
                tensor = tensor.pin_memory()
            return (
                tensor if self._device is None else tensor.to(self._device, non_blocking=self._cuda)
            )

        def shared(tensor: torch.Tensor) -> torch.Tensor:  # Fields that shared offsets still do.
            if id(tensor) not in offsets:
                offsets[id(tensor)] = tensor, plain(tensor)
            return offsets[id(tensor)][1]

        return _mapped(
            item,
            lambda t: shortcuts.jagged_mapped(t, shared) if shortcuts.is_jagged(t) else plain(t),
        )

    def receive(self, item: Any) -> Any:
        """Keep the copy's stream from reusing the memory while the consumer's stream reads it."""
        if self._cuda:
            stream = torch.cuda.current_stream(self._device)

            def mark(tensor: torch.Tensor) -> torch.Tensor:
                if shortcuts.is_jagged(tensor):
                    shortcuts.jagged_mapped(tensor, mark)
                elif not tensor.is_nested:
                    tensor.record_stream(stream)
                return tensor

            _mapped(item, mark)
        return item
