"""Between tensors and NumPy arrays, bit for bit and without a copy."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from tqlite.errors import InvalidTypeError
from tqlite.values import dtypes
from tqlite.values.dtypes import NUMERIC, Array
from tqlite.values.extents import slices


def is_sparse_or_quantized(tensor: torch.Tensor) -> bool:
    """Such a tensor is not its elements back to back."""
    return tensor.is_quantized or tensor.layout not in (torch.strided, torch.jagged)


def is_dense(tensor: torch.Tensor) -> bool:
    return not (tensor.is_nested or is_sparse_or_quantized(tensor))


def as_array(tensor: torch.Tensor) -> Array:
    """The tensor's elements bit for bit, without a copy where it is a plain tensor on the CPU."""
    try:
        if tensor.dtype is torch.bfloat16 and type(tensor) is torch.Tensor:  # Failing is slow.
            return tensor.view(torch.int16).numpy()
        return tensor.numpy()
    except (TypeError, RuntimeError):
        pass
    if not is_dense(tensor) or tensor.is_meta:
        kind = "nested" if tensor.is_nested else "sparse, quantized or meta"
        raise InvalidTypeError(f"a {kind} tensor cannot be stored here; convert it to a dense one")
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    _, carrier, same = dtypes.in_torch(dtypes.name_of(tensor.dtype), tensor.dtype.itemsize)
    return (tensor if same else tensor.view(dtypes.torch_dtype(carrier.name))).numpy()


def on_cpu(rows: Iterable[Any], most_bytes: int) -> Iterator[Any]:
    """The same rows. Each copy from an accelerator waits for it, so neighbours there are copied as
    one tensor, of about `most_bytes` at most."""
    for kind, run in itertools.groupby(rows, _device_and_dtype):
        if kind is None:
            yield from run
            continue
        alike = list(run)
        for part in slices(np.array([row.nbytes for row in alike]), most_bytes):
            yield from _copied_as_one(alike[part])


def _device_and_dtype(row: Any) -> tuple[torch.device, torch.dtype] | None:
    """None for all but a dense tensor on an accelerator."""
    if not isinstance(row, torch.Tensor) or row.is_cpu:
        return None
    return (row.device, row.dtype) if is_dense(row) and not row.is_meta else None


def _copied_as_one(rows: list[torch.Tensor]) -> list[torch.Tensor]:
    if len(rows) == 1:
        return rows
    with torch.no_grad():
        joined = torch.cat([row.reshape(-1) for row in rows]).cpu()
    copies = joined.split([row.numel() for row in rows])
    return [copy.view(row.shape) for copy, row in zip(copies, rows, strict=True)]


def from_array(array: Array, dtype: str) -> torch.Tensor:
    """A tensor of a stored dtype, whose storage is the array's bytes and no others."""
    torch_dtype, _, same = dtypes.in_torch(dtype, array.itemsize)
    tensor = torch.from_numpy(array)
    return tensor if same else tensor.view(torch_dtype)


def from_bytes(data: Any, dtype: str, itemsize: int, shape: Sequence[int]) -> torch.Tensor:
    _, carrier, same = dtypes.in_torch(dtype, itemsize)
    array = np.ndarray(shape, carrier, data)
    return torch.from_numpy(array) if same else from_array(array, dtype)


def from_numpy(array: Array) -> torch.Tensor | None:
    """A tensor to read from, for a NumPy array of numbers that torch has a dtype for."""
    if array.dtype.name not in NUMERIC or isinstance(array, np.ma.MaskedArray):
        return None
    if not array.dtype.isnative or any(step < 0 or step % array.itemsize for step in array.strides):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    if not array.flags.writeable:  # torch warns about these, though nothing here writes.
        array = np.asarray(_Writable(array))
    return torch.from_numpy(array)


class _Writable:
    def __init__(self, array: Array) -> None:
        self.array = array
        described = array.__array_interface__
        self.__array_interface__ = {**described, "data": (described["data"][0], False)}
