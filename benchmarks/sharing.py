"""Rollouts that share their prompt's pixels, and what looking for those costs other puts."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from tensordict import NonTensorStack

import tqlite
from tqlite.engine import staging

from .harness import DISK, OURS, Contender, PlainWriter, Result, against_best, race, scratch
from .peers import both, contenders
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


@contextlib.contextmanager
def _putting_a_group(store: Any, name: str) -> Iterator[Contender]:
    batch, keys = rollouts(GROUP), new_keys(GROUP)

    def with_new_pixels() -> None:
        if keys[0] in store.kv_list().get("p", {}):
            store.kv_clear(keys, "p")
        batch["image"] = COLUMNS[name](torch.rand(PIXELS))

    yield Contender(functools.partial(store.kv_batch_put, keys, "p", batch), with_new_pixels)
    store.kv_clear(keys, "p")


def _group(stores: dict[str, Any], folder: str, name: str) -> Result:
    with contenders(stores, _putting_a_group, name) as puts:
        times = race(puts | {DISK: PlainWriter(folder, 4 * PIXELS[0] * PIXELS[1])}, 9)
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
        with both(folder) as stores:
            for name in COLUMNS:
                yield _group(stores, folder, name)
        for name, make in {
            "64 images of 150 kB": lambda: torch.randint(256, (64, 150_528), dtype=torch.uint8),
            "64 rows of 128 kB, nearly all zeros": _sparse,
            "4 dicts of 2 MB": lambda: [{"pixels": torch.rand(1 << 19)} for _ in range(4)],
        }.items():
            yield _nothing_to_share(folder, name, make)
