"""Python lists of numbers as arrays, where that changes no number."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tqlite.values.dtypes import NUMERIC, Array
from tqlite.values.names import FieldPath
from tqlite.values.schema import Field

_EXACT_IN_FLOAT = 1 << 53


def fits_a_float(integers: Array) -> bool:
    if integers.itemsize < 8:
        return True
    large = integers[(integers > _EXACT_IN_FLOAT) | (integers < -_EXACT_IN_FLOAT)]
    return all(float(number) == number for number in large.tolist())


def exact_array(value: Any) -> Array | None:
    """NumPy's array of the value, if that is of numbers and NumPy has rounded none of them."""
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError):
        return None
    if array.dtype.name not in NUMERIC:
        return None
    if array.dtype.kind in "fc" and isinstance(value, list | tuple):
        large = np.asarray(value, object)[np.abs(array) >= _EXACT_IN_FLOAT]
        if any(isinstance(n, int | np.integer) and float(n) != int(n) for n in large):
            return None
    return array


class Survey:
    """Finds the one dtype and ndim, if any, in which rows of lists, arrays and tensors all fit."""

    def __init__(self) -> None:
        self._typed: set[np.dtype[Any]] = set()  # Of arrays and tensors, which keep their dtype.
        self._untyped: set[np.dtype[Any]] = set()
        self._fits_a_float = True
        self.shapes: list[tuple[int, ...]] = []

    def add(self, rows: Iterable[Any]) -> bool:
        """False as soon as a row is anything else."""
        for row in rows:
            is_list = type(row) in (list, tuple)
            is_array = hasattr(row, "__dlpack__") and not isinstance(row, np.ma.MaskedArray)
            array = exact_array(row) if is_list or is_array else None
            if array is None or not array.ndim:
                return False
            self.shapes.append(array.shape)
            if not is_list:
                self._typed.add(array.dtype.newbyteorder("="))
            elif array.size:
                self._untyped.add(array.dtype)
            if array.dtype == np.int64:
                self._fits_a_float &= fits_a_float(array)
        return True

    def field(self, path: FieldPath) -> Field | None:
        """Lists of integers go with floats if none is rounded, and empty lists with anything."""
        dtypes = self._typed | self._untyped
        whole = np.dtype(np.int64)
        if np.dtype(np.float64) in dtypes and whole not in self._typed and self._fits_a_float:
            dtypes.discard(whole)
        ndims = set(map(len, self.shapes))
        if len(dtypes) != 1 or len(ndims) != 1:
            return None
        [dtype], [ndim] = dtypes, ndims
        return Field(path, dtype.name, dtype.itemsize, ndim)

    @property
    def all_empty(self) -> bool:
        return not (self._typed or self._untyped)


def joined(rows: Iterable[Array], dtype: np.dtype[Any]) -> NDArray[np.uint8]:
    """The bytes of surveyed rows, back to back."""
    flat = [row.ravel() for row in rows]
    return np.concatenate(flat, dtype=dtype, casting="unsafe").view(np.uint8)
