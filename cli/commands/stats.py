"""`tqlite stats`."""

import itertools
import math
from typing import Any

import click

import tqlite

from .. import figures, options, terminal

_BARS = " ▁▂▃▄▅▆▇█"


@click.command("stats")
@options.store
@options.some_partition
@options.by
@click.option(
    "--field",
    "fields",
    type=options.name,
    multiple=True,
    help="Only this field or tag. Repeat it for more.",
)
@options.where
@options.cleared
@options.as_json
def command(
    store: str, partition: str | None, by: str | None, as_json: bool, **choice: Any
) -> None:
    """Show counts, lengths, ranges, NaN and infinities, and histograms of fields and tags.

    With --by, each group is one line of means.

    \b
    Examples:
      tqlite stats runs/today train
      tqlite stats runs/today train --cleared --by step --field reward
    """
    with tqlite.open(store, readonly=True) as opened:
        groups = opened.stats(partition, by=() if by is None else by, **choice)
    if as_json:
        terminal.write(map(terminal.to_json, groups))
        return
    if not groups:
        terminal.say("0 samples" if partition is None else f"{partition}: 0 samples")
    for at, (name, run) in enumerate(itertools.groupby(groups, lambda group: group["partition"])):
        members = list(run)
        if at:
            terminal.say("")
        terminal.say(f"{name}: {terminal.counted(sum(g['samples'] for g in members), 'sample')}")
        if by is None:
            _print_figures(members[0])
        else:
            _print_groups(members, by)


def _sketch(each: tqlite.Figures) -> str:
    if figures.repeats_texts(each):
        return " ".join(f"{text}={count}" for text, count in each["common"].items())
    histogram = each.get("histogram") or each.get("lengths", {}).get("histogram")
    counts = histogram["counts"] if histogram else []
    return "".join(_BARS[math.ceil(8 * count / max(counts))] for count in counts)


def _print_figures(group: tqlite.GroupStats) -> None:
    rows = ([name, *figures.cells(each), _sketch(each)] for name, each in figures.named(group))
    terminal.Table("NAME", *figures.HEADINGS, "HISTOGRAM").add(rows)


def _print_groups(groups: list[tqlite.GroupStats], by: str) -> None:
    series = figures.series(groups)
    terminal.Table(terminal.safe(by), "SAMPLES", *map(terminal.safe, series)).add(
        [figures.label(group), str(group["samples"]), *map(figures.number, numbers)]
        for group, *numbers in zip(groups, *series.values(), strict=True)
    )
