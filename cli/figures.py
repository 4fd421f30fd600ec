"""What `Store.stats` returns, as the cells and series that `stats` and `report` show."""

from collections.abc import Sequence

from tqlite import Figures, GroupStats

from .terminal import to_json

HEADINGS = ("TYPE", "COUNT", "LENGTH", "MIN", "MEAN", "MAX", "NAN", "INF")


def named(group: GroupStats) -> list[tuple[str, Figures]]:
    tags = [(f"{name} (tag)", figures) for name, figures in group["tags"].items()]
    return [*group["fields"].items(), *tags]


def not_finite(figures: Figures) -> int:
    return figures.get("nan", 0) + figures.get("inf", 0)


def repeats_texts(figures: Figures) -> bool:
    return 0 < figures.get("distinct", 0) < figures["count"]


def label(group: GroupStats) -> str:
    value = group["group"]
    if value is None:
        return "(none)"
    return value if isinstance(value, str) else to_json(value)


def series(groups: Sequence[GroupStats]) -> dict[str, list[float | None]]:
    """By heading, a figure for each group: counts of NaN and inf, means, and mean lengths."""
    columns: dict[tuple[int, str], list[float | None]] = {}

    def note(order: int, heading: str, at: int, figure: float) -> None:
        if (order, heading) not in columns:
            columns[order, heading] = [None if order else 0] * len(groups)
        columns[order, heading][at] = figure

    for at, group in enumerate(groups):
        fields = group["fields"]
        tags = {f"{n} (tag)" if n in fields else n: each for n, each in group["tags"].items()}
        for name, figures in (fields | tags).items():
            if count := not_finite(figures):
                note(0, f"NaN or inf in {name}", at, count)
            if "mean" in figures:
                note(2 if "lengths" in figures else 1, f"mean {name}", at, figures["mean"])
            if "lengths" in figures and name in fields:
                note(3, f"mean length of {name}", at, figures["lengths"]["mean"])
    return {heading: values for (_, heading), values in sorted(columns.items())}


def number(value: float | None) -> str:
    if value is None:
        return ""
    return str(value) if isinstance(value, int) else f"{value:.4g}"


def cells(figures: Figures) -> list[str]:
    """One for each of `HEADINGS`."""
    lengths = figures.get("lengths", {})
    span = "..".join(dict.fromkeys([number(lengths.get("min")), number(lengths.get("max"))]))
    spread = figures.get("min"), figures.get("mean"), figures.get("max")
    numbers = map(number, (*spread, figures.get("nan"), figures.get("inf")))
    return ["|".join(figures["types"]), str(figures["count"]), span, *numbers]
