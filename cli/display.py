"""Stored values for people to read, and as JSON."""

import base64
import collections
import datetime
import decimal
import itertools
import os
import uuid
from collections.abc import Callable, Mapping
from typing import Any

import click
import numpy as np

from tqlite.values.layouts import OBJECT
from tqlite.values.names import FieldPath
from tqlite.values.objects import Pickled, RawImage, RawTensor
from tqlite.values.tags import Extended, Tag

from . import arrays
from .options import require
from .terminal import to_json

_ITEMS, _CHARACTERS = 24, 2000
_COLLECTIONS = (list, tuple, set, frozenset, collections.deque, collections.UserList)
_NOT_TOKENS = ("mask", "position", "type_id", "length", "index")


def dotted(path: FieldPath) -> str:
    return ".".join(path)


def type_text(dtype: str, shape: Any) -> str:
    return (
        OBJECT
        if dtype == OBJECT
        else arrays.element(dtype) + (f"{list(shape)}" if len(shape) else "")
    )


def tag_text(tag: dict[str, Any]) -> str:
    return " ".join(
        f"{name}={value if type(value) is str else summary(value)}" for name, value in tag.items()
    )


def placeholder(value: Pickled | RawImage) -> str:
    if isinstance(value, Pickled):
        return f"<pickled {value.type_name}, {len(value.data)} bytes>"
    return f"<image {value.mode} {value.size[0]}x{value.size[1]}>"


def shortened(text: str, limit: int = _CHARACTERS) -> str:
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]} … {len(text) - limit:,} more characters … {text[-limit // 2 :]}"


def summary(value: Any, depth: int = 0) -> str:
    """One line, with the middle of anything long left out."""
    if isinstance(value, Pickled | RawImage):
        return placeholder(value)
    if isinstance(value, RawTensor | np.ndarray):
        array = arrays.to_array(value) if isinstance(value, RawTensor) else value
        flat = array.ravel()
        shown = (
            flat
            if flat.size <= _ITEMS
            else np.concatenate([flat[: _ITEMS // 2], flat[-_ITEMS // 4 :]])
        )
        items = [summary(item, depth + 1) for item in shown.tolist()]
        if flat.size > _ITEMS:
            items.insert(_ITEMS // 2, "…")
        elif array.ndim > 1 and array.size:
            return summary(array.tolist(), depth)
        return f"[{', '.join(items)}]" if array.ndim else items[0]
    if isinstance(value, (Mapping, *_COLLECTIONS)):
        if depth > 4:
            return "…"
        first = itertools.islice(value, _ITEMS)
        items = [
            summary(item, depth + 1)
            + (f": {summary(value[item], depth + 1)}" if isinstance(value, Mapping) else "")
            for item in first
        ]
        items += [f"… {len(value) - _ITEMS:,} more"] if len(value) > _ITEMS else []
        brackets = "{}" if isinstance(value, Mapping | set | frozenset) else "[]"
        brackets = "()" if isinstance(value, tuple) else brackets
        return brackets[0] + ", ".join(items) + brackets[1]
    if isinstance(value, datetime.date | datetime.time | uuid.UUID | decimal.Decimal | os.PathLike):
        return str(value)
    if isinstance(value, float):
        return f"{value:.6g}"
    return shortened(
        hex(value) if isinstance(value, int) and abs(value) >> 1024 else repr(value),
        _CHARACTERS // 4,
    )


def plain_tag(tag: Tag) -> Tag:
    return plain(tag) if type(tag) is Extended else tag


def plain(value: Any) -> Any:
    """The value as JSON holds it. Numbers are exact."""
    if isinstance(value, RawTensor):
        return arrays.real_array(value).tolist()
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    if isinstance(value, Mapping):
        return {
            name if isinstance(name, str) else to_json(plain(name)): plain(item)
            for name, item in value.items()
        }
    if isinstance(value, _COLLECTIONS):
        return [plain(item) for item in value]
    if isinstance(value, bytes | bytearray):
        return base64.b64encode(value).decode()
    if isinstance(value, Pickled | RawImage):
        return placeholder(value)
    if isinstance(value, int) and abs(value) >> 1024:
        return hex(value)
    return value if isinstance(value, str | int | float | None) else str(value)


Detokenize = Callable[[FieldPath, Any], str | None]


def detokenizer(name: str | None) -> Detokenize:
    """A function that gives the text of a field that holds token ids, and None for any other."""
    if name is None:
        return lambda path, value: None
    loader = require("tokenizers", "tokenizer").Tokenizer
    file = os.path.join(name, "tokenizer.json") if os.path.isdir(name) else name
    try:
        tokenizer = loader.from_file(file) if os.path.exists(name) else loader.from_pretrained(name)
        known = tokenizer.get_vocab_size()
    except Exception as error:  # The library raises bare Exceptions.
        raise click.ClickException(f"cannot load the tokenizer {name!r}: {error}") from None

    def text(path: FieldPath, value: Any) -> str | None:
        whole_numbers = type(value) is list and all(
            type(item) is int and abs(item) < 1 << 62 for item in value
        )
        ids = (
            arrays.to_array(value)
            if isinstance(value, RawTensor)
            else np.array(value)
            if whole_numbers
            else None
        )
        if (
            ids is None
            or ids.ndim != 1
            or ids.dtype.kind not in "iu"
            or any(word in path[-1] for word in _NOT_TOKENS)
        ):
            return None
        runs = itertools.groupby(
            ids.tolist(), lambda id: 0 <= id < known
        )  # Labels are padded with -100.
        return "".join(
            tokenizer.decode(list(run), False) if valid else f"<{len(list(run))} not tokens>"
            for valid, run in runs
        )

    return text


def readable(
    path: FieldPath, value: Any, detokenize: Detokenize, *, full: bool = False
) -> tuple[str, str]:
    """A field's type and its value, which may have several lines."""
    kind = (
        type_text(value.dtype, value.shape)
        if isinstance(value, RawTensor)
        else type(value).__name__
    )
    text = value if isinstance(value, str) else detokenize(path, value)
    kind = OBJECT if isinstance(value, Pickled | RawImage) else kind
    return kind, summary(value) if text is None else text if full else shortened(text)
