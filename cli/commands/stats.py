"""`tqlite stats` and `tqlite report`."""

import itertools
from collections.abc import Sequence
from typing import Any

import click

from tqlite.disk.locks import Pin
from tqlite.engine import scans
from tqlite.engine.handle import Handle
from tqlite.errors import FieldNotFoundError, listed

from .. import display, figures, options, samples, terminal
from ..figures import Figures, Group

_BARS = " ▁▂▃▄▅▆▇█"
_USUAL_SCORES = ("reward", "score", "rewards", "rm_scores")
_USUAL_STEPS = ("step", "global_steps", "global_step")

_by = click.option(
    "--by", type=options.NAME, metavar="TAG", help="Group the samples by a tag, such as the step."
)


def _gathered(
    handle: Handle,
    partition: str,
    where: Any,
    cleared: bool,
    by: str | None,
    names: Sequence[str] = (),
) -> list[Group]:
    return figures.gather(
        handle, partition, scans.pages(handle, partition, where, cleared=cleared), by, names
    )


@click.command()
@options.store
@options.some_partition
@_by
@click.option(
    "--field",
    "names",
    type=options.NAME,
    multiple=True,
    help="Only this field or tag. Repeat it for more.",
)
@options.where
@options.cleared
@options.as_json
def stats(
    store: str,
    partition: str | None,
    by: str | None,
    names: tuple[str, ...],
    where: Any,
    cleared: bool,
    as_json: bool,
) -> None:
    """Show counts, lengths, ranges, NaN and infinities, and histograms of fields and tags.

    With --by, each group is one line of means.

    \b
    Examples:
      tqlite stats runs/today train
      tqlite stats runs/today train --cleared --by step --field reward
    """
    seen: set[str] = set()
    printed = False
    with options.reading(store) as handle, Pin(handle.path):
        for name in samples.partitions(handle, partition, cleared=cleared):
            groups = _gathered(handle, name, where, cleared, by, names)
            seen.update(
                part
                for group in groups
                for _, own in group.figures
                for part in (own, own.partition(".")[0])
            )
            if by is not None and groups and all(group.value is None for group in groups):
                continue
            if as_json:
                terminal.write(terminal.to_json(_as_json(name, by, group)) for group in groups)
            else:
                terminal.say(
                    *[""] * printed,
                    f"{name}: {terminal.counted(sum(group.samples for group in groups), 'sample')}",
                )
                if by is None:
                    _print_figures(groups)
                else:
                    _print_groups(groups, by)
            printed = True
    if missing := [name for name in names if name not in seen] or (
        [by] if by is not None and not printed else []
    ):
        raise FieldNotFoundError(f"no sample has a field or tag {listed(missing)}")


def _as_json(partition: str, by: str | None, group: Group) -> dict[str, Any]:
    line: dict[str, Any] = {
        "partition": partition,
        **({} if by is None else {"by": by, "group": group.value}),
    }
    line |= {"samples": group.samples, "fields": {}, "tags": {}}
    for (kind, name), own in sorted(group.figures.items()):
        line[f"{kind}s"][name] = own.as_json()
    return line


def _sketch(own: Figures) -> str:
    if own.categories and len(own.categories) < own.count:
        return " ".join(f"{text}={count}" for text, count in own.common().items())
    numbers = own.values if own.values.count else own.lengths
    counts = numbers.histogram()["counts"] if numbers.count else []
    return "".join(_BARS[-(-8 * count // max(counts))] for count in counts)


def _print_figures(groups: list[Group]) -> None:
    for group in groups:
        terminal.Table("NAME", *figures.HEADINGS, "HISTOGRAM").add(
            [name if kind == "field" else f"{name} (tag)", *figures.cells(own), _sketch(own)]
            for (kind, name), own in sorted(group.figures.items())
        )


def _print_groups(groups: list[Group], by: str) -> None:
    series = figures.series(groups)
    terminal.Table(terminal.safe(by), "SAMPLES", *map(terminal.safe, series)).add(
        [
            figures.label(group),
            str(group.samples),
            *("" if own[at] is None else figures.number(own[at]) for own in series.values()),
        ]
        for at, group in enumerate(groups)
    )


@click.command()
@options.store
@options.some_partition
@click.option(
    "--output",
    "-o",
    type=click.Path(),
    default="report.html",
    show_default=True,
    metavar="FILE",
    help="The page to write.",
)
@_by
@click.option(
    "--score",
    type=options.NAME,
    help=(
        "The field or tag by which samples are best and worst. Default: reward or score, if there "
        "is one."
    ),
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
def report(
    store: str,
    partition: str | None,
    output: str,
    by: str | None,
    score: str | None,
    top: int,
    where: Any,
    cleared: bool,
    tokenizer: str | None,
    force: bool,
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

    with (
        options.reading(store) as handle,
        Pin(handle.path),
        options.new_file(output, replace=force) as draft,
    ):
        detokenize, sections = display.detokenizer(tokenizer), []
        for name in samples.partitions(handle, partition, cleared=cleared):
            [whole] = _gathered(handle, name, where, cleared, None) or [Group(None)]
            step = next(
                (tag for tag in ([by] if by else _USUAL_STEPS) if ("tag", tag) in whole.figures),
                None,
            )
            scored = {own for (_, own), found in whole.figures.items() if found.values.count}
            ranked = next(
                (own for own in ([score] if score else _USUAL_SCORES) if own in scored), None
            )
            section = page.Section(
                name,
                whole,
                step,
                _gathered(handle, name, where, cleared, step) if step else [],
                ranked,
            )
            for title, sort in (("Best", f"-{ranked}"), ("Worst", f"+{ranked}")) if ranked else ():
                pages = samples.chosen(handle, name, where, sort, top, cleared=cleared)
                section.extremes[title] = list(
                    itertools.chain.from_iterable(samples.read(handle, name, pages))
                )
            sections.append(section)
        for option, wanted, found in (
            ("--by", by, [s.by for s in sections]),
            ("--score", score, [s.score for s in sections]),
        ):
            if wanted is not None and wanted not in found:
                raise FieldNotFoundError(f"no sample has a value of {wanted!r} for {option}")
        with open(draft, "w", encoding="utf-8") as file:
            file.write(page.render(store, sections, detokenize))
    terminal.tell(f"wrote {output}")
