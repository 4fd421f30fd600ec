"""What a partition's producers have put, and what its tasks have consumed. These are reads."""

import os

import numpy as np
import torch

from tqlite.catalog import reads, shapes, tasks
from tqlite.catalog.connection import Database
from tqlite.queues.status import offered_again
from tqlite.values.batch import Batch, Partition
from tqlite.values.extents import Ints

Status = tuple[torch.Tensor | None, torch.Tensor | None]


def production(db: Database, name: str, fields: list[str]) -> Status:
    partition = reads.partition(db, name)
    if not _knows(db, partition, fields):
        return None, None
    pages = _pages(db, partition, extents=True)
    schemas = [schema for page in pages for schema in page.schemas]
    has = {schema: [field in schema.names for field in fields] for schema in set(schemas)}
    produced = np.array([has[schema] for schema in schemas], np.int8).reshape(-1, len(fields))
    return torch.from_numpy(_ids(pages)), torch.from_numpy(produced)


def _pages(db: Database, partition: Partition, *, extents: bool) -> list[Batch]:
    parts = reads.Parts(keys=False, tags=False, extents=extents)
    return list(reads.pages(reads.within(db), partition, parts=parts))


def _ids(pages: list[Batch]) -> Ints:
    return np.array([id for page in pages for id in page.ids], np.int64)


def all_produced(db: Database, name: str, fields: list[str]) -> bool:
    """As in TransferQueue, this holds once every sample that had the fields is cleared."""
    partition = reads.partition(db, name)
    if not _knows(db, partition, fields) or not _has_had_all_promised(db, partition):
        return False
    return all(used.schema.names.issuperset(fields) for used in reads.live_usage(db, partition))


def _knows(db: Database, partition: Partition, fields: list[str]) -> bool:
    """Whether each of the fields was ever put into it."""
    known = {path[0] for path in shapes.all_seen(db, partition)}
    for used in reads.live_usage(db, partition):  # Format 1 saw no vectors or objects.
        known |= used.schema.names
    return bool(partition.listed and fields) and known.issuperset(fields)


def consumption(db: Database, directory: str, name: str, task: str) -> Status:
    partition = reads.partition(db, name)
    if not partition.listed:
        return None, None
    ids = _ids(_pages(db, partition, extents=False))
    waiting = _waiting(db, directory, tasks.find(db, partition, task), -1)
    consumed = np.isin(ids, waiting, invert=True).astype(np.int8)
    return torch.from_numpy(ids), torch.from_numpy(consumed)


def all_consumed(db: Database, directory: str, name: str, task: str) -> bool:
    partition = reads.partition(db, name)
    if not _count(db, partition) or not _has_had_all_promised(db, partition):
        return False
    return not _waiting(db, directory, tasks.find(db, partition, task), 1)


def _waiting(db: Database, directory: str, task: tasks.Task, limit: int) -> list[int]:
    return [*tasks.unconsumed(db, task, None, limit), *offered_again(db, directory, task)]


def _count(db: Database, partition: Partition) -> int:
    return sum(used.samples for used in reads.live_usage(db, partition))


def _has_had_all_promised(db: Database, partition: Partition) -> bool:
    promised = int(os.environ.get("TQ_PRE_ALLOC_SAMPLE_NUM", "1"))
    return _count(db, partition) + partition.removed >= promised
