"""One shuffled epoch through torch's DataLoader, from before the data is opened."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

import tqlite

from .harness import OURS, Result, against_best, race, scratch
from .loader_peers import BARE, FASTEST, Corpus, through_loader, written
from .loading import consume, corpus_of, stored, with_rate
from .workloads import checksum

Way = Callable[[tqlite.Store, int, int], Iterable[Any]]  # From a batch size and a worker count.


def _samples(store: tqlite.Store, size: int, workers: int, **options: Any) -> Iterable[Any]:
    dataset = store.dataset("p", shuffle=True, transform=options.pop("transform", None))
    return DataLoader(dataset, size, num_workers=workers, **options)


def _batches(store: tqlite.Store, size: int, workers: int) -> Iterable[Any]:
    return DataLoader(store.dataset("p", batch_size=size, shuffle=True), None, num_workers=workers)


def _indexed(store: tqlite.Store, size: int, workers: int) -> Iterable[Any]:
    return DataLoader(store.dataset("p").indexed(), size, shuffle=True, num_workers=workers)


def _stacked(samples: list[dict[str, Any]]) -> list[torch.Tensor]:
    return [torch.stack([sample[name] for sample in samples]) for name in samples[0]]


def _races(corpus: Corpus, *cases: tuple[str, Way, int, int, float | None]) -> Iterator[Result]:
    """A case is a name, our way, the batch size, the number of workers and a target."""
    expected = checksum([corpus.values, corpus.labels])
    with scratch() as folder:
        stored(corpus, f"{folder}/store").close()
        peers = written(corpus, FASTEST, folder)
        os.sync()

        def ours(way: Way, size: int, workers: int) -> int:
            with tqlite.open(f"{folder}/store", readonly=True) as store:
                return consume(way(store, size, workers))

        def theirs(name: str, size: int, workers: int) -> int:
            return consume(through_loader(peers[name], corpus.shuffled(size), workers))

        for work, way, size, workers, target in cases:
            calls = {OURS: functools.partial(ours, way, size, workers)}
            calls |= {name: functools.partial(theirs, name, size, workers) for name in peers}
            times = race(calls, 3, expected=expected, warm_up=False)
            yield with_rate(against_best(work, times, target, (BARE,)), len(corpus))


def run() -> Iterator[Result]:
    transformed = functools.partial(_samples, transform=dict)
    collated = functools.partial(_samples, collate_fn=_stacked)
    yield from _races(
        corpus_of(200_000, 512),
        ("DataLoader(batch_size=32), two workers", _samples, 32, 2, 3),
        ("DataLoader(batch_size=32), no workers", _samples, 32, 0, 1.25),
    )
    yield from _races(
        corpus_of(50_000, 512),
        ("two workers, with a transform of each sample", transformed, 32, 2, None),
        ("two workers, with a collate_fn", collated, 32, 2, None),
        ("two workers, over indexed()", _indexed, 32, 2, None),
    )
    yield from _races(
        corpus_of(200_000, None), ("ragged batches of 256, two workers", _batches, 256, 2, 4)
    )
    yield from _races(
        corpus_of(8000, 3 * 224 * 56), ("64 images of 150 kB, two workers", _batches, 64, 2, None)
    )
