"""Printing. Stored text stays text: no control character of it reaches the terminal."""

import contextlib
import json
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import click

to_json = json.JSONEncoder().encode  # ASCII only, so it is safe to print as it is.

# Controls, line breaks, lone surrogates, and what turns the direction of the text that follows.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def safe(text: str) -> str:
    if text.isprintable():
        return text
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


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
