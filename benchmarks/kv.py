"""The KV API beside TransferQueue, with every put synced."""

import asyncio
import contextlib
import os
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from . import workloads
from .harness import PlainWriter, Result, against_best, race, scratch
from .peers import both
from .workloads import checksum, new_keys

DISK, COPY = "plain synced write", "copy in memory"


def put_and_get(
    modules: Mapping[str, Any],
    folder: str,
    name: str,
    data: Any,
    targets: Sequence[float | None] = (None, None, None),
    *,
    tags: Any = None,
    rounds: int = 7,
    repeat: int = 5,
    gather_from: int = 16,
    disk: bool = True,
    call: Callable[..., Any] = lambda module, function, *args: getattr(module, function)(*args),
) -> Iterator[Result]:
    """Time a put of new keys, a get of one put's keys, and a get of random keys from many puts."""
    rows, size, expected = data.batch_size[0], workloads.size_of(data), checksum(data)
    plain, puts = PlainWriter(folder, size), {own: [] for own in modules}

    def prepare(own: str) -> None:
        if own == DISK:
            plain.rewind()
            return
        if len(puts[own]) >= gather_from:
            modules[own].kv_clear(puts[own].pop(0), name)
            if disk and size > 1 << 26:
                os.sync()  # As the plain writer does, pay for the deletion before the timing.
        puts[own].append(new_keys(rows))

    def putter(own: str) -> Callable[[], Any]:
        return lambda: call(modules[own], "kv_batch_put", puts[own][-1], name, data, tags)

    for own in modules:  # From here each put replaces an old one, in memory that has been touched.
        for _ in range(gather_from):
            prepare(own)
            putter(own)()
    times = race(
        {own: putter(own) for own in modules} | ({DISK: plain} if disk else {}),
        rounds,
        repeat=repeat,
        before=prepare,
    )
    yield against_best(f"{name}: put", times, targets[0], (DISK,))
    source, asked, rng = torch.ones(size, dtype=torch.uint8).numpy(), {}, random.Random(0)

    def getter(own: str) -> Callable[[], int]:
        return lambda: checksum(call(modules[own], "kv_batch_get", asked[own], name))

    def choose(own: str, scattered: bool) -> None:
        if own != COPY:
            each = (
                [rng.choice(puts[own])[row] for row in rng.sample(range(rows), rows)]
                if scattered
                else None
            )
            asked[own] = each or rng.choice(puts[own])

    contenders = {own: getter(own) for own in modules} | {
        COPY: lambda: (source.copy(), expected)[1]
    }
    for work, scattered, target in zip(("get", "gather"), (False, True), targets[1:], strict=False):
        times = race(
            contenders,
            rounds,
            repeat=repeat,
            before=lambda own, s=scattered: choose(own, s),
            expected=expected,
        )
        yield against_best(f"{name}: {work}", times, target, (COPY,))
    for own, module in modules.items():
        module.kv_clear([key for keys in puts[own] for key in keys], name)


def run() -> Iterator[Result]:
    def awaited(module: Any, function: str, *args: Any) -> Any:
        return loop.run_until_complete(getattr(module, f"async_{function}")(*args))

    with (
        scratch() as folder,
        both(folder) as modules,
        contextlib.closing(asyncio.new_event_loop()) as loop,
    ):
        one, small, rollouts = (
            workloads.dense(1, 4, 128),
            workloads.dense(256, 4, 128),
            workloads.rollouts(256),
        )
        yield from put_and_get(modules, folder, "1 sample", one, (8, 20), repeat=40)
        yield from put_and_get(modules, folder, "256 samples", small, (8, 20, 15), repeat=10)
        yield from put_and_get(
            modules,
            folder,
            "256 rollouts",
            rollouts,
            (10, 10, 10),
            tags=workloads.tags(256),
            repeat=3,
        )
        large = workloads.dense(1024, 9, 8192, torch.float32)
        yield from put_and_get(
            modules, folder, "302 MB", large, (2, 8, 5), rounds=5, repeat=1, gather_from=3
        )
        del large
        yield from put_and_get(
            modules, folder, "async, 1 sample", one, (None, None), repeat=40, call=awaited
        )
        yield from put_and_get(
            modules, folder, "async, 256 rollouts", rollouts, (None, None), repeat=3, call=awaited
        )
        for _ in range(10):
            keys, tags = new_keys(5000), workloads.tags(5000)
            for module in modules.values():
                module.kv_batch_put(keys, "listed", tags=tags)
        listers = {
            own: lambda m=module: len(m.kv_list("listed")["listed"])
            for own, module in modules.items()
        }
        yield against_best("kv_list, 50,000 keys", race(listers, 9, expected=50000), 2)
