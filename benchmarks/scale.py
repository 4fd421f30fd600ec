"""Many keys, many partitions and many writers, beside few."""

import itertools
import multiprocessing
import os
import random
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor

import torch

import tqlite

from . import workloads
from .harness import OURS, Result, against_best, race, scratch
from .workloads import checksum, new_keys

FEW = "100,000 keys"


def _filled(path: str, count: int) -> tuple[tqlite.Store, list[str]]:
    """A store, and the prefixes of its keys. Each prefix has 1,000 keys."""
    store, prefixes, values = tqlite.open(path), [], {"x": torch.ones(50000, 4, dtype=torch.int64)}
    for _ in range(count // 50000):
        groups = [new_keys(1000) for _ in range(50)]
        store.kv_batch_put([key for keys in groups for key in keys], "p", values)
        prefixes += [keys[0].removesuffix("0") for keys in groups]
    return store, prefixes


def _keys(folder: str) -> Iterator[Result]:
    stores = {OURS: _filled(f"{folder}/many", 10_000_000), FEW: _filled(f"{folder}/few", 100_000)}
    os.sync()
    rng, asked = random.Random(0), []

    def choose(contender: str, rows: int, scattered: bool) -> None:
        prefixes, prefix = stores[contender][1], rng.choice(stores[contender][1])
        asked[:] = [
            f"{rng.choice(prefixes)}{rng.randrange(1000)}" if scattered else f"{prefix}{n}"
            for n in range(rows)
        ]

    for name, rows, scattered in (
        ("get 1", 1, True),
        ("get 256", 256, False),
        ("gather 256", 256, True),
    ):
        calls = {
            contender: lambda s=store: checksum(s.kv_batch_get(asked, "p"))
            for contender, (store, _) in stores.items()
        }
        times = race(
            calls,
            9,
            repeat=100,
            before=lambda contender, r=rows, s=scattered: choose(contender, r, s),
            expected=4 * rows,
        )
        yield against_best(f"10 million keys: {name}", times, 0.5)
    for rows in (1, 256):
        data = workloads.dense(rows, 1, 4)
        calls = {
            contender: lambda s=store, d=data: s.kv_batch_put(new_keys(len(d)), "p", d)
            for contender, (store, _) in stores.items()
        }
        yield against_best(f"10 million keys: put {rows}", race(calls, 9, repeat=20), 0.5)
    for store, _ in stores.values():
        store.close()


def _partitions(folder: str) -> Iterator[Result]:
    data, turn = workloads.dense(16, 4, 128), itertools.count()
    with tqlite.open(f"{folder}/wide") as wide, tqlite.open(f"{folder}/narrow") as narrow:

        def round_trip(store: tqlite.Store, partitions: int) -> int:
            return checksum(
                store.kv_batch_get_by_meta(
                    store.kv_batch_put(new_keys(16), str(next(turn) % partitions), data)
                )
            )

        calls = {OURS: lambda: round_trip(wide, 1000), "1 partition": lambda: round_trip(narrow, 1)}
        yield against_best(
            "1,000 partitions: put and get 16",
            race(calls, 3, repeat=1000, expected=checksum(data)),
            0.5,
        )


def _write(store: tqlite.Store, count: int) -> int:
    data = workloads.dense(16, 4, 128)
    return sum(store.kv_batch_put(new_keys(16), "p", data).size for _ in range(count))


def _writers(folder: str) -> Iterator[Result]:
    with (
        tqlite.open(f"{folder}/shared") as store,
        ProcessPoolExecutor(8, multiprocessing.get_context("spawn")) as pool,
    ):
        calls = {
            OURS: lambda: sum(pool.map(_write, [store] * 8, [250] * 8)),
            "1 writer": lambda: pool.submit(_write, store, 2000).result(),
        }
        yield against_best("8 writers: 2,000 puts of 16", race(calls, 3, expected=32000), None)


def run() -> Iterator[Result]:
    with scratch() as folder:
        for part in (_keys, _partitions, _writers):
            yield from part(folder)
