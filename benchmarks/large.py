"""Datasets of millions of samples, and of more bytes than the page cache can hold.

It needs Linux, and for the second part, the right to make a memory cgroup.
"""

import contextlib
import functools
import itertools
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import tqlite

from .harness import OURS, Result, against_best, drop_caches, in_processes, race, scratch
from .loader_peers import BATCH
from .loading import consume, corpus_of, read_in_order, stored, with_rate

ROWS, ROW_BYTES, CLASSES = 500_000, 2056, 1000
MEMORY_LIMIT = 400 << 20


def _figure(file: str, name: str) -> int:
    lines = Path("/proc/self", file).read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{name}:"))


def _dataset(path: str, **options: Any) -> Any:
    with tqlite.open(path, readonly=True) as store:
        return store.dataset("p", batch_size=BATCH, **options)


def _held_by_a_rank(path: str) -> tuple[float, float]:
    """Megabytes after an epoch, and the seconds that the dataset took to make."""
    before, started = _figure("status", "RssAnon"), time.perf_counter()
    dataset = _dataset(path, shuffle=True, rank=0, world_size=64)
    seconds = time.perf_counter() - started
    consume(dataset)
    return (_figure("status", "RssAnon") - before) / 1000, seconds


def _many_samples() -> Iterator[Result]:
    with scratch() as folder, stored(corpus_of(1_000_000, 8), f"{folder}/store", 50000) as store:
        make = functools.partial(store.dataset, "p", batch_size=BATCH, shuffle=True)
        times = race({OURS: make, "kv_list": store.kv_list}, 3)
        yield against_best("a dataset of a million samples is ready", times, 0.8)
    for millions in (3, 10):
        with scratch() as folder:
            path, count = f"{folder}/store", millions * 1_000_000
            stored(corpus_of(count, 16), path, 50000).close()
            with multiprocessing.get_context("spawn").Pool(1) as pool:  # It has no freed memory.
                held, seconds = pool.apply(_held_by_a_rank, (path,))
            work, note = f"memory of rank 0 of 64, {millions} million", f"ready in {seconds:.1f} s"
            yield Result(work, held, "allowed", 79 * millions, 1, note, "MB")


@contextlib.contextmanager
def _small_container() -> Iterator[Path | None]:
    """The file by which a process joins it."""
    entries = [line.split(":") for line in Path("/proc/self/cgroup").read_text().splitlines()]
    groups = {controller: path for _, controller, path in entries}
    controller, limit = ("memory", "limit_in_bytes") if "memory" in groups else ("", "max")
    group = Path(f"/sys/fs/cgroup/{controller}{groups[controller]}", f"tqlite-{os.getpid()}")
    try:
        try:
            group.mkdir()
            (group / f"memory.{limit}").write_text(str(MEMORY_LIMIT))
        except OSError as error:
            print(f"skipping data larger than memory: {error}")
            yield None
        else:
            yield group / "cgroup.procs"
    finally:
        with contextlib.suppress(FileNotFoundError):
            group.rmdir()


def _bytes_read_for_each(path: str, batches: int | None, **options: Any) -> float:
    dataset = _dataset(path, **options)
    before = _figure("io", "read_bytes")
    rows = sum(len(batch["label"]) for batch in itertools.islice(dataset, batches))
    return (_figure("io", "read_bytes") - before) / (rows * ROW_BYTES)


def _epoch(path: str, **options: Any) -> float:
    """Its seconds, once the dataset is made."""
    dataset = _dataset(path, **options)
    started = time.perf_counter()
    consume(dataset)
    return time.perf_counter() - started


def _larger_than_memory(path: str, container: Path) -> Iterator[Result]:
    def cold(work: Callable[..., float], *args: Any, **options: Any) -> float:
        def inside() -> float:
            container.write_text(str(os.getpid()))
            return work(path, *args, **options)

        drop_caches(path)
        return in_processes(inside)[0]

    one_of_eight = {"rank": 1, "world_size": 8}
    for how, allowed, batches, options in (
        ("shuffle=True", 4, None, {"shuffle": True}),
        ("shuffle=True, the first tenth", 4, ROWS // BATCH // 10, {"shuffle": True}),
        ("shuffle=True, one rank of eight", 4, None, {"shuffle": True, **one_of_eight}),
        ("blocks, one rank of eight", 1.3, None, {"shuffle": "blocks", **one_of_eight}),
    ):
        read = cold(_bytes_read_for_each, batches, **options)
        yield Result(f"bytes read for each one, {how}", read, "allowed", allowed, 1, unit="B")
    turns = [(cold(_epoch, shuffle="blocks"), cold(read_in_order)) for _ in range(5)]
    blocks, plain = np.median(turns, 0).tolist()
    for how, seconds, target in (
        ("by blocks", blocks, 1),
        ("fully shuffled", cold(_epoch, shuffle=True), None),
    ):
        work = f"an epoch larger than memory, {how}"
        yield with_rate(Result(work, seconds, "reading the files in order", plain, target), ROWS)


def _mixing(path: str) -> Iterator[Result]:
    """The store is sorted by label."""

    def repeats(shuffle: bool | str) -> float:
        batches = _dataset(path, shuffle=shuffle, tail="drop")
        return float(np.mean([100 - 100 * len(b["label"].unique()) / BATCH for b in batches]))

    work, note = (
        "rows that repeat a label of their batch, by blocks",
        f"in order {repeats(False):.3g} %",
    )
    yield Result(work, repeats("blocks"), "shuffle=True", repeats(True), note=note, unit="%")


def run() -> Iterator[Result]:
    yield from _many_samples()
    corpus = corpus_of(ROWS, 512)
    corpus.labels = np.arange(ROWS) * CLASSES // ROWS
    with scratch() as folder, _small_container() as container:
        stored(corpus, path := f"{folder}/store").close()
        if container:
            yield from _larger_than_memory(path, container)
        yield from _mixing(path)
