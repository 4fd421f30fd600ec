"""The HTML page of `tqlite report`. Stored text is escaped, and the page loads and runs nothing."""

import base64
import html
import io
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from tqlite import Figures, GroupStats, Sample

from . import display, figures, tables, terminal

_COLOUR = "#2b6cb0"
_MOST_PLOTS = 60
_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1a202c }
body { max-width: 72rem; margin: 2rem auto; padding: 0 1rem }
h1, h2, h3, figcaption, td, dt, dd, header { overflow-wrap: anywhere }
h2 { border-bottom: 2px solid #e2e8f0; margin-top: 2.5rem }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .2rem .7rem; text-align: right; border-bottom: 1px solid #edf2f7 }
th:first-child, td:first-child { text-align: left }
.odd { color: #c53030; font-weight: 600 }
.grid { display: grid; grid-template-columns: repeat(auto-fill, minmax(17rem, 1fr)); gap: 1rem }
.pair { display: grid; grid-template-columns: repeat(auto-fit, minmax(22rem, 1fr)); gap: 1.5rem }
figure { margin: 0 } img { width: 100% } figcaption, dt { font-weight: 600 }
article { border: 1px solid #e2e8f0; border-radius: 6px; padding: .5rem .8rem; margin: .8rem 0 }
small { color: #718096; font-weight: 400 } dl { margin: .3rem 0 }
dd { margin: 0 0 .3rem; white-space: pre-wrap; font: 13px ui-monospace, monospace }
</style>"""


@dataclass
class Section:
    whole: GroupStats
    by: str | None
    groups: list[GroupStats]
    score: str | None
    extremes: dict[str, list[Sample]] = field(default_factory=dict)


def _text(text: str) -> str:
    return html.escape("\n".join(map(terminal.safe, text.split("\n"))))


def render(store: str, sections: Sequence[Section], detokenize: display.Detokenize) -> str:
    parts = [_HEAD, f"<title>{_text(store)}</title><h1>{_text(store)}</h1>"]
    with (
        matplotlib.rc_context({"text.parse_math": False, "font.size": 9}),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")  # Such as a glyph that the font lacks.
        for section in sections:
            parts += _section(section, detokenize)
    return "\n".join([*parts, "</html>\n"])


def _section(section: Section, detokenize: display.Detokenize) -> Iterator[str]:
    described = figures.named(section.whole)
    count = terminal.counted(section.whole["samples"], "sample")
    yield f"<h2>{_text(section.whole['partition'])} <small>{count}</small></h2>"
    headings = "".join(f"<th>{heading.lower()}</th>" for heading in ("NAME", *figures.HEADINGS))
    yield f"<table><tr>{headings}</tr>"
    for name, each in described:
        cells = "".join(f"<td>{_text(cell)}</td>" for cell in (name, *figures.cells(each)))
        yield (
            f'<tr class="odd">{cells}</tr>'
            if each.get("nan") or each.get("inf")
            else f"<tr>{cells}</tr>"
        )
    yield "</table>"
    if section.by is not None:
        yield f'<h3>By {_text(section.by)}</h3><div class="grid">'
        for name, values in list(figures.series(section.groups).items())[:_MOST_PLOTS]:
            yield _figure(name, _trend(section.groups, values))
        yield "</div>"
    yield '<h3>Distributions</h3><div class="grid">'
    for name, each in described[:_MOST_PLOTS]:
        if figures.repeats_texts(each):
            yield _figure(name, _bars(each["common"].items()))
        for title, numbers in ((name, each), (f"length of {name}", each.get("lengths", {}))):
            if numbers.get("max", 0) > numbers.get("min", 0):
                yield _figure(title, _histogram(numbers))
    yield '</div><div class="pair">'
    for title, samples in section.extremes.items():
        yield f"<div><h3>{title} by {_text(section.score or '')}</h3>"
        yield from (_card(sample, detokenize) for sample in samples)
        yield "</div>"
    yield "</div>"


def _card(sample: Sample, detokenize: display.Detokenize) -> str:
    entries = ""
    for name, kind, text in display.readable(sample, detokenize):
        entries += f"<dt>{_text(name)} <small>{_text(kind)}</small></dt><dd>{_text(text)}</dd>"
    tag = _text(display.shortened(display.tag_text(sample.tag)))
    return (
        f"<article><header><b>{_text(sample.key)}</b> "
        f"<small>{tag}</small></header><dl>{entries}</dl></article>"
    )


def _axes() -> Any:
    axes = Figure(figsize=(3.6, 2.2), layout="constrained").subplots()
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _histogram(numbers: Figures) -> Any:
    axes, bins = _axes(), numbers["histogram"]
    edges = [bins["start"] + at * bins["width"] for at in range(len(bins["counts"]) + 1)]
    axes.stairs(bins["counts"], edges, fill=True, color=_COLOUR)
    return axes


def _bars(bars: Iterable[tuple[str, float]]) -> Any:
    axes, (labels, lengths) = _axes(), zip(*bars, strict=True)
    short = [tables.cut(terminal.safe(label), 18) for label in labels]
    axes.barh(range(len(labels)), lengths, color=_COLOUR, tick_label=short)
    axes.invert_yaxis()
    return axes


def _trend(groups: Sequence[GroupStats], values: Sequence[float | None]) -> Any:
    pairs = zip(groups, values, strict=True)
    points = [(group, y) for group, y in pairs if y is not None and group["group"] is not None]
    places = [group["group"] for group, _ in points]
    if not set(map(type, places)) <= {int, float}:
        return _bars((figures.label(group["group"]), y) for group, y in points[:12])
    axes = _axes()
    axes.plot(places, [y for _, y in points], color=_COLOUR, marker="." if len(points) < 60 else "")
    return axes


def _figure(title: str, axes: Any) -> str:
    """As an image, so that nothing in a plot is markup of the page."""
    image = io.BytesIO()
    try:
        axes.figure.savefig(image, format="svg", metadata={"Date": None})
    except (ValueError, OverflowError):
        return (
            f"<figure><figcaption>{_text(title)}</figcaption>Its range is too wide to "
            "plot.</figure>"
        )
    source = base64.b64encode(image.getvalue()).decode()
    picture = f'<img alt="{_text(title)}" src="data:image/svg+xml;base64,{source}">'
    return f"<figure><figcaption>{_text(title)}</figcaption>{picture}</figure>"
