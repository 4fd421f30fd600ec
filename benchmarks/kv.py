"""The KV API, beside TransferQueue and beside the disk."""

import asyncio
import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from . import traffic, workloads
from .harness import Result, against_best, race, scratch
from .peers import both, unsynced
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


def _listing(modules: Mapping[str, Any]) -> Result:
    for _ in range(10):
        keys, tags = new_keys(5000), workloads.tags(5000)
        for module in modules.values():
            module.kv_batch_put(keys, "listed", tags=tags)

    def count(module: Any) -> int:
        return len(module.kv_list("listed")["listed"])

    calls = {name: functools.partial(count, module) for name, module in modules.items()}
    return against_best("kv_list, 50,000 keys", race(calls, 9, expected=50000), 2)


def run() -> Iterator[Result]:
    def awaited(module: Any, function: str, *args: Any) -> Any:
        return loop.run_until_complete(getattr(module, f"async_{function}")(*args))

    with (
        scratch() as folder,
        both(folder) as modules,
        unsynced(modules, folder) as without_sync,
        contextlib.closing(asyncio.new_event_loop()) as loop,
    ):
        usual = traffic.usual()
        for name, each in usual.items():
            targets = TARGETS[name]
            yield from each.synced_puts(modules, folder, targets.put_of_disk, targets.put)
            yield each.unsynced_put(without_sync, targets.unsynced_put)
            yield from each.gets(modules, targets.get, targets.gather)
        for name in ("1 sample", "256 rollouts"):
            each = dataclasses.replace(usual[name], name=f"async, {name}", call=awaited)
            yield from each.synced_puts(modules, folder)
            yield from each.gets(modules)
        yield _listing(modules)
