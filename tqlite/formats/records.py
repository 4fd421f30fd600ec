"""What JSON Lines and Parquet share: restoring exact values, and making samples of users' rows."""

import base64
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tqlite.errors import DamagedError, InvalidInputError, UsageError, brief, listed
from tqlite.values import dtypes, objects, tags
from tqlite.values.dtypes import NUMERIC, OBJECT, RawTensor
from tqlite.values.names import FieldPath, check_name, check_names
from tqlite.values.sample import Sample
from tqlite.values.stamps import Stamps

Placed = Iterator[tuple[str, Sample]]  # Each sample, after its place in the source.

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
        if "data" not in described:
            return path, readable
        return path, objects.decode([memoryview(base64.b64decode(described["data"]))])[0]
    dtype, itemsize, shape = described["dtype"], described["itemsize"], described["shape"]
    if type(itemsize) is not int or itemsize not in dtypes.itemsizes_of(dtype):
        raise ValueError(f"field {path[-1]!r} has an itemsize that is not that of {brief(dtype)}")
    if len(shape) > 64 or any(type(length) is not int or length >= 1 << 48 for length in shape):
        raise ValueError(f"field {path[-1]!r} has a bad shape")
    return path, dtypes.from_real(readable, dtype, itemsize, shape)


def checked(
    partition: Any,
    key: Any,
    tag: Any,
    fields: dict[FieldPath, Any],
    cleared: Any = False,
    stamps: Any = (),
) -> Sample:
    """Refused here, where the row's number is known, rather than in the put."""
    encoder = objects.Encoder()
    for value in fields.values():
        if not isinstance(value, RawTensor | str):
            encoder.encode(value)
    if type(tag) is not tags.Extended:
        [tag] = tags.normalise([tag])
    tags.encode([tag])
    if not all(type(stamp) is int and 0 <= stamp < 1 << 63 for stamp in stamps):
        raise ValueError(f"its stamps must be whole numbers, not {brief(stamps)}")
    names = check_name(partition, "partition"), check_name(key, "key")
    return Sample(*names, tag, fields, cleared is True, _stamps=Stamps(*stamps))


@dataclass(frozen=True)
class Importing:
    """The options of `Store.import_from`."""

    partition: str | None
    key: str | None
    tags: Sequence[str]
    dtypes: Mapping[str, str]

    def __post_init__(self) -> None:
        for name, dtype in self.dtypes.items():
            if dtype not in DTYPES:
                raise UsageError(
                    f"the dtype of column {brief(name)} must be one of {', '.join(DTYPES)}, not "
                    f"{brief(dtype)}"
                )

    def key_column(self, path: str, columns: Sequence[str]) -> str | None:
        """Check the options against a user's file, and return the column of keys if it has one."""
        if self.partition is None:
            raise InvalidInputError(
                f"{path} is not one of tqlite's exports, so say where its rows go with partition= "
                "(--partition in a shell)"
            )
        asked = [*self.tags, *self.dtypes, *([] if self.key is None else [self.key])]
        if missing := [name for name in asked if name not in columns]:
            raise InvalidInputError(
                f"{path} has no column {listed(missing)}; there are: {listed(columns, 30)}"
            )
        return "key" if self.key is None and "key" in columns else self.key

    def check_unused(self, path: str) -> None:
        if self.key is not None or self.tags or self.dtypes:
            raise InvalidInputError(
                f"{path} was written by tqlite, and has its own keys, tags and dtypes; leave out "
                "key=, tags= and dtypes= (--key, --tag and --dtype in a shell)"
            )

    def moved(self, path: str, samples: Iterable[Sample]) -> Placed:
        """A store's samples, in the partition that they go to."""
        self.check_unused(path)
        for sample in samples:
            place = f"partition {sample.partition!r}"
            sample.partition = sample.partition if self.partition is None else self.partition
            yield place, sample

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
            return dtypes.raw_array(value) if isinstance(value, np.ndarray) else value
        if not isinstance(value, np.ndarray):
            raise ValueError(
                f"column {name!r} does not hold only numbers in one "
                "number of dimensions, so it takes no dtype"
            )
        dtype = self.dtypes[name]
        [itemsize] = dtypes.itemsizes_of(dtype)
        return dtypes.from_real(value, dtype, itemsize, value.shape)
