"""Preallocated buffers, beside a memory-mapped TensorDict."""

import os
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from tensordict import TensorDict

import tqlite

from .harness import DISK, OURS, PlainWriter, Result, against_best, race, scratch
from .workloads import checksum

PEER = "TensorDict memmap"
ROWS = 100_000
SCHEMA = {
    "pos": ([3], torch.float32),
    "vel": ([3], torch.float32),
    "obs": ([64], torch.float32),
    "reward": ([], torch.float32),
    "step": ([], torch.int64),
}


def _resident() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def run() -> Iterator[Result]:
    with scratch() as folder, tqlite.open(f"{folder}/store") as store:
        both = {
            OURS: store.from_schema("sim", SCHEMA, batch_size=[ROWS]),
            PEER: TensorDict.from_schema(
                SCHEMA, batch_size=[ROWS], storage="memmap", prefix=f"{folder}/peer"
            ),
        }
        data = TensorDict(
            {
                name: (torch.rand(ROWS, *shape) * 99).to(dtype)
                for name, (shape, dtype) in SCHEMA.items()
            },
            [ROWS],
        )
        for buffer in both.values():
            buffer[:] = data
        for name, index, target in (("a row", 7, 3), ("1,024 rows", slice(5000, 6024), 1)):
            rows = data[index].clone()
            calls = {
                contender: lambda b=buffer, i=index, r=rows: b.__setitem__(i, r)
                for contender, buffer in both.items()
            }
            yield against_best(f"assign {name}", race(calls, 9, repeat=200), target)
        reads = {
            "a slice of 1,024 rows": slice(5000, 6024),
            "256 shuffled rows": torch.randperm(ROWS)[:256],
            "16,384 shuffled rows": torch.randperm(ROWS)[:16384],
        }
        for name, index in reads.items():
            calls = {
                contender: lambda b=buffer, i=index: checksum(b[i])
                for contender, buffer in both.items()
            }
            yield against_best(
                f"read {name}", race(calls, 9, repeat=50, expected=checksum(data[index])), 1
            )

        large = store.from_schema("large", {"x": ([16384], torch.float32)}, batch_size=[16384])
        large["x"].normal_()
        large.flush()
        plain = PlainWriter(folder, 1 << 30)
        calls = {OURS: lambda: large.commit(slice(None)), DISK: plain}
        yield against_best(
            "commit 1 GB",
            race(calls, 3, before=lambda _: (store.clear_partition("large"), plain.rewind())),
            0.8,
        )
        before, started = _resident(), time.perf_counter()
        huge = store.from_schema("huge", {"x": ([1 << 18], torch.float32)}, batch_size=[20 << 10])
        yield Result(
            "allocate 20 GB",
            time.perf_counter() - started,
            note=f"resident memory grew by {_resident() - before:.1f} MB",
        )
        huge.delete()
