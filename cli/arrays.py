"""Stored tensors as NumPy arrays and back, without torch. Narrow floats are widened, exactly."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tqlite.errors import DamagedError
from tqlite.values.numbers import NUMERIC
from tqlite.values.objects import RawTensor

Array = NDArray[Any]

# Bits of the fraction, bias of the exponent, and the codes that are NaN.
_FLOAT8 = {
    "float8_e4m3fn": (3, 7, (0x7F, 0xFF)),
    "float8_e4m3fnuz": (3, 8, (0x80,)),
    "float8_e5m2": (2, 15, (0x7D, 0x7E, 0x7F, 0xFD, 0xFE, 0xFF)),
    "float8_e5m2fnuz": (2, 16, (0x80,)),
    "float8_e8m0fnu": (0, 127, (0xFF,)),
}


@functools.cache
def _float8_values(name: str) -> Array:
    bits, bias, not_numbers = _FLOAT8[name]
    codes = np.arange(256)
    exponent, fraction = (codes & 0x7F) >> bits, (codes & ((1 << bits) - 1)) / (1 << bits)
    values = np.where(
        exponent, (1 + fraction) * 2.0 ** (exponent - bias), fraction * 2.0 ** (1 - bias)
    )
    values = np.where(codes < 0x80, values, -values) if bits else 2.0 ** (codes - bias)
    if name == "float8_e5m2":
        values[[0x7C, 0xFC]] = np.inf, -np.inf
    values[list(not_numbers)] = np.nan
    return values.astype(np.float32)


def element(dtype: str) -> str:
    return dtype.rpartition(":")[2]


def wide_dtype(dtype: str, itemsize: int) -> np.dtype[Any]:
    """A NumPy dtype that holds every value of a stored one. One without numbers shows its bits."""
    name = element(dtype)
    if name in NUMERIC:
        return np.dtype(name)
    if name == "bfloat16" or name in _FLOAT8:
        return np.dtype(np.float32)
    return np.dtype(np.complex64 if name == "complex32" else f"u{itemsize}")


def to_array(raw: RawTensor) -> Array:
    name = element(raw.dtype)
    try:
        if name == "bfloat16":
            flat = (np.frombuffer(raw.data, np.uint16).astype(np.uint32) << 16).view(np.float32)
        elif name in _FLOAT8:
            flat = _float8_values(name)[np.frombuffer(raw.data, np.uint8)]
        elif name == "complex32":
            flat = np.frombuffer(raw.data, np.float16).astype(np.float32).view(np.complex64)
        else:
            flat = np.frombuffer(raw.data, wide_dtype(name, raw.itemsize))
        return flat.reshape(raw.shape)
    except (ValueError, TypeError):
        raise DamagedError(
            f"a tensor's bytes do not fit its dtype {raw.dtype!r} and shape"
        ) from None


def real_array(raw: RawTensor) -> Array:
    """As `to_array`, with a complex number as its two parts along one more dimension."""
    array = to_array(raw)
    return np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array


def from_real(values: Any, dtype: str, itemsize: int, shape: Sequence[int]) -> RawTensor:
    """The reverse of `real_array`. Raises `ValueError` for values that the dtype would change."""
    name, wide = element(dtype), wide_dtype(dtype, itemsize)
    if name != dtype and (
        dtype.partition(":")[0] not in ("python", "numpy", "scalar") or name not in NUMERIC
    ):
        raise ValueError(f"{dtype!r} is not a dtype")
    part = np.zeros(0, wide).real.dtype
    with np.errstate(over="ignore", invalid="ignore"):
        flat = np.array(values, part).ravel()
    if part.kind != "f" and flat.tolist() != np.array(values, object).ravel().tolist():
        raise ValueError(f"the values are not all {name}")
    if name == "bfloat16":
        words = flat.view(np.uint32)  # Rounded to the nearest, and to even on a tie.
        flat = np.where(np.isnan(flat), 0x7FC0, (words + 0x7FFF + (words >> 16 & 1)) >> 16).astype(
            np.uint16
        )
    elif name in _FLOAT8:
        table = _float8_values(name).view(np.uint32)
        order = table.argsort()
        words = np.where(np.isnan(flat), np.float32(np.nan), flat).view(np.uint32)
        flat = order[table[order].searchsorted(words).clip(max=255)].astype(np.uint8)
    elif name == "complex32":
        flat = flat.astype(np.float16)
    if min(shape, default=0) < 0 or flat.nbytes != itemsize * int(np.prod(shape, dtype=object)):
        raise ValueError(f"the values do not fit the shape {list(shape)} and dtype {name}")
    return RawTensor(dtype, itemsize, tuple(shape), flat.view(np.uint8))


def from_array(array: Array) -> RawTensor:
    return RawTensor(array.dtype.name, array.itemsize, array.shape, array.ravel().view(np.uint8))
