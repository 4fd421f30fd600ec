"""Every dtype that a value is stored in, and how its bytes are held in NumPy and in torch.

A stored dtype is `object`, or the name of a torch dtype. Python numbers and NumPy values are stored
as tensors are, under that name with a prefix. The prefix lets a get return each as the type that it
was, and a dataset can batch them as tensors without decoding anything.
"""

import functools
import math
import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tqlite.errors import DamagedError, InvalidTypeError
from tqlite.values.extents import Bytes, Data, Ints, uniform

if TYPE_CHECKING:
    import torch

Array = NDArray[Any]

OBJECT = "object"  # An encoded object: a row of bytes.

# The dtypes that NumPy and torch share, under the same names.
NUMERIC = {"bool", "float16", "float32", "float64", "complex64", "complex128"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}

_PREFIXES = ("python", "numpy", "scalar")
_NUMPY_NAMES = {np.dtype(name): name for name in NUMERIC}
_PYTHON = {
    bool: ("python:bool", struct.Struct("<?")),
    int: ("python:int64", struct.Struct("<q")),
    float: ("python:float64", struct.Struct("<d")),
}
_INTEGERS = {1: "uint8", 2: "int16", 4: "int32", 8: "int64"}


class _Float8(NamedTuple):
    exponent_bits: int
    fraction_bits: int  # If a bit is left over, it is the sign.
    bias: int
    not_numbers: tuple[int, ...]  # The codes that are NaN.


_FLOAT8 = {
    "float8_e4m3fn": _Float8(4, 3, 7, (0x7F, 0xFF)),
    "float8_e4m3fnuz": _Float8(4, 3, 8, (0x80,)),
    "float8_e5m2": _Float8(5, 2, 15, (0x7D, 0x7E, 0x7F, 0xFD, 0xFE, 0xFF)),
    "float8_e5m2fnuz": _Float8(5, 2, 16, (0x80,)),
    "float8_e5m3fnu": _Float8(5, 3, 15, (0xFF,)),
    "float8_e8m0fnu": _Float8(8, 0, 127, (0xFF,)),
}
_COMPLEX_PARTS = {"complex32": "float16", "bcomplex32": "bfloat16"}
_ONLY_BITS = re.compile(r"bits.+|u?int[1-7]|float4_e2m1fn_x2")  # torch gives these no numbers.


@dataclass(slots=True, eq=False)
class RawTensor:
    """A tensor without torch: its stored dtype, its shape, and its bytes in C order."""

    dtype: str
    itemsize: int
    shape: tuple[int, ...]
    data: Bytes


@functools.lru_cache(maxsize=256)
def is_tensor(dtype: str) -> bool:
    return dtype != OBJECT and ":" not in dtype


def element(dtype: str) -> str:
    """Without its prefix."""
    return dtype.rpartition(":")[2]


def raw_number(value: Any) -> RawTensor | None:
    """For a Python number, or a NumPy scalar or array of numbers."""
    kind = type(value)
    if kind in _PYTHON:
        if kind is int and not -(1 << 63) <= value < 1 << 63:
            return None
        dtype, packer = _PYTHON[kind]
        return RawTensor(dtype, packer.size, (), packer.pack(value))
    if kind is dict or kind is list:
        return None
    is_scalar = isinstance(value, np.generic)
    if (is_scalar or kind in (np.ndarray, np.memmap)) and value.dtype in _NUMPY_NAMES:
        return raw_array(np.asarray(value), "scalar:" if is_scalar else "numpy:")
    return None


def raw_array(array: Array, prefix: str = "") -> RawTensor:
    dtype = prefix + _NUMPY_NAMES[array.dtype]
    return RawTensor(dtype, array.itemsize, array.shape, array.ravel().view(np.uint8))


def as_put(dtype: str, arrays: list[Array]) -> list[Any]:
    """Python numbers and NumPy scalars again, where that is what the arrays were."""
    if dtype.startswith("python:"):
        return [array.item() for array in arrays]
    return [array[()] for array in arrays] if dtype.startswith("scalar:") else arrays


def split_rows(flat: Array, shapes: Ints) -> list[Array]:
    """Views of the rows whose elements lie back to back."""
    if len(shapes) > 1 and uniform(shapes):
        table = flat.reshape(len(shapes), *shapes[0].tolist())
        return [table[at, ...] for at in range(len(table))]
    rows, start = [], 0
    for shape in shapes.tolist():
        end = start + math.prod(shape)
        rows.append(flat[start:end].reshape(shape))
        start = end
    return rows


# In torch. An array of the same width carries the bits of a dtype that NumPy lacks.


@functools.cache
def name_of(dtype: "torch.dtype | str") -> str:
    return str(dtype).removeprefix("torch.")


def torch_dtype(name: str) -> "torch.dtype":
    import torch

    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise DamagedError(f"its dtype {name!r} is unknown to torch {torch.__version__}")
    return dtype


@functools.lru_cache(maxsize=256)
def in_torch(dtype: str, itemsize: int) -> tuple["torch.dtype", np.dtype[Any], bool]:
    """The torch dtype, the NumPy dtype that carries it, and whether they are the same."""
    name = element(dtype)
    known = torch_dtype(name)
    if known.itemsize != itemsize or name.startswith("q"):
        raise DamagedError(f"its dtype {name!r} is not one of {itemsize} bytes that can be stored")
    carrier = name if name in NUMERIC else _INTEGERS[itemsize]
    return known, np.dtype(carrier), carrier == name


# Without torch. Narrow floats are widened, which is exact.


@functools.cache
def _float8_values(name: str) -> Array:
    exponent_bits, fraction_bits, bias, not_numbers = _FLOAT8[name]
    sign, magnitude = np.divmod(np.arange(256), 1 << (exponent_bits + fraction_bits))
    exponent, fraction = np.divmod(magnitude / (1 << fraction_bits), 1)
    values = (1 + fraction) * 2.0 ** (exponent - bias)
    if fraction_bits:  # The lowest exponent then stands for zero and the subnormal numbers.
        values = np.where(exponent, values, fraction * 2.0 ** (1 - bias))
    values = np.where(sign, -values, values)
    if name == "float8_e5m2":
        values[[0x7C, 0xFC]] = np.inf, -np.inf
    values[list(not_numbers)] = np.nan
    return values.astype(np.float32)


def wide(dtype: str, itemsize: int) -> np.dtype[Any]:
    """A NumPy dtype that holds every value of a stored one. One without numbers shows its bits."""
    name = element(dtype)
    if name in NUMERIC:
        return np.dtype(name)
    if name == "bfloat16" or name in _FLOAT8:
        return np.dtype(np.float32)
    if name in _COMPLEX_PARTS:
        return np.dtype(np.complex64)
    if _ONLY_BITS.fullmatch(name):
        return np.dtype(f"u{itemsize}")
    raise InvalidTypeError(
        f"the dtype {name!r} is unknown to this release of tqlite, so its numbers cannot be shown; "
        "a get or a dataset gives them as they were put"
    )


def widened(dtype: str, itemsize: int, data: Data, shape: Sequence[int] = (-1,)) -> Array:
    name, target = element(dtype), wide(dtype, itemsize)
    try:
        if name == "bfloat16":
            flat = (np.frombuffer(data, np.uint16).astype(np.uint32) << 16).view(np.float32)
        elif name in _FLOAT8:
            flat = _float8_values(name)[np.frombuffer(data, np.uint8)]
        elif name in _COMPLEX_PARTS:
            flat = widened(_COMPLEX_PARTS[name], 2, data).astype(np.float32).view(target)
        else:
            flat = np.frombuffer(data, target)
        if len(flat) * itemsize != len(data):
            raise ValueError
        return flat.reshape(shape)
    except (ValueError, TypeError):
        raise DamagedError(f"a tensor's bytes do not fit its dtype {dtype!r} and shape") from None


def to_array(raw: RawTensor) -> Array:
    return widened(raw.dtype, raw.itemsize, raw.data, raw.shape)


def as_real(array: Array) -> Array:
    """With a complex number as its two parts, along one more dimension."""
    return np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array


def itemsizes_of(dtype: str) -> Sequence[int]:
    """Those that a dtype of this name can have."""
    name = element(dtype)
    if name != dtype and (dtype.partition(":")[0] not in _PREFIXES or name not in NUMERIC):
        raise ValueError(f"{dtype!r} is not a dtype")
    if name in NUMERIC:
        return [np.dtype(name).itemsize]
    return [2] if name == "bfloat16" else [1, 2, 4]


def from_real(values: Any, dtype: str, itemsize: int, shape: Sequence[int]) -> RawTensor:
    """The reverse of `as_real` and `to_array`. Floats are rounded; any other change of a number is
    a `ValueError`."""
    name = element(dtype)
    part = np.zeros(0, wide(dtype, itemsize)).real.dtype
    given = (values if isinstance(values, np.ndarray) else np.array(values, object)).ravel()
    if given.dtype == object and not set(map(type, given)) <= {bool, int, float}:
        raise ValueError("the values are not all numbers")
    with np.errstate(over="ignore", invalid="ignore"):
        flat = given.astype(part, copy=False)
    if part.kind != "f" and flat is not given and (changed := flat != given).any():
        raise ValueError(f"the values are not all {name}: one is {given[changed][0]}")
    if name in ("bfloat16", "bcomplex32"):
        words = flat.view(np.uint32)
        nearest_even = (words + 0x7FFF + (words >> 16 & 1)) >> 16
        flat = np.where(np.isnan(flat), 0x7FC0, nearest_even).astype(np.uint16)
    elif name in _FLOAT8:
        table = _float8_values(name).view(np.uint32)
        order = table.argsort()
        words = np.where(np.isnan(flat), np.float32(np.nan), flat).view(np.uint32)
        flat = order[table[order].searchsorted(words).clip(max=255)].astype(np.uint8)
    elif name == "complex32":
        flat = flat.astype(np.float16)
    if part.kind == "f" and flat is not given:
        lost = ~np.isfinite(as_real(widened(dtype, itemsize, flat.view(np.uint8))).ravel())
        with np.errstate(invalid="ignore"):  # Casting a signalling NaN warns.
            large = given[lost][np.isfinite(given[lost].astype(float))]
        if len(large):
            raise ValueError(f"{large[0]} is too large for {name}")
    if min(shape, default=0) < 0 or flat.nbytes != itemsize * math.prod(shape):
        raise ValueError(f"the values do not fit the shape {list(shape)} and dtype {name}")
    return RawTensor(dtype, itemsize, tuple(shape), flat.view(np.uint8))
