"""What checking costs a warm read: each is timed with its checks, and with them taken out."""

import contextlib
import functools
import random
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

import tqlite
from tqlite.catalog import joined
from tqlite.disk import checksums

from .harness import OURS, Result, against_best, race, scratch
from .loading import consume
from .workloads import checksum, dense, jagged, new_keys, rollouts

UNCHECKED = "unchecked"
TARGET = 0.8  # The checks add at most a quarter.


class _NoCheck:
    watching = None

    def __init__(self, *_: Any) -> None:
        pass

    def passes(self, _: Any) -> bool:
        return True


def _without_seals(
    parts: Any, joins_bytes: bool, _: bool, stamped: bool, columns: Any = joined._columns
) -> str:
    return columns(parts, joins_bytes, False, stamped)


def _compare(work: str, read: Callable[[], int], repeat: int) -> Result:
    patches = contextlib.ExitStack()

    def switch(name: str) -> None:
        patches.close()
        if name == UNCHECKED:
            patches.enter_context(mock.patch.object(checksums, "Check", _NoCheck))
            patches.enter_context(mock.patch.object(joined, "_columns", _without_seals))
            for function in ("matches", "match_narrow_sums"):
                patches.enter_context(mock.patch.object(checksums, function, lambda *_: True))

    with patches:
        times = race(
            {OURS: read, UNCHECKED: read}, 15, repeat=repeat, before=switch, expected=read()
        )
    return against_best(f"checks: {work}", times, TARGET)


def _first_pass(store: tqlite.Store, partition: str, fields: dict[str, Any]) -> Result:
    """A dataset learns the checksums of its windows as it first reads them."""
    make = functools.partial(store.dataset, partition, fields=fields, batch_size=256, shuffle=True)
    fresh, used, later = [make() for _ in range(6)], make(), "a later one"
    calls = {OURS: lambda: consume(fresh.pop()), later: lambda: consume(used)}
    return against_best("checks: the first epoch of those windows", race(calls, 5), None)


def _filled(store: tqlite.Store, partition: str, make: Callable[[], Any], puts: int) -> list[str]:
    keys = []
    for _ in range(puts):
        fields = make()
        count = len(next(iter(fields.values())).unbind())
        keys += store.kv_batch_put(new_keys(count), partition, fields).keys
    return keys


def run() -> Iterator[Result]:
    with scratch() as folder, tqlite.open(folder) as store:

        def get(work: str, partition: str, keys: list[str], repeat: int) -> Result:
            return _compare(work, lambda: checksum(store.kv_batch_get(keys, partition)), repeat)

        def epoch(work: str, partition: str, **options: Any) -> Result:
            dataset = store.dataset(partition, batch_size=256, shuffle=True, **options)
            return _compare(f"an epoch of {work}", functools.partial(consume, dataset), 1)

        keys = _filled(store, "small", lambda: dense(4096, 4, 128), 8)
        yield get("get 1 sample", "small", keys[:1], 50)
        yield get("get 256 samples", "small", keys[:256], 20)
        yield get("gather 256 samples", "small", random.Random(0).sample(keys, 256), 20)
        yield get("get 256 rollouts", "long", _filled(store, "long", lambda: rollouts(256), 1), 5)
        keys = _filled(store, "large", lambda: dense(1024, 9, 8192, torch.float32), 1)
        yield get("get 302 MB", "large", keys, 1)

        def with_labels(rows: torch.Tensor) -> dict[str, torch.Tensor]:
            return {"x": rows, "y": torch.randint(0, 10, (4096,))}

        _filled(store, "fixed", lambda: with_labels(dense(4096, 1, 512, torch.int32)["f0"]), 12)
        yield epoch("int32[512]", "fixed")
        yield epoch("windows of 1 kB", "fixed", fields={"x": ("x", slice(10, 266)), "y": "y"})
        yield _first_pass(store, "fixed", {"x": ("x", slice(10, 266)), "y": "y"})
        _filled(store, "round", lambda: with_labels(torch.ones(4096, 256).double()), 12)
        yield epoch("float64 ones, with a CRC-32", "round")
        for dtype in (torch.int32, torch.int16):
            name, lengths = str(dtype).removeprefix("torch."), torch.randint(32, 1024, (4096,))
            rows = with_labels(jagged(lengths, dtype))
            _filled(store, name, rows.copy, 12)
            yield epoch(f"ragged {name}", name)
        _filled(store, "images", lambda: {"x": torch.randint(256, (250, 150_528)).byte()}, 8)
        yield epoch("images of 150 kB", "images")
        yield epoch("windows of 50 kB", "images", fields={"x": ("x", slice(50_000, 100_000))})
