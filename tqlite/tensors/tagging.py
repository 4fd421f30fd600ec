"""Tags between users and the store. torch is imported only for a tag that is more than JSON."""

import functools
from typing import Any

from tqlite.engine.engine import Options
from tqlite.errors import PickleNotAllowedError
from tqlite.values import objects, tags
from tqlite.values.tags import Tag


def encoder(options: Options) -> tags.Encode | None:
    """What lets `tags.normalise` take any object, if the options allow that."""
    return _encode_signed if options.sign_pickles else None


def _encode_signed(tag: Tag) -> bytes:
    from tqlite.tensors import encode

    return encode.object_encoder("signed").encode(tag)


def open_raw(allow_pickle: bool, raw: objects.Raw) -> Any:
    from tqlite.tensors import assemble

    try:
        return assemble.opened(raw, allow_pickle=allow_pickle)
    except PickleNotAllowedError as error:
        raise PickleNotAllowedError(f"a tag cannot be read: {error}") from None


def _open_or_leave(allow_pickle: bool, raw: objects.Raw) -> Any:
    try:
        return open_raw(allow_pickle, raw)
    except (PickleNotAllowedError, ImportError, AttributeError):
        return raw


def opened(decoded: list[Tag], options: Options) -> list[Tag]:
    """For a caller that asked for the tags. A pickle that may not be opened is an error."""
    return tags.opened(decoded, functools.partial(open_raw, options.allow_pickle))


def opened_where_possible(decoded: list[Tag], options: Options) -> list[Tag]:
    """For a call that must not fail over a tag: it has committed, or may want other values."""
    return tags.opened(decoded, functools.partial(_open_or_leave, options.allow_pickle))
