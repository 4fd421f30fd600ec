"""The inside of torch's jagged tensors.

Making one directly takes a quarter of the time of `nested_tensor_from_jagged`, which would be most
of a small get. Its `values()` takes as long as making it.
"""

from typing import Any

import torch

from tqlite.private import self_test


def _construct(
    kind: Any, values: torch.Tensor, offsets: torch.Tensor, dimension: int, lengths: tuple[int, int]
) -> Any:
    try:
        nested = kind(values, offsets, _ragged_idx=dimension + 1)
    except TypeError as error:
        if "KeyboardInterrupt" in str(error):  # torch takes Ctrl-C here for a wrong argument.
            raise KeyboardInterrupt from None
        raise
    nested._metadata_cache = {"min_seqlen": _length(lengths[0]), "max_seqlen": _length(lengths[1])}
    return nested


def _length(length: int) -> torch.Tensor:
    """torch keeps a length as the size of a tensor. `torch.compile` must be told that it varies,
    and `mark_dynamic` would import the compiler, which takes a worker seconds."""
    tensor: Any = torch.empty(length, 0, device="cpu")
    tensor._dynamo_propagated_dynamic_indices = {0}
    return tensor


@self_test
def jagged_class() -> type | None:
    """If its private parts are as we know them."""
    from torch.nested._internal.nested_tensor import NestedTensor

    values, offsets = torch.ones(3, 5, device="cpu"), torch.tensor([0, 1, 5], device="cpu")
    nested = _construct(NestedTensor, values, offsets, 1, (1, 4))
    is_as_known = (
        [row.shape for row in nested.unbind()] == [(3, 1), (3, 4)]
        and (nested._maybe_min_seqlen, nested._maybe_max_seqlen) == (1, 4)
        and (nested._values is values and nested._ragged_idx == 2)
        and vars(values)["_dynamo_propagated_dynamic_indices"] == {1}
    )
    return NestedTensor if is_as_known else None


def is_jagged(value: object) -> bool:
    if kind := jagged_class():
        return type(value) is kind
    return isinstance(value, torch.Tensor) and value.layout is torch.jagged


def jagged(
    values: torch.Tensor, offsets: torch.Tensor, dimension: int, shortest: int, longest: int
) -> torch.Tensor:
    """`dimension` is the ragged one of a row. Without the extreme lengths, `to_padded_tensor` would
    pad to the wrong width."""
    if kind := jagged_class():
        return _construct(kind, values, offsets, dimension, (shortest, longest))
    return torch.nested.nested_tensor_from_jagged(
        values, offsets, jagged_dim=dimension + 1, min_seqlen=shortest, max_seqlen=longest
    )


def values_of(nested: Any) -> torch.Tensor:
    return nested._values if jagged_class() else nested.values()


def ragged_dimension(nested: Any) -> int:
    """Of a row. verl sets `_ragged_idx` by hand on its position ids, and `shape` then lies."""
    if jagged_class():
        return nested._ragged_idx - 1
    return [isinstance(size, torch.SymInt) for size in nested.shape[1:]].index(True)
