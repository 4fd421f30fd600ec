"""What `Store.stats` returns, as the cells and columns that `tqlite stats` shows."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tqlite import Figures, GroupStats

from .terminal import to_json

OVER_ELEMENTS = "*"
HEADINGS = ("TYPE", "COUNT", "LENGTH", "MIN", "MEAN", "MAX", "NAN", "INF")


def title(name: str, figures: Figures) -> str:
    """It says what the numbers are of."""
    if figures.get("summed"):
        return f"sum({name})"
    return name + OVER_ELEMENTS * (figures.get("over") == "elements")


def named(group: GroupStats) -> list[tuple[str, Figures]]:
    fields = [(title(name, figures), figures) for name, figures in group["fields"].items()]
    return fields + [(f"{name} (tag)", figures) for name, figures in group["tags"].items()]


def repeats_texts(figures: Figures) -> bool:
    return 0 < figures.get("distinct", 0) < figures["count"]


def label(value: Any) -> str:
    if value is None:
        return "(none)"
    return value if isinstance(value, str) else to_json(value)


class Series(NamedTuple):
    rank: int  # Lower ones come first.
    heading: str


_FAULTS, _SCORES, _RESPONSE_LENGTHS, _MEASURES, _COUNTS, _LENGTHS, _IDS = range(7)


def _figures_by_series(
    name: str, figures: Figures, *, is_tag: bool
) -> Iterator[tuple[Series, float]]:
    if faults := figures.get("nan", 0) + figures.get("inf", 0):
        yield Series(_FAULTS, f"NaN/inf in {name}"), faults
    if "mean" in figures:
        is_over_samples = figures["over"] == "samples"
        if is_over_samples and ("reward" in name or "score" in name):
            rank = _SCORES
        elif any("float" in each for each in figures["types"]):
            rank = _MEASURES
        else:
            rank = _COUNTS if is_over_samples else _IDS
        yield Series(rank, title(name, figures)), figures["mean"]
    if "lengths" in figures and not is_tag:
        rank = _RESPONSE_LENGTHS if name in ("responses", "response", "completion") else _LENGTHS
        yield Series(rank, f"len({name})"), figures["lengths"]["mean"]


def series(groups: Sequence[GroupStats]) -> dict[str, list[float | None]]:
    """By heading, a figure for each group. Those that tell most about a run come first."""
    columns: dict[Series, list[float | None]] = {}
    for at, group in enumerate(groups):
        fields = group["fields"]
        tags = {f"{n} (tag)" if n in fields else n: each for n, each in group["tags"].items()}
        for name, figures in (fields | tags).items():
            for each, figure in _figures_by_series(name, figures, is_tag=name in tags):
                if each not in columns:
                    columns[each] = [0 if each.rank == _FAULTS else None] * len(groups)
                columns[each][at] = figure

    def is_flat(each: Series) -> bool:
        return each.rank > _RESPONSE_LENGTHS and len(set(columns[each])) == 1 < len(groups)

    return {each.heading: columns[each] for each in sorted(sorted(columns), key=is_flat)}


def number(value: float | None) -> str:
    if value is None:
        return ""
    if isinstance(value, int):
        return str(value)
    return f"{value:.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"


def cells(figures: Figures) -> list[str]:
    """One for each of `HEADINGS`."""
    lengths = figures.get("lengths", {})
    span = "..".join(dict.fromkeys([number(lengths.get("min")), number(lengths.get("max"))]))
    spread = figures.get("min"), figures.get("mean"), figures.get("max")
    numbers = map(number, (*spread, figures.get("nan"), figures.get("inf")))
    return ["|".join(figures["types"]), str(figures["count"]), span, *numbers]
