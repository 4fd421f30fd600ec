"""Tags, encoded and filtered in Python because SQLite's JSON alters some values.

A tag is stored as a JSON object. One that holds more than JSON can is stored as a JSON string
instead: the base64 of its encoding as an object.
"""

import base64
import json
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import Any

from tqlite.errors import DamagedError, InvalidInputError, InvalidTypeError, brief
from tqlite.values import objects, standard

Tag = dict[str, Any]
Encode = Callable[[Any], bytes]
Open = Callable[[objects.Raw], Any]

EMPTY = "{}"
MAX_DEPTH = 64
MAX_ITEMS = 1_000_000
MAX_LENGTH = 16 << 20
PLAIN = frozenset({str, int, float, bool, type(None)})  # The types of JSON's single values.

_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Extended(Tag):
    """A tag that holds more than JSON values. Its tensors, images and pickles are raw."""


def normalise(tags: Sequence[Any], any_object: Encode | None = None) -> list[Tag]:
    """Copies that `encode` and `decode` return unchanged. `None` stands for an empty tag.

    Tuples become lists, and what is neither JSON nor a `standard` type is refused. With
    `any_object`, every value stays as it is, and that function encodes the tags that need it.
    """
    flat = (
        set(map(type, tags)) == {dict}
        and set(map(type, chain.from_iterable(tags))) <= {str}
        and set(map(type, chain.from_iterable(map(dict.values, tags)))) <= PLAIN
    )
    if flat:
        return list(map(dict, tags))
    return [_normalised(tag, any_object) for tag in tags]


def _normalised(tag: Any, any_object: Encode | None) -> Tag:
    if tag is not None and not isinstance(tag, Mapping):
        raise InvalidTypeError(f"a tag must be a dict, not {type(tag).__name__} {brief(tag)}")
    copier = Copier(any_object=any_object is not None)
    copy = copier.copy(dict(tag or {}))
    if not copier.beyond_json:
        return copy
    try:
        return _extended((any_object or objects.Encoder().encode)(copy))
    except InvalidInputError as error:
        raise type(error)(f"{_named(copier.beyond_json)}: {error}") from None


class Copier:
    """Copies one tag, and notes the place of a value that JSON cannot hold, if it meets any."""

    def __init__(self, *, any_object: bool) -> None:
        self._any_object, self._items = any_object, 0
        self.beyond_json: tuple[Any, ...] = ()

    def copy(self, value: Any, place: tuple[Any, ...] = ()) -> Any:
        kind = type(value)
        if kind in PLAIN:
            return value
        if kind is dict or (isinstance(value, Mapping) and not self._any_object):
            self._count(value, place)
            return {
                self._name(name, place): self.copy(item, (*place, name))
                for name, item in value.items()
            }
        is_sequence = isinstance(value, tuple) and not hasattr(value, "_fields")
        if kind is list or (is_sequence and not self._any_object):
            self._count(value, place)
            return [self.copy(item, (*place, at)) for at, item in enumerate(value)]
        if getattr(value, "ndim", None) == 0 and _holds_a_number(value):
            return value.item()
        is_standard = kind is not set and standard.taken_apart(value) is not None
        if not (self._any_object or is_standard or isinstance(value, objects.Raw)):
            raise InvalidTypeError(
                f"{_named(place)} is a {kind.__name__}, which is no JSON value; convert it, store "
                "it as a field, or open the store with sign_pickles=True"
            )
        self.beyond_json = place
        return value

    def _count(self, container: Any, place: tuple[Any, ...]) -> None:
        self._items += len(container)
        if len(place) >= MAX_DEPTH or self._items > MAX_ITEMS:
            raise InvalidInputError(
                f"{_named(place[:1])} nests deeper than {MAX_DEPTH} levels or holds over "
                f"{MAX_ITEMS} items; store it as a field"
            )

    def _name(self, name: Any, place: tuple[Any, ...]) -> Any:
        if isinstance(name, str):
            return str.__str__(name)
        if not self._any_object:
            raise InvalidTypeError(f"{_named(place)} has a name that is no str: {brief(name)}")
        self.beyond_json = (*place, name)
        return name


def _holds_a_number(scalar: Any) -> bool:
    """Of a NumPy scalar or a tensor of no dimensions. Some NumPy times give a bare integer."""
    is_time = getattr(getattr(scalar, "dtype", None), "kind", "") in ("m", "M")
    return hasattr(scalar, "item") and not is_time and type(scalar.item()) in PLAIN


def _named(place: tuple[Any, ...]) -> str:
    return "tag" + "".join(f"[{brief(part)}]" for part in place)


def _extended(encoded: bytes) -> Extended:
    [tag] = objects.decode([memoryview(encoded)])
    if type(tag) is not dict:
        raise InvalidInputError("it nests too deeply, or contains itself; store it as a field")
    return Extended(tag)


def _as_object(tag: Tag) -> bytes:
    return objects.Encoder().encode(dict(tag))


def _any_extended(tags: Sequence[Tag]) -> bool:
    return Extended in set(map(type, tags))


def as_json(tag: Tag) -> Tag | str:
    """The JSON value that stands for a normalised tag."""
    return base64.b64encode(_as_object(tag)).decode() if type(tag) is Extended else tag


def from_json(value: Any) -> Any:
    """The reverse of `as_json`."""
    return _extended(base64.b64decode(value)) if type(value) is str else value


def merged(old: Tag, new: Tag, read: str | None) -> Tag:
    """`new` over `old`, less the names that `new` has lost since it was `read`, as that text."""
    if read is None:
        return new
    tag = Extended(old | new) if _any_extended([old, new]) else old | new
    if read != EMPTY:
        for name in decode([read])[0].keys() - new.keys():
            tag.pop(name, None)
    return tag


def opened(tags: list[Tag], open_raw: Open) -> list[Tag]:
    """The tags as users get them: plain dicts, with what `open_raw` makes of each raw value."""
    if not _any_extended(tags):
        return tags
    return [
        objects.decode([memoryview(_as_object(tag))], open_raw)[0] if type(tag) is Extended else tag
        for tag in tags
    ]


def encode(tags: Sequence[Tag]) -> list[str]:
    """The JSON text of each normalised tag."""
    values = list(map(as_json, tags)) if _any_extended(tags) else tags
    try:
        whole = _encode(values)
        # One call is several times faster than one a tag. The cut is right if the count is.
        texts = whole[1:-1].replace("},{", "}\n{").split("\n")
        if len(texts) != len(tags) or values is not tags:
            texts = list(map(_encode, values))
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
        kinds = set(map(type, tags))
        if len(tags) == count and kinds <= {dict, str}:
            return list(map(from_json, tags)) if str in kinds else tags
    except (ValueError, RecursionError, DamagedError):
        pass
    raise DamagedError("the catalog is damaged: a tag cannot be read")


def value_texts(tags: Sequence[Tag], name: str) -> list[str]:
    """The text of one value of each tag, or "" where it has none. `values_of` reads them."""
    alone = [_alone(tag, name) for tag in tags if name in tag]
    texts = (text[4:-1] if text[0] == "{" else f"!{text}" for text in encode(alone))
    return [next(texts) if name in tag else "" for tag in tags]


def _alone(tag: Tag, name: str) -> Tag:
    if type(tag) is not Extended:
        return {"": tag[name]}
    return _normalised({"": tag[name]}, objects.Encoder().encode)


def values_of(texts: Sequence[str], open_raw: Open) -> list[Any]:
    alone = decode([text[1:] if text[0] == "!" else f'{{"":{text}}}' for text in texts])
    return [tag[""] for tag in opened(alone, open_raw)]
