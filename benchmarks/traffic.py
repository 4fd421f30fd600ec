"""Timing the puts and gets of one batch, in several stores that take turns."""

import functools
import os
import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from . import workloads
from .harness import DISK, OURS, PlainWriter, Result, against_best, race, rest_disk
from .workloads import checksum, new_keys

COPY = "a copy in memory"
_LARGE = 64 << 20


def plainly(store: Any, function: str, *args: Any) -> Any:
    return getattr(store, function)(*args)


@dataclass
class Traffic:
    """Each store holds its last few puts of `data`, each under new keys."""

    name: str
    data: Any
    tags: Any = None
    rounds: int = 9
    repeat: int = 5
    puts_held: int = 16
    call: Callable[..., Any] = plainly
    # Reorders the elements of large values, which would otherwise be stored only once.
    change: Callable[[], object] = lambda: None
    _held: dict[Any, list[list[str]]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._size, self._rows = workloads.size_of(self.data), self.data.batch_size[0]

    def _prepare_put(self, store: Any) -> None:
        held = self._held.setdefault(store, [])
        if len(held) >= self.puts_held:
            store.kv_clear(held.pop(0), self.name)
            if self._size > _LARGE:
                os.sync()  # As the plain writer does, pay for the deletion before the timing.
        held.append(new_keys(self._rows))
        self.change()

    def _put(self, store: Any) -> None:
        self.call(store, "kv_batch_put", self._held[store][-1], self.name, self.data, self.tags)

    def _fill(self, stores: Mapping[str, Any]) -> None:
        """From here each put replaces an old one, in memory that has been touched."""
        self.clear()
        for store in stores.values():
            for _ in range(self.puts_held):
                self._prepare_put(store)
                self._put(store)
        os.sync()

    def clear(self) -> None:
        while self._held:
            store, held = self._held.popitem()
            store.kv_clear([key for keys in held for key in keys], self.name)

    def put_times(self, stores: Mapping[str, Any], folder: str | None = None) -> dict[str, float]:
        """With a `folder`, they are synced, and a plain write in it takes turns with them."""
        self._fill(stores)
        puts = {name: functools.partial(self._put, store) for name, store in stores.items()}
        if folder:
            puts[DISK] = PlainWriter(folder, self._size, self.puts_held)

        def prepare(name: str) -> None:
            if name == DISK:
                puts[DISK].rewind()
            else:
                self._prepare_put(stores[name])

        def after_turn(name: str) -> None:
            if folder and name in (OURS, DISK):
                rest_disk(self._size * self.repeat)

        return race(puts, self.rounds, repeat=self.repeat, before=prepare, after_turn=after_turn)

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
        self._fill(stores)
        yield self._get("get", stores, random.choice, get)
        if self._rows > 1 and self.puts_held > 1:
            yield self._get("gather", stores, self._scattered, gather)
        self.clear()

    def _scattered(self, held: list[list[str]]) -> list[str]:
        return [random.choice(held)[row] for row in random.sample(range(self._rows), self._rows)]

    def _get(
        self, work: str, stores: Mapping[str, Any], choose: Any, target: float | None
    ) -> Result:
        expected, asked = checksum(self.data), []
        source, copy = torch.ones(2, -(-self._size // 8), dtype=torch.int64)

        def read(store: Any) -> int:
            return checksum(self.call(store, "kv_batch_get", asked, self.name))

        def copy_and_read() -> int:
            checksum(copy.copy_(source))
            return expected

        def prepare(name: str) -> None:
            if name != COPY:
                asked[:] = choose(self._held[stores[name]])

        reads = {name: functools.partial(read, store) for name, store in stores.items()}
        reads[COPY] = copy_and_read
        times = race(reads, self.rounds, repeat=self.repeat, before=prepare, expected=expected)
        return against_best(f"{self.name}: {work}", times, target, (COPY,))


def usual() -> dict[str, Traffic]:
    large = workloads.dense(1024, 9, 8192, torch.float32)
    each = [
        Traffic("1 sample", workloads.dense(1, 4, 128), repeat=40),
        Traffic("256 samples", workloads.dense(256, 4, 128), repeat=10),
        Traffic("256 rollouts", workloads.rollouts(256), workloads.tags(256), repeat=3),
        Traffic("302 MB", large, rounds=5, repeat=1, puts_held=3),
    ]
    return {traffic.name: traffic for traffic in each}
