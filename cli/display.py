"""Stored values for people to read."""

import collections
import datetime
import decimal
import itertools
import os
import time
import uuid
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tqlite import FieldType, Pickled, RawImage, Sample

from .tokens import Tokenizer

FieldPath = tuple[str, ...]

_ITEMS, _CHARACTERS = 24, 2000
_COLLECTIONS = (list, tuple, set, frozenset, collections.deque, collections.UserList)
_COMPUTED = FieldType("object", None)


def nested(flat: Mapping[FieldPath, Any]) -> dict[str, Any]:
    """For JSON."""
    tree: dict[str, Any] = {}
    for path, value in flat.items():
        node = tree
        for name in path[:-1]:
            node = node.setdefault(name, {})
        node[path[-1]] = value
    return tree


def title(sample: Sample) -> str:
    return f"{sample.key} (cleared)" if sample.cleared else sample.key


def sort_name(sort: str) -> str:
    return sort[1:] if sort.startswith(("+", "-")) else sort


def sort_text(sample: Sample) -> str:
    value = sample.sort_value
    return "" if value is None else value if isinstance(value, str) else summary(value)


def history(sample: Sample, cleared: bool, sort: str | None) -> dict[str, Any]:
    """For JSON. `cleared` and `sort` are what was asked for."""
    place = {"sort_value": sample.sort_value} if sort else {}
    ending = {"cleared": sample.cleared, "cleared_at": sample.cleared_at} if cleared else {}
    return {"put_at": sample.put_at, "attempt": sample.attempt, **ending, **place}


def history_text(sample: Sample) -> str:
    events = {"put": sample.put_at, "cleared": sample.cleared_at}
    texts = [
        f"{event} {time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(moment))}"
        for event, moment in events.items()
        if moment
    ]
    if sample.attempt:
        texts.append(f"attempt {sample.attempt}")
    return ", ".join(texts)


def type_text(stored: FieldType) -> str:
    return f"{stored.dtype}{list(stored.shape)}" if stored.shape else stored.dtype


def tag_text(tag: dict[str, Any]) -> str:
    return " ".join(
        f"{name}={value if type(value) is str else summary(value)}" for name, value in tag.items()
    )


def shortened(text: str, limit: int = _CHARACTERS) -> str:
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]} … {len(text) - limit:,} more characters … {text[-limit // 2 :]}"


def summary(value: Any, depth: int = 0) -> str:
    """One line, with the middle of anything long left out."""
    if isinstance(value, float):
        return f"{value:.6g}"
    if isinstance(value, np.ndarray | np.generic):
        return _array_summary(np.asarray(value), depth)
    if isinstance(value, (Mapping, *_COLLECTIONS)):
        return "…" if depth > 4 else _collection_summary(value, depth)
    if isinstance(value, datetime.date | datetime.time | uuid.UUID | decimal.Decimal | os.PathLike):
        return str(value)
    is_huge = isinstance(value, int) and abs(value) >> 1024  # Python refuses to print its digits.
    return shortened(hex(value) if is_huge else repr(value), _CHARACTERS // 4)


def _array_summary(array: Any, depth: int) -> str:
    if array.size <= _ITEMS:
        return summary(array.tolist() if array.size else [], depth)
    flat = array.ravel()
    first = [summary(item, depth + 1) for item in flat[: _ITEMS // 2].tolist()]
    last = [summary(item, depth + 1) for item in flat[-_ITEMS // 4 :].tolist()]
    return f"[{', '.join([*first, '…', *last])}]"


def _collection_summary(value: Any, depth: int) -> str:
    items = []
    for item in itertools.islice(value, _ITEMS):
        entry = f": {summary(value[item], depth + 1)}" if isinstance(value, Mapping) else ""
        items.append(summary(item, depth + 1) + entry)
    if len(value) > _ITEMS:
        items.append(f"… {len(value) - _ITEMS:,} more")
    text = ", ".join(items)
    if isinstance(value, Mapping | set | frozenset):
        return f"{{{text}}}"
    return f"({text})" if isinstance(value, tuple) else f"[{text}]"


def is_list_of_numbers(value: Any) -> bool:
    return type(value) is list and bool(value) and {int, float}.issuperset(map(type, value))


def readable(
    sample: Sample, tokenizer: Tokenizer | None, *, full: bool = False
) -> Iterator[tuple[str, str, str]]:
    """Each field's name, its type, and its value, which may have several lines."""
    for path, value in sample.leaves.items():
        stored = sample.types.get(path, _COMPUTED)
        is_plain_object = stored.shape is None and not isinstance(value, Pickled | RawImage)
        kind = type(value).__name__ if is_plain_object else type_text(stored)
        text = value if isinstance(value, str) else None
        if text is None and tokenizer:
            text = tokenizer.text(path[-1], value)
        if text is None:
            yield ".".join(path), kind, summary(value)
        else:
            yield ".".join(path), kind, text if full else shortened(text)
