"""`Sample`: one sample with its values, as a scan gives it and files hold it, without torch."""

import base64
import collections
import dataclasses
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tqlite.values import dtypes, objects, stamps, tags
from tqlite.values.dtypes import RawTensor
from tqlite.values.names import FieldPath, nest
from tqlite.values.tags import Extended, Tag

to_json = json.JSONEncoder().encode

_COLLECTIONS = (list, tuple, set, frozenset, collections.deque, collections.UserList)


class FieldType(NamedTuple):
    """The name of a field's `dtype` as stored, and its `shape`; or "object" and None."""

    dtype: str
    shape: tuple[int, ...] | None


@dataclasses.dataclass(slots=True, eq=False, repr=False)
class Sample:
    """What a scan yields: `partition`, `key`, `tag`, `fields`, and whether it was `cleared`;
    and `put_at`, `cleared_at` and `attempt`.

    Tensors are NumPy arrays, with bfloat16 and float8 as float32. Images come as `RawImage`, and
    pickles, which a scan never opens, as `Pickled`. `types` has the `FieldType` of each field that
    the sample has, read or not, by its path: `("name",)`, or longer if it is nested.
    No other sample of the store has its `id`, even if a key is used again. `sort_value` is what a
    sorted scan has ordered it by, or None.
    """

    partition: str
    key: str
    _tag: Tag  # In these two, tensors are still raw, and so exact.
    _values: dict[FieldPath, Any]
    cleared: bool = False
    types: Mapping[FieldPath, FieldType] = dataclasses.field(default_factory=dict)
    _stamps: stamps.Stamps = stamps.UNKNOWN
    id: int = 0
    sort_value: float | str | None = None

    @property
    def tag(self) -> dict[str, Any]:
        """As it was put."""
        return tags.opened([self._tag], as_numpy)[0] if type(self._tag) is Extended else self._tag

    @property
    def fields(self) -> dict[str, Any]:
        """The values that were read, by name. A nested TensorDict is a nested dict."""
        return nest(self.leaves)

    @property
    def leaves(self) -> dict[FieldPath, Any]:
        """As `fields`, but flat and by path."""
        return {path: _opened(value) for path, value in self._values.items()}

    @property
    def put_at(self) -> float | None:
        """When it was first put, as `time.time()` counts. None if tqlite 0.1 put it."""
        return stamps.in_seconds(self._stamps.put_at) or None

    @property
    def cleared_at(self) -> float | None:
        """When it was cleared, or None."""
        return stamps.in_seconds(self._stamps.cleared_at) or None

    @property
    def attempt(self) -> int:
        """The start of `tqlite run`, counted from 1, in which it was last put, or 0."""
        return self._stamps.attempt

    def as_json(self) -> dict[str, Any]:
        """Its `partition`, `key`, `tag` and `fields` as JSON values, with exact numbers."""
        fields = nest({path: plain(value) for path, value in self._values.items()})
        tag = plain_tag(self._tag)
        return {"partition": self.partition, "key": self.key, "tag": tag, "fields": fields}

    def __repr__(self) -> str:
        return f"Sample({self.partition!r}, {self.key!r}, tag={self.tag}, fields={self.fields})"


def as_numpy(raw: objects.Raw) -> Any:
    if isinstance(raw, RawTensor):
        return dtypes.as_put(raw.dtype, [dtypes.to_array(raw)])[0]
    return raw


def _opened(value: Any) -> Any:
    """A copy, with arrays for its tensors."""
    kind = type(value)
    if kind in tags.PLAIN or kind is bytes:
        return value
    if kind is RawTensor:
        return as_numpy(value)
    if kind is list:
        is_flat = tags.PLAIN.issuperset(map(type, value))
        return list(value if is_flat else map(_opened, value))
    if kind is dict:
        return {name: _opened(item) for name, item in value.items()}
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        return value.copy()
    # Only the codec knows every other container that a tensor can be in.
    return objects.decode([memoryview(objects.Encoder().encode(value))], as_numpy)[0]


def plain_tag(tag: Tag) -> Tag:
    return plain(tag) if type(tag) is Extended else tag


def name_text(name: Any) -> str:
    """A dict's key as JSON holds it."""
    return name if isinstance(name, str) else to_json(plain(name))


def plain(value: Any) -> Any:
    """The value as JSON holds it. Numbers are exact."""
    if type(value) in objects.SCALARS:
        return value
    if isinstance(value, RawTensor):
        return dtypes.as_real(dtypes.to_array(value)).tolist()
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    if isinstance(value, Mapping):
        return {name_text(name): plain(item) for name, item in value.items()}
    if isinstance(value, _COLLECTIONS):
        return list(value if objects.are_scalars(value) else map(plain, value))
    if isinstance(value, bytes | bytearray):
        return base64.b64encode(value).decode()
    if isinstance(value, int) and abs(value) >> 1024:
        return hex(value)
    return value if isinstance(value, str | int | float | None) else str(value)
