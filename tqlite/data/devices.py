"""Measuring a batch, and moving it to a device."""

import copy
import dataclasses
import threading
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from tensordict import NonTensorData, NonTensorStack, is_tensor_collection
from torch.nn.utils.rnn import PackedSequence

from tqlite.errors import InvalidInputError
from tqlite.tensors import private

Change = Callable[[torch.Tensor], torch.Tensor]


def _is_dataclass(item: Any) -> bool:
    return dataclasses.is_dataclass(item) and not isinstance(item, type)


def _leaves(item: Any) -> Iterator[Any]:
    """What a batch's containers hold. A nested tensor counts as the tensors that it is made of."""
    if isinstance(item, torch.Tensor):
        if private.is_jagged(item):
            yield from private.jagged_tensors(item)
        else:
            yield item.values() if item.is_nested else item
        return
    if isinstance(item, NonTensorData | NonTensorStack):
        return
    if isinstance(item, Mapping) or is_tensor_collection(item):
        parts = item.values()
    elif isinstance(item, list | tuple):
        parts = item
    elif _is_dataclass(item):
        parts = [getattr(item, field.name, None) for field in dataclasses.fields(item)]
    else:
        yield item
        return
    for part in parts:
        yield from _leaves(part)


def size_of(item: Any) -> int:
    """The bytes of the tensors, arrays and text in a batch."""
    if type(item) is dict:  # The usual batch, without the cost of the general walk.
        return sum(map(size_of, item.values()))
    if type(item) is torch.Tensor and not item.is_nested:
        return item.numel() * item.element_size()
    if private.is_jagged(item):
        return size_of(private.jagged_values(item))
    return sum(map(_size_of_leaf, _leaves(item)))


def _size_of_leaf(leaf: Any) -> int:
    if isinstance(leaf, torch.Tensor):
        return leaf.numel() * leaf.element_size()
    return len(leaf) if isinstance(leaf, str | bytes) else getattr(leaf, "nbytes", 0)


def _mapped(item: Any, change: Change, device: torch.device | None) -> Any:
    """A batch of the same types, with each tensor changed. The batch itself stays as it is."""

    def mapped(part: Any) -> Any:
        return _mapped(part, change, device)

    if isinstance(item, torch.Tensor):
        return change(item)
    if isinstance(item, NonTensorData | NonTensorStack):
        return item
    if is_tensor_collection(item):
        on_device = {} if device is None else {"device": device}
        return item.apply(change, filter_empty=False, **on_device)
    if isinstance(item, PackedSequence):  # Its batch sizes must stay on the CPU.
        return PackedSequence(mapped(item.data), item.batch_sizes, *map(mapped, item[2:]))
    if isinstance(item, MutableMapping):
        made = copy.copy(item)
        for name, part in item.items():
            made[name] = mapped(part)
        return made
    if isinstance(item, Mapping):
        return {name: mapped(part) for name, part in item.items()}
    if isinstance(item, list | tuple):
        parts = list(map(mapped, item))
        return type(item)(*parts) if hasattr(item, "_fields") else type(item)(parts)
    if _is_dataclass(item):
        made = copy.copy(item)
        for field in dataclasses.fields(item):
            if hasattr(item, field.name):  # Not `setattr`, which a frozen one refuses.
                object.__setattr__(made, field.name, mapped(getattr(item, field.name)))
        return made
    return item


def check_device(device: Any) -> None:
    if device is not None and torch.device(device).type == "cuda" and not torch.cuda.is_available():
        raise InvalidInputError(f"device {device!r} was asked for, and torch finds no CUDA device")


class Mover:
    """Pins and copies in the producer's thread, on a stream of its own so that the copy overlaps
    the consumer's work. It is made in the consumer's thread, and takes that one's GPU."""

    def __init__(self, device: Any, pin_memory: bool | None) -> None:
        self._device = None if device is None else torch.device(device)
        self._cuda = self._device is not None and self._device.type == "cuda"
        self._pin = (self._cuda if pin_memory is None else pin_memory) and torch.cuda.is_available()
        if self._device and self._cuda and self._device.index is None:
            self._device = torch.device("cuda", torch.cuda.current_device())
        self._gpu = torch.cuda.current_device() if self._pin else None
        if self._device and self._cuda:
            self._gpu = self._device.index
        self._streams = threading.local()

    def enter_thread(self) -> None:
        """A new thread is on GPU 0, where pinning alone would take memory from another rank."""
        if self._gpu is not None:
            torch.cuda.set_device(self._gpu)
        if self._cuda:
            self._streams.copying = torch.cuda.Stream(self._device)  # type: ignore[no-untyped-call]

    def send(self, item: Any) -> Any:
        if self._device is None and not self._pin:
            return item
        if not self._cuda:
            return self._moved(item)
        stream = self._streams.copying
        if any(isinstance(leaf, torch.Tensor) and leaf.is_cuda for leaf in _leaves(item)):
            torch.cuda.current_stream().synchronize()  # A transform may still be computing it.
        with torch.cuda.stream(stream):
            item = self._moved(item)
        stream.synchronize()
        return item

    def _moved(self, item: Any) -> Any:
        offsets: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

        def plain(tensor: torch.Tensor) -> torch.Tensor:
            if self._pin and tensor.device.type == "cpu":
                tensor = tensor.pin_memory()
            if self._device is None:
                return tensor
            return tensor.to(self._device, non_blocking=self._cuda)

        def shared(tensor: torch.Tensor) -> torch.Tensor:  # Fields that shared offsets still do.
            if id(tensor) not in offsets:
                offsets[id(tensor)] = tensor, plain(tensor)
            return offsets[id(tensor)][1]

        def moved(tensor: torch.Tensor) -> torch.Tensor:
            if private.is_jagged(tensor):
                return private.jagged_mapped(tensor, shared)
            return plain(tensor)

        return _mapped(item, moved, self._device)

    def receive(self, item: Any) -> Any:
        """Keep the copy's stream from reusing the memory while the consumer's stream reads it."""
        if self._cuda:
            stream = torch.cuda.current_stream(self._device)
            for leaf in _leaves(item):
                if isinstance(leaf, torch.Tensor) and leaf.is_cuda:
                    leaf.record_stream(stream)
        return item
