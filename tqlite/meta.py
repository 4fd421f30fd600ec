"""`KVBatchMeta`: the keys, tags and fields of a batch, without its data."""

import copy
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tqlite.engine.engine import Options
from tqlite.errors import InvalidInputError, NotFoundAtRuntimeError, listed
from tqlite.tensors import tagging
from tqlite.values.batch import Batch
from tqlite.values.names import check_distinct
from tqlite.values.tags import PLAIN


@dataclasses.dataclass
class KVBatchMeta:
    """What a put returns, and `kv_batch_get_by_meta` takes. It owns its tags and `extra_info`."""

    keys: list[str] = dataclasses.field(default_factory=list)
    tags: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    partition_id: str | None = None
    fields: list[str] | None = None
    extra_info: dict[str, Any] | None = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        if len(self.keys) != len(self.tags):
            raise InvalidInputError(
                f"keys and tags must have the same length, not {len(self.keys)} and "
                f"{len(self.tags)}"
            )
        self.keys = list(self.keys)
        check_distinct(self.keys, "key")
        if self.fields is not None and not isinstance(self.fields, str):
            self.fields = list(self.fields)
            check_distinct(self.fields, "field")
        self.tags = copied_tags(self.tags)
        self.extra_info = copy.deepcopy(self.extra_info)

    @property
    def size(self) -> int:
        """How many samples it has."""
        return len(self.keys)

    def __len__(self) -> int:
        return len(self.keys)

    def __str__(self) -> str:
        return (
            f"KVBatchMeta(size={self.size}, field_names={self.fields}, "
            f"extra_info={self.extra_info})"
        )

    def _at(self, positions: Sequence[int]) -> "KVBatchMeta":
        keys, tags = [self.keys[at] for at in positions], [self.tags[at] for at in positions]
        return dataclasses.replace(self, keys=keys, tags=tags)

    def select_keys(self, keys_to_select: Sequence[str]) -> "KVBatchMeta":
        """A new meta with these keys, in this order."""
        position = {key: at for at, key in enumerate(self.keys)}
        if missing := [key for key in keys_to_select if key not in position]:
            raise NotFoundAtRuntimeError(f"keys {listed(missing)} were not found in this batch")
        return self._at([position[key] for key in keys_to_select])

    def reorder(self, indexes: Sequence[int]) -> None:
        """Put the samples in this order, in place."""
        order = permutation(indexes, self.size)
        self.keys, self.tags = [self.keys[at] for at in order], [self.tags[at] for at in order]

    def chunk(self, chunks: int) -> list["KVBatchMeta"]:
        """Cut into `chunks` metas, of which the first are one longer if it does not divide."""
        return [self._at(part) for part in even_parts(self.size, chunks)]

    @classmethod
    def concat(cls, data: Sequence["KVBatchMeta"]) -> "KVBatchMeta":
        """Join metas of one partition with the same fields. Empty ones are passed over."""
        parts = [part for part in data if part]
        if not parts:
            return cls()
        first = parts[0]
        for part in parts:
            if part.fields is not None and set(part.fields) != set(first.fields or ()):
                raise InvalidInputError(
                    f"Field names do not match: {first.fields} and {part.fields}"
                )
            if part.partition_id != first.partition_id:
                raise InvalidInputError(
                    f"Partitions do not match: {first.partition_id!r} and {part.partition_id!r}"
                )
        keys = [key for part in parts for key in part.keys]
        tags = [tag for part in parts for tag in part.tags]
        extra_info = merged_info(part.extra_info or {} for part in parts)
        return cls(keys, tags, first.partition_id, first.fields, extra_info)


def of_batch(batch: Batch, options: Options) -> KVBatchMeta:
    """Without checks or copies: the batch's lists are checked already, and nobody else's."""
    meta = object.__new__(KVBatchMeta)
    meta.keys, meta.tags = list(batch.keys), tagging.opened_where_possible(batch.tags, options)
    meta.partition_id, meta.fields, meta.extra_info = batch.partition.name, batch.common_names(), {}
    return meta


def copied_tags(tags: Iterable[Any]) -> list[dict[str, Any]]:
    """Deep copies, which flat tags get much sooner than `deepcopy` gives them."""
    copies = []
    for tag in tags:
        is_flat = type(tag) is dict and PLAIN.issuperset(map(type, tag.values()))
        copies.append(dict(tag) if is_flat else copy.deepcopy(tag))
    return copies


def permutation(indexes: Iterable[int], size: int) -> list[int]:
    order = [int(index) for index in indexes]
    if sorted(order) != list(range(size)):
        raise InvalidInputError(
            f"to reorder, give each index in the range 0 to {size - 1} once, with no duplicates; "
            f"this list of length {len(order)} does not match"
        )
    return order


def even_parts(size: int, count: int) -> list[range]:
    if count < 1:
        raise InvalidInputError(f"the number of chunks must be at least 1, not {count}")
    each, extra = divmod(size, count)
    bounds = [n * each + min(n, extra) for n in range(count + 1)]
    return list(map(range, bounds, bounds[1:]))


def merged_info(infos: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """The union of `extra_info` dicts, which must agree where they overlap."""
    merged: dict[str, Any] = {}
    for info in infos:
        for name, value in info.items():
            if not _same(merged.setdefault(name, value), value):
                raise InvalidInputError(
                    f"extra_info {name!r} has conflicting values in the batches"
                )
    return merged


def _same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(_same(a[name], b[name]) for name in a)
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    if hasattr(a, "shape"):
        return bool(a.shape == b.shape and (a == b).all())
    return bool(a == b)
