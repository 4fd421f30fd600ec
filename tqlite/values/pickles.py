"""Pickled values, and when one may be opened.

Unpickling runs code. So a pickle is opened only if the caller allows all pickles, or if it is
signed with this user's key, which shows that a program of the same user wrote it.
"""

import contextlib
import functools
import hmac
import os
import pickle
import sys
import tempfile
from dataclasses import dataclass
from typing import Any

from tqlite.errors import InvalidInputError, PickleNotAllowedError

KEY_VARIABLE = "TQLITE_KEY_FILE"

_KEY_BYTES = 32


@dataclass(frozen=True)
class Pickled:
    """A pickled object, left unopened: its `type_name` and its `data`. A get can open it."""

    type_name: str
    data: bytes
    signature: str | None = None

    def __repr__(self) -> str:
        return f"<pickled {self.type_name}, {len(self.data)} bytes>"


def type_name(value: Any) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}"


def key_path() -> str:
    data_home = os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share")
    return os.environ.get(KEY_VARIABLE) or os.path.join(data_home, "tqlite", "key")


def make_key(path: str) -> None:
    """Create a key that only its owner can read, unless there is one. Racing makers agree."""
    if not os.path.exists(path):
        folder = os.path.dirname(os.path.abspath(path))
        os.makedirs(folder, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder) as draft:
            draft.write(os.urandom(_KEY_BYTES))
            draft.flush()
            os.fsync(draft.fileno())
            with contextlib.suppress(FileExistsError):
                os.link(draft.name, path)
    _key(path)


@functools.cache
def _key(path: str) -> bytes:
    with open(path, "rb") as file:
        key, status = file.read(), os.fstat(file.fileno())
    if len(key) < _KEY_BYTES or status.st_mode & 0o077:
        raise PermissionError(
            f"the key {path!r} must hold {_KEY_BYTES} random bytes, and be its owner's alone "
            "(chmod 600)"
        )
    return key


def _signature(data: bytes) -> str:
    return hmac.digest(_key(key_path()), data, "sha256").hex()


def _is_signed_by_this_user(raw: Pickled) -> bool:
    try:
        return hmac.compare_digest((raw.signature or "").encode(), _signature(raw.data).encode())
    except FileNotFoundError:
        return False


def _dumps(value: Any, by_value: bool) -> bytes:
    """cloudpickle, which comes with tensordict, also takes functions and classes that have no
    importable name. Only Ray's copy of it knows the classes that Ray has sent to this process."""
    if "ray.cloudpickle" in sys.modules:
        return sys.modules["ray.cloudpickle"].dumps(value, 5)
    import cloudpickle

    first, second = (cloudpickle, pickle) if by_value else (pickle, cloudpickle)
    try:
        return first.dumps(value, 5)
    except (pickle.PicklingError, TypeError, AttributeError):
        return second.dumps(value, 5)


def pickled(value: Any, name: str, *, sign: bool, by_value: bool = False) -> Pickled:
    """With `by_value`, a class of the main script travels whole, for processes that lack it."""
    try:
        data = _dumps(value, by_value)
    except (pickle.PicklingError, TypeError, AttributeError, ValueError, RecursionError) as error:
        raise InvalidInputError(f"a {name} cannot be pickled: {error}") from error
    if not sign:
        return Pickled(name, data)
    make_key(key_path())
    return Pickled(name, data, _signature(data))


def may_open(raw: Pickled, *, allowed: bool) -> bool:
    return allowed or (raw.signature is not None and _is_signed_by_this_user(raw))


def opened(raw: Pickled, *, allowed: bool) -> Any:
    if not may_open(raw, allowed=allowed):
        raise PickleNotAllowedError(
            f"it holds a pickled {raw.type_name!r} that is not signed with your key, and "
            "unpickling can run any code; if you trust the store, open it with allow_pickle=True "
            "(or use `tqlite run --allow-pickle`)"
        )
    return pickle.loads(raw.data)
