"""The inside of TensorDicts and of their stacks of objects."""

from collections.abc import Iterable
from typing import Any

import tensordict
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict, is_tensor_collection

from tqlite.private import self_test

# The release that verl holds its users at. It takes twelve times as long to stack objects.
_STACKS_SLOWLY = tensordict.__version__.startswith("0.10.")


@self_test
def _can_skip_checks() -> bool:
    def columns() -> dict[str, Any]:
        return {"outer": {"inner": torch.ones(2, 3, device="cpu")}}

    unchecked = TensorDict._new_unsafe(columns(), torch.Size([2]))
    return repr(unchecked) == repr(TensorDict(columns(), [2]))


def batch(columns: dict[str, Any], size: int) -> TensorDict:
    """Nested dicts become nested TensorDicts. The constructor's check of a jagged column takes as
    long as making that column, which would add an eighth to a small get."""
    if _can_skip_checks():
        return TensorDict._new_unsafe(columns, torch.Size((size,)))
    return TensorDict(columns, [size])


def _mark_as_mapped(tree: Any) -> None:
    tree._is_memmap = True
    for inner in filter(is_tensor_collection, tree.values()):
        _mark_as_mapped(inner)


@self_test
def _can_mark_as_mapped() -> bool:
    tree = TensorDict({"outer": {"inner": torch.ones(2, device="cpu")}}, [2]).lock_()
    _mark_as_mapped(tree)
    return tree["outer"].is_memmap() and tree[0].is_locked


def lock_as_mapped(tree: TensorDict) -> None:
    """Only the rows of a mapped TensorDict are locked too. In any other, `tree[0]["x"] = y` would
    change a passing copy, and say nothing. The public `memmap_` would copy the tensors."""
    tree.lock_()
    if _can_mark_as_mapped():
        _mark_as_mapped(tree)


def _checked_stack(values: Iterable[Any]) -> NonTensorStack:
    wrapped = (NonTensorData(data=each) if is_tensor_collection(each) else each for each in values)
    return NonTensorStack(*wrapped)


def _unchecked_stack(values: Iterable[Any]) -> NonTensorStack:
    model = vars(NonTensorData(data=None))
    held, empty = model["_non_tensordict"], vars(model["_tensordict"])
    entries = type(empty["_tensordict"])
    items, new, assign = [], object.__new__, object.__setattr__
    for value in values:
        item, inner = new(NonTensorData), new(TensorDict)
        assign(inner, "__dict__", {**empty, "_tensordict": entries()})
        assign(
            item,
            "__dict__",
            {**model, "_tensordict": inner, "_non_tensordict": {**held, "data": value}},
        )
        items.append(item)
    stack = NonTensorStack(items[0])
    stack.tensordicts, stack._batch_size = items, torch.Size([len(items)])
    return stack


@self_test
def _can_stack_unchecked() -> bool:
    values = ["text", [1, 2]]
    ours, own = _unchecked_stack(values), _checked_stack(values)
    return (ours.tolist(), ours.batch_size) == (values, own.batch_size)


def object_stack(values: Iterable[Any]) -> NonTensorStack:
    """One item a value, whatever the value: `from_list` would turn lists into dimensions."""
    if _STACKS_SLOWLY and _can_stack_unchecked():
        return _unchecked_stack(values)
    return _checked_stack(values)
