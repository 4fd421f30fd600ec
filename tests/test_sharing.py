"""A large value is stored once."""

import asyncio
import os
import random
import threading

import numpy as np
import pytest
import torch
from PIL import Image
from support import FORK, Child, cli, column, disk_use, jagged, same, segments

import tqlite
from tqlite import crashpoints

SIZE = 200_000
KEYS = list("abcd")


def pixels(seed, size=SIZE):
    return torch.from_numpy(np.random.default_rng(seed).integers(0, 256, size, np.uint8))


def copies_on_disk(store):
    store.compact()
    assert (store.verify(), store.info()["dead_bytes"]) == ([], 0)
    return round(disk_use(f"{store.path}/segments") / SIZE)


def as_image(tensor):
    return Image.fromarray(tensor.numpy().reshape(400, 500))


FORMS = {
    "dense": lambda rows: torch.stack(rows),
    "jagged": jagged,
    "list": list,
    "arrays": lambda rows: [row.numpy() for row in rows],
    "dicts": lambda rows: [{"pixels": row, "grid": [1, 2]} for row in rows],
    "bytes": lambda rows: [row.numpy().tobytes() for row in rows],
    "images": lambda rows: list(map(as_image, rows)),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("compression", [None, "zstd"])
def test_equal_values_in_one_put_or_several_share_their_bytes(path, form, compression):
    with tqlite.open(path, compression=compression) as store:
        for partition in "pq":
            values = FORMS[form]([pixels(seed) for seed in (1, 2, 1, 1)])
            store.kv_batch_put(KEYS, partition, {"x": values, "n": range(4)})
        assert disk_use(f"{path}/segments") < 2.1 * SIZE + (1 << 18)  # It is padded while open.
        got = column(store, KEYS, "q", "x")
        if form == "images":
            assert got == values
        else:
            assert same(got, list(values.unbind()) if torch.is_tensor(values) else values)
        assert column(store, KEYS, "q", "n") == [0, 1, 2, 3]
        assert round(store.info()["shared_bytes"] / SIZE) == 6
        assert copies_on_disk(store) == 2
        assert "1.2 MB saved" in cli("info", path).stdout


@pytest.mark.parametrize("wrap", [lambda row: row, lambda row: {"x": row}])
def test_values_that_differ_in_any_way_are_not_shared(store, wrap):
    first = pixels(0, 2 << 20)
    rows = [first, *(first.clone() for _ in range(4))]
    rows[1][-1] += 1
    rows[2][1_000_001] += 1
    rows[3][8:16], rows[3][16:24] = first[16:24], first[8:16]  # No sum tells these apart.
    rows[4] = first.view(torch.int16)
    expected = [wrap(row.clone()) for row in rows * 2]
    store.kv_batch_put(list("abcde"), "p", {"x": list(map(wrap, rows))})
    for key, row in zip("fghij", rows, strict=True):
        store.kv_put(key, "p", {"x": wrap(row)})
    first[5] += 1  # The same memory, with other bytes.
    store.kv_put("k", "p", {"x": wrap(first)})
    got = [column(store, key, "p", "x")[0] for key in "abcdefghijk"]
    for ours, theirs in zip(got, [*expected, wrap(first)], strict=True):
        ours, theirs = (each["x"] if type(each) is dict else each for each in (ours, theirs))
        assert ours.dtype == theirs.dtype
        assert ours.equal(theirs)
    assert store.info()["shared_bytes"] > 3 * len(first)


def test_sharing_survives_clears_compaction_and_checkpoints(small_segments, store, tmp_path):
    for key in KEYS:
        for seed in range(3):
            store.kv_put(f"{key}{seed}", "p", {"x": pixels(seed), "junk": pixels(9, 20_000)})
    store.drop_fields("p", "junk")
    assert copies_on_disk(store) == 3
    store.kv_clear(["a0", "a1", "b1", "c1", "d1", "a2", "b2", "c2"], "p")
    assert (copies_on_disk(store), round(store.info()["shared_bytes"] / SIZE)) == (2, 2)
    store.save_checkpoint(tmp_path / "saved")
    store.export_to(tmp_path / "exported")
    store.load_checkpoint(tmp_path / "saved")
    store.compact(compress=True)
    for each in (store, tqlite.open(tmp_path / "exported")):
        assert copies_on_disk(each) == 2
        [batch] = each.dataset("p", batch_size=4, fields={"x": ("x", slice(70_000, 70_010))})
        assert batch["x"].equal(torch.stack([pixels(n)[70_000:70_010] for n in (0, 0, 0, 2)]))
        each.clear_partition("p")
        assert copies_on_disk(each) == 0


def test_async_rollouts_share_their_prompts_image(store):
    async def main():
        puts = (store.async_kv_put(str(n), "p", {"x": pixels(n % 2)}) for n in range(16))
        await asyncio.gather(*puts)

    asyncio.run(main())
    assert copies_on_disk(store) == 2


def test_a_value_that_is_gone_or_damaged_is_written_again(store):
    store.kv_put("a", "p", {"x": pixels(0)})
    store.kv_clear("a", "p")
    store.compact()
    store.kv_put("a", "p", {"x": pixels(0)})
    with open(segments(store.path)[0], "r+b") as file:
        os.pwrite(file.fileno(), b"damage", 5000)
    store.kv_put("a", "p", {"x": pixels(0)})
    assert column(store, "a", "p", "x")[0].equal(pixels(0))


def test_a_segment_is_not_reclaimed_under_a_put_that_repeats_its_value(store, monkeypatch):
    store.kv_put("a", "p", {"x": pixels(0)})
    store.compact()

    def clear_elsewhere(point):
        if point == "put:written":
            monkeypatch.setattr(crashpoints, "hook", None)
            assert Child(lambda: (store.kv_clear("a", "p"), store.compact())).result()

    monkeypatch.setattr(crashpoints, "hook", clear_elsewhere)
    store.kv_put("b", "p", {"x": pixels(0)})
    assert (len(segments(store.path)), store.kv_list()) == (1, {"p": {"b": {}}})
    assert column(store, "b", "p", "x")[0].equal(pixels(0))


def test_writers_that_repeat_and_clear_beside_a_compactor_lose_nothing(small_segments, store, full):
    stop, images = FORK.Event(), [pixels(seed, 70_000) for seed in range(5)]

    def compact():
        while not stop.is_set():
            store.compact()

    def write(name):
        rng, model = random.Random(name), {}
        for _ in range(3000 if full else 150):
            key, seed = f"{name}{rng.randrange(3)}", rng.randrange(len(images))
            if key in model:
                assert column(store, key, "p", "x")[0].equal(images[model.pop(key)])
            if rng.random() < 0.6:
                store.kv_put(key, "p", {"x": images[model.setdefault(key, seed)]})
            else:
                store.kv_clear(key, "p")
        finished.append(name)

    compactor, finished = Child(compact), []
    threads = [threading.Thread(target=write, args=[name]) for name in "ab"]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    stop.set()
    compactor.result()
    assert len(finished) == 2
