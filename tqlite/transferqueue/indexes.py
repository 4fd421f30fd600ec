"""Finding samples by the indexes of a `BatchMeta`, and making one from rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tqlite import kv
from tqlite.catalog import bulk, queries
from tqlite.catalog.changes import stale
from tqlite.catalog.connection import Database
from tqlite.catalog.queries import Rows
from tqlite.catalog.tables import LIVE
from tqlite.engine.handle import Handle
from tqlite.errors import NotFoundAtRuntimeError, brief
from tqlite.tensors import tagging
from tqlite.transferqueue import field_schemas
from tqlite.transferqueue.batch_meta import BatchMeta
from tqlite.values import tags
from tqlite.values.layouts import joined


def meta_of(
    handle: Handle, partition: str, rows: Rows, fields: Sequence[str], *, ready: Any
) -> BatchMeta:
    count, meta = len(rows.keys), BatchMeta()
    if count:
        meta.global_indexes, meta.partition_ids = rows.ids, [partition] * count
        seen = handle.read(_seen_shapes, partition)
        meta.field_schema = field_schemas.of_table(rows.table(), fields, seen)
        meta.custom_meta = tagging.opened_where_possible(tags.decode(rows.tags), handle.options)
        meta._tags_read = list(rows.tags)
        meta.production_status = np.full(count, ready, np.int8)
    return meta


def _seen_shapes(db: Database, partition: str) -> str:
    found = queries.partition(db, partition)
    return found.shapes if found else "[]"


def all_rows(db: Database, partition: str) -> Rows:
    found = queries.partition(db, partition)
    if found is None or not found.listed:
        raise NotFoundAtRuntimeError(f"partition {brief(partition)} was not found")
    return queries.page(db, found.id, LIVE, limit=-1)


def rows_by_ids(db: Database, partition: str, ids: Sequence[int]) -> Rows:
    found = queries.partition(db, partition)
    return queries.by_ids(db, found.id, ids) if found else Rows()


def existing(db: Database, partition: str, ids: Sequence[int]) -> Rows:
    rows = rows_by_ids(db, partition, ids)
    if len(rows.keys) < len(ids):
        raise stale(partition, sorted(set(ids).difference(rows.ids)))
    return rows


def plan(db: Database, meta: BatchMeta) -> kv.Plan:
    first = meta.partition_ids[0]
    if meta.partition_ids.count(first) == meta.size:
        rows = existing(db, first, meta.global_indexes)
    else:
        samples: list[Any] = [None] * meta.size
        for partition, positions in meta.positions_by_partition().items():
            found = existing(db, partition, [meta.global_indexes[at] for at in positions])
            for at, sample in zip(positions, zip(*found, strict=True), strict=True):
                samples[at] = sample
        rows = Rows(*zip(*samples, strict=True))
    extents = bulk.Extents(rows.layouts, joined(rows.extents))
    return kv.Plan(rows.keys, extents, first, _seen_shapes(db, first))
