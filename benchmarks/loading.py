"""One shuffled epoch, beside other loaders."""

import functools
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

import tqlite

from .harness import OURS, Result, against_best, race, scratch
from .loader_peers import BATCH, FASTEST, PEERS, Corpus, in_memory, written
from .workloads import checksum

MEMORY = "arrays in memory"


def corpus_of(count: int, width: int | None) -> Corpus:
    rng = np.random.default_rng(0)
    offsets = np.concatenate(
        [[0], np.cumsum(np.full(count, width) if width else rng.integers(32, 1025, count))]
    )
    return Corpus(
        rng.integers(0, 50000, offsets[-1], np.int32), offsets, rng.integers(0, 10, count), width
    )


def stored(
    corpus: Corpus, path: str, rows_a_put: int = 4096, *, a_segment_a_put: bool = False
) -> tqlite.Store:
    store = tqlite.open(path)
    for start in range(0, len(corpus), rows_a_put):
        bounds = corpus.offsets[start : start + rows_a_put + 1]
        tokens, labels = corpus.batch(
            corpus.values[bounds[0] : bounds[-1]],
            np.diff(bounds),
            corpus.labels[start : start + rows_a_put],
        )
        store.kv_batch_put(
            [str(start + n) for n in range(len(labels))], "p", {"tokens": tokens, "label": labels}
        )
        if a_segment_a_put:
            store.close()
            store = tqlite.open(path)
    return store


def consume(batches: Iterable[Any]) -> int:
    return sum(map(checksum, batches)) % (1 << 32)


def read_in_order(path: str) -> float:
    """The seconds that it takes to read and sum a store's segments, as plain files."""
    started, block = time.perf_counter(), np.empty(1 << 20, np.uint8)
    for segment in sorted(Path(path, "segments").iterdir()):
        with open(segment, "rb", buffering=0) as file:
            while count := file.readinto(block):
                block[:count].view(np.uint32).sum(dtype=np.uint32)
    return time.perf_counter() - started


def with_rate(result: Result, samples: int) -> Result:
    result.note = "; ".join(filter(None, [f"{samples / result.ours:,.0f} samples/s", result.note]))
    return result


def _epochs(
    name: str, corpus: Corpus, target: float | None, peers: Iterable[str], *, variants: bool = False
) -> Iterator[Result]:
    expected = checksum([corpus.values, corpus.labels])
    with (
        scratch() as folder,
        stored(
            corpus, f"{folder}/store", min(4096, (64 << 20) * len(corpus) // corpus.values.nbytes)
        ) as store,
    ):
        dataset = store.dataset("p", batch_size=BATCH, shuffle=True)

        def ours() -> Any:
            dataset.set_epoch(dataset.epoch + 1)
            return dataset

        takes = {name: opener() for name, opener in written(corpus, peers, folder).items()}
        os.sync()
        calls = {OURS: lambda: consume(ours())}
        for peer, take in {MEMORY: in_memory(corpus), **takes}.items():
            calls[peer] = lambda take=take: consume(map(take, corpus.shuffled()))
        slow = {
            contender: calls.pop(contender)
            for contender in ("Lance", "litdata")
            if contender in calls
        }
        times = race(calls, 7, expected=expected) | race(slow, 1, expected=expected, warm_up=False)
        yield with_rate(against_best(name, times, target, (MEMORY,)), len(corpus))
        opening = race({OURS: lambda: store.dataset("p", batch_size=BATCH, shuffle=True)}, 3)
        yield Result(f"{name}: making the dataset, which no epoch above includes", opening[OURS])
        if variants:
            yield from _variants(corpus, store, dataset, folder, expected)


def _variants(
    corpus: Corpus, store: tqlite.Store, dataset: Any, folder: str, expected: int
) -> Iterator[Result]:
    with stored(corpus, f"{folder}/many", 1600, a_segment_a_put=True) as many:
        ways = {
            "the plain dataset": dataset,
            f"from {many.info()['segments']} segments": many.dataset(
                "p", batch_size=BATCH, shuffle=True
            ),
            "through Loader": tqlite.Loader(dataset),
            "padded, by max_tokens": store.dataset(
                "p", max_tokens=BATCH * 512, layout="padded", shuffle=True
            ),
            "as single samples": store.dataset("p", shuffle=True),
        }
    times = race(
        {contender: functools.partial(consume, way) for contender, way in ways.items()},
        3,
        expected=expected,
    )
    plain = times.pop("the plain dataset")
    for contender, seconds in times.items():
        result = Result(f"the same, {contender}", seconds, "the plain dataset", plain)
        yield with_rate(result, len(corpus))


def run() -> Iterator[Result]:
    torch.manual_seed(0)
    ragged = corpus_of(200_000, None)
    yield from _epochs("200,000 ragged rows", ragged, 2.5, PEERS, variants=True)
    yield from _epochs("200,000 rows of int32[512]", corpus_of(200_000, 512), 1.25, PEERS)
    yield from _epochs(
        "4,000 images of 150 kB",
        corpus_of(4000, 3 * 224 * 56),
        None,
        FASTEST,
    )
