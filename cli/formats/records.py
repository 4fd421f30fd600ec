"""What JSON Lines and Parquet share: restoring exact values, and turning users' rows into
samples."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tqlite.errors import DamagedError, InvalidInputError, brief, listed
from tqlite.values import objects, tags
from tqlite.values.layouts import OBJECT
from tqlite.values.names import FieldPath, check_name, check_names
from tqlite.values.numbers import NUMERIC
from tqlite.values.objects import RawTensor

from .. import arrays
from ..samples import Sample

# What goes wrong with one row of a file. The caller adds which row it was.
ROW_ERRORS = (ValueError, TypeError, LookupError, OverflowError, RecursionError, DamagedError)

DTYPES = sorted({name for name in NUMERIC if "complex" not in name} | {"bfloat16"})


def type_of(path: FieldPath, value: Any) -> dict[str, Any]:
    """What a value's readable form leaves out."""
    if isinstance(value, RawTensor):
        return {
            "name": path,
            "dtype": value.dtype,
            "itemsize": value.itemsize,
            "shape": value.shape,
        }
    encoded = b"" if type(value) is str else objects.Encoder().encode(value)
    exact = {"data": base64.b64encode(encoded).decode()} if encoded[:1] == b"x" else {}
    return {"name": path, "dtype": OBJECT, **exact}


def restored(described: Mapping[str, Any], readable: Any) -> tuple[FieldPath, Any]:
    path = tuple(check_names(described["name"], "field name"))
    if not path:
        raise ValueError("a field has no name")
    if described["dtype"] == OBJECT:
        return path, objects.decode([memoryview(base64.b64decode(described["data"]))])[
            0
        ] if "data" in described else readable
    dtype, itemsize, shape = described["dtype"], described["itemsize"], described["shape"]
    known = arrays.element(dtype) in NUMERIC
    if type(itemsize) is not int or itemsize not in (
        (np.dtype(arrays.element(dtype)).itemsize,) if known else (1, 2, 4)
    ):
        raise ValueError(f"field {path[-1]!r} has an itemsize that is not that of {brief(dtype)}")
    if len(shape) > 64 or any(type(length) is not int or length >= 1 << 48 for length in shape):
        raise ValueError(f"field {path[-1]!r} has a bad shape")
    return path, arrays.from_real(readable, dtype, itemsize, shape)


def checked(
    partition: Any, key: Any, tag: Any, fields: dict[FieldPath, Any], cleared: Any = False
) -> Sample:
    """Refused here, where the row's number is known, rather than in the put."""
    encoder = objects.Encoder()
    for value in fields.values():
        if not isinstance(value, RawTensor | str):
            encoder.encode(value)
    if type(tag) is not tags.Extended:
        [tag] = tags.normalise([tag])
    tags.encode([tag])
    return Sample(
        check_name(partition, "partition"), check_name(key, "key"), tag, fields, cleared is True
    )


@dataclass(frozen=True)
class Reading:
    """The options of `tqlite import`."""

    partition: str | None
    key: str | None
    tags: Sequence[str]
    dtypes: Mapping[str, str]

    def key_column(self, path: str, columns: Sequence[str]) -> str | None:
        """Check the options against a user's file, and return the column of keys if it has one."""
        if self.partition is None:
            raise InvalidInputError(
                f"{path} is not one of tqlite's exports, so say where its rows go with --partition"
            )
        asked = [*self.tags, *self.dtypes, *([] if self.key is None else [self.key])]
        if missing := [name for name in asked if name not in columns]:
            raise InvalidInputError(
                f"{path} has no column {listed(missing)}; there are: {listed(columns, 30)}"
            )
        return self.key if self.key is not None else "key" if "key" in columns else None

    def check_unused(self, path: str) -> None:
        if self.key is not None or self.tags or self.dtypes:
            raise InvalidInputError(
                f"{path} was written by tqlite, and has its own keys, tags and dtypes; leave out "
                "--key, --tag and --dtype"
            )

    def sample(self, row: dict[str, Any], index: int, key_column: str | None) -> Sample:
        """From a user's row, whose numbers are arrays already. A null field is left out."""
        key = index if key_column is None else row.get(key_column)
        if type(key) not in (str, int):
            raise ValueError(
                f"its key, in column {key_column!r}, must be text or a whole number, not "
                f"{brief(key)}"
            )
        tag = {name: row[name] for name in self.tags if name in row}
        values = {
            name: value
            for name, value in row.items()
            if name != key_column and name not in self.tags and value is not None
        }
        fields: dict[FieldPath, Any] = {
            (check_name(name, "column"),): self._typed(name, value)
            for name, value in values.items()
        }
        return checked(self.partition, str(key), tag, fields)

    def _typed(self, name: str, value: Any) -> Any:
        if name not in self.dtypes:
            return arrays.from_array(value) if isinstance(value, np.ndarray) else value
        if not isinstance(value, np.ndarray):
            raise ValueError(
                f"column {name!r} does not hold only numbers of one rank, so --dtype does not apply"
            )
        dtype = self.dtypes[name]
        itemsize = 2 if dtype == "bfloat16" else np.dtype(dtype).itemsize
        return arrays.from_real(value, dtype, itemsize, value.shape)
