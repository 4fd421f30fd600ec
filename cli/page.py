"""The HTML page of `tqlite report`. Stored text is escaped, and the page may load and run
nothing."""

import base64
import html
import io
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from . import display, figures, terminal
from .figures import Group, Numbers
from .samples import Sample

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
    partition: str
    whole: Group
    by: str | None
    groups: list[Group]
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
    described = [
        (name if kind == "field" else f"{name} (tag)", own)
        for (kind, name), own in sorted(section.whole.figures.items())
    ]
    yield (
        f"<h2>{_text(section.partition)} "
        f"<small>{terminal.counted(section.whole.samples, 'sample')}</small></h2>"
    )
    yield (
        "<table><tr>"
        + "".join(f"<th>{heading.lower()}</th>" for heading in ("NAME", *figures.HEADINGS))
        + "</tr>"
    )
    for name, own in described:
        odd = ' class="odd"' if own.values.nan or own.values.inf else ""
        yield (
            f"<tr{odd}>"
            + "".join(f"<td>{_text(cell)}</td>" for cell in (name, *figures.cells(own)))
            + "</tr>"
        )
    yield "</table>"
    if section.by is not None:
        yield f'<h3>By {_text(section.by)}</h3><div class="grid">'
        for name, values in list(figures.series(section.groups).items())[:_MOST_PLOTS]:
            yield _figure(name, _trend(section.groups, values))
        yield "</div>"
    yield '<h3>Distributions</h3><div class="grid">'
    for name, own in described[:_MOST_PLOTS]:
        if own.categories and len(own.categories) < own.count:
            yield _figure(name, _bars(own.common()))
        for title, numbers in ((name, own.values), (f"length of {name}", own.lengths)):
            if numbers.max > numbers.min:
                yield _figure(title, _histogram(numbers))
    yield '</div><div class="pair">'
    for title, found in section.extremes.items():
        yield f"<div><h3>{title} by {_text(section.score or '')}</h3>"
        yield from (_card(sample, detokenize) for sample in found)
        yield "</div>"
    yield "</div>"


def _card(sample: Sample, detokenize: display.Detokenize) -> str:
    entries = ""
    for path, value in sample.fields.items():
        kind, text = display.readable(path, value, detokenize)
        entries += (
            f"<dt>{_text(display.dotted(path))} "
            f"<small>{_text(kind)}</small></dt><dd>{_text(text)}</dd>"
        )
    tag = _text(display.shortened(display.tag_text(sample.tag)))
    return (
        f"<article><header><b>{_text(sample.key)}</b> "
        f"<small>{tag}</small></header><dl>{entries}</dl></article>"
    )


def _axes() -> Any:
    axes = Figure(figsize=(3.6, 2.2), layout="constrained").subplots()
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _histogram(numbers: Numbers) -> Any:
    axes, bins = _axes(), numbers.histogram()
    edges = [bins["start"] + at * bins["width"] for at in range(len(bins["counts"]) + 1)]
    axes.stairs(bins["counts"], edges, fill=True, color=_COLOUR)
    return axes


def _bars(counts: dict[str, int]) -> Any:
    axes = _axes()
    axes.barh(
        range(len(counts)),
        list(counts.values()),
        color=_COLOUR,
        tick_label=[terminal.cut(terminal.safe(text), 18) for text in counts],
    )
    axes.invert_yaxis()
    return axes


def _trend(groups: Sequence[Group], values: Sequence[float | None]) -> Any:
    axes = _axes()
    points = [
        (group, value)
        for group, value in zip(groups, values, strict=True)
        if value is not None and group.value is not None
    ]
    if all(type(group.value) in (int, float) for group, _ in points):
        axes.plot(
            [group.value for group, _ in points],
            [value for _, value in points],
            color=_COLOUR,
            marker="." if len(points) < 60 else "",
        )
    else:
        labels = [terminal.cut(terminal.safe(figures.label(group)), 18) for group, _ in points[:12]]
        axes.barh(
            range(len(labels)),
            [value for _, value in points[:12]],
            color=_COLOUR,
            tick_label=labels,
        )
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
