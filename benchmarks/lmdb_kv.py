"""`sync=False`, beside a careful hand-written LMDB store that returns the same types.

It makes them by tqlite's own shortcuts, so that only the storage is compared.
"""

import itertools
import json
import pickle
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import NonTensorStack, TensorDict

import tqlite
from tqlite.private import tensordicts

from . import traffic, workloads
from .harness import OURS, Result, installed, scratch


class LmdbStore:
    """One record for each field of a sample, and one for its tag. Rows have rank zero or one."""

    def __init__(self, path: str) -> None:
        import lmdb

        self._db = lmdb.open(
            path, map_size=1 << 36, sync=False, metasync=False, readahead=False, meminit=False
        )
        self._kinds: dict[str, dict[str, tuple[Any, bool] | None]] = {}

    def kv_batch_put(
        self, keys: Sequence[str], partition: str, fields: TensorDict, tags: Any
    ) -> None:
        prefixes, records = [f"{partition}\0{key}\0".encode() for key in keys], []
        kinds = self._kinds.setdefault(partition, {})
        for name, column in fields.items():
            if isinstance(column, NonTensorStack):
                kinds[name], values = None, list(map(pickle.dumps, column.tolist()))
            else:
                flat = (column.values() if column.is_nested else column).numpy().reshape(-1)
                bounds = (
                    column.offsets().tolist()
                    if column.is_nested
                    else range(0, len(flat) + 1, len(flat) // len(keys))
                )
                view = memoryview(flat)
                kinds[name], values = (
                    (flat.dtype, column.dim() > 1),
                    [view[a:b] for a, b in itertools.pairwise(bounds)],
                )
            suffix = name.encode()
            records += zip([prefix + suffix for prefix in prefixes], values, strict=True)
        records += zip(
            prefixes,
            [json.dumps(tag).encode() for tag in tags] if tags else [b"{}"] * len(keys),
            strict=True,
        )
        with self._db.begin(write=True) as transaction:
            transaction.cursor().putmulti(records)

    def kv_batch_get(self, keys: Sequence[str], partition: str) -> TensorDict:
        prefixes, fields = [f"{partition}\0{key}\0".encode() for key in keys], {}
        with self._db.begin(buffers=True) as transaction:
            for name, kind in self._kinds[partition].items():
                suffix = name.encode()
                values = [transaction.get(prefix + suffix) for prefix in prefixes]
                if kind is None:
                    fields[name] = tensordicts.object_stack(map(pickle.loads, values))
                    continue
                fields[name] = torch.from_numpy(np.frombuffer(bytearray().join(values), kind[0]))
                if kind[1]:
                    lengths = np.array(list(map(len, values))) // kind[0].itemsize
                    fields[name] = workloads.as_jagged(fields[name], lengths)
        return tensordicts.batch(fields, len(keys))

    def kv_clear(self, keys: Sequence[str], partition: str) -> None:
        with self._db.begin(write=True) as transaction:
            for key in keys:
                for name in ("", *self._kinds[partition]):
                    transaction.delete(f"{partition}\0{key}\0{name}".encode())


def run() -> Iterator[Result]:
    if not installed("lmdb"):
        return
    with scratch() as folder, tqlite.open(f"{folder}/store", sync=False) as store:
        stores = {OURS: store, "LMDB": LmdbStore(f"{folder}/lmdb")}
        for each in traffic.usual().values():
            yield each.unsynced_put(stores)
            yield from each.gets(stores)
