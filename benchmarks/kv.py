"""The KV API, beside TransferQueue and beside the disk."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

from . import traffic, workloads
from .harness import Contender, Result, against_best, race, scratch
from .peers import both, contenders, unsynced
from .workloads import new_keys


class Targets(NamedTuple):
    put_of_disk: float
    put: float | None
    unsynced_put: float | None
    get: float
    gather: float | None


TARGETS = {
    "1 sample": Targets(0.4, 8, 15, 12, None),
    "256 samples": Targets(0.55, None, 8, 25, 18),
    "256 rollouts": Targets(0.85, None, 12, 12, 10),
    "302 MB": Targets(0.9, None, None, 8, 8),
}


@contextlib.contextmanager
def _listing(store: Any) -> Iterator[Contender]:
    for _ in range(10):
        store.kv_batch_put(new_keys(5000), "listed", tags=workloads.tags(5000))
    yield Contender(lambda: len(store.kv_list("listed")["listed"]), expected=50000)


def run() -> Iterator[Result]:
    with scratch() as folder, both(folder) as stores, unsynced(stores, folder) as without_sync:
        usual = traffic.usual()
        for name, each in usual.items():
            targets = TARGETS[name]
            yield from each.synced_puts(stores, folder, targets.put_of_disk, targets.put)
            yield each.unsynced_put(without_sync, targets.unsynced_put)
            yield from each.gets(stores, targets.get, targets.gather)
        for name in ("1 sample", "256 rollouts"):
            each = dataclasses.replace(usual[name], name=f"async, {name}", is_async=True)
            yield from each.synced_puts(stores, folder)
            yield from each.gets(stores)
        with contenders(stores, _listing) as lists:
            yield against_best("kv_list, 50,000 keys", race(lists, 9), 2)
