"""Batches of shapes that nothing was tuned for, beside TransferQueue."""

from collections.abc import Iterator

import torch
from tensordict import NonTensorStack, TensorDict

from . import workloads
from .harness import OURS, Result, against_best, race, scratch
from .kv import put_and_get
from .peers import both
from .workloads import checksum, dense, new_keys


def run() -> Iterator[Result]:
    images = (
        {"pixels": torch.rand(8 + n % 8, 256), "grid": torch.tensor([1, n, 2])} for n in range(256)
    )
    few = {"rounds": 3, "repeat": 1, "gather_from": 2}
    with scratch() as folder, both(folder) as modules:
        yield from put_and_get(modules, folder, "256 x 1 field", dense(256, 1, 128))
        yield from put_and_get(modules, folder, "256 x 64 fields", dense(256, 64, 128), repeat=1)
        yield from put_and_get(modules, folder, "100,000 rows", dense(100000, 2, 16), **few)
        yield from put_and_get(
            modules, folder, "4,096 rows of 8 bytes", TensorDict({"n": torch.arange(4096)}, [4096])
        )
        yield from put_and_get(
            modules,
            folder,
            "256 dicts of tensors",
            TensorDict({"images": NonTensorStack(*images)}, [256]),
            repeat=2,
        )

        samples, keys = [workloads.rollouts(1) for _ in range(256)], new_keys(256)
        for module in modules.values():
            for key, sample in zip(keys, samples, strict=True):
                module.kv_batch_put([key], "singly", sample)
        getters = {
            own: lambda m=module: checksum(m.kv_batch_get(keys, "singly"))
            for own, module in modules.items()
        }
        expected = sum(map(checksum, samples)) % (1 << 32)
        yield against_best(
            "256 rollouts put singly: get", race(getters, 7, repeat=3, expected=expected), None
        )

        stages = [
            TensorDict(
                {f"stage{n}": workloads.jagged(torch.randint(16, 512, (256,)), torch.float32)},
                [256],
            )
            for n in range(6)
        ]

        def staged(module: object) -> int:
            own = new_keys(256)
            for stage in stages:
                module.kv_batch_put(own, "staged", stage)
            return checksum(module.kv_batch_get(own, "staged"))

        times = race(
            {own: lambda m=module: staged(m) for own, module in modules.items()},
            7,
            expected=sum(map(checksum, stages)) % (1 << 32),
        )
        yield against_best("256 rows, six stages of puts and a get", times, None)

        huge = TensorDict(
            {"x": torch.arange(1280 << 20, dtype=torch.int32).reshape(1280, -1)}, [1280]
        )
        ours = {OURS: modules[OURS]}  # TransferQueue would need several times this in memory.
        yield from put_and_get(
            ours, folder, "5 GB", huge, (None, None), rounds=1, repeat=1, gather_from=1
        )
