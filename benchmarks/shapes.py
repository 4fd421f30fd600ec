"""Batches of other shapes, beside TransferQueue."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from tensordict import NonTensorStack, TensorDict

from . import workloads
from .harness import OURS, Contender, Result, against_best, race, scratch
from .peers import both, contenders, unsynced
from .traffic import Batch, Traffic, dense
from .workloads import checksum, new_keys


def _images(count: int, patches: range, width: int) -> Batch:
    """As the inputs of a multimodal model travel."""
    rows = [
        {"pixels": torch.rand(patches[n % len(patches)], width), "grid": torch.tensor([1, n, 2])}
        for n in range(count)
    ]

    def change() -> None:
        for row in rows:
            row["pixels"].copy_(row["pixels"].roll(1))

    return Batch(TensorDict({"images": NonTensorStack(*rows)}, [count]), change=change)


def _numbers() -> Batch:
    return Batch(TensorDict({"n": torch.arange(4096)}, [4096]))


def _five_gigabytes() -> Batch:
    rows = torch.arange(1280 << 20, dtype=torch.int32).reshape(1280, -1)
    return Batch(TensorDict({"x": rows}, [1280]))


def _traffic() -> Iterator[Traffic]:
    small_images = functools.partial(_images, 256, range(8, 16), 256)
    large_images = functools.partial(_images, 32, range(200, 424, 7), 1176)
    yield Traffic("256 x 1 field", dense(256, 1, 128))
    yield Traffic("256 x 64 fields", dense(256, 64, 128), repeat=1)
    yield Traffic("100,000 rows", dense(100000, 2, 16), rounds=3, repeat=1, puts_held=2)
    yield Traffic("4,096 rows of 8 bytes", _numbers)
    yield Traffic("256 dicts of 12 kB", small_images, repeat=2)
    yield Traffic("32 dicts of 1.4 MB", large_images, repeat=1, puts_held=4)


@contextlib.contextmanager
def _put_singly(store: Any) -> Iterator[Contender]:
    samples, keys = [workloads.rollouts(1) for _ in range(256)], new_keys(256)
    for key, sample in zip(keys, samples, strict=True):
        store.kv_batch_put([key], "singly", sample)
    yield Contender(
        lambda: checksum(store.kv_batch_get(keys, "singly")), expected=checksum(samples)
    )


@contextlib.contextmanager
def _in_stages(store: Any) -> Iterator[Contender]:
    columns = [workloads.jagged(torch.randint(16, 512, (256,)), torch.float32) for _ in range(6)]
    stages = [TensorDict({f"stage{n}": each}, [256]) for n, each in enumerate(columns)]

    def put_and_get() -> int:
        keys = new_keys(256)
        for stage in stages:
            store.kv_batch_put(keys, "staged", stage)
        return checksum(store.kv_batch_get(keys, "staged"))

    yield Contender(put_and_get, expected=checksum(stages))


def run() -> Iterator[Result]:
    with scratch() as folder, both(folder) as stores, unsynced(stores, folder) as without_sync:
        for each in _traffic():
            yield from each.synced_puts(stores, folder)
            yield each.unsynced_put(without_sync)
            yield from each.gets(stores)
        with contenders(stores, _put_singly) as gets:
            yield against_best("256 rollouts put singly: get", race(gets, 7, repeat=3), None)
        with contenders(stores, _in_stages) as steps:
            yield against_best("256 rows, six stages of puts and a get", race(steps, 7), None)
        huge = Traffic("5 GB", _five_gigabytes, rounds=3, repeat=1, puts_held=1)
        ours = {OURS: stores[OURS]}  # TransferQueue would need several times this in memory.
        yield from huge.synced_puts(ours, folder, 0.9)
