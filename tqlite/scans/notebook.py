"""The small tables that a notebook shows for a store, a scan and a dataset."""

import html
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tqlite.engine.info import PartitionInfo
from tqlite.values.dtypes import name_of
from tqlite.values.sample import Sample

ROWS = 5
_MOST_COLUMNS, _MOST_PARTITIONS, _CHARACTERS = 40, 50, 80


class _Short(reprlib.Repr):
    def repr1(self, value: Any, level: int) -> str:
        shape = getattr(value, "shape", None)
        if shape is None or not hasattr(value, "dtype"):
            return f"{value:.6g}" if type(value) is float else super().repr1(value, level)
        return f"{name_of(value.dtype)}{list(shape)}" if shape else self.repr1(value.item(), level)


def _cell(value: Any) -> str:
    text = value if type(value) is str else _Short().repr(value)
    return text if len(text) <= _CHARACTERS else f"{text[:_CHARACTERS]}…"


def _table(caption: str, rows: Sequence[Mapping[str, str]], most: int) -> str:
    def line(kind: str, cells: Iterable[str]) -> str:
        return "<tr>" + "".join(f"<{kind}>{html.escape(cell)}</{kind}>" for cell in cells) + "</tr>"

    names = list(dict.fromkeys(name for row in rows[:most] for name in row))
    headings = names[:_MOST_COLUMNS]
    more = ["…"] if len(names) > _MOST_COLUMNS else []
    lines = [line("td", [*(row.get(name, "") for name in headings), *more]) for row in rows[:most]]
    if len(rows) > most:
        lines.append(line("td", ["…"] * len(headings + more)))
    return (
        '<div class="tex2jax_ignore mathjax_ignore">'  # Or text between two $ would be typeset.
        f"<p>{html.escape(caption)}</p><table><thead>{line('th', headings + more)}</thead>"
        f"<tbody>{''.join(lines)}</tbody></table></div>"
    )


def of_partitions(caption: str, partitions: Mapping[str, PartitionInfo]) -> str:
    rows = [
        {
            "partition": name,
            "samples": f"{each['samples']:,}",
            "kept samples": f"{each['cleared_samples']:,}",
            "bytes": f"{each['bytes'] + each['cleared_bytes']:,}",
            "fields": ", ".join(each["fields"][:_MOST_COLUMNS]),
        }
        for name, each in partitions.items()
    ]
    return _table(caption, rows, _MOST_PARTITIONS)


def of_rows(caption: str, rows: Iterable[Mapping[str, Any]]) -> str:
    """A row beyond `ROWS` only shows that there are more."""
    return _table(caption, [{name: _cell(row[name]) for name in row} for row in rows], ROWS)


def of_samples(caption: str, samples: Iterable[Sample]) -> str:
    def row(sample: Sample) -> dict[str, Any]:
        tags = {f"tag_{name}": value for name, value in sample.tag.items()}
        fields = {".".join(path): value for path, value in sample.leaves.items()}
        return {"key": sample.key, **tags, **fields}

    return of_rows(caption, map(row, samples))
