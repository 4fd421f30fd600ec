"""A seeded sequence of every kind of write, and the states that a dict goes through under it."""

import copy
import itertools
import os
import random

import torch

import tqlite

KEYS = list("abcdefghijkl")
ROWS = 4


def value(step, key):
    """It tells which step wrote it, and no two positions in it are equal."""
    if is_shared(step):
        return torch.arange(9000) * 7919 + step * 256
    return torch.arange(1000 + 977 * (step % 9)) * 7919 + step * 256 + ord(key)


def is_shared(step):
    return step % 4 == 0


def operations(seed):
    rng = random.Random(seed)
    kinds = (
        ["put"] * 7
        + ["clear"] * 3
        + ["commit", "compact", "compress", "save", "load", "drop", "flush"]
    )
    saved = False
    for step in itertools.count(1):
        kind = rng.choice(kinds)
        saved = saved or kind == "save"
        yield (
            step,
            "put" if kind == "load" and not saved else kind,
            rng.sample(KEYS, ROWS),
            rng.choice("xy"),
        )


def perform(store, operation):
    step, kind, keys, field = operation
    checkpoint = store.path + "-checkpoint"
    if kind == "put":
        if is_shared(step):
            store.kv_put("first", "earlier", {"x": value(step, None)})
        store.kv_batch_put(
            keys, "p", {field: [value(step, key) for key in keys]}, [{field: step}] * ROWS
        )
    elif kind == "commit":
        if "p" in store.info()["buffers"]:
            store.buffer("p").delete()
        buffer = store.from_schema("p", batch_size=[ROWS])
        buffer[:] = {field: torch.stack([value(step, key) for key in keys])}
        buffer.commit(keys=keys, tags=[{field: step}] * ROWS)
    else:
        {
            "clear": lambda: store.kv_clear(keys, "p"),
            "compact": store.compact,
            "compress": lambda: store.compact(compress=True),
            "save": lambda: store.save_checkpoint(checkpoint, cleared=step % 2 == 0),
            "load": lambda: store.load_checkpoint(checkpoint),
            "drop": lambda: store.drop_fields("p", field),
            "flush": store.flush,
        }[kind]()


def states(seed, count):
    """After each of 0 to `count` operations: the store's and the checkpoint's state, which
    is {key: (tag, steps by field)}."""
    live, saved, found = {}, None, [({}, None)]
    for step, kind, keys, field in itertools.islice(operations(seed), count):
        live = copy.deepcopy(saved if kind == "load" else live)
        for key in keys if kind in ("put", "commit") else ():
            for part in live.setdefault(key, ({}, {})):
                part[field] = step
        for key in keys if kind == "clear" else ():
            live.pop(key, None)
        for _, fields in live.values() if kind == "drop" else ():
            fields.pop(field, None)
        saved = live if kind == "save" else saved
        found.append((live, saved))
    return found


def state_of(store):
    """As `states` gives it. Every byte is compared with what its step wrote."""
    found = {}
    for key, tag in store.kv_list().get("p", {}).items():
        try:
            values = {
                name: column.values() for name, column in store.kv_batch_get(key, "p").items()
            }
        except tqlite.FieldNotFoundError:
            values = {}
        steps = {name: int(tensor[0]) // 256 for name, tensor in values.items()}
        assert all(torch.equal(values[name], value(step, key)) for name, step in steps.items())
        found[key] = tag, steps
    return found


def recovered(path):
    """The states of a store and its checkpoint after a fault. Readers and writers must
    agree on them."""
    with tqlite.open(path, readonly=True) as store:
        live = state_of(store)
        assert store.verify() == []
    with tqlite.open(path) as store:
        store.compact()
        assert (state_of(store), store.verify()) == (live, [])
        assert store.info()["dead_bytes"] == 0
        assert len(os.listdir(f"{path}/segments")) == store.info()["segments"]
        assert len(os.listdir(f"{path}/buffers")) == len(store.info()["buffers"])
    if not os.path.exists(path + "-checkpoint"):
        return live, None
    with tqlite.open(path + "-checkpoint", readonly=True) as store:
        return live, state_of(store)


def work(path, seed, acknowledged, limit=400, **options):
    """Count each operation in the shared value `acknowledged` once it has returned."""
    store = tqlite.open(path, **options)
    for operation in itertools.islice(operations(seed), limit):
        perform(store, operation)
        acknowledged.value += 1
    return store
