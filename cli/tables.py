"""Tables that fit the terminal. Text may be cut, but a number is shown whole or not at all."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

from . import terminal

_GAP = 2
_WIDEST_PADDED, _WIDEST_NAME, _NARROWEST_TEXT = 60, 40, 10
_NUMBER = re.compile(r"[-+]?\d+(?:[.,]+\d+)*(?:e[-+]?\d+)?(?: [kMGT]?B| s| min| h| days|/[sh])?")
_NUMBERS_ONLY = re.compile(f"{_NUMBER.pattern}|-?inf|nan|-|")


def columns(text: str) -> int:
    return len(text) if text.isascii() else sum(map(_columns_of_character, text))


def _columns_of_character(character: str) -> int:
    if unicodedata.category(character) in ("Mn", "Me", "Cf"):
        return 0
    return 2 if unicodedata.east_asian_width(character) in "WF" else 1


def cut(text: str, limit: int) -> str:
    if columns(text) <= limit:
        return text
    end = max(0, limit - 1)
    while end and columns(text[:end]) >= limit:
        end -= 1
    for number in _NUMBER.finditer(text, 0, end + _WIDEST_PADDED):
        if number.start() < end < number.end():
            end = number.start()
    return text[:end] + "…"


def _widths(rows: Sequence[Sequence[str]]) -> list[int]:
    return [max(map(columns, column)) for column in zip(*rows, strict=True)]


def _padded(row: Iterable[str], widths: Iterable[int]) -> str:
    cells = (cell + " " * (each - columns(cell)) for cell, each in zip(row, widths, strict=True))
    return (" " * _GAP).join(cells).rstrip()


class Table:
    """Prints rows as they come. The first rows set the widths."""

    def __init__(self, *headings: str) -> None:
        self._headings, self._limit = list(map(terminal.safe, headings)), terminal.width()
        self._widths: list[int] = []

    def add(self, rows: Iterable[Sequence[str]]) -> None:
        cells = [list(map(terminal.safe, row)) for row in rows]
        if not self._widths:
            cells.insert(0, self._headings)
            self._widths = self._fitted(cells)
        terminal.write(map(self._line, cells))

    def _fitted(self, cells: list[list[str]]) -> list[int]:
        if self._limit is None:
            return [min(each, _WIDEST_PADDED) for each in _widths(cells)]
        widths = [min(each, self._limit) for each in _widths(cells)]
        texts = [
            at
            for at, column in enumerate(zip(*cells, strict=True))
            if not all(map(_NUMBERS_ONLY.fullmatch, column[1:]))
        ]
        # The column that names the row gives way last, and keeps half of the terminal.
        least = [self._limit // 2] + [_NARROWEST_TEXT] * (len(widths) - 1)
        room = self._limit - _GAP * (len(widths) - 1)
        while sum(widths) > room and (wide := [at for at in texts if widths[at] > least[at]]):
            widths[max(wide, key=lambda at: widths[at] if at else widths[at] / 2)] -= 1
        return widths

    def _line(self, row: Sequence[str]) -> str:
        if self._limit is None:
            return _padded(row, self._widths)
        # A longer name or number than the first rows had pushes the rest aside.
        name = cut(row[0], max(self._widths[0], self._limit // 2))
        middle = [
            cell if _NUMBERS_ONLY.fullmatch(cell) else cut(cell, each)
            for cell, each in zip(row[1:-1], self._widths[1:], strict=False)
        ]
        return cut(_padded([name, *middle, row[-1]], self._widths), self._limit)


def _panels(headings: Sequence[str], rows: Sequence[Sequence[str]], naming: int) -> list[list[int]]:
    """The columns after the first `naming`, in runs that each fit the terminal beside those."""
    limit, widths = terminal.width(), _whole_widths(headings, rows, naming)
    if limit is None:
        return [list(range(naming, len(widths)))]
    runs: list[list[int]] = [[]]
    for at in range(naming, len(widths)):
        needed = sum(widths[each] + _GAP for each in (*range(naming), *runs[-1], at)) - _GAP
        if needed > limit and runs[-1]:
            runs.append([])
        runs[-1].append(at)
    return runs


def _whole_widths(headings: Sequence[str], rows: Sequence[Sequence[str]], naming: int) -> list[int]:
    widths = _widths([list(map(terminal.safe, row)) for row in (headings, *rows)])
    return [min(each, _WIDEST_NAME) if at < naming else each for at, each in enumerate(widths)]


def print_whole(
    headings: Sequence[str],
    rows: Sequence[Sequence[str]],
    naming: int,
    most_panels: int | None = None,
) -> int:
    """A table that is too wide goes on below, where its first `naming` columns are repeated.
    Returns how many of its columns were shown."""
    panels = _panels(headings, rows, naming)[:most_panels]
    for number, panel in enumerate(panels):
        if number:
            terminal.say("")
        chosen = [*range(naming), *panel]
        Table(*(headings[at] for at in chosen)).add([row[at] for at in chosen] for row in rows)
    return naming + sum(map(len, panels))
