"""A tensor's bytes, and a tensor from bytes, for every dtype."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tqlite.disk.memory import Data
from tqlite.errors import DamagedError, InvalidTypeError
from tqlite.values.numbers import NUMERIC
from tqlite.values.objects import RawTensor

_NAMES = {
    d: str(d).removeprefix("torch.") for d in vars(torch).values() if isinstance(d, torch.dtype)
}
_DTYPES = {name: dtype for dtype, name in _NAMES.items()}
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def dtype_name(dtype: torch.dtype) -> str:
    return _NAMES[dtype]


def dtype_of(name: str) -> torch.dtype:
    if name not in _DTYPES:
        raise _unknown(name)
    return _DTYPES[name]


def _unknown(name: str) -> DamagedError:
    return DamagedError(f"its dtype {name!r} is unknown to torch {torch.__version__}")


@functools.cache
def dtype_named(name: str, itemsize: int) -> tuple[torch.dtype, np.dtype[Any], bool]:
    """The torch dtype, a NumPy dtype of its width, and whether they are the same."""
    name = name.rpartition(":")[2]
    dtype = dtype_of(name)
    if dtype.itemsize != itemsize or name.startswith("q"):
        raise _unknown(name)
    carrier = name if name in NUMERIC else _NAMES[_INTEGERS[itemsize]]
    return dtype, np.dtype(carrier), carrier == name


def is_packed(tensor: torch.Tensor) -> bool:
    """Whether it is sparse or quantized, and so is not its elements back to back."""
    return tensor.is_quantized or tensor.layout not in (torch.strided, torch.jagged)


def as_array(tensor: torch.Tensor) -> NDArray[Any]:
    """The tensor's elements bit for bit, without a copy where it is a plain tensor on the CPU."""
    try:
        return tensor.numpy()
    except (TypeError, RuntimeError):
        pass
    if tensor.is_nested or is_packed(tensor) or tensor.is_meta:
        kind = "nested" if tensor.is_nested else "sparse, quantized or meta"
        raise InvalidTypeError(f"a {kind} tensor cannot be stored here; convert it to a dense one")
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    if _NAMES[tensor.dtype] not in NUMERIC:
        tensor = tensor.view(_INTEGERS[tensor.dtype.itemsize])
    return tensor.numpy()


def as_bytes(array: NDArray[Any]) -> Data:
    return array.ravel().view(np.uint8)


def raw(value: Any) -> RawTensor | None:
    if not isinstance(value, torch.Tensor):
        return None
    array = as_array(value)
    return RawTensor(_NAMES[value.dtype], array.itemsize, array.shape, as_bytes(array))


def from_array(array: NDArray[Any], name: str) -> torch.Tensor:
    """The reverse of `as_array`. The tensor's storage is the array's bytes and no others."""
    dtype, _, same = dtype_named(name, array.itemsize)
    tensor = torch.from_numpy(array)
    return tensor if same else tensor.view(dtype)


def from_bytes(data: Any, name: str, itemsize: int, shape: Sequence[int]) -> torch.Tensor:
    return from_array(np.ndarray(shape, dtype_named(name, itemsize)[1], data), name)


def from_numpy(array: NDArray[Any]) -> torch.Tensor | None:
    """A tensor to read from, for a NumPy array of numbers that torch has a dtype for."""
    if array.dtype.name not in NUMERIC or isinstance(array, np.ma.MaskedArray):
        return None
    if not array.dtype.isnative or any(step < 0 or step % array.itemsize for step in array.strides):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    if not array.flags.writeable:  # torch warns about these, though nothing here writes.
        array = np.asarray(_Writable(array))
    return torch.from_numpy(array)


class _Writable:
    def __init__(self, array: NDArray[Any]) -> None:
        self.array = array
        described = array.__array_interface__
        self.__array_interface__ = {**described, "data": (described["data"][0], False)}
