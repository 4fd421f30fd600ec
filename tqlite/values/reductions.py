"""One value a sample: what lies inside a tag or a field, and its sum, mean, min, max or length."""

from collections.abc import Sequence, Sized
from typing import Any

import numpy as np

from tqlite.values import dtypes, tags
from tqlite.values.dtypes import Array, RawTensor
from tqlite.values.expressions import PRESENT, SINGLE, SORTABLE, UNKNOWN, WHOLE
from tqlite.values.extents import Ints

_UFUNCS: dict[str, np.ufunc] = {"sum": np.add, "mean": np.add, "min": np.minimum, "max": np.maximum}
_FLOAT32_DIGITS = 7
_NOT_TENSORS = tags.PLAIN | {list, dict, type(UNKNOWN)}


def of_rows(flat: Array, counts: Ints, function: str) -> list[Any]:
    """The sum, mean, min or max of each row, whose `counts` elements lie back to back."""
    filled, results = counts > 0, flat
    with np.errstate(all="ignore"):
        if function == "mean" or (counts != 1).any():
            is_real = flat.dtype.kind == "f" or function == "mean" or flat.dtype == np.uint64
            starts = (counts.cumsum() - counts)[filled]
            results = _UFUNCS[function].reduceat(flat, starts, 0, float if is_real else np.int64)
        if function == "mean":
            results = results / counts[filled]
        values = (_as_written(results) if flat.dtype == np.float32 else results).tolist()
    if len(values) == len(counts):
        return values
    of_filled, of_empty = iter(values), 0 if function == "sum" else UNKNOWN
    return [next(of_filled) if is_filled else of_empty for is_filled in filled.tolist()]


def _as_written(values: Array) -> Array:
    """The float32 nearest to 0.1 becomes 0.1, so that it is not above 0.1, as in torch."""
    wide = values.astype(np.float64)
    scale = 10.0 ** (_FLOAT32_DIGITS - 1 - np.floor(np.log10(np.abs(wide))))
    short = np.round(wide * scale) / scale
    return np.where(short.astype(np.float32) == wide, short, wide)


def inside(value: Any, steps: Sequence[Any]) -> Any:
    try:
        for step in steps:
            value = value[step] if type(value) is dict else _opened(value)[step]
    except (LookupError, TypeError):
        return UNKNOWN
    return value


def _opened(value: Any) -> Any:
    return dtypes.to_array(value) if type(value) is RawTensor else value


def is_tensor(value: Any) -> bool:
    return type(value) is RawTensor or hasattr(value, "__array__")


def of_values(values: list[Any], function: str) -> list[Any]:
    """For values of any kind."""
    if function == PRESENT:
        return [UNKNOWN if value is UNKNOWN else True for value in values]
    if function == "len":
        return list(map(_length, values))
    if function in _UFUNCS:
        return _reduced(values, function)
    if _NOT_TENSORS.issuperset(map(type, values)):
        return values
    tensors = {at: _numbers(value) for at, value in enumerate(values) if is_tensor(value)}
    arrays = {at: array for at, array in tensors.items() if array is not None}
    is_number = {
        WHOLE: lambda array: not array.ndim,
        SINGLE: lambda array: array.size == 1,
        SORTABLE: lambda array: True,
    }[function]
    to_sum = {at: array for at, array in arrays.items() if is_number(array)}
    results = dict(zip(to_sum, _reduced(list(to_sum.values()), "sum"), strict=True))
    results |= {at: array.tolist() for at, array in arrays.items() if at not in to_sum}
    return [results.get(at, value) for at, value in enumerate(values)]


def _length(value: Any) -> Any:
    shape = getattr(value, "shape", None)
    if shape is not None:
        return shape[0] if shape else UNKNOWN
    return len(value) if isinstance(value, Sized) else UNKNOWN


def _numbers(value: Any) -> Array | None:
    try:
        array = np.asarray(_opened(value))
    except (ValueError, TypeError, RuntimeError):  # Uneven lists, or a tensor that NumPy lacks.
        return None
    return array if array.dtype.kind in "biuf" else None


def _reduced(values: list[Any], function: str) -> list[Any]:
    by_dtype: dict[np.dtype[Any], dict[int, Array]] = {}
    for at, value in enumerate(values):
        if value is not UNKNOWN and (array := _numbers(value)) is not None:
            by_dtype.setdefault(array.dtype, {})[at] = array.ravel()
    results: dict[int, Any] = {}
    for arrays in by_dtype.values():
        flat, counts = np.concatenate(list(arrays.values())), list(map(len, arrays.values()))
        results.update(zip(arrays, of_rows(flat, np.array(counts), function), strict=True))
    return [results.get(at, UNKNOWN) for at in range(len(values))]
