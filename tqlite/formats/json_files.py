"""Users' JSON: an object a line, an array of objects, or a frame as pandas writes it.

Python parses it. pyarrow's parser would fill objects up with nulls, and turn text into dates.
"""

import io
import itertools
import json
import re
from collections.abc import Iterator
from typing import IO, Any

from tqlite.errors import InvalidInputError
from tqlite.formats import streams, tables
from tqlite.formats.tables import Table

MAX_LINE = 1 << 30

_ROWS_A_TABLE, _BYTES_A_TABLE = 4096, 4 << 20
_SPACE = re.compile(r"[ \t\r\n]*")
_NO_OBJECT = "it is not a JSON object; each row must be one, in braces"
_decoder = json.JSONDecoder()

Rows = Iterator[tuple[int, int, Any]]  # Each after its number and its size.


def _bad(place: str, error: Exception) -> InvalidInputError:
    cause = str(error)
    if isinstance(error, json.JSONDecodeError):
        cause = f"not valid JSON ({error.msg} at column {error.colno})"
    elif isinstance(error, UnicodeDecodeError):
        cause = "it is not UTF-8; save the file as UTF-8"
    elif isinstance(error, RecursionError):
        cause = "it nests too deeply"
    return InvalidInputError(f"{place}: {cause}")


def _lines(file: IO[bytes], name: str) -> Rows:
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), b""), 1):
        try:
            if len(line) > MAX_LINE:
                raise ValueError(f"it is over {MAX_LINE >> 30} GiB long")
            if text := line.decode().removeprefix("\ufeff").strip():
                yield number, len(line), json.loads(text)
        except (ValueError, RecursionError) as error:
            raise _bad(f"{name}, line {number}", error) from None


def _items(file: IO[bytes], name: str) -> Rows:
    """Those of an array, one at a time."""
    source, text, at = io.TextIOWrapper(file, "utf-8-sig"), "", 0

    def read_on() -> bool:
        nonlocal text, at
        if len(text) - at > MAX_LINE:
            raise ValueError(f"it is over {MAX_LINE >> 30} GiB long, or not valid JSON")
        more = source.read(max(1 << 20, len(text) - at))
        text, at = text[at:] + more, 0
        return bool(more)

    def next_character() -> str:
        nonlocal at
        while (at := _SPACE.match(text, at).end()) == len(text) and read_on():  # type: ignore[union-attr]
            pass
        return text[at : at + 1]

    def next_value() -> tuple[Any, int]:
        while True:
            try:
                return _decoder.raw_decode(text, at)
            except json.JSONDecodeError as error:
                may_be_cut = error.pos > len(text) - 16 or error.msg.startswith("Unterminated")
                if not (may_be_cut and read_on()):
                    raise ValueError(f"not valid JSON ({error.msg})") from None

    number = 1
    try:
        while (mark := next_character()) == ("," if number > 1 else "["):
            at += 1
            if next_character() == "]" and number == 1:
                mark = "]"
                break
            row, end = next_value()
            size, at = end - at, end
            yield number, size, row
            number += 1
        at += 1
        if mark != "]" or next_character():
            raise ValueError("not valid JSON (the array does not end as it should)")
    except (ValueError, RecursionError) as error:
        raise _bad(f"{name}, row {number}", error) from None


def _frame(document: dict[str, Any]) -> list[dict[str, Any]]:
    """The rows that `DataFrame.to_json` wrote, or else the document as the only one."""
    if document.keys() == {"schema", "data"} and isinstance(document["data"], list):
        return document["data"]
    if document.keys() - {"index"} == {"columns", "data"} and isinstance(document["data"], list):
        rows = [
            dict(zip(map(str, document["columns"]), row, strict=True)) for row in document["data"]
        ]
        return _with_index(rows, document.get("index", range(len(rows))))
    inner = [list(each) if isinstance(each, dict) else None for each in document.values()]
    if not inner or not inner[0] or inner.count(inner[0]) < len(inner):
        return [document]
    if all(map(str.isdecimal, document)) and not all(map(str.isdecimal, inner[0])):
        return _with_index(list(document.values()), list(document))
    rows = [{name: column[label] for name, column in document.items()} for label in inner[0]]
    return _with_index(rows, inner[0])


def _with_index(rows: list[dict[str, Any]], labels: Any) -> list[dict[str, Any]]:
    if list(map(str, labels)) == list(map(str, range(len(rows)))):
        return rows
    return [{"index": label, **row} for label, row in zip(labels, rows, strict=True)]


def _document(file: IO[bytes], name: str) -> Rows:
    try:
        if len(data := file.read(MAX_LINE + 1)) > MAX_LINE:
            raise ValueError(f"its one object is over {MAX_LINE >> 30} GiB long")
        rows = _frame(json.loads(data.decode("utf-8-sig")))
    except json.JSONDecodeError as error:
        raise _bad(f"{name}, line {error.lineno}", error) from None
    except (ValueError, TypeError, RecursionError) as error:
        raise _bad(name, error) from None
    return ((number, len(data) // len(rows), row) for number, row in enumerate(rows, 1))


def _is_one_object(path: str, name: str) -> bool:
    """As opposed to one on each of several lines."""
    with streams.opened(path, name) as (file, _):
        lines = (line.strip() for line in iter(lambda: file.readline(MAX_LINE), b""))
        first, *others = itertools.islice(filter(None, lines), 2)
    return not others or not first.endswith(b"}")


def _rows(path: str, name: str, file: IO[bytes], *, by_line: bool) -> tuple[str, Rows]:
    with streams.opened(path, name) as (start, _):
        opening = streams.opening(start)[:1]
    if opening == b"[":
        return "row", _items(file, name)
    if opening == b"{" and not by_line and _is_one_object(path, name):
        return "row", _document(file, name)
    return "line", _lines(file, name)


def read(path: str, name: str, *, by_line: bool) -> Iterator[Table]:
    with streams.opened(path, name) as (file, raw):
        unit, numbered = _rows(path, name, file, by_line=by_line)
        rows, places, held = [], [], 0
        for number, size, row in numbered:
            if type(row) is not dict:
                raise InvalidInputError(f"{name}, {unit} {number}: {_NO_OBJECT}")
            rows.append(row)
            places.append(number)
            if len(rows) == _ROWS_A_TABLE or (held := held + size) >= _BYTES_A_TABLE:
                yield tables.of_rows(rows, name, unit, places, 0 if raw.closed else raw.tell())
                rows, places, held = [], [], 0
        if rows:
            yield tables.of_rows(rows, name, unit, places)
