"""`tqlite stats`."""

import itertools
import math
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

import click

import tqlite

from .. import choosing, figures, options, tables, terminal

_BARS = " ▁▂▃▄▅▆▇█"
_WIDEST_SKETCH, _MOST_OFFERED = 40, 12


@click.command("stats")
@options.store
@options.some_partition
@click.option(
    "--by",
    type=options.name,
    multiple=True,
    metavar="EXPR",
    help="Group the samples by a tag, a field or an expression. Repeat it for finer groups.",
)
@click.option(
    "--field",
    "fields",
    type=options.name,
    multiple=True,
    metavar="EXPR",
    help="Only this field, tag or expression. Repeat it for more.",
)
@options.where
@options.cleared
@options.as_json
def command(store: str, as_json: bool, **choice: Any) -> None:
    """Show counts, lengths, ranges, NaN and infinities, and histograms of fields and tags.

    With --by, each group is one line of means. A per-token reward is summed first.

    \b
    Examples:
      tqlite stats runs/today train
      tqlite stats runs/today train --cleared --by step --field reward --field "len(responses)"
    """
    with choosing.reading(store, choice) as opened:
        groups = opened.stats(**choice)
        if as_json:
            terminal.write(map(terminal.to_json, groups))
        elif groups:
            _print_partitions(groups, choice["by"], choice["fields"])
        else:
            terminal.say(": ".join(filter(None, [choice["partition"], "0 samples"])))


def _print_partitions(
    groups: list[tqlite.GroupStats], by: Sequence[str], asked: Sequence[str]
) -> None:
    for at, (name, run) in enumerate(itertools.groupby(groups, lambda group: group["partition"])):
        members = list(run)
        if at:
            terminal.say("")
        terminal.say(f"{name}: {terminal.counted(sum(g['samples'] for g in members), 'sample')}")
        if by:
            _print_groups(members, by, asked)
        else:
            _print_figures(members[0])


def _explain(what: str, titles: Iterable[str]) -> None:
    starred = any(title.endswith(figures.OVER_ELEMENTS) for title in titles)
    exception = f", but with {figures.OVER_ELEMENTS} over all elements of the tensors"
    _say_wrapped(f"{what} are over samples{exception if starred else ''}.")


def _say_wrapped(text: str) -> None:
    limit = terminal.width()
    terminal.say(*textwrap.wrap(text, limit, break_on_hyphens=False) if limit else [text])


def _sketch(each: tqlite.Figures) -> str:
    if figures.repeats_texts(each):
        texts = " ".join(f"{text}={count}" for text, count in each["common"].items())
        return tables.cut(texts, _WIDEST_SKETCH) if terminal.width() else texts
    histogram = each.get("histogram") or each.get("lengths", {}).get("histogram")
    counts = histogram["counts"] if histogram else []
    return "".join(_BARS[math.ceil(8 * count / max(counts))] for count in counts)


def _print_figures(group: tqlite.GroupStats) -> None:
    headings = ["NAME", *figures.HEADINGS, "HISTOGRAM"]
    rows = [[name, *figures.cells(each), _sketch(each)] for name, each in figures.named(group)]
    tables.print_whole(headings, rows, naming=1)
    _explain("Figures", (row[0] for row in rows))


def _print_groups(groups: list[tqlite.GroupStats], by: Sequence[str], asked: Sequence[str]) -> None:
    """Unless fields were asked for, it shows the first columns that fit, and names the others."""
    series = figures.series(groups)
    headings = [*by, "SAMPLES", *series]
    rows = []
    for group, *numbers in zip(groups, *series.values(), strict=True):
        labels = map(figures.label, group["group"] if by[1:] else [group["group"]])
        rows.append([*labels, str(group["samples"]), *map(figures.number, numbers)])
    shown = tables.print_whole(headings, rows, len(by), most_panels=None if asked else 1)
    _explain("Means", headings[len(by) : shown])
    if left_out := [each.removesuffix(figures.OVER_ELEMENTS) for each in headings[shown:]]:
        _say_wrapped(f"Choose others with --field, such as: {', '.join(left_out[:_MOST_OFFERED])}")
