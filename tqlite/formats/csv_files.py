"""CSV and TSV. Cells are read as text, and are numbers only where all of a column's are."""

import csv
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from tqlite.errors import InvalidInputError, listed
from tqlite.formats import streams
from tqlite.formats.arrow_columns import ROWS_A_TABLE, ArrowColumn
from tqlite.formats.tables import OBJECTS, Column, Kind, Numbers, Table

_BLOCK = 16 << 20  # No row may be longer.
_WHOLE = r"-?(0|[1-9][0-9]{0,18})"  # With a leading zero or a plus, it is an id.
_FRACTION = r"(?i)-?((0|[1-9][0-9]*)(\.[0-9]*)?(e[-+]?[0-9]+)?|\.[0-9]+|inf|infinity|nan)"
_TOO_LONG = r"-?[0-9]{16,}"  # For a float to hold.


def _all_match(texts: Any, pattern: str) -> bool:
    return bool(pc.all(pc.match_substring_regex(texts, f"^(?:{pattern})$")).as_py())


class _Cells(ArrowColumn):
    """An empty cell is a number that the row lacks, or empty text."""

    def _as_numbers(self) -> Any:
        texts = pc.utf8_trim_whitespace(self._with_points())
        filled = pc.if_else(pc.equal(texts, ""), None, texts)
        if filled.null_count == len(filled):
            return pa.nulls(len(filled))
        try:
            if _all_match(filled, _WHOLE):
                return filled.cast(pa.int64())
        except pa.ArrowInvalid:  # It is too large.
            return None
        if _all_match(filled, _FRACTION):
            too_long = pc.any(pc.match_substring_regex(filled, f"^{_TOO_LONG}$")).as_py()
            return None if too_long else filled.cast(pa.float64())
        are_truths = _all_match(filled, "(?i)true|false")
        return pc.utf8_lower(filled).cast(pa.bool_()) if are_truths else None

    def _with_points(self) -> Any:
        return self.array

    def numbers(self) -> Numbers | None:
        array = self._as_numbers()
        return None if array is None else ArrowColumn(array).numbers()

    def kind(self) -> Kind:
        return Column.kind(self)

    def objects(self, kind: Kind = OBJECTS) -> list[Any]:
        if not kind.is_numeric:
            return super().objects()
        return self._as_numbers().cast(pa.from_numpy_dtype(np.dtype(kind.dtype))).to_pylist()  # type: ignore[no-any-return]

    def keys(self) -> list[Any]:
        texts = pc.replace_substring_regex(self.array, f"^({_WHOLE})\\.0$", r"\1")
        return [text or None for text in texts.to_pylist()]


class _CellsWithCommas(_Cells):
    """Where spreadsheets part cells by semicolons, they write a comma for the decimal point."""

    def _with_points(self) -> Any:
        return pc.replace_substring(self.array, ",", ".")


def _header(file: IO[bytes], delimiter: str | None) -> tuple[str, list[str]]:
    """Excel may put a line such as "sep=;" first."""
    lines = (line.decode("utf-8-sig") for line in iter(lambda: file.readline(_BLOCK), b""))
    first = next((line for line in lines if line.strip()), "")
    if first.lower().startswith("sep=") and len(first.rstrip("\r\n")) == 5:
        delimiter, first = first[4], next(lines, "")
    while first.count('"') % 2 and len(first) < _BLOCK and (more := next(lines, "")):
        first += more
    if "\r" in first.replace("\r\n", "") and '"' not in first:
        raise ValueError("its lines end in a bare carriage return; save it with LF or CRLF")
    splits = {each: next(csv.reader([first], delimiter=each), []) for each in delimiter or ",;\t"}
    delimiter = max(splits, key=lambda each: len(splits[each]))
    return delimiter, splits[delimiter]


def _names(header: list[str]) -> list[str]:
    """pandas leaves the heading of its index empty."""
    names = [
        each.strip() or (f"column_{at + 1}" if at else "index") for at, each in enumerate(header)
    ]
    if repeated := {name for name in names if names.count(name) > 1}:
        raise ValueError(f"it has several columns named {listed(sorted(repeated))}")
    return names


def _batches(file: Any, names: list[str], delimiter: str) -> Iterator[Any]:
    if not file.peek(1):
        return
    yield from pyarrow.csv.open_csv(
        file,
        pyarrow.csv.ReadOptions(use_threads=False, block_size=_BLOCK, column_names=names),
        pyarrow.csv.ParseOptions(
            delimiter=delimiter, newlines_in_values=True, invalid_row_handler=_skip_blank
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
    )


def _skip_blank(row: Any) -> str:
    return "error" if row.text.strip() else "skip"


def read(path: str, name: str, delimiter: str | None) -> Iterator[Table]:
    """Without a `delimiter`, it is the comma, semicolon or tab that the first line has most of."""
    with streams.opened(path, name) as (file, raw):
        try:
            delimiter, header = _header(file, delimiter)
            cells = _CellsWithCommas if delimiter == ";" else _Cells
            names, first = _names(header), 1
            for whole in _batches(file, names, delimiter):
                for start in range(0, len(whole), ROWS_A_TABLE):
                    batch = whole.slice(start, ROWS_A_TABLE)
                    lengths = [pc.binary_length(column).to_numpy() for column in batch.columns]
                    filled = np.flatnonzero(np.any(lengths, 0))  # Spreadsheets leave empty rows.
                    columns: dict[str, Column] = {
                        each: cells(column)[filled]
                        for each, column in zip(names, batch.columns, strict=True)
                    }
                    yield Table(columns, name, "row", (first + filled).tolist(), raw.tell())
                    first += len(batch)
        except (ValueError, csv.Error) as error:
            is_encoding = isinstance(error, UnicodeDecodeError) or "UTF8" in str(error)
            cause = "it is not UTF-8; save it as CSV UTF-8" if is_encoding else error
            raise InvalidInputError(f"{name}: {cause}") from None
