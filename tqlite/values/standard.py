"""The everyday types of Python, NumPy and torch that are stored without pickle.

Each is taken apart into simpler values, and made again from them by a constructor that is named
here, so that stored bytes never choose what is called.
"""

import builtins
import collections
import datetime
import decimal
import functools
import pathlib
import sys
import uuid
import zoneinfo
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

Parts = Sequence[Any]


@dataclass(frozen=True)
class RawTorch:
    """A `torch.Size` or a `torch.dtype` without torch: the sizes, or the dtype's name."""

    value: tuple[int, ...] | str

    def __repr__(self) -> str:
        if isinstance(self.value, str):
            return f"torch.{self.value}"
        return f"torch.Size({list(self.value)})"


class _FrozenDict(dict[Any, Any]):
    """What Python before 3.15 reads in place of a `frozendict`, which may be a key."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))


_FROZENDICT = getattr(builtins, "frozendict", _FrozenDict)


class _Kind(NamedTuple):
    name: str
    parts: Callable[[Any], Parts | None]  # None: this value of the type needs pickle after all.
    make: Callable[..., Any]


def _text(value: Any) -> Parts:
    return [str(value)]


def _keys_and_values(mapping: Any) -> Parts:
    return [list(mapping), list(mapping.values())]


def _as_dict(keys: Parts, values: Parts) -> dict[Any, Any]:
    return dict(zip(keys, values, strict=True))


def _mapping_kind(kind: type) -> _Kind:
    return _Kind(kind.__name__, _keys_and_values, lambda *parts: kind(_as_dict(*parts)))


_FACTORIES = {
    kind.__name__: kind
    for kind in (bool, int, float, str, bytes, list, tuple, set, dict, collections.Counter)
}


def _defaultdict_parts(mapping: "collections.defaultdict[Any, Any]") -> Parts | None:
    factory = mapping.default_factory
    if factory is not None and factory not in _FACTORIES.values():
        return None
    return [factory and factory.__name__, *_keys_and_values(mapping)]


def _defaultdict(factory: str | None, keys: Parts, values: Parts) -> Any:
    default = None if factory is None else _FACTORIES[factory]
    return collections.defaultdict(default, _as_dict(keys, values))


def _date_parts(date: datetime.date) -> Parts:
    return [date.year, date.month, date.day]


def _time_parts(time: datetime.time | datetime.datetime) -> Parts | None:
    if time.tzinfo is not None and taken_apart(time.tzinfo) is None:
        return None
    return [time.fold, time.hour, time.minute, time.second, time.microsecond, time.tzinfo]


def _datetime_parts(moment: datetime.datetime) -> Parts | None:
    time = _time_parts(moment)
    return time and [time[0], *_date_parts(moment), *time[1:]]


def _chain_parts(chain: "collections.ChainMap[Any, Any]") -> Parts | None:
    return chain.maps if set(map(type, chain.maps)) == {dict} else None


def _dtype_parts(dtype: np.dtype[Any]) -> Parts | None:
    opaque = dtype.subdtype or dtype.metadata or dtype.kind not in "biufcmMOSUV"
    return None if opaque else [np.lib.format.dtype_to_descr(dtype)]


def _namedtuple_parts(value: Any) -> Parts | None:
    kind = type(value)
    if getattr(value, "__dict__", None):
        return None
    return [kind.__module__, kind.__qualname__, list(kind._fields), list(value)]


def _namedtuple(module: str, name: str, fields: Sequence[str], items: Parts) -> Any:
    """Of the program's own class if that is imported, and otherwise of one with the same names."""
    kind: Any = sys.modules.get(module)
    for part in name.split("."):
        kind = getattr(kind, "__dict__", {}).get(part)
    is_tuple_class = isinstance(kind, type) and issubclass(kind, tuple)
    if not is_tuple_class or getattr(kind, "_fields", None) != tuple(fields):
        kind = _namedtuple_like(module, name, tuple(fields))
    if len(items) != len(fields):
        raise ValueError("a named tuple of the wrong length")
    return tuple.__new__(kind, items)  # Not the class's own constructor, which may be any code.


@functools.lru_cache(maxsize=256)
def _namedtuple_like(module: str, name: str, fields: tuple[str, ...]) -> type:
    short_name = name.rpartition(".")[2]
    base = collections.namedtuple(short_name, fields, rename=True)  # type: ignore[misc]

    def reduced(value: Any) -> tuple[Any, ...]:
        return _namedtuple, (module, name, fields, tuple(value))

    members = {"__module__": module, "__qualname__": name, "__slots__": (), "__reduce__": reduced}
    return type(short_name, (base,), members)


def _raw_torch(value: Any) -> RawTorch:
    return RawTorch(value if isinstance(value, str) else tuple(map(int, value)))


_BY_TYPE: dict[type, _Kind] = {
    tuple: _Kind("tuple", list, lambda *items: items),
    set: _Kind("set", list, lambda *items: set(items)),
    frozenset: _Kind("frozenset", list, lambda *items: frozenset(items)),
    dict: _mapping_kind(dict),
    _FROZENDICT: _mapping_kind(_FROZENDICT)._replace(name="frozendict"),
    bytearray: _Kind("bytearray", lambda data: [bytes(data)], lambda data: bytearray(b"" + data)),
    collections.OrderedDict: _mapping_kind(collections.OrderedDict),
    collections.Counter: _mapping_kind(collections.Counter),
    collections.UserDict: _mapping_kind(collections.UserDict),
    collections.defaultdict: _Kind("defaultdict", _defaultdict_parts, _defaultdict),
    collections.deque: _Kind("deque", lambda queue: [list(queue), queue.maxlen], collections.deque),
    collections.ChainMap: _Kind(
        "ChainMap", _chain_parts, lambda *maps: collections.ChainMap(*map(dict, maps))
    ),
    collections.UserList: _Kind("UserList", lambda items: [items.data], collections.UserList),
    collections.UserString: _Kind("UserString", _text, collections.UserString),
    datetime.date: _Kind("date", _date_parts, datetime.date),
    datetime.time: _Kind("time", _time_parts, lambda fold, *rest: datetime.time(*rest, fold=fold)),
    datetime.datetime: _Kind(
        "datetime",
        _datetime_parts,
        lambda fold, *rest: datetime.datetime(*rest, fold=fold),  # type: ignore[misc]
    ),
    datetime.timedelta: _Kind(
        "timedelta", lambda span: [span.days, span.seconds, span.microseconds], datetime.timedelta
    ),
    datetime.timezone: _Kind("timezone", lambda zone: zone.__getinitargs__(), datetime.timezone),
    zoneinfo.ZoneInfo: _Kind("ZoneInfo", lambda zone: zone.key and [zone.key], zoneinfo.ZoneInfo),
    uuid.UUID: _Kind("UUID", _text, uuid.UUID),
    decimal.Decimal: _Kind("Decimal", _text, decimal.Decimal),
    pathlib.PosixPath: _Kind("Path", _text, pathlib.PosixPath),
    pathlib.PurePosixPath: _Kind("PurePosixPath", _text, pathlib.PurePosixPath),
    pathlib.PureWindowsPath: _Kind("PureWindowsPath", _text, pathlib.PureWindowsPath),
    RawTorch: _Kind("torch", lambda raw: [raw.value], _raw_torch),
}
_NAMEDTUPLE = _Kind("namedtuple", _namedtuple_parts, _namedtuple)
_NUMPY_DTYPE = _Kind("dtype", _dtype_parts, np.lib.format.descr_to_dtype)

MAKERS = {kind.name: kind.make for kind in (*_BY_TYPE.values(), _NAMEDTUPLE, _NUMPY_DTYPE)}


def taken_apart(value: Any) -> tuple[str, Parts] | None:
    """The name of the value's kind and what `MAKERS[name]` takes, or None for other types."""
    kind = _BY_TYPE.get(type(value))
    if kind is None:
        if isinstance(value, tuple) and hasattr(value, "_fields") and hasattr(value, "_make"):
            kind = _NAMEDTUPLE
        elif isinstance(value, np.dtype):
            kind = _NUMPY_DTYPE
        else:
            return _torch_parts(value)
    parts = kind.parts(value)
    return None if parts is None else (kind.name, parts)


def _torch_parts(value: Any) -> tuple[str, Parts] | None:
    torch = sys.modules.get("torch")
    if torch and type(value) is torch.Size:
        return "torch", [list(value)]
    if torch and type(value) is torch.dtype:
        return "torch", [str(value).removeprefix("torch.")]
    return None
