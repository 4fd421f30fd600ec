"""Checking arguments. Keys, partitions and field names are any text, and never become paths."""

import numbers
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from tqlite.errors import InvalidInputError, InvalidTypeError, brief, listed

MAX_NAME_LENGTH = 1 << 16

FieldPath = tuple[str, ...]  # A field's name; longer than one for a leaf of a nested TensorDict.


def check_count(name: str, value: Any, least: int) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < least:
        raise InvalidInputError(
            f"{name} must be an integer of at least {least}, not {brief(value)}"
        )
    return int(value)


def check_choice(name: str, value: Any, choices: Sequence[str]) -> str:
    if value not in choices:
        raise InvalidInputError(f"{name} must be one of {listed(choices)}, not {brief(value)}")
    return str(value)


def check_name(name: Any, what: str) -> str:
    if type(name) is str and name.isascii() and len(name) <= MAX_NAME_LENGTH:
        return name
    if not isinstance(name, str):
        raise InvalidTypeError(f"a {what} must be a str, not {type(name).__name__} {brief(name)}")
    if len(name) > MAX_NAME_LENGTH:
        raise InvalidInputError(f"{what} {brief(name)} is over {MAX_NAME_LENGTH} characters long")
    try:
        name.encode()
    except UnicodeEncodeError:
        raise InvalidInputError(f"{what} {brief(name)} holds a lone surrogate") from None
    return str.__str__(name)


def check_names(names: Any, what: str) -> list[str]:
    """A new list of plain strings. A bare string is one name."""
    if isinstance(names, str):
        return [check_name(names, what)]
    if not isinstance(names, Iterable) or isinstance(names, bytes):
        raise InvalidTypeError(f"expected a {what} or a list of them, not {brief(names)}")
    given = names.tolist() if hasattr(names, "tolist") else list(names)
    if set(map(type, given)) == {str}:
        joined = "".join(given)
        short = len(joined) <= MAX_NAME_LENGTH or max(map(len, given)) <= MAX_NAME_LENGTH
        if short and joined.isascii():
            return given
    return [check_name(name, what) for name in given]


def check_keys(keys: Any) -> list[str]:
    if not (checked := check_names(keys, "key")):
        raise InvalidInputError("at least one key is needed, and the list of keys is empty")
    return checked


def check_distinct(names: list[str], what: str) -> None:
    if len(set(names)) != len(names):
        repeated = [name for name, count in Counter(names).items() if count > 1]
        raise InvalidInputError(f"duplicate {what}s: {listed(repeated)}")


def field_paths(names: Any) -> list[FieldPath]:
    """Field names as users select them: a name, or a list of names and tuples for nested ones."""
    if isinstance(names, str) or not isinstance(names, Iterable):
        names = [names]
    paths = [name if isinstance(name, tuple) and name else (name,) for name in names]
    return [tuple([check_name(part, "field name") for part in path]) for path in paths]


def shown(path: FieldPath) -> str | FieldPath:
    """A field's name as users write it."""
    return path[0] if len(path) == 1 else path


def nest(flat: dict[FieldPath, Any]) -> dict[str, Any]:
    """Nested dicts from values by path."""
    tree: dict[str, Any] = {}
    for path, value in flat.items():
        node = tree
        for part in path[:-1]:
            node = node.setdefault(part, {})
        node[path[-1]] = value
    return tree
