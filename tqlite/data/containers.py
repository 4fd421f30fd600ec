"""The tensors in a batch, whatever containers it is made of: finding them, and changing them."""

import copy
import dataclasses
import sys
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from tqlite.private import nested
from tqlite.tensors import convert, jagged

Change = Callable[[torch.Tensor], torch.Tensor]


def _is_dataclass(item: Any) -> bool:
    return dataclasses.is_dataclass(item) and not isinstance(item, type)


def _is_tensordict(item: Any) -> bool:
    """Importing tensordict takes seconds, and a program that has one has done so."""
    tensordict = sys.modules.get("tensordict")
    return tensordict is not None and tensordict.is_tensor_collection(item)


def _wraps_objects(collection: Any) -> bool:
    from tensordict import MetaData, NonTensorData, NonTensorStack

    return isinstance(collection, NonTensorData | NonTensorStack | MetaData)


def _dense_parts(tensor: Any) -> list[torch.Tensor]:
    """The dense tensors that hold its memory."""
    if nested.is_jagged(tensor):
        parts = nested.values_of(tensor), tensor.offsets(), tensor.lengths()
        return [part for part in parts if part is not None]
    match tensor.layout:
        case torch.sparse_coo:  # torch's manual names these for one that is not coalesced.
            return [tensor._indices(), tensor._values()]
        case torch.sparse_csr | torch.sparse_bsr:
            return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
        case torch.sparse_csc | torch.sparse_bsc:
            return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    return [tensor.values() if tensor.is_nested else tensor]


def leaves(item: Any) -> Iterator[Any]:
    """What a batch's containers hold. A nested or sparse tensor counts as its dense parts."""
    if isinstance(item, torch.Tensor):
        yield from _dense_parts(item)
        return
    if isinstance(item, list | tuple):
        parts: Any = item
    elif _is_tensordict(item):
        parts = () if _wraps_objects(item) else item.values()
    elif isinstance(item, Mapping):
        parts = item.values()
    elif _is_dataclass(item):
        parts = [getattr(item, field.name, None) for field in dataclasses.fields(item)]
    else:
        yield item
        return
    for part in parts:
        if type(part) in (str, int, float):  # A batch may have thousands.
            yield part
        else:
            yield from leaves(part)


def all_tensors(item: Any) -> Iterator[torch.Tensor]:
    """Also those in the attributes of other objects, such as a batch class of the program's own."""
    waiting, seen = [item], set[int]()
    while waiting:
        for leaf in leaves(waiting.pop()):
            if isinstance(leaf, torch.Tensor):
                yield leaf
            elif hasattr(leaf, "__dict__") and not callable(leaf) and id(leaf) not in seen:
                seen.add(id(leaf))
                waiting.append(vars(leaf))


def size_of(item: Any) -> int:
    """The bytes of the tensors, arrays and text in a batch."""
    if type(item) is dict:  # The usual batch, without the cost of the general walk.
        return sum(map(size_of, item.values()))
    if type(item) is torch.Tensor and convert.is_dense(item):
        return item.nbytes
    if nested.is_jagged(item):
        return nested.values_of(item).nbytes
    return sum(map(_size_of_leaf, leaves(item)))


def _size_of_leaf(leaf: Any) -> int:
    return len(leaf) if isinstance(leaf, str | bytes) else getattr(leaf, "nbytes", 0)


def changed(item: Any, change: Change, device: torch.device | None = None) -> Any:
    """A batch of the same types, with each tensor changed once. The batch itself stays as it is.

    A jagged tensor is changed by its parts, so that fields that shared their offsets still do.
    `device` is what its TensorDicts are then on.
    """
    done: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # The original keeps its id taken.

    def once(tensor: torch.Tensor) -> torch.Tensor:
        if nested.is_jagged(tensor) and jagged.is_simple(tensor):
            values, offsets, dimension, shortest, longest = jagged.arguments(tensor)
            return nested.jagged(once(values), once(offsets), dimension, shortest, longest)
        if id(tensor) not in done:
            done[id(tensor)] = tensor, change(tensor)
        return done[id(tensor)][1]

    return _changed(item, once, device)


def _changed(item: Any, change: Change, device: torch.device | None) -> Any:
    def changed_part(part: Any) -> Any:
        return part if type(part) in (str, int, float) else _changed(part, change, device)

    if isinstance(item, torch.Tensor):
        return change(item)
    if isinstance(item, PackedSequence):  # Its batch sizes must stay on the CPU.
        return PackedSequence(change(item.data), item.batch_sizes, *map(changed_part, item[2:]))
    if isinstance(item, list | tuple):
        parts = list(map(changed_part, item))
        return type(item)(*parts) if hasattr(item, "_fields") else type(item)(parts)
    if _is_tensordict(item):
        on_device = {} if device is None else {"device": device}
        return item if _wraps_objects(item) else item.apply(change, filter_empty=False, **on_device)
    if isinstance(item, MutableMapping):
        made = copy.copy(item)
        for name, part in item.items():
            made[name] = changed_part(part)
        return made
    if isinstance(item, Mapping):
        return {name: changed_part(part) for name, part in item.items()}
    if _is_dataclass(item):
        made = copy.copy(item)
        for field in dataclasses.fields(item):
            if hasattr(item, field.name):  # Not `setattr`, which a frozen one refuses.
                object.__setattr__(made, field.name, changed_part(getattr(item, field.name)))
        return made
    return item
