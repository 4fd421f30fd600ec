"""Tags: JSON objects, encoded and filtered in Python because SQLite's JSON alters some of them."""

import json
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

from tqlite.errors import DamagedError, InvalidInputError, InvalidTypeError, brief

Tag = dict[str, Any]

EMPTY = "{}"
MAX_DEPTH = 64
MAX_ITEMS = 1_000_000
MAX_LENGTH = 16 << 20

_PLAIN = {str, int, float, bool, type(None)}
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def normalise(tags: Sequence[Any]) -> list[Tag]:
    """Copies that JSON returns unchanged. `None` stands for an empty tag."""
    flat = (
        set(map(type, tags)) == {dict}
        and set(map(type, chain.from_iterable(tags))) <= {str}
        and set(map(type, chain.from_iterable(map(dict.values, tags)))) <= _PLAIN
    )
    if flat:
        return list(map(dict, tags))
    for tag in tags:
        if tag is not None and not isinstance(tag, Mapping):
            raise InvalidTypeError(f"a tag must be a dict, not {type(tag).__name__} {brief(tag)}")
    return [_plain(tag or {}, (), [MAX_ITEMS]) for tag in tags]


def _plain(value: Any, place: tuple[Any, ...], budget: list[int]) -> Any:
    if type(value) in _PLAIN:
        return value
    if isinstance(value, Mapping) or type(value) in (list, tuple) or _is_size(value):
        budget[0] -= len(value)
        if len(place) >= MAX_DEPTH or budget[0] < 0:
            raise InvalidInputError(
                f"{_named(place[:1])} nests deeper than {MAX_DEPTH} levels or holds over "
                f"{MAX_ITEMS} items; store it as a field"
            )
        if not isinstance(value, Mapping):
            return [_plain(item, (*place, at), budget) for at, item in enumerate(value)]
        for name in value:
            if not isinstance(name, str):
                raise InvalidTypeError(f"{_named(place)} has a name that is no str: {brief(name)}")
        return {str.__str__(k): _plain(v, (*place, k), budget) for k, v in value.items()}
    if getattr(value, "ndim", None) == 0 and getattr(value.dtype, "kind", "") not in ("m", "M"):
        number = value.item()
        if type(number) in _PLAIN:
            return number
    raise InvalidTypeError(
        f"{_named(place)} is a {type(value).__name__}, which is no JSON value; "
        "convert it, or store it as a field"
    )


def _is_size(value: Any) -> bool:
    return isinstance(value, tuple) and not hasattr(value, "_fields")  # Such as torch.Size.


def _named(place: tuple[Any, ...]) -> str:
    return "tag" + "".join(f"[{brief(part)}]" for part in place)


def encode(tags: Sequence[Tag]) -> list[str]:
    """The JSON text of each normalised tag."""
    try:
        whole = _encode(tags)
        # One call is several times faster than one a tag. The cut is right if the count is.
        texts = whole[1:-1].replace("},{", "}\n{").split("\n")
        if len(texts) != len(tags):
            texts = list(map(_encode, tags))
    except ValueError as error:  # An integer of thousands of digits.
        raise InvalidInputError(f"a tag cannot be written as JSON: {error}") from None
    if len(whole) > MAX_LENGTH and max(map(len, texts)) > MAX_LENGTH:
        raise InvalidInputError(f"a tag is over {MAX_LENGTH >> 20} MiB; store it as a field")
    return texts


def decode(texts: Sequence[str]) -> list[Tag]:
    return decode_joined(",".join(texts) if set(map(type, texts)) <= {str} else None, len(texts))


def decode_joined(text: str | None, count: int) -> list[Tag]:
    """From the JSON of `count` tags, joined by commas."""
    try:
        tags: list[Tag] = json.loads(f"[{text}]")
        if len(tags) == count and set(map(type, tags)) <= {dict}:
            return tags
    except (ValueError, RecursionError):
        pass
    raise DamagedError("the catalog is damaged: a tag is not a JSON object")
