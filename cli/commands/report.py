"""`tqlite report`."""

import os
from collections.abc import Container, Iterable
from typing import Any

import click

import tqlite

from .. import display, options, terminal

_USUAL_SCORES = ("reward", "score", "rewards", "rm_scores")
_USUAL_STEPS = ("step", "global_steps", "global_step")


@click.command("report")
@options.store
@options.some_partition
@options.output(default="report.html", show_default=True, help="The page to write.")
@click.option("--by", type=options.name, metavar="TAG", help="The step.")
@click.option(
    "--score",
    type=options.name,
    help="The field or tag that ranks samples. Default: reward or score, if there is one.",
)
@click.option(
    "--top",
    type=click.IntRange(1),
    default=5,
    show_default=True,
    metavar="N",
    help="How many best and worst samples to show.",
)
@options.where
@options.cleared
@options.tokenizer
@options.force
def command(
    store: str,
    partition: str | None,
    output: str,
    by: str | None,
    score: str | None,
    top: int,
    tokenizer: str | None,
    replace: bool,
    **choice: Any,
) -> None:
    """Write one self-contained HTML page: the figures of `stats` plotted, and the best and worst
    samples.

    Without --by, samples are grouped by their tag `step` or `global_steps`, if they have one.

    \b
    Example:
      tqlite report runs/today train --cleared --by step --score reward --output report.html
    """
    options.require("matplotlib", "report")
    from .. import page

    if os.path.lexists(output) and not (replace and os.path.isfile(output)):
        advice = "it is not a regular file" if replace else "pass --force to replace it"
        raise click.ClickException(f"{output!r} exists; {advice}")
    os.stat(os.path.dirname(output) or ".")
    detokenize, sections = display.detokenizer(tokenizer), []
    with tqlite.open(store, readonly=True) as opened:
        opened.check_where(partition, choice["where"], cleared=choice["cleared"])
        for whole in opened.stats(partition, **choice):
            name, tags, fields = whole["partition"], whole["tags"], whole["fields"]
            numeric = {each for named in (tags, fields) for each in named if "mean" in named[each]}
            step = _first_among([by] if by else _USUAL_STEPS, tags)
            ranked_by = _first_among([score] if score else _USUAL_SCORES, numeric)
            groups = opened.stats(name, by=step, **choice) if step else []
            section = page.Section(whole, step, groups, ranked_by)
            if ranked_by:
                for title, sort in (("Best", f"-{ranked_by}"), ("Worst", f"+{ranked_by}")):
                    extreme = opened.scan(name, sort=sort, limit=top, **choice)
                    section.extremes[title] = list(extreme)
            sections.append(section)
    if by is not None and not any(section.by for section in sections):
        raise click.ClickException(f"no sample has a value of {by!r} for --by")
    if score is not None and not any(section.score for section in sections):
        raise click.ClickException(f"no sample has a value of {score!r} for --score")
    text = page.render(store, sections, detokenize)
    with click.open_file(output, "w", encoding="utf-8", atomic=True) as file:
        file.write(text)
    terminal.tell(f"wrote {output}")


def _first_among(candidates: Iterable[str], there: Container[str]) -> str | None:
    return next((name for name in candidates if name in there), None)
