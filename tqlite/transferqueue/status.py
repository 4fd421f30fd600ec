"""What a partition's producers have put, and what its tasks have consumed. These are queries."""

import os

import numpy as np
import torch

from tqlite import kv
from tqlite.catalog import queries, tasks
from tqlite.catalog.connection import Database
from tqlite.values import shapes

Status = tuple[torch.Tensor | None, torch.Tensor | None]


def production(db: Database, partition: str, fields: list[str]) -> Status:
    found = _knowing(db, partition, fields)
    if found is None:
        return None, None
    layouts = [used.layout for used in kv.layouts_with(db, found.id, [])]
    has = {layout.id: [name in layout.names for name in fields] for layout in layouts}
    samples = tasks.ids_and_layouts(db, found.id)
    ids = np.array([id for id, _ in samples], np.int64)
    produced = np.array([has[layout] for _, layout in samples], np.int8).reshape(-1, len(fields))
    return torch.from_numpy(ids), torch.from_numpy(produced)


def all_produced(db: Database, partition: str, fields: list[str]) -> bool:
    """As in TransferQueue, this holds once every sample that had the fields is cleared."""
    found = _knowing(db, partition, fields)
    if found is None or not _has_had_all_promised(db, found):
        return False
    return all(used.layout.names.issuperset(fields) for used in kv.layouts_with(db, found.id, []))


def _knowing(db: Database, partition: str, fields: list[str]) -> queries.Partition | None:
    """The partition, if each of the fields was ever put into it."""
    found = queries.partition(db, partition)
    if found is None or not found.listed or not fields:
        return None
    known = shapes.field_names(found.shapes)
    for used in kv.layouts_with(db, found.id, []):  # Format 1 saw only fields of rank two or more.
        known |= used.layout.names
    return found if known.issuperset(fields) else None


def consumption(db: Database, partition: str, task: str) -> Status:
    found = queries.partition(db, partition)
    if found is None or not found.listed:
        return None, None
    ids = np.array([id for id, _ in tasks.ids_and_layouts(db, found.id)], np.int64)
    waiting = tasks.unconsumed(db, tasks.find(db, found.id, task), None, -1)
    consumed = np.isin(ids, waiting, invert=True).astype(np.int8)
    return torch.from_numpy(ids), torch.from_numpy(consumed)


def all_consumed(db: Database, partition: str, task: str) -> bool:
    found = queries.partition(db, partition)
    if found is None or not _count(db, found) or not _has_had_all_promised(db, found):
        return False
    return not tasks.unconsumed(db, tasks.find(db, found.id, task), None, 1)


def _count(db: Database, partition: queries.Partition) -> int:
    return sum(used.samples for used in kv.layouts_with(db, partition.id, []))


def _has_had_all_promised(db: Database, partition: queries.Partition) -> bool:
    promised = int(os.environ.get("TQ_PRE_ALLOC_SAMPLE_NUM", "1"))
    return _count(db, partition) + partition.removed >= promised
