"""Finding samples by the indexes of a `BatchMeta`, and making one from rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tqlite import kv, tagging
from tqlite.catalog import bulk, queries
from tqlite.catalog.changes import stale
from tqlite.catalog.connection import Database
from tqlite.catalog.queries import Rows
from tqlite.catalog.schema import LIVE
from tqlite.engine.handle import Handle
from tqlite.queues import schemas
from tqlite.queues.batch_meta import BatchMeta
from tqlite.values import tags
from tqlite.values.layouts import joined


def meta_of(
    handle: Handle, partition: str, rows: Rows, fields: Sequence[str], *, ready: Any
) -> BatchMeta:
    count, meta = len(rows.keys), BatchMeta()
    if count:
        meta.global_indexes, meta.partition_ids = rows.ids, [partition] * count
        meta.field_schema = schemas.of_table(rows.table(), fields)
        meta.custom_meta = tagging.opened_where_possible(tags.decode(rows.tags), handle.options)
        meta.production_status = np.full(count, ready, np.int8)
    return meta


def all_rows(db: Database, partition: str) -> Rows:
    found = queries.partition(db, partition)
    return queries.page(db, found.id, LIVE, limit=-1) if found else Rows()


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
    described = queries.partition(db, first)
    extents = bulk.Extents(rows.layouts, joined(rows.extents))
    return kv.Plan(rows.keys, extents, first, described.shapes if described else "[]")
