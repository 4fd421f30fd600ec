"""Rollouts that share their prompt's pixels, and what looking for those costs other puts."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from tensordict import NonTensorStack

import tqlite
from tqlite.engine import staging

from .harness import DISK, OURS, PlainWriter, Result, against_best, race, scratch
from .peers import both
from .workloads import new_keys, rollouts

GROUP, PIXELS = 16, (2048, 1280)  # 10 MB of float32.
BLIND = "without looking"

Column = Callable[[torch.Tensor], Any]


def _in_dicts(rows: list[torch.Tensor]) -> NonTensorStack:
    return NonTensorStack(
        *({"pixel_values": row, "grid": torch.tensor([1, 32, 64])} for row in rows)
    )


COLUMNS: dict[str, Column] = {
    "one tensor, in dicts": lambda pixels: _in_dicts([pixels] * GROUP),
    "copies, in dicts": lambda pixels: _in_dicts([pixels.clone() for _ in range(GROUP)]),
    "copies, stacked": lambda pixels: pixels.repeat(GROUP, 1, 1),
}


def _group(modules: dict[str, Any], folder: str, name: str, column: Column) -> Result:
    batch, keys = rollouts(GROUP), new_keys(GROUP)
    plain = PlainWriter(folder, 4 * PIXELS[0] * PIXELS[1])

    def with_new_pixels(contender: str) -> None:
        if contender != DISK:
            if keys[0] in modules[contender].kv_list().get("p", {}):
                modules[contender].kv_clear(keys, "p")
            batch["image"] = column(torch.rand(PIXELS))

    calls = {
        contender: functools.partial(tq.kv_batch_put, keys, "p", batch)
        for contender, tq in modules.items()
    }
    times = race(calls | {DISK: plain}, 9, before=with_new_pixels)
    return against_best(f"16 rollouts that share 10 MB: {name}", times, 4, (DISK,))


def _nothing_to_share(folder: str, name: str, make: Callable[[], Any]) -> Result:
    """Without syncs, which would hide the cost."""
    made: list[Any] = []
    looking = staging._Writer._without_repeats

    def prepare(contender: str) -> None:
        made[:] = new_keys(len(column := make())), {"x": column}
        staging._Writer._without_repeats = looking if contender == OURS else _without_looking

    def put() -> None:
        store.kv_batch_put(made[0], "p", made[1])

    with tqlite.open(f"{folder}/{name}", sync=False) as store:
        times = race({BLIND: put, OURS: put}, 101, before=prepare)
    return against_best(f"nothing to share: {name}", times, 0.97)


def _without_looking(_: Any, block: Any) -> Any:
    return staging._Waiting(block, {0: staging.Value("p", "")}, {})


def _sparse() -> torch.Tensor:
    return torch.zeros(64, 32768).scatter(1, torch.randint(32768, (64, 1)), torch.rand(64, 1))


def run() -> Iterator[Result]:
    with scratch() as folder:
        with both(folder) as modules:
            for name, column in COLUMNS.items():
                yield _group(modules, folder, name, column)
        for name, make in {
            "64 images of 150 kB": lambda: torch.randint(256, (64, 150_528), dtype=torch.uint8),
            "64 rows of 128 kB, nearly all zeros": _sparse,
            "4 dicts of 2 MB": lambda: [{"pixels": torch.rand(1 << 19)} for _ in range(4)],
        }.items():
            yield _nothing_to_share(folder, name, make)
