"""Stored values as the JSON that viewer/values.js shows.

A node has one of `brief` (a line), `text`, `tokens`, `numbers` (one a token), `image`, `chat` and
`items` (labelled nodes), and may have a `brief` besides.
"""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from .. import display, tokens
from . import pictures

Node = dict[str, Any]

MOST_CHARACTERS, MOST_TOKENS, MOST_ITEMS = 60_000, 16_384, 200
_DEEPEST, _LONGEST_BRIEF, _MOST_NODES = 8, 60, 2000
_DIGITS = 3
_ROLE_AND_CONTENT = (("role", "content"), ("from", "value"))
_PARTS = ("text", "image", "image_url", "url", "bytes")


def vector(value: Any) -> Any:
    """An array if it is a row of numbers, or else None."""
    if isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind in "biuf":
        return value
    if display.is_list_of_numbers(value) and (array := np.array(value)).dtype != object:
        return array
    return None


def of_numbers(array: Any) -> Node:
    """To colour tokens by. JSON has no NaN, so such values go as text."""
    values = array[:MOST_TOKENS].astype(np.float64)
    with np.errstate(all="ignore"):
        scale = 10.0 ** (_DIGITS - 1 - np.floor(np.log10(np.abs(values))))
        short = np.round(values * scale) / scale
    numbers = np.where(np.isfinite(short), short, values).tolist()
    if array.dtype.kind != "f":
        numbers = array[:MOST_TOKENS].astype(np.int64).tolist()
    for at in np.flatnonzero(~np.isfinite(values)):
        numbers[at] = str(numbers[at])
    return {"numbers": numbers, "length": len(array)}


def of_tokens(array: Any, tokenizer: tokens.Tokenizer | None) -> Node:
    ids = array[:MOST_TOKENS].tolist()
    return {"tokens": tokenizer.pieces(ids) if tokenizer else ids, "length": len(array)}


class Describer:
    def __init__(self, gallery: pictures.Pictures) -> None:
        self._gallery, self._room = gallery, _MOST_NODES

    def describe(self, value: Any) -> Node:
        """It stops at a number of nodes, however wide and deep the value is."""
        self._room = _MOST_NODES
        return self._node(value, 0)

    def _node(self, value: Any, depth: int) -> Node:
        self._room -= 1
        if pictures.is_image(value) and (picture := self._gallery.add(value)):
            return picture
        if isinstance(value, str):
            is_brief = len(value) <= _LONGEST_BRIEF and "\n" not in value
            return {"brief" if is_brief else "text": display.shortened(value, MOST_CHARACTERS)}
        if isinstance(value, np.ndarray) and value.dtype == object and value.ndim:
            value = value.tolist()
        if self._room > 0 and depth < _DEEPEST and isinstance(value, Mapping | list | tuple):
            first = [] if isinstance(value, Mapping) else value[:MOST_ITEMS]
            names = list(filter(None, map(_names_in_turn, first)))
            if names and len(names) == len(first):
                turns = [self._turn(*each, depth + 1) for each in zip(first, names, strict=True)]
                return {"chat": turns, "more": len(value) - len(turns)}
            if not display.is_list_of_numbers(value) and (node := self._items(value, depth + 1)):
                return node
        if isinstance(value, np.ndarray) and value.ndim > 1:
            return {"brief": f"{value.dtype}{list(value.shape)}"}
        return {"brief": display.shortened(display.summary(value))}

    def _items(self, value: Any, depth: int) -> Node | None:
        """None if one line tells it as well."""
        pairs = value.items() if isinstance(value, Mapping) else enumerate(value)
        items = [
            (display.shortened(str(name), _LONGEST_BRIEF), self._node(item, depth))
            for name, item in itertools.islice(pairs, MOST_ITEMS)
        ]
        if all(node.keys() == {"brief"} for _, node in items):
            return None
        return {"items": items, "more": len(value) - len(items)}

    def _turn(self, turn: Mapping[Any, Any], names: tuple[str, str], depth: int) -> Node:
        role, content = names
        parts = turn.get(content)
        parts = parts[:MOST_ITEMS] if isinstance(parts, list | np.ndarray) else [parts]
        nodes = [self._node(_said(part), depth) for part in parts if part is not None]
        others = {
            n: item for n, item in turn.items() if n not in (role, content) and item is not None
        }
        if others:
            nodes.append(self._node(others, depth))
        return {"role": display.shortened(turn[role], _LONGEST_BRIEF), "parts": nodes}


def _names_in_turn(turn: Any) -> tuple[str, str] | None:
    """Those of its role and its content, or None if it is no turn of a chat."""
    if isinstance(turn, Mapping):
        for role, content in _ROLE_AND_CONTENT:
            if isinstance(turn.get(role), str):
                return role, content
    return None


def _said(part: Any) -> Any:
    """The text or the image in a part such as {"type": "text", "text": ...}."""
    while isinstance(part, Mapping):
        inner = next((part[name] for name in _PARTS if part.get(name) is not None), None)
        if inner is None:
            break
        part = inner
    return part
