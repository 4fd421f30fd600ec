"""One shuffled epoch, beside other loaders."""

import functools
import os
import tracemalloc
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

import tqlite

from .harness import OURS, Result, against_best, installed, race, scratch
from .loader_peers import BATCH, PEERS, Corpus, in_memory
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


def _drop_caches(folder: str) -> None:
    for file in Path(folder).rglob("*"):
        if file.suffix in (".seg", ".arrow"):
            with open(file, "rb") as opened:
                os.fdatasync(opened.fileno())
                os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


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

        epochs = {OURS: ours, MEMORY: in_memory(corpus, "")}
        for peer in peers:
            module, build = PEERS[peer]
            if installed(module) and (epoch := build(corpus, f"{folder}/{module}")):
                epochs[peer] = epoch
        os.sync()
        calls = {own: lambda epoch=epoch: consume(epoch()) for own, epoch in epochs.items()}
        slow = {own: calls.pop(own) for own in ("Lance", "litdata") if own in calls}
        times = race(calls, 7, expected=expected) | race(slow, 1, expected=expected, warm_up=False)
        result = against_best(name, times, target, (MEMORY,))
        result.note = f"{len(corpus) / result.ours:,.0f} samples/s; {result.note}"
        yield result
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
            "through 2 DataLoader workers": DataLoader(
                dataset, None, num_workers=2, persistent_workers=True
            ),
            "padded, by max_tokens": store.dataset(
                "p", max_tokens=BATCH * 512, layout="padded", shuffle=True
            ),
            "as single samples": store.dataset("p", shuffle=True),
        }
    times = race(
        {own: functools.partial(consume, way) for own, way in ways.items()}, 3, expected=expected
    )
    plain = times.pop("the plain dataset")
    for own, seconds in times.items():
        yield Result(
            f"the same, {own}",
            seconds,
            "the plain dataset",
            plain,
            note=f"{len(corpus) / seconds:,.0f} samples/s",
        )


def _cold(corpus: Corpus) -> Result:
    with scratch() as folder, stored(corpus, f"{folder}/store") as store:
        calls = {
            OURS: lambda: consume(store.dataset("p", batch_size=BATCH, shuffle=True)),
            "reading the files in order": lambda: [
                len(file.read_bytes()) for file in Path(folder).rglob("*.seg")
            ],
        }
        return against_best(
            "ragged rows, cold cache",
            race(calls, 3, before=lambda _: _drop_caches(folder), warm_up=False),
            None,
        )


def _million() -> Iterator[Result]:
    with scratch() as folder, stored(corpus_of(1_000_000, 8), f"{folder}/store", 50000) as store:
        calls = {
            OURS: lambda: store.dataset("p", batch_size=BATCH, shuffle=True),
            "kv_list": store.kv_list,
        }
        yield against_best("a dataset of a million samples is ready", race(calls, 3), 0.8)
        tracemalloc.start()
        dataset = calls[OURS]()
        next(iter(dataset))
        held = tracemalloc.get_traced_memory()[0] / 1e6 - (
            32 + 24
        )  # Less the extents of its two fields.
        tracemalloc.stop()
        yield Result("its memory a sample, beyond extents", held, "allowed", 50, 1, unit="B")


def run() -> Iterator[Result]:
    warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # Arrow's are not.
    torch.manual_seed(0)
    ragged = corpus_of(200_000, None)
    yield from _epochs("200,000 ragged rows", ragged, 2.5, PEERS, variants=True)
    yield _cold(ragged)
    yield from _epochs("200,000 rows of int32[512]", corpus_of(200_000, 512), 1.25, PEERS)
    yield from _epochs(
        "4,000 images of 150 kB",
        corpus_of(4000, 3 * 224 * 56),
        None,
        ["LMDB", "HF datasets", "TensorDict memmap"],
    )
    yield from _million()
