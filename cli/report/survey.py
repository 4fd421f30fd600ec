"""A few numbers for every sample, and from them those of its step, its group and its prompt."""

import collections
import itertools
import pickle
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import tqlite

from .. import display
from .inventory import Source
from .roles import Role, Roles

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]

MOST_CATEGORIES = 200
_NUMBERS = {bool, int, float, type(None)}


class Cell(NamedTuple):
    """The samples of one point on one curve."""

    attempt: int
    others: tuple[Any, ...]  # The values of each --by after the first.
    step: Any


class _Codes(dict[Hashable, int]):
    """Numbers its keys as they come."""

    def __missing__(self, key: Hashable) -> int:
        return self.setdefault(key, len(self))

    def of(self, keys: Iterable[Hashable]) -> list[int]:
        return list(map(self.__getitem__, keys))


def _label(value: Any) -> Any:
    is_plain = isinstance(value, str | int | float | None) and value == value
    return value if is_plain else display.summary(value)


def _identity(value: Any) -> int:
    """Equal for equal prompts, without holding them."""
    return hash(value.tobytes() if isinstance(value, np.ndarray) else pickle.dumps(value))


def _floats(values: list[Any]) -> tuple[Floats, NDArray[np.bool_]]:
    """NaN stands for what is no finite number. With it comes where a NaN or an infinity was."""
    if not _NUMBERS.issuperset(map(type, values)):
        values = [value if type(value) in _NUMBERS else None for value in values]
    try:
        numbers = np.array(values, np.float64)
    except OverflowError:
        return _floats([None if type(each) is int and each >> 1000 else each for each in values])
    is_fault = ~np.isfinite(numbers)
    numbers[is_fault] = np.nan
    is_fault[is_fault] = [values[at] is not None for at in np.flatnonzero(is_fault)]
    return numbers, is_fault


class Survey:
    """Its arrays have an entry for each sample, in first-put order."""

    def __init__(self, source: Source, roles: Roles, *, needs_fields: bool) -> None:
        self._roles = roles
        numeric = filter(None, [roles.score, roles.length, *roles.measures])
        self._numeric = list(dict.fromkeys(numeric))
        self._cell_codes, self._group_codes = _Codes(), _Codes()
        self._columns: dict[Any, list[Any]] = collections.defaultdict(list)
        self.categories = {role.title: collections.Counter[str]() for role in roles.categories}
        self.faults_by_title = collections.Counter[str]()
        named = [*roles.by, *roles.prompt, *roles.categories, *self._numeric, roles.group]
        with source.scan(dict.fromkeys(self._asked(role) for role in named if role)) as samples:
            for batch in samples.batches():
                self._add([sample for sample in batch if sample.types or not needs_fields])
        self.ids, self.cell = self._joined("id"), self._joined("cell")
        self.has_fault = self._joined("fault").astype(bool)
        self.numbers = {role: self._joined(role) for role in self._numeric}
        self.cells: list[Any] = list(self._cell_codes)
        self.group, self.prompt = self._groups_and_prompts()

    def __len__(self) -> int:
        return len(self.ids)

    def of(self, role: Role | None) -> Floats:
        return np.full(len(self), np.nan) if role is None else self.numbers[role]

    def _asked(self, role: Role) -> str:
        """A prompt's field is read as it is stored, and not as lists."""
        is_field = role in self._roles.prompt and role.title in self._roles.prompt_fields
        return role.title if is_field else role.expression

    def _joined(self, name: Any) -> Any:
        return np.concatenate(self._columns.pop(name, [np.zeros(0, np.int64)]))

    def _add(self, samples: Sequence[tqlite.Sample]) -> None:
        if not samples:
            return
        roles, rows = self._roles, [sample.leaves for sample in samples]

        def column(role: Role) -> list[Any]:
            path = (self._asked(role),)
            return [row.get(path) for row in rows]

        labels = [list(map(_label, column(role))) for role in roles.by] or [[None] * len(rows)]
        cells = self._cell_codes.of(
            Cell(sample.attempt, tuple(others), step)
            for sample, step, *others in zip(samples, *labels, strict=True)
        )
        self._columns["id"].append(np.array([sample.id for sample in samples]))
        self._columns["cell"].append(np.array(cells))
        if roles.group:
            names = [
                (sample.id,) if name is None else (cell, _identity(name))
                for sample, cell, name in zip(samples, cells, column(roles.group), strict=True)
            ]
            self._columns["group"].append(np.array(self._group_codes.of(names)))
        for at, role in enumerate(roles.prompt):
            self._columns[at].append(np.array(list(map(_identity, column(role)))))
        has_fault = np.zeros(len(rows), bool)
        for role in self._numeric:
            numbers, is_fault = _floats(column(role))
            self._columns[role].append(numbers)
            self.faults_by_title[role.title] += int(is_fault.sum())
            has_fault |= is_fault
        self._columns["fault"].append(has_fault)
        for role in roles.categories:
            if len(counts := self.categories[role.title]) <= MOST_CATEGORIES:
                counts.update(text[:100] for text in column(role) if isinstance(text, str))

    def _groups_and_prompts(self) -> tuple[Ints, Ints]:
        """A name such as `index` tells prompts apart only if a group's rollouts agree in it."""
        roles, alone = self._roles, np.arange(len(self))
        parts = [self._joined(at) for at in range(len(roles.prompt))]
        if roles.group:
            group = self._joined("group")
            first_of_group = np.unique(group, return_index=True)[1][group]
            agreed = [part for part in parts if (part == part[first_of_group]).all()]
            prompt = _numbered(agreed) if agreed else group
            return group, prompt if prompt.any() else group
        is_given = any(role.title not in ("index", "data_source") for role in roles.prompt)
        if not (roles.score and is_given):
            return alone, alone
        prompt = _numbered(parts[:1])
        return _numbered([self.cell, prompt]), prompt


def _numbered(columns: Sequence[Ints]) -> Ints:
    """A number for each distinct row, in the order in which they first occur."""
    return np.array(_Codes().of(zip(*(each.tolist() for each in columns), strict=True)), np.int64)


def mean_by(codes: Ints, values: Floats, count: int) -> Floats:
    """Of the values that are not NaN, or NaN if there is none."""
    known = ~np.isnan(values)
    totals = np.bincount(codes[known], values[known], count)
    with np.errstate(all="ignore"):
        return totals / np.bincount(codes[known], None, count)


def spread_by(codes: Ints, values: Floats, count: int) -> Floats:
    with np.errstate(all="ignore"):
        return np.sqrt(mean_by(codes, (values - mean_by(codes, values, count)[codes]) ** 2, count))


class Groups:
    """Its arrays have an entry for each group of rollouts."""

    def __init__(self, survey: Survey, roles: Roles) -> None:
        codes, scores = survey.group, survey.of(roles.score)
        first, self.size = np.unique(codes, return_index=True, return_counts=True)[1:]
        count = len(first)
        self.cell, self.prompt = survey.cell[first], survey.prompt[first]
        self.mean, self.spread = mean_by(codes, scores, count), spread_by(codes, scores, count)
        self.length = mean_by(codes, survey.of(roles.length), count)
        self.faults = np.bincount(codes, survey.has_fault, count)
        self.best, self.worst = np.full(count, np.nan), np.full(count, np.nan)
        np.fmax.at(self.best, codes, scores)
        np.fmin.at(self.worst, codes, scores)
        has_several = np.bincount(codes, ~np.isnan(scores), count) > 1
        self.is_flat = np.where(has_several, self.best == self.worst, np.nan)
        self.change = np.full(count, np.nan)  # Of the mean, since the prompt's previous group.
        by_prompt = np.argsort(self.prompt, kind="stable")
        is_repeat = np.diff(self.prompt[by_prompt]) == 0
        self.change[by_prompt[1:][is_repeat]] = np.diff(self.mean[by_prompt])[is_repeat]
        self._by_group = np.argsort(codes, kind="stable")
        self._starts = list(itertools.accumulate(self.size.tolist(), initial=0))

    def __len__(self) -> int:
        return len(self.size)

    def members(self, group: int) -> Ints:
        """Their positions in the survey."""
        return self._by_group[self._starts[group] : self._starts[group + 1]]
