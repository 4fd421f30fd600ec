"""The charts of a partition: curves by step, and distributions over all its samples."""

import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from .. import display, figures
from .roles import Role, Roles
from .survey import MOST_CATEGORIES, Cell, Floats, Groups, Ints, Survey, mean_by, spread_by

_BINS, _BARS, _LONGEST_LABEL = 24, 8, 60
_NAMING = re.compile(r"(^|[._])(index|id|steps?)$")  # The mean of such a number tells nothing.


def rounded(values: Floats | Ints) -> list[float | None]:
    """For JSON, which has no NaN."""
    return [float(f"{value:.6g}") if abs(value) < 1e308 else None for value in values.tolist()]


def _order(value: Any) -> tuple[int, Any]:
    return (2, 0) if value is None else (isinstance(value, str), value)


class Axis:
    """The cells that the page has, by attempt and step: all, or every so many steps of them."""

    def __init__(self, survey: Survey, most: int) -> None:
        def order(code: int) -> Any:
            cell = survey.cells[code]
            return cell.attempt, list(map(_order, cell.others)), _order(cell.step)

        self._survey = survey
        self.stride = -(-len(survey.cells) // most) or 1
        in_order = sorted(range(len(survey.cells)), key=order)
        self.codes: Ints = np.array(in_order[:: self.stride], int)
        self.places = np.full(len(survey.cells), -1)  # Of each cell among those of the page.
        self.places[self.codes] = np.arange(len(self.codes))

    def as_json(self, groups: Groups) -> list[dict[str, Any]]:
        survey = self._survey
        cells: list[Cell] = [survey.cells[code] for code in self.codes]
        steps = sorted({cell.step for cell in cells}, key=_order)
        is_numeric = all(type(s) in (int, float) and abs(s) < 1e308 for s in steps if s is not None)
        places = {step: step if is_numeric else at for at, step in enumerate(steps)}
        with_attempts = len({cell.attempt for cell in cells}) > 1

        def line(cell: Cell) -> str:
            attempt = [f"attempt {cell.attempt}"] if with_attempts else []
            return ", ".join([*attempt, *map(_short, cell.others)])

        samples, prompts = (np.bincount(each)[self.codes] for each in (survey.cell, groups.cell))
        return [
            {
                "x": places[cell.step],
                "step": _short(cell.step),
                "line": line(cell),
                "samples": int(samples[at]),
                "groups": int(prompts[at]),
            }
            for at, cell in enumerate(cells)
        ]


def _short(value: Any) -> str:
    return display.shortened(figures.label(value), _LONGEST_LABEL)


def by_step(survey: Survey, groups: Groups, roles: Roles, axis: Axis) -> Iterator[dict[str, Any]]:
    """Those with a `subtitle` are the few that lead the page."""
    count = len(survey.cells)

    def means(values: Floats, cells: Ints = survey.cell) -> list[float | None]:
        return rounded(mean_by(cells, values, count)[axis.codes])

    for title, role in (("Score", roles.score), ("Response length", roles.length)):
        if role:
            yield {
                "title": title,
                "subtitle": f"{role.title}, mean ± standard deviation",
                "values": means(survey.of(role)),
                "spread": rounded(spread_by(survey.cell, survey.of(role), count)[axis.codes]),
                "range": rounded(_range(survey.of(role))),
            }
    if not np.isnan(groups.is_flat).all():
        yield {
            "title": "Groups with no variance",
            "subtitle": "% of groups whose rollouts all score the same",
            "values": means(100 * groups.is_flat, groups.cell),
            "range": [0, 100],
        }
    titles = [title for title, faults in survey.faults_by_title.items() if faults]
    faulty = dict.fromkeys(re.sub(r"^(?:mean|sum)\((.*)\)$", r"\1", title) for title in titles)
    yield {
        "title": "NaN or infinity",
        "subtitle": f"samples, in {', '.join(faulty)}" if faulty else "in no sample",
        "values": rounded(np.bincount(survey.cell, survey.has_fault, count)[axis.codes]),
        "range": [0, None],
    }
    seen = [means(survey.of(role)) for role in (roles.score, roles.length)]
    for role in _other_measures(roles):
        values = means(survey.of(role))
        if len(set(values) - {None}) > 1 and values not in seen:
            seen.append(values)
            yield {"title": role.title, "values": values}


def _other_measures(roles: Roles) -> list[Role]:
    named = {role.title for role in (*roles.by, *roles.prompt)}
    if roles.score and roles.score.title.startswith("sum("):
        named.add(roles.score.title.replace("sum(", "mean(", 1))
    return [
        role
        for role in roles.measures
        if role.title not in named and not _NAMING.search(role.title)
    ]


def _range(values: Floats) -> Floats:
    return np.array([np.fmin.reduce(values), np.fmax.reduce(values)])


def distributions(survey: Survey, roles: Roles) -> Iterator[dict[str, Any]]:
    """Of what differs between samples."""
    for title, counts in survey.categories.items():
        is_group = roles.group and roles.group.title == title
        if 1 < len(counts) < min(MOST_CATEGORIES, counts.total()) and not is_group:
            bars = [[_short(text), count] for text, count in counts.most_common(_BARS)]
            yield {"title": title, "bars": bars, "others": max(0, len(counts) - _BARS)}
    seen: list[Any] = []
    for role in filter(None, [roles.score, roles.length, *_other_measures(roles)]):
        values = survey.of(role)[~np.isnan(survey.of(role))]
        width = float(values.max()) - float(values.min()) if len(values) else 0
        if not 1e-300 < width < 1e308:
            continue
        are_whole = (values == values.round()).all()
        bin_width = math.ceil((width + 1) / _BINS) if are_whole else width / _BINS
        places = ((values - values.min()) / float(bin_width)).astype(int).clip(max=_BINS - 1)
        histogram = {"counts": np.bincount(places).tolist(), "range": rounded(_range(values))}
        if histogram not in seen:
            seen.append(histogram)
            yield {"title": role.title, "mean": rounded(values.mean(keepdims=True))[0], **histogram}
