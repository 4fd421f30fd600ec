"""Reading what is not cached, from before the data is opened.

TQLITE_TEST_MOUNTS=A:B adds a network filesystem, which is written through A and read through B.
"""

import functools
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader

import tqlite

from .harness import OURS, Result, against_best, drop_caches, in_processes, race, scratch
from .loader_peers import BARE, BATCH, FASTEST, Corpus, Take, through_loader, written
from .loading import consume, corpus_of, read_in_order, stored, with_rate
from .workloads import checksum

RANKS = 4


class _Disk:
    """One corpus, as we and the peers store it."""

    def __init__(self, name: str, corpus: Corpus, folder: str, seen_as: str) -> None:
        stored(corpus, f"{folder}/store").close()
        self._name, self._corpus, self._folder = name, corpus, seen_as
        self._peers = written(corpus, FASTEST, folder, seen_as)
        self._expected = checksum([corpus.values, corpus.labels])

    def _open(self) -> tqlite.Store:
        return tqlite.open(f"{self._folder}/store", readonly=True)

    def _race(self, calls: Mapping[str, Callable[[], Any]], **options: Any) -> dict[str, float]:
        return race(calls, 3, before=lambda _: drop_caches(self._folder), warm_up=False, **options)

    def _ours(self, workers: int, rank: int, world_size: int) -> int:
        with self._open() as store:
            place = {"rank": rank, "world_size": world_size}
            dataset = store.dataset("p", batch_size=BATCH, shuffle=True, **place)
            return consume(DataLoader(dataset, None, num_workers=workers) if workers else dataset)

    def _theirs(self, opener: Callable[[], Take], workers: int, rank: int, world_size: int) -> int:
        batches = self._corpus.shuffled(seed=0)[rank::world_size]
        return consume(
            through_loader(opener, batches, workers) if workers else map(opener(), batches)
        )

    def epoch(self, how: str, target: float | None, workers: int = 0, ranks: int = 1) -> Result:
        def on_ranks(read: Callable[..., int]) -> int:
            if ranks == 1:
                return read(workers, 0, 1)
            shares = [functools.partial(read, workers, rank, ranks) for rank in range(ranks)]
            return sum(in_processes(*shares)) % (1 << 32)

        reads = {name: functools.partial(self._theirs, peer) for name, peer in self._peers.items()}
        reads[OURS] = self._ours
        calls = {name: functools.partial(on_ranks, read) for name, read in reads.items()}
        times = self._race(calls, expected=self._expected)
        result = against_best(f"{self._name}: {how}", times, target, (BARE,))
        return with_rate(result, len(self._corpus))

    def by_blocks(self) -> Result:
        def ours() -> int:
            with self._open() as store:
                return consume(store.dataset("p", batch_size=BATCH, shuffle="blocks"))

        plain = functools.partial(read_in_order, f"{self._folder}/store")
        times = self._race({OURS: ours, "reading the files in order": plain})
        return with_rate(against_best(f"{self._name}: by blocks", times, 1), len(self._corpus))

    def gather(self) -> Result:
        rows = self._corpus.shuffled()[0]

        def ours() -> int:
            with self._open() as store:
                return checksum(store.kv_batch_get(list(map(str, rows)), "p"))

        calls = {
            name: lambda peer=peer: checksum(peer()(rows)) for name, peer in self._peers.items()
        }
        times = self._race({OURS: ours, **calls}, expected=ours())
        return against_best(f"{self._name}: gather {len(rows)} rows", times, None, (BARE,))

    def scan(self) -> Result:
        def ours() -> int:
            with self._open() as store:
                return sum(map(len, store.scan("p").batches()))

        cold, warm = self._race({OURS: ours}), race({OURS: ours}, 3, warm_up=False)
        return Result(f"{self._name}: a scan", cold[OURS], "the same, cached", warm[OURS])


def run() -> Iterator[Result]:
    corpus = corpus_of(200_000, 512)
    with scratch() as folder:
        disk = _Disk("a cold local disk", corpus, folder, folder)
        yield disk.epoch("an epoch", 2)
    if mounts := os.environ.get("TQLITE_TEST_MOUNTS"):
        writing, reading = mounts.split(":")
        with scratch(writing) as folder:
            disk = _Disk("a network disk", corpus, folder, f"{reading}/{os.path.basename(folder)}")
            yield disk.epoch("an epoch", 3)
            yield disk.epoch("with two workers", None, workers=2)
            yield disk.epoch(f"on {RANKS} ranks of one host", None, ranks=RANKS)
            yield disk.by_blocks()
            yield disk.gather()
            yield disk.scan()
