"""JSON Lines: one sample a line."""

import functools
import json
import operator
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from tqlite.errors import InvalidInputError
from tqlite.formats import records
from tqlite.formats.records import Importing, Placed
from tqlite.values import tags
from tqlite.values.sample import Sample, to_json

MAX_LINE = 1 << 30

_EXPORTED = {"partition", "key", "tag", "fields", "types"}

# For each column of numbers, its dtype and ndim. None: it holds something else too.
_Kinds = dict[str, tuple[np.dtype[Any], int] | None]


def write(path: str, batches: Callable[[], Iterable[list[Sample]]]) -> None:
    with open(path, "w", encoding="ascii") as file:
        for batch in batches():
            file.writelines(map(_line, batch))


def _line(sample: Sample) -> str:
    line = sample.as_json()
    if type(sample._tag) is tags.Extended:
        line["exact_tag"] = tags.as_json(sample._tag)
    line["types"] = [records.type_of(path, value) for path, value in sample._values.items()]
    if sample.cleared:
        line["cleared"] = True
    line["stamps"] = sample._stamps
    return to_json(line) + "\n"


def _bad(path: str, number: int, error: Exception) -> InvalidInputError:
    cause = str(error)
    if isinstance(error, json.JSONDecodeError):
        cause = f"not valid JSON ({error.msg} at column {error.colno})"
    elif isinstance(error, UnicodeDecodeError):
        cause = "it is not UTF-8; save the file as UTF-8"
    elif isinstance(error, KeyError):
        cause = f"{error} is missing"
    return InvalidInputError(f"{path}, line {number}: {cause}")


def _rows(path: str, progress: Callable[[int], object]) -> Iterator[tuple[int, dict[str, Any]]]:
    with open(path, "rb") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), b""), 1):
            try:
                if len(line) > MAX_LINE:
                    raise ValueError(f"it is over {MAX_LINE >> 30} GiB long")
                if not (text := line.decode("utf-8-sig").strip()):
                    continue
                if not text.startswith("{"):
                    raise ValueError("it is not a JSON object; each line must be one, in braces")
                row = json.loads(text)
            except records.ROW_ERRORS as error:
                raise _bad(path, number, error) from None
            progress(len(line))
            yield number, row


def read(
    path: str, importing: Importing, progress: Callable[[int, int], object]
) -> tuple[bool, Placed]:
    done, total = 0, os.path.getsize(path)

    def advance(size: int) -> None:
        nonlocal done
        progress(done := done + size, total)

    _, first = next(_rows(path, lambda _: None), (0, None))
    exported = first is None or first.keys() >= _EXPORTED
    kinds: _Kinds = {}
    if not exported:  # Read twice, so that a column has one dtype if one row has 1 and another 0.5.
        total *= 2
        kinds = _column_kinds(row for _, row in _rows(path, advance))
    elif first:
        importing.check_unused(path)
    key_column = "key" if exported else importing.key_column(path, list(kinds))

    def convert(row: dict[str, Any], index: int) -> Sample:
        for name, value in row.items():
            is_field = name != key_column and name not in importing.tags
            if is_field and value is not None and (kind := kinds.get(name)):
                row[name] = _array(value, *kind)
        return importing.sample(row, index, key_column)

    def samples() -> Placed:
        for index, (number, row) in enumerate(_rows(path, advance)):
            try:
                sample = _exported_sample(importing, row) if exported else convert(row, index)
            except records.ROW_ERRORS as error:
                raise _bad(path, number, error) from None
            yield f"line {number}", sample

    return key_column is None, samples()


def _exported_sample(importing: Importing, row: dict[str, Any]) -> Sample:
    fields = dict(
        records.restored(entry, functools.reduce(operator.getitem, entry["name"], row["fields"]))
        for entry in row["types"]
    )
    if untyped := sorted(set(row["fields"]).difference(path[0] for path in fields)):
        raise ValueError(f"field {untyped[0]!r} is not among the line's types")
    partition = row["partition"] if importing.partition is None else importing.partition
    tag = tags.from_json(row["exact_tag"]) if "exact_tag" in row else row["tag"]
    history = row.get("cleared"), row.get("stamps", ())
    return records.checked(partition, row["key"], tag, fields, *history)


def _array(value: Any, dtype: np.dtype[Any], ndim: int) -> Any:
    return np.array(value, dtype) if value != [] else np.zeros((0,) * ndim, dtype)


def _kind(value: Any) -> tuple[np.dtype[Any], int] | None:
    """Of a number, or of lists of numbers that make an array without changing any."""
    level, ndim = [value], 0
    while set(map(type, level)) == {list} and len(set(map(len, level))) == 1 and ndim < 32:
        level, ndim = [item for inner in level for item in inner], ndim + 1
    types = set(map(type, level))
    if types == {bool}:
        return np.dtype(bool), ndim
    if not types or not types <= {int, float}:
        return None
    widest = max((abs(item) for item in level if type(item) is int), default=0)
    if float in types:
        return (np.dtype(np.float64), ndim) if widest <= 1 << 53 else None
    if widest >= 1 << 63:
        return None
    return np.dtype(np.int32 if widest <= 1 << 53 else np.int64), ndim


def _column_kinds(rows: Iterable[dict[str, Any]]) -> _Kinds:
    """int32 stands for whole numbers that a float64 holds exactly, until all rows are seen."""
    seen: dict[str, set[tuple[np.dtype[Any], int] | None]] = {}
    for row in rows:
        for name, value in row.items():
            kinds = seen.setdefault(name, set())
            if value is not None and None not in kinds:
                kinds.add((np.dtype("V"), 1) if value == [] else _kind(value))
    return {name: _common(kinds) for name, kinds in seen.items()}


def _common(kinds: set[Any]) -> tuple[np.dtype[Any], int] | None:
    if None in kinds:
        return None
    filled = {(dtype.name, ndim) for dtype, ndim in kinds if dtype.kind != "V"}
    names, ndims = {name for name, _ in filled}, {ndim for _, ndim in filled}
    if len(ndims) != 1 or (ndims == {0} and len(filled) < len(kinds)):
        return None
    for name, takes in (
        ("bool", {"bool"}),
        ("int64", {"int32", "int64"}),
        ("float64", {"int32", "float64"}),
    ):
        if names <= takes:
            return np.dtype(name), ndims.pop()
    return None
