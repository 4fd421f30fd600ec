"""Printing. Stored text stays text: no control character of it reaches the terminal."""

import contextlib
import json
import os
import shutil
import sys
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import click

to_json = json.JSONEncoder().encode  # ASCII only, so it is safe to print as it is.


def safe(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def write(lines: Iterable[str]) -> None:
    """Print lines that are safe already."""
    text = "".join(f"{line}\n" for line in lines)
    encoding = sys.stdout.encoding or "utf-8"
    sys.stdout.write(
        text if text.isascii() else text.encode(encoding, "backslashreplace").decode(encoding)
    )
    sys.stdout.flush()


def say(*lines: str) -> None:
    write(map(safe, lines))


def tell(message: str) -> None:
    """For people, apart from the output that programs read."""
    click.echo(safe(message), err=True)


def width() -> int | None:
    """The columns to fit, or None in a pipe, where nothing should be cut."""
    has_width = sys.stdout.isatty() or "COLUMNS" in os.environ
    return shutil.get_terminal_size().columns if has_width else None


def columns(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in text)


def cut(text: str, limit: int) -> str:
    if columns(text) <= limit:
        return text
    text = text[: max(0, limit - 1)]
    while text and columns(text) >= limit:
        text = text[:-1]
    return text + "…"


class Table:
    """Prints rows as they come. The first rows set the widths."""

    def __init__(self, *headings: str) -> None:
        self._headings, self._limit = headings, width()
        self._widths: list[int] = []

    def add(self, rows: Iterable[Sequence[str]]) -> None:
        cells = [[safe(cell) for cell in row] for row in rows]
        if not self._widths:
            cells.insert(0, list(self._headings))
            self._widths = [max(map(columns, column)) for column in zip(*cells, strict=True)]
            self._fit()
        write(map(self._line, cells))

    def _fit(self) -> None:
        if self._limit is None:
            self._widths = [min(each, 60) for each in self._widths]
            return
        room = self._limit - 2 * (len(self._widths) - 1)
        widths = self._widths = [min(each, self._limit) for each in self._widths]
        while sum(widths) > max(room, len(widths)):
            claims = [widths[0] / 2, *widths[1:]]  # The column that names the row gives way last.
            widths[claims.index(max(claims))] -= 1

    def _line(self, row: Sequence[str]) -> str:
        if self._limit is not None and columns(row[0]) > self._widths[0] and len(row) > 1:
            # A longer name than the first rows had pushes the rest aside, rather than be cut.
            return cut("  ".join([cut(row[0], self._limit // 2), *row[1:]]), self._limit)
        if self._limit is not None:
            row = [*map(cut, row[:-1], self._widths), row[-1]]
        line = "  ".join(
            cell + " " * (each - columns(cell))
            for cell, each in zip(row, self._widths, strict=True)
        ).rstrip()
        return line if self._limit is None else cut(line, self._limit)


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def duration(seconds: float) -> str:
    for unit, most, next_unit in (("s", 120, 60), ("min", 120, 60), ("h", 48, 24)):
        if seconds < most:
            return f"{seconds:.{int(seconds < 10)}f} {unit}"
        seconds /= next_unit
    return f"{seconds:,.0f} days"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


@contextlib.contextmanager
def progress(label: str) -> Iterator[Callable[[int, int], None]]:
    """A bar on standard error, moved by calling with what is done and what there is."""
    bar: Any
    with click.progressbar(length=1000, label=label, file=sys.stderr) as bar:
        yield lambda done, total: bar.update(1000 * done // max(1, total) - bar.pos)
        bar.update(1000 - bar.pos)
