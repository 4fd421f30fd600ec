"""What a partition's producers have put, and what its tasks have consumed. These are queries."""

import os

import numpy as np
import torch

from tqlite import kv
from tqlite.catalog import queries, tasks
from tqlite.catalog.connection import Database

Status = tuple[torch.Tensor | None, torch.Tensor | None]


def production(db: Database, partition: str, fields: list[str]) -> Status:
    found = queries.partition(db, partition)
    layouts = [used.layout for used in kv.layouts_with(db, found.id, [])] if found else []
    has = {layout.id: [name in layout.names for name in fields] for layout in layouts}
    if not found or not fields or not has or not np.any(list(has.values()), 0).all():
        return None, None
    ids, own = zip(*tasks.ids_and_layouts(db, found.id), strict=True)
    return torch.tensor(ids), torch.from_numpy(np.array([has[id] for id in own], np.int8))


def all_produced(db: Database, partition: str, fields: list[str]) -> bool:
    found = _filled(db, partition)
    if found is None or not fields:
        return False
    return all(used.layout.names.issuperset(fields) for used in kv.layouts_with(db, found.id, []))


def consumption(db: Database, partition: str, task: str) -> Status:
    found = queries.partition(db, partition)
    if found is None or not found.listed:
        return None, None
    ids = np.array([id for id, _ in tasks.ids_and_layouts(db, found.id)], np.int64)
    waiting = tasks.unconsumed(db, tasks.find(db, found.id, task), None, -1)
    consumed = np.isin(ids, waiting, invert=True).astype(np.int8)
    return torch.from_numpy(ids), torch.from_numpy(consumed)


def all_consumed(db: Database, partition: str, task: str) -> bool:
    found = _filled(db, partition)
    return found is not None and not tasks.unconsumed(db, tasks.find(db, found.id, task), None, 1)


def _filled(db: Database, partition: str) -> queries.Partition | None:
    """The partition, if it has samples, and has had as many as producers promised."""
    found = queries.partition(db, partition)
    count = sum(used.samples for used in kv.layouts_with(db, found.id, [])) if found else 0
    promised = int(os.environ.get("TQ_PRE_ALLOC_SAMPLE_NUM", "1"))
    return found if found and count and count + found.removed >= promised else None
