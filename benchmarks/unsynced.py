"""`sync=False`, beside a careful hand-written LMDB store that returns the same types."""

import itertools
import json
import pickle
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import NonTensorStack, TensorDict

import tqlite

from . import workloads
from .harness import OURS, Result, installed, scratch
from .kv import put_and_get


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
                    fields[name] = NonTensorStack(*map(pickle.loads, values))
                    continue
                fields[name] = torch.from_numpy(np.frombuffer(bytearray().join(values), kind[0]))
                if kind[1]:
                    lengths = np.array([0, *map(len, values)]) // kind[0].itemsize
                    extremes = {
                        "min_seqlen": int(lengths[1:].min()),
                        "max_seqlen": int(lengths.max()),
                    }
                    fields[name] = torch.nested.nested_tensor_from_jagged(
                        fields[name], torch.from_numpy(lengths.cumsum()), **extremes
                    )
        return TensorDict(fields, [len(keys)])

    def kv_clear(self, keys: Sequence[str], partition: str) -> None:
        with self._db.begin(write=True) as transaction:
            for key in keys:
                for name in ("", *self._kinds[partition]):
                    transaction.delete(f"{partition}\0{key}\0{name}".encode())


def run() -> Iterator[Result]:
    with scratch() as folder, tqlite.open(f"{folder}/store", sync=False) as store:
        modules = {OURS: store} | (
            {"LMDB": LmdbStore(f"{folder}/lmdb")} if installed("lmdb") else {}
        )
        batches = {
            "256 samples": (workloads.dense(256, 4, 128), None, 10),
            "256 rollouts": (workloads.rollouts(256), workloads.tags(256), 4),
            "302 MB": (workloads.dense(1024, 9, 8192, torch.float32), None, 1),
        }
        for name, (data, tags, repeat) in batches.items():
            options = {
                "tags": tags,
                "repeat": repeat,
                "gather_from": 3 if repeat == 1 else 16,
                "rounds": 5,
                "disk": False,
            }
            yield from put_and_get(modules, folder, f"unsynced, {name}", data, (1, 2, 2), **options)
