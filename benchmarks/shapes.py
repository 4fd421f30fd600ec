"""Batches of other shapes, beside TransferQueue."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from tensordict import NonTensorStack, TensorDict

from . import workloads
from .harness import OURS, Result, against_best, race, scratch
from .peers import both, unsynced
from .traffic import Traffic
from .workloads import checksum, dense, new_keys


def _images(name: str, count: int, patches: range, width: int, **options: Any) -> Traffic:
    """As the inputs of a multimodal model travel."""
    rows = [
        {"pixels": torch.rand(patches[n % len(patches)], width), "grid": torch.tensor([1, n, 2])}
        for n in range(count)
    ]

    def change() -> None:
        for row in rows:
            row["pixels"].copy_(row["pixels"].roll(1))

    data = TensorDict({"images": NonTensorStack(*rows)}, [count])
    return Traffic(name, data, change=change, **options)


def _traffic() -> Iterator[Traffic]:
    yield Traffic("256 x 1 field", dense(256, 1, 128))
    yield Traffic("256 x 64 fields", dense(256, 64, 128), repeat=1)
    yield Traffic("100,000 rows", dense(100000, 2, 16), rounds=3, repeat=1, puts_held=2)
    yield Traffic("4,096 rows of 8 bytes", TensorDict({"n": torch.arange(4096)}, [4096]))
    yield _images("256 dicts of 12 kB", 256, range(8, 16), 256, repeat=2)
    yield _images("32 dicts of 1.4 MB", 32, range(200, 424, 7), 1176, repeat=1, puts_held=4)


def _put_singly(modules: Mapping[str, Any]) -> Result:
    samples, keys = [workloads.rollouts(1) for _ in range(256)], new_keys(256)
    for module in modules.values():
        for key, sample in zip(keys, samples, strict=True):
            module.kv_batch_put([key], "singly", sample)

    def get(module: Any) -> int:
        return checksum(module.kv_batch_get(keys, "singly"))

    calls = {name: functools.partial(get, module) for name, module in modules.items()}
    times = race(calls, 7, repeat=3, expected=checksum(samples))
    return against_best("256 rollouts put singly: get", times, None)


def _in_stages(modules: Mapping[str, Any]) -> Result:
    columns = [workloads.jagged(torch.randint(16, 512, (256,)), torch.float32) for _ in range(6)]
    stages = [TensorDict({f"stage{n}": each}, [256]) for n, each in enumerate(columns)]

    def put_and_get(module: Any) -> int:
        keys = new_keys(256)
        for stage in stages:
            module.kv_batch_put(keys, "staged", stage)
        return checksum(module.kv_batch_get(keys, "staged"))

    calls = {name: functools.partial(put_and_get, module) for name, module in modules.items()}
    times = race(calls, 7, expected=checksum(stages))
    return against_best("256 rows, six stages of puts and a get", times, None)


def run() -> Iterator[Result]:
    with scratch() as folder, both(folder) as modules, unsynced(modules, folder) as without_sync:
        for each in _traffic():
            yield from each.synced_puts(modules, folder)
            yield each.unsynced_put(without_sync)
            yield from each.gets(modules)
        yield _put_singly(modules)
        yield _in_stages(modules)
        rows = torch.arange(1280 << 20, dtype=torch.int32).reshape(1280, -1)
        huge = Traffic("5 GB", TensorDict({"x": rows}, [1280]), rounds=3, repeat=1, puts_held=1)
        ours = {OURS: modules[OURS]}  # TransferQueue would need several times this in memory.
        yield from huge.synced_puts(ours, folder, 0.9)
        huge.clear()
