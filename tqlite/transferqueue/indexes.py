"""Finding samples by the indexes of a `BatchMeta`, and making one from rows."""

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from tqlite.catalog import reads, shapes
from tqlite.catalog.changes import stale
from tqlite.catalog.connection import Database
from tqlite.engine.engine import Handle
from tqlite.errors import NotFoundAtRuntimeError, brief
from tqlite.tensors import tagging
from tqlite.transferqueue import field_schemas
from tqlite.transferqueue.batch_meta import BatchMeta, positions_by_partition
from tqlite.values.batch import Batch

_KEYS_AND_EXTENTS = reads.Parts(numbers=False, tags=False)

# The last batch of `get_meta` and its commit, so that `get_data` need not read it again.
just_taken: "weakref.WeakKeyDictionary[Handle, tuple[Batch, int]]" = weakref.WeakKeyDictionary()


def meta_of(handle: Handle, batch: Batch, fields: Sequence[str], *, ready: Any) -> BatchMeta:
    meta = BatchMeta()
    if batch:
        meta.global_indexes, meta.partition_ids = batch.ids, [batch.partition.name] * len(batch)
        seen = shapes.seen(handle.read, batch.partition, [(name,) for name in fields])
        meta.field_schema = field_schemas.of_batch(batch, fields, seen)
        meta.custom_meta = tagging.opened_where_possible(batch.tags, handle.options)
        meta._tags_read = list(batch.tag_texts)
        meta.production_status = np.full(len(batch), ready, np.int8)
    return meta


def whole_partition(db: Database, name: str) -> Batch:
    partition = reads.partition(db, name)
    if not partition.listed:
        raise NotFoundAtRuntimeError(f"partition {brief(name)} was not found")
    return Batch.concatenated([Batch(partition), *reads.pages(reads.within(db), partition)])


def by_ids(db: Database, name: str, ids: Sequence[int]) -> Batch:
    return reads.by_ids(db, reads.partition(db, name), ids)


def existing(db: Database, name: str, ids: Sequence[int]) -> Batch:
    """With their keys and extents."""
    batch = reads.by_ids(db, reads.partition(db, name), ids, parts=_KEYS_AND_EXTENTS)
    if len(batch) < len(ids):
        raise stale(name, sorted(set(ids).difference(by_ids(db, name, ids).ids)))
    return batch


def of_meta(db: Database, handle: Handle, meta: BatchMeta) -> Batch:
    first = meta.partition_ids[0]
    if meta.partition_ids.count(first) == meta.size:
        batch, version = just_taken.pop(handle, (None, 0))  # Once, as its values may have moved.
        if batch and (batch.partition.name, batch.ids) == (first, list(meta.global_indexes)):
            if reads.are_unchanged(db, batch, version):
                return batch
        return existing(db, first, meta.global_indexes)
    parts, order = [], []
    for name, positions in positions_by_partition(meta).items():
        parts.append(existing(db, name, [meta.global_indexes[at] for at in positions]))
        order += positions
    return Batch.concatenated(parts).take(np.argsort(order).tolist())
