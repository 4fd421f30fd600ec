"""Python numbers and numeric NumPy values, stored as tensors are, under a dtype with a prefix.

The prefix lets a get return each as the type that it was. The dtype and shape in the catalog let a
dataset batch them as tensors without decoding anything.
"""

import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tqlite.values.layouts import Field
from tqlite.values.objects import RawTensor

# The dtypes that NumPy and torch share, under the same names.
NUMERIC = {"bool", "float16", "float32", "float64", "complex64", "complex128"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}
_NAMES = {np.dtype(name): name for name in NUMERIC}
_PYTHON = {
    bool: ("python:bool", struct.Struct("<?")),
    int: ("python:int64", struct.Struct("<q")),
    float: ("python:float64", struct.Struct("<d")),
}


def raw(value: Any) -> RawTensor | None:
    kind = type(value)
    if kind in _PYTHON:
        if kind is int and not -(1 << 63) <= value < 1 << 63:
            return None
        dtype, packer = _PYTHON[kind]
        return RawTensor(dtype, packer.size, (), packer.pack(value))
    if (kind in (np.ndarray, np.memmap) or isinstance(value, np.generic)) and value.dtype in _NAMES:
        prefix = "scalar" if isinstance(value, np.generic) else "numpy"
        data = np.asarray(value).ravel().view(np.uint8)
        return RawTensor(f"{prefix}:{_NAMES[value.dtype]}", value.itemsize, value.shape, data)
    return None


def restored(field: Field, rows: list[NDArray[Any]]) -> list[Any]:
    if field.dtype.startswith("python:"):
        return [row.item() for row in rows]
    return [row[()] for row in rows] if field.dtype.startswith("scalar:") else rows
