"""Timing the puts and gets of one batch, in several stores that take turns."""

import asyncio
import contextlib
import functools
import os
import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from . import workloads
from .harness import DISK, OURS, Contender, PlainWriter, Result, against_best, race, rest_disk
from .peers import contenders
from .workloads import checksum, new_keys

COPY = "a copy in memory"
_LARGE = 64 << 20


class Batch(NamedTuple):
    data: Any
    tags: Any = None
    # Reorders the elements of large values, which would otherwise be stored only once.
    change: Callable[[], object] = lambda: None


def dense(*shape: Any) -> Callable[[], Batch]:
    return functools.partial(_dense, *shape)


def _dense(*shape: Any) -> Batch:
    return Batch(workloads.dense(*shape))


def _rollouts() -> Batch:
    return Batch(workloads.rollouts(256), workloads.tags(256))


@dataclass
class Traffic:
    """Each store holds its last few puts of a batch, each under new keys."""

    name: str
    make: Callable[[], Batch]  # Each store's process calls it, so it must pickle.
    rounds: int = 9
    repeat: int = 5
    puts_held: int = 16
    is_async: bool = False

    @functools.cached_property
    def batch(self) -> Batch:
        torch.manual_seed(0)
        return self.make()

    @functools.cached_property
    def size(self) -> int:
        return workloads.size_of(self.batch.data)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "batch"}

    def put_times(self, stores: Mapping[str, Any], folder: str | None = None) -> dict[str, float]:
        """With a `folder`, they are synced, and a plain write in it takes turns with them."""

        def after_turn(name: str) -> None:
            if folder and name in (OURS, DISK):
                rest_disk(self.size * self.repeat)

        with contenders(stores, _putting, self) as puts:
            if folder:
                plain = PlainWriter(folder, self.size, self.puts_held)
                puts[DISK] = Contender(plain, plain.rewind)
            return race(puts, self.rounds, repeat=self.repeat, after_turn=after_turn)

    def synced_puts(
        self,
        stores: Mapping[str, Any],
        folder: str,
        of_disk: float | None = None,
        of_peer: float | None = None,
    ) -> Iterator[Result]:
        """The last two are the targets."""
        times = self.put_times(stores, folder)
        yield Result(f"{self.name}: put", times[OURS], DISK, times.pop(DISK), of_disk)
        if len(times) > 1:
            yield against_best(f"{self.name}: put", times, of_peer)

    def unsynced_put(self, stores: Mapping[str, Any], target: float | None = None) -> Result:
        return against_best(f"{self.name}: put, sync=False", self.put_times(stores), target)

    def gets(
        self, stores: Mapping[str, Any], get: float | None = None, gather: float | None = None
    ) -> Iterator[Result]:
        """A get is of one put's keys, and a gather of random keys from many. Both are targets."""
        yield self._get("get", stores, _of_one_put, get)
        if len(self.batch.data) > 1 and self.puts_held > 1:
            yield self._get("gather", stores, _scattered, gather)

    def _get(
        self, work: str, stores: Mapping[str, Any], choose: Any, target: float | None
    ) -> Result:
        source, copy = torch.ones(2, -(-self.size // 8), dtype=torch.int64)
        with contenders(stores, _getting, self, choose) as reads:
            reads[COPY] = lambda: checksum(copy.copy_(source))
            times = race(reads, self.rounds, repeat=self.repeat)
        return against_best(f"{self.name}: {work}", times, target, (COPY,))


class _Filled(contextlib.AbstractContextManager["_Filled"]):
    """One store's last few puts. Each new one replaces an old one, in memory that was touched."""

    def __init__(self, store: Any, traffic: Traffic) -> None:
        self._store, self._traffic, self._runner = store, traffic, asyncio.Runner()
        self.held: list[list[str]] = []
        for _ in range(traffic.puts_held):
            self.prepare_put()
            self.put()
        os.sync()

    def call(self, function: str, *args: Any) -> Any:
        if not self._traffic.is_async:
            return getattr(self._store, function)(*args)
        work = getattr(self._store, f"async_{function}")(*args)
        return self._runner.get_loop().run_until_complete(work)

    def prepare_put(self) -> None:
        traffic = self._traffic
        if len(self.held) >= traffic.puts_held:
            self._store.kv_clear(self.held.pop(0), traffic.name)
            if traffic.size > _LARGE:
                os.sync()  # As the plain writer does, pay for the deletion before the timing.
        self.held.append(new_keys(len(traffic.batch.data)))
        traffic.batch.change()

    def put(self) -> None:
        data, tags, _ = self._traffic.batch
        self.call("kv_batch_put", self.held[-1], self._traffic.name, data, tags)

    def __exit__(self, *_: object) -> None:
        self._store.kv_clear([key for keys in self.held for key in keys], self._traffic.name)
        self._runner.close()


@contextlib.contextmanager
def _putting(store: Any, traffic: Traffic) -> Iterator[Contender]:
    with _Filled(store, traffic) as filled:
        yield Contender(filled.put, filled.prepare_put)


@contextlib.contextmanager
def _getting(store: Any, traffic: Traffic, choose: Any) -> Iterator[Contender]:
    asked: list[str] = []

    def prepare() -> None:
        asked[:] = choose(filled.held)

    def read() -> int:
        return checksum(filled.call("kv_batch_get", asked, traffic.name))

    with _Filled(store, traffic) as filled:
        yield Contender(read, prepare, checksum(traffic.batch.data))


def _of_one_put(held: list[list[str]]) -> list[str]:
    return random.choice(held)


def _scattered(held: list[list[str]]) -> list[str]:
    rows = len(held[0])
    return [random.choice(held)[row] for row in random.sample(range(rows), rows)]


def usual() -> dict[str, Traffic]:
    each = [
        Traffic("1 sample", dense(1, 4, 128), repeat=40),
        Traffic("256 samples", dense(256, 4, 128), repeat=10),
        Traffic("256 rollouts", _rollouts, repeat=3),
        Traffic("302 MB", dense(1024, 9, 8192, torch.float32), rounds=5, repeat=1, puts_held=3),
    ]
    return {traffic.name: traffic for traffic in each}
