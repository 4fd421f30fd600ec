"""Disk, memory and descriptors follow the live data."""

import gc
import os
import random
import time
from pathlib import Path

import pytest
import torch
from support import FORK, Child, column, descriptors, disk_use, in_child, memory, same, segments

import tqlite
from tqlite.disk import reader
from tqlite.engine import engine, upkeep

KEYS = list(map(str, range(64)))


def fill(store, value=1.0):
    for key in KEYS:
        store.kv_put(key, "p", {"x": torch.full((8192,), value)})


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def test_space_comes_back_when_samples_are_cleared(store, path):
    fill(store)
    store.kv_batch_get(KEYS, "p")
    store.kv_clear(KEYS, "p")
    assert segments(path) == []
    assert ".seg" not in "".join(
        line for line in Path("/proc/self/maps").read_text().splitlines() if path in line
    )


def test_a_reader_lets_go_of_segments_that_another_process_deleted(small_segments, store, path):
    in_child(fill, store)
    store.kv_batch_get(KEYS, "p")
    in_child(store.clear_partition, "p")
    assert eventually(lambda: f"{path}/segments" not in Path("/proc/self/maps").read_text())


def test_an_idle_writer_gives_up_its_open_segment(store, path, monkeypatch):
    monkeypatch.setattr(upkeep, "IDLE", 0.1)
    store.kv_put("a", "p", {"x": torch.ones(9)})
    in_child(store.kv_clear, "a", "p")
    assert eventually(lambda: not segments(path))


def test_a_dataset_pins_its_segments_until_it_or_its_process_dies(small_segments, store, path):
    fill(store)
    ready = FORK.Event()
    reader = Child(lambda: (store.dataset("p"), ready.set(), time.sleep(600)))
    assert ready.wait(60)
    dataset = store.dataset("p", batch_size=8)
    fill(store, 2.0)
    store.clear_partition("p")
    store.compact()
    assert [batch["x"].unique().tolist() for batch in dataset] == [[1.0]] * 8
    del dataset
    gc.collect()
    store.compact()
    assert segments(path)
    reader.kill()
    assert eventually(lambda: not segments(path))


def test_compaction_frees_what_is_dead_and_collects_orphans(small_segments, store, path):
    fill(store)
    store.kv_clear(KEYS[::4], "p")
    Path(path, "segments", "00009999.seg").write_bytes(b"orphan")
    assert store.compact() == 16 * 32768
    assert disk_use(f"{path}/segments") == 48 * 32768
    assert same(column(store, KEYS[1:4], "p", "x"), [torch.ones(8192)] * 3)


def test_short_lived_writers_do_not_pile_up_segments(path):
    for n in range(400):
        with tqlite.open(path) as store:
            store.kv_put(str(n), "p", {"x": n})
    assert len(segments(path)) <= 130
    with tqlite.open(path) as store:
        store.compact()
        assert len(segments(path)) == 1
        assert column(store, map(str, range(400)), "p", "x") == list(range(400))


@pytest.mark.parametrize("verify", [False, True])
def test_descriptors_and_mappings_are_bounded(path, monkeypatch, verify):
    monkeypatch.setattr(engine, "segment_limit", lambda _: 1)
    monkeypatch.setattr(reader, "_MAX_MAPPINGS", 10)
    with tqlite.open(path, verify=verify) as store:
        before = descriptors()
        fill(store)
        assert len(segments(path)) == 64
        assert store.kv_batch_get(KEYS, "p")["x"].values().sum() == 64 * 8192
        assert descriptors() - before <= 34
        assert Path("/proc/self/maps").read_text().count(f"{path}/segments") <= 10


def test_the_catalog_shrinks_with_its_samples(store, path):
    store.kv_batch_put([f"{n:0100}" for n in range(60000)], "p", tags=[{}] * 60000)
    assert disk_use(path) > 10 << 20
    store.clear_partition("p")
    store.close()
    assert disk_use(path) < 1 << 20


@pytest.mark.parametrize("sync", [True, False])
@pytest.mark.slow
def test_a_long_run_stays_within_twice_the_live_data(path, full, sync, request):
    """One sample in ten lingers, so that segments seldom die whole."""
    if not full:
        request.getfixturevalue("small_segments")
    cycles, length, allowance = (10000, 8192, 256 << 20) if full else (1200, 1024, 8 << 20)
    rng, lingering, marks, worst = random.Random(0), [], [], 0
    with tqlite.open(path, sync=sync) as store:
        for cycle in range(cycles):
            keys = [f"{cycle}-{n}" for n in range(10)]
            store.kv_batch_put(keys, "p", {"x": torch.full((10, length), float(cycle))})
            store.kv_batch_put(keys[:3], "p", {"x": torch.full((3, length), -float(cycle))})
            lingering.append(keys.pop())
            if len(lingering) > cycles // 4:
                old = lingering.pop(rng.randrange(len(lingering)))
                assert column(store, old, "p", "x")[0].unique().tolist() == [int(old.split("-")[0])]
                keys.append(old)
            store.kv_clear(keys, "p")
            if cycle % 20 == 0:
                worst = max(worst, disk_use(path) - 2 * len(lingering) * length * 4)
            if cycle in (cycles // 2, cycles - 1):
                marks.append((descriptors(), memory()))
        assert store.verify() == []
    print(
        f"worst disk use beyond twice the live data: {worst / 1e6:.0f} MB; descriptors and "
        f"memory: {marks}"
    )
    assert worst < allowance
    assert marks[1][0] <= marks[0][0] + 2
    assert marks[1][1] < marks[0][1] + (32 << 20)


def test_compression_shrinks_what_it_can_and_never_grows_a_value(path):
    tokens, noise = (
        torch.randint(0, 50000, (64, 512)),
        torch.randint(0, 256, (64, 999), dtype=torch.uint8),
    )
    with tqlite.open(path, compression={"tokens": "zstd", "noise": "zstd"}) as store:
        store.kv_batch_put(KEYS, "p", {"noise": noise, "raw": tokens})
        assert store.info()["live_bytes"] == noise.nbytes + tokens.nbytes
    with tqlite.open(path) as store:  # It remembers.
        store.kv_batch_put(KEYS[:32], "q", {"tokens": tokens[:32]})
        assert store.info()["partitions"]["q"]["bytes"] < tokens[:32].nbytes / 2
    with tqlite.open(path, compression=False) as store:
        store.kv_batch_put(KEYS[32:], "q", {"tokens": tokens[32:]})
        assert torch.equal(store.kv_batch_get(KEYS, "q", layout="dense")["tokens"], tokens)
        [batch] = store.dataset("q", fields={"w": ("tokens", slice(5, 9))}, batch_size=64)
        assert torch.equal(batch["w"], tokens[:, 5:9])
        assert store.compact(compress=True) > tokens.nbytes * 0.75
        assert same(column(store, "7", "p", "raw"), [tokens[7]])
        assert store.verify() == []


def test_kept_samples_leave_the_kv_api_and_are_dropped_oldest_first(path):
    tqlite.open(path, keep_cleared=True).close()
    with tqlite.open(path) as store:
        for step in range(6):
            store.kv_put("reused", "p", {"x": torch.full((100,), step)}, {"step": step})
            if step < 5:
                store.kv_clear("reused", "p")

        def steps():
            return [int(sample["x"][0]) for sample in store.dataset("p", cleared=True)]

        assert store.kv_list() == {"p": {"reused": {"step": 5}}}
        store.compact()
        assert steps() == [0, 1, 2, 3, 4, 5]
        store.compact(drop_cleared="step in (3, 5)", max_cleared_bytes=1600)
        assert steps() == [2, 4, 5]
        store.clear_partition("p")
        assert (store.kv_list(), steps()) == ({}, [2, 4, 5])
        store.compact(drop_cleared=True)
        assert not os.listdir(f"{path}/segments")
