"""What exports in JSON Lines and Parquet share: values as people read them, and exactly."""

import base64
from collections.abc import Mapping
from typing import Any

import numpy as np

from tqlite.errors import DamagedError, brief
from tqlite.values import dtypes, objects, tags
from tqlite.values.dtypes import OBJECT, RawTensor
from tqlite.values.names import FieldPath, check_names
from tqlite.values.sample import name_text, plain, to_json
from tqlite.values.schema import Field
from tqlite.values.stamps import Stamps

# What goes wrong with one row of a file. The caller adds which row it was.
ROW_ERRORS = (ValueError, TypeError, LookupError, OverflowError, RecursionError, DamagedError)


def exact_text(value: Any) -> str:
    return base64.b64encode(objects.Encoder().encode(value)).decode()


def from_exact_text(text: str) -> Any:
    return objects.decode([memoryview(base64.b64decode(text))])[0]


def field_of(path: Any, dtype: str, itemsize: Any, ndim: Any) -> Field:
    """From what a file says."""
    checked: FieldPath = tuple(check_names(path, "field name"))
    if not checked:
        raise ValueError("a field has no name")
    if dtype == OBJECT:
        return Field(checked, OBJECT, 1, 1)
    if type(itemsize) is not int or itemsize not in dtypes.itemsizes_of(dtype):
        raise ValueError(
            f"field {checked[-1]!r} has an itemsize that is not that of {brief(dtype)}"
        )
    if type(ndim) is not int or not 0 <= ndim <= 64:
        raise ValueError(f"field {checked[-1]!r} has a bad shape")
    return Field(checked, dtype, itemsize, ndim)


def stamps_of(numbers: Any) -> Stamps:
    if not all(type(number) is int and 0 <= number < 1 << 63 for number in numbers):
        raise ValueError(f"its times and attempt must be whole numbers, not {brief(numbers)}")
    return Stamps(*numbers)


def as_field(field: Field, readable: Any, shape: Any = None) -> Any:
    """In the field's dtype if it fits, and otherwise as it was edited. An empty one has `shape`."""
    if field.is_object:
        return readable
    try:
        seen_shape = np.shape(readable)
        if "complex" in field.dtype and 0 not in seen_shape:
            seen_shape = seen_shape[:-1]  # Each number is a pair.
        if 0 in seen_shape and shape and 0 in shape and max(shape) < 1 << 48:
            seen_shape = shape
        return dtypes.from_real(readable, field.dtype, field.itemsize, seen_shape)
    except (ValueError, TypeError, OverflowError):
        array = np.asarray(readable, object)
        numbers = readable is not None and set(map(type, array.flat)) <= {int, float}
        return dtypes.raw_array(array.astype(np.float64)) if numbers else readable


def is_unedited(cell: Any, exact: Any, readable: Any = plain) -> bool:
    """Whether a cell is what an export makes of that value, though pandas may have held it."""
    shown = readable(exact)
    return cell == to_json(plain(exact)) or _resembles(cell, shown)


def _resembles(cell: Any, shown: Any) -> bool:
    if isinstance(cell, dict) and isinstance(shown, dict):
        return all(
            _resembles(cell.get(name), shown.get(name)) for name in cell.keys() | shown.keys()
        )
    if isinstance(cell, list) and isinstance(shown, list):
        return len(cell) == len(shown) and all(map(_resembles, cell, shown))
    if isinstance(cell, float) and isinstance(shown, int) and abs(shown) < 1 << 1023:
        return cell == float(shown)
    if isinstance(cell, bytes) and isinstance(shown, str):
        return cell == shown.encode(errors="replace")
    return cell == shown or all(each is None or each != each for each in (cell, shown))


def edited_tag(cells: Mapping[str, Any], exact: Any, readable: Any = plain) -> tags.Tag:
    """From the readable values of a tag, and the exact form that it had when it was exported."""
    original = tags.from_json(exact)
    tag, edited = {}, {text: cell for text, cell in cells.items() if cell is not None}
    for name, value in original.items():
        if is_unedited(cells.get(text := name_text(name)), value, readable):
            tag[name] = value
            edited.pop(text, None)
    is_unchanged = len(tag) == len(original) and not edited
    tag |= edited
    if type(original) is tags.Extended:
        return original if is_unchanged else tags.normalise([tag], objects.Encoder().encode)[0]
    return tags.normalise([tag])[0]


def is_exact(value: Any) -> bool:
    """Whether its JSON is all there is to it."""
    if type(value) is str:
        return True
    return not isinstance(value, RawTensor) and objects.Encoder().parts(value)[0][:1] == b"j"
