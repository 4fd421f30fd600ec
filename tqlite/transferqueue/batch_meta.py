"""`BatchMeta`: a batch of samples by index, as TransferQueue's client passes it around."""

import copy
import operator
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from tensordict import TensorDict

from tqlite.errors import InvalidInputError, listed
from tqlite.meta import copied_tags, even_parts, merged_info, permutation
from tqlite.transferqueue.field_schemas import (
    SHAPES,
    FieldSchema,
    concatenated,
    of_columns,
    rows_of,
    shapes_of,
)
from tqlite.values import tags


class SampleView(NamedTuple):
    global_index: int
    partition_id: str
    production_status: int
    custom_meta: Mapping[str, Any]
    fields: Mapping[str, Mapping[str, Any]]


class BatchMeta:
    """Plain data, valid in any process of the store. An index is never given to another sample."""

    def __init__(
        self,
        global_indexes: Iterable[int] = (),
        partition_ids: Iterable[str] = (),
        field_schema: Mapping[str, Mapping[str, Any]] | None = None,
        production_status: ArrayLike | None = None,
        extra_info: Mapping[str, Any] | None = None,
        custom_meta: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        self.global_indexes, self.partition_ids = list(global_indexes), list(partition_ids)
        self.field_schema: FieldSchema = {
            name: dict(entry) for name, entry in (field_schema or {}).items()
        }
        status = np.zeros(self.size) if production_status is None else production_status
        self.production_status = np.array(status, np.int8)
        self.extra_info = dict(extra_info or {})
        self.custom_meta = list(map(dict, custom_meta or [{}] * self.size))
        # Each tag's text as it was read, or None once cleared: what is gone since is removed.
        self._tags_read: list[str | None] = [tags.EMPTY] * self.size
        for name in ("partition_ids", "production_status", "custom_meta"):
            self._check_length(name, len(getattr(self, name)))
        for name, entry in self.field_schema.items():
            if entry.get(SHAPES) is not None:
                self._check_length(f"{SHAPES} of {name!r}", len(entry[SHAPES]))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.production_status = np.array(self.production_status)  # Ray delivers it read-only.

    def _check_length(self, what: str, length: int) -> None:
        if length != self.size:
            raise InvalidInputError(
                f"Length mismatch: {what} has length {length}, and the batch size is {self.size}"
            )

    @classmethod
    def empty(cls, extra_info: Mapping[str, Any] | None = None) -> "BatchMeta":
        """One of no samples."""
        return cls(extra_info=extra_info)

    @property
    def size(self) -> int:
        """How many samples it has."""
        return len(self.global_indexes)

    def __len__(self) -> int:
        return self.size

    @property
    def field_names(self) -> list[str]:
        """Sorted."""
        return sorted(self.field_schema)

    @property
    def is_ready(self) -> bool:
        """Whether it has samples, and all have their fields."""
        return self.size > 0 and bool((self.production_status == 1).all())

    @property
    def samples(self) -> Sequence[SampleView]:
        """A read-only record of each sample: index, partition, status, tag and fields."""
        return _Samples(self)

    def __repr__(self) -> str:
        return (
            f"BatchMeta(size={self.size}, field_names={self.field_names}, "
            f"is_ready={self.is_ready}, "
            f"global_indexes=[{listed(self.global_indexes) if self.size else ''}], "
            f"extra_info={self.extra_info})"
        )

    def get_dtypes(self, field_name: str) -> list[torch.dtype | None]:
        """The field's dtype in each sample, or None for objects."""
        return [self.field_schema[field_name].get("dtype")] * self.size

    def get_shapes(self, field_name: str) -> list[Sequence[int] | None]:
        """The field's shape in each sample."""
        return shapes_of(self.field_schema[field_name], self.size)

    def get_extra_info(self, key: str, default: Any = None) -> Any:
        """A value of `extra_info`, which travels with this object and is never stored."""
        return self.extra_info.get(key, default)

    def set_extra_info(self, key: str, value: Any) -> None:
        """Set a value of `extra_info`."""
        self.extra_info[key] = value

    def get_all_extra_info(self) -> dict[str, Any]:
        """A deep copy of `extra_info`."""
        return copy.deepcopy(self.extra_info)

    def update_extra_info(self, info_dict: Mapping[str, Any]) -> None:
        """Set several values of `extra_info`."""
        self.extra_info.update(info_dict)

    def remove_extra_info(self, key: str) -> Any:
        """Remove a value of `extra_info`, and return it or None."""
        return self.extra_info.pop(key, None)

    def clear_extra_info(self) -> None:
        """Empty `extra_info`."""
        self.extra_info.clear()

    def has_extra_info(self, key: str) -> bool:
        """Whether `extra_info` has the key."""
        return key in self.extra_info

    def get_all_custom_meta(self) -> list[dict[str, Any]]:
        """A copy of each sample's tag."""
        return copied_tags(self.custom_meta)

    def update_custom_meta(self, custom_meta: Sequence[Mapping[str, Any]] | None) -> None:
        """Change this object's tags. `client.set_custom_meta` or `client.put` stores them."""
        if custom_meta is not None:
            self._check_length("custom_meta", len(custom_meta))
            for tag, new in zip(self.custom_meta, custom_meta, strict=True):
                tag.update(new)

    def clear_custom_meta(self) -> None:
        """Empty this object's tags. `client.set_custom_meta` or `client.put` then empties the
        stored ones."""
        self.custom_meta = [{} for _ in range(self.size)]
        self._tags_read = [None] * self.size

    def add_fields(self, tensor_dict: TensorDict, set_all_ready: bool = True) -> "BatchMeta":
        """Describe a TensorDict's fields too, in place. Nothing is stored."""
        if tensor_dict.batch_size[0]:
            self._check_length("the TensorDict", tensor_dict.batch_size[0])
            self.field_schema.update(of_columns(tensor_dict, self.size))
            self.production_status[:] |= set_all_ready
        return self

    def select_samples(self, sample_indices: Sequence[int]) -> "BatchMeta":
        """A new meta of the samples at these positions."""
        at = [int(index) for index in sample_indices]
        if at and not 0 <= min(at) <= max(at) < self.size:
            raise InvalidInputError(f"sample indices must be in range [0, {self.size})")
        made = BatchMeta(
            [self.global_indexes[n] for n in at],
            [self.partition_ids[n] for n in at],
            rows_of(self.field_schema, at),
            self.production_status[at],
            self.extra_info,
            copied_tags(self.custom_meta[n] for n in at),
        )
        made._tags_read = [self._tags_read[n] for n in at]
        return made

    def copy(self) -> "BatchMeta":
        """A deep copy."""
        made = self.select_samples(range(self.size))
        made.extra_info = copy.deepcopy(self.extra_info)
        return made

    def select_fields(self, field_names: Iterable[str]) -> "BatchMeta":
        """A new meta with only those of its fields."""
        made = self.copy()
        made.field_schema = {
            name: made.field_schema[name] for name in field_names if name in made.field_schema
        }
        return made

    def __getitem__(self, item: int | slice) -> "BatchMeta":
        positions = range(self.size)
        return self.select_samples(
            positions[item] if isinstance(item, slice) else [positions[operator.index(item)]]
        )

    def chunk(self, chunks: int) -> list["BatchMeta"]:
        """Cut into `chunks` metas, of which the first are one longer if it does not divide."""
        return [self.select_samples(part) for part in even_parts(self.size, chunks)]

    def chunk_by_partition(self) -> list["BatchMeta"]:
        """A meta for each partition that it has samples of."""
        return list(map(self.select_samples, positions_by_partition(self).values()))

    def reorder(self, indices: Sequence[int]) -> None:
        """Put the samples in this order, in place."""
        vars(self).update(vars(self.select_samples(permutation(indices, self.size))))

    def union(self, other: "BatchMeta") -> "BatchMeta":
        """The fields and tags of both, for the same samples. `other` wins where they differ."""
        if not self or not other:
            return (self or other or self).copy()
        for name in ("global_indexes", "partition_ids"):
            if getattr(self, name) != getattr(other, name):
                raise InvalidInputError(
                    f"a union is of the same samples, and these {name} do not match"
                )
        made, more = self.copy(), other.copy()
        made.field_schema |= more.field_schema
        made.production_status &= more.production_status
        made.extra_info |= more.extra_info
        made.update_custom_meta(more.custom_meta)
        return made

    @classmethod
    def concat(cls, data: Sequence["BatchMeta"], validate: bool = True) -> "BatchMeta":
        """Join metas. With `validate`, their fields and dtypes must match."""
        parts = [part for part in data if part]
        if not parts:
            return cls()
        made = cls(
            [index for part in parts for index in part.global_indexes],
            [partition for part in parts for partition in part.partition_ids],
            concatenated([(part.field_schema, part.size) for part in parts], validate=validate),
            np.concatenate([part.production_status for part in parts]),
            merged_info(part.extra_info for part in parts),
            [tag for part in parts for tag in part.custom_meta],
        )
        made._tags_read = [text for part in parts for text in part._tags_read]
        return made


def positions_by_partition(meta: BatchMeta) -> dict[str, list[int]]:
    positions: dict[str, list[int]] = {}
    for at, partition in enumerate(meta.partition_ids):
        positions.setdefault(partition, []).append(at)
    return positions


class _Samples(Sequence[SampleView]):
    def __init__(self, meta: BatchMeta) -> None:
        self._meta = meta

    def __len__(self) -> int:
        return self._meta.size

    def __getitem__(self, at: Any) -> Any:
        meta, fields = self._meta, {}
        for name, entry in meta.field_schema.items():
            shape = entry[SHAPES][at] if entry.get(SHAPES) is not None else entry.get("shape")
            fields[name] = MappingProxyType(
                {k: v for k, v in entry.items() if k != SHAPES} | {"shape": shape}
            )
        tag, status = MappingProxyType(meta.custom_meta[at]), int(meta.production_status[at])
        return SampleView(
            meta.global_indexes[at], meta.partition_ids[at], status, tag, MappingProxyType(fields)
        )
