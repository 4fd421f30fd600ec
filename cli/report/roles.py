"""Which tags and fields are the step, the score, the group, the prompt and the response.

Unless options name them, they go by their usual names, such as verl's.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import tqlite

from .. import display
from .inventory import Inventory, Source, field_expression

_STEPS = ("step", "global_steps", "global_step", "iteration")
_SCORES = ("reward", "score", "rewards", "rm_scores", "token_level_scores", "token_level_rewards")
_GROUPS = ("uid", "group", "group_id", "prompt_id")
_PROMPT_IDS = ("prompt_id", "index", "data_source")
# Token ids come first, since they are the cheapest to tell prompts apart by.
_PROMPTS = ("prompts", "prompt_ids", "question", "raw_prompt", "prompt")
_RESPONSES = ("responses", "response_ids", "completion_ids", "response", "completion", "text")

_MOST_MEASURES, _MOST_NESTED, _LONGEST_CATEGORY = 60, 12, 40
_MOST_ELEMENTS = 1 << 30  # That are read for means, and with those for NaNs.


class Asked(NamedTuple):
    by: Sequence[str]
    score: str | None
    group: str | None
    prompt: str | None

    def texts(self) -> list[str]:
        return [text for text in (*self.by, *self[1:]) if text is not None]


class Role(NamedTuple):
    title: str
    expression: str


@dataclass
class Roles:
    by: list[Role]  # The step, and what else tells the curves apart.
    score: Role | None
    length: Role | None
    group: Role | None
    prompt: list[Role]  # Together, they tell a prompt from the others in every step.
    prompt_fields: list[str]
    response_fields: list[str]
    measures: list[Role]  # Each gives a number.
    categories: list[Role]  # Each gives a short text.
    not_measured: list[str]


def _is_known(source: Source, text: str) -> bool:
    """Whether this partition has what the expression names. Another one may."""
    try:
        source.store.scan(source.partition, fields=text, cleared=source.cleared, limit=0).close()
    except tqlite.FieldNotFoundError:
        return False
    return True


def find(source: Source, inventory: Inventory, asked: Asked) -> Roles:
    def role(given: str | None, usual: Iterable[str] = ()) -> Role | None:
        name = inventory.first(usual) if given is None else given
        if name is not None and inventory.has(name):
            return Role(name, inventory.expression(name))
        return Role(name, name) if name is not None and _is_known(source, name) else None

    def roles(names: Iterable[str | None]) -> list[Role]:
        return [each for name in names if (each := role(name))]

    prompt_fields = [name for name in _PROMPTS if (name,) in inventory.fields]
    response_fields = [name for name in _RESPONSES if (name,) in inventory.fields]
    numeric_scores = [n for n in _SCORES if inventory.has(n) and _is_numeric(inventory.example(n))]
    score = role(asked.score, numeric_scores)
    if score and inventory.has(score.title):
        title = score.title if _is_number(inventory.example(score.title)) else f"sum({score.title})"
        score = Role(title, f"sum({score.expression})")
    prompt_ids = [name for name in _PROMPT_IDS if inventory.has(name)]
    lengths = [Role(f"len({name})", f"len({field_expression([name])})") for name in response_fields]
    measures, not_measured = _measures(inventory)
    return Roles(
        by=roles(asked.by or [inventory.first(_STEPS)]),
        score=score,
        length=lengths[0] if lengths else role(None, ["response_len"]),
        group=role(asked.group, _GROUPS),
        prompt=roles([asked.prompt] if asked.prompt else [*prompt_fields[:1], *prompt_ids]),
        prompt_fields=prompt_fields[::-1],
        response_fields=response_fields,
        measures=measures,
        categories=_categories(inventory),
        not_measured=not_measured,
    )


def _is_number(value: Any) -> bool:
    is_scalar = isinstance(value, np.ndarray | np.generic) and not value.ndim
    return isinstance(value, int | float) or (is_scalar and _is_numeric(value))


def _is_numeric(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    return isinstance(value, int | float) or display.is_list_of_numbers(value)


def _measures(inventory: Inventory) -> tuple[list[Role], list[str]]:
    """With the names of what was left out, for being too much to read or to show."""
    tags = [Role(n, f"tag[{n!r}]") for n, value in inventory.tags.items() if _is_number(value)]
    numbers, nested, left_out, room = list[Role](), list[Role](), list[str](), _MOST_ELEMENTS
    for path, (samples, _, example) in inventory.fields.items():
        name, expression = ".".join(path), field_expression(path)
        if _is_number(example):
            if name not in inventory.tags:
                numbers.append(Role(name, f"sum({expression})"))
        elif isinstance(example, Mapping):
            inside = list(_leaves(path, example))
            if all(isinstance(value, str | int | float | list | None) for _, value in inside):
                steps = [each for each, value in inside if isinstance(value, int | float)]
                nested += [Role(".".join(each), field_expression(each)) for each in steps]
        elif isinstance(example, str) or _is_numeric(example):
            numbers.append(Role(f"len({name})", f"len({expression})"))
            if np.asarray(example).dtype.kind != "f":
                continue
            if samples * np.size(example) > room:
                left_out.append(name)
            else:
                room -= samples * np.size(example)
                numbers.append(Role(f"mean({name})", f"mean({expression})"))
    # Lengths go last, since they cannot hold a NaN.
    measures = [*tags, *numbers, *nested[:_MOST_NESTED]]
    measures.sort(key=lambda measure: measure.title.startswith("len("))
    left_out += [each.title for each in [*measures[_MOST_MEASURES:], *nested[_MOST_NESTED:]]]
    return measures[:_MOST_MEASURES], left_out


def _leaves(steps: tuple[str, ...], value: Any) -> Iterator[tuple[tuple[str, ...], Any]]:
    if not isinstance(value, Mapping):
        yield steps, value
        return
    for name, item in value.items():
        if isinstance(name, str):
            yield from _leaves((*steps, name), item)


def _categories(inventory: Inventory) -> list[Role]:
    fields = [path[0] for path in inventory.fields if len(path) == 1]
    names = dict.fromkeys([*inventory.tags, *fields])
    texts = [name for name in names if isinstance(inventory.example(name), str)]
    short = [name for name in texts if len(inventory.example(name)) <= _LONGEST_CATEGORY]
    return [Role(name, inventory.expression(name)) for name in short[:_MOST_NESTED]]
