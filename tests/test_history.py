"""Kept samples through checkpoints: none is lost, none is there twice, and none is held on to."""

import os

import pytest
import torch
from support import FORK, Child, column, disk_use, files_of

import tqlite


@pytest.fixture
def store(path, store):
    tqlite.open(path, keep_cleared=True).close()
    return store


def put(store, keys, partition="p", **fields):
    for key in keys:
        store.kv_put(key, partition, {"x": torch.full((50,), ord(key)), **fields})


def everything(store):
    """The live samples, and the kept ones in capitals, each with the names of its other fields."""
    found = []
    for sample in store.scan(cleared=True):
        fields, key = sample.fields, sample.key
        assert (fields.pop("x") == ord(key)).all()
        found.append((key.upper() if sample.cleared else key) + "".join(fields))
    assert store.verify() == []
    return sorted(found)


@pytest.mark.parametrize("cleared", [True, False])
def test_loading_keeps_the_history_and_what_it_removes_each_once(store, tmp_path, cleared):
    put(store, "abcde")
    store.kv_clear("a", "p")
    store.save_checkpoint(tmp_path / "saved", cleared=cleared)
    put(store, "bd", y=1)
    put(store, "fg")
    put(store, "h", "q")
    store.kv_clear(list("bcf"), "p")
    store.compact(compress=True)
    for _ in range(2):
        store.load_checkpoint(tmp_path / "saved")
        assert everything(store) == ["A", "By", "Dy", "F", "G", "H", "b", "c", "d", "e"]
        assert store.kv_list() == {"p": {key: {} for key in "bcde"}}
    put(store, "b", y=1)
    store.clear_partition("p")
    store.compact(compress=True)
    assert everything(store) == ["A", "By", "By", "C", "D", "Dy", "E", "F", "G", "H"]
    assert store.info()["dead_bytes"] == 0


def test_without_keep_cleared_loading_keeps_only_what_was_kept(path, store, tmp_path):
    put(store, "a")
    store.save_checkpoint(tmp_path / "saved")
    put(store, "bc")
    store.kv_clear("b", "p")
    tqlite.open(path, keep_cleared=False).close()
    store.load_checkpoint(tmp_path / "saved")
    assert everything(store) == ["B", "a"]


def test_another_stores_checkpoint_joins_the_history_once(store, tmp_path):
    with tqlite.open(tmp_path / "other", keep_cleared=True) as other:
        put(other, "ab", "q")
        put(other, "c")
        other.kv_clear("a", "q")
        with other.claim("q", "t", 1):
            pass
        other.save_checkpoint(tmp_path / "saved")
    put(store, "ad")
    for _ in range(2):
        store.load_checkpoint(tmp_path / "saved")
        assert everything(store) == ["A", "A", "D", "b", "c"]
        assert [(each["partition"], each["waiting"]) for each in store.tasks()] == [("q", 0)]


def test_a_replayed_sample_is_of_the_attempt_that_worked_on_it(path, store, tmp_path):
    for _ in range(2):
        with tqlite.program_environment(path):
            if not (tmp_path / "saved").exists():
                put(store, "a")
                store.save_checkpoint(tmp_path / "saved", cleared=False)
            store.load_checkpoint(tmp_path / "saved")
            put(store, "a", y=1)
    assert [(each.attempt, each.cleared) for each in store.scan(cleared=True)] == [
        (2, False),
        (1, True),
    ]


def test_a_trainers_checkpoints_stay_level_and_dropping_history_frees_the_disk(
    path, store, tmp_path
):
    tqlite.init(path=path)
    image, sizes = torch.rand(50_000), []
    for step in range(6):
        keys = [f"{step}-{n}" for n in range(300)]
        tqlite.kv_batch_put(keys, "p", {"x": torch.rand(300, 1000)})
        tqlite.kv_batch_put(keys[:4], "p", {"image": [image + step] * 4})
        tqlite.kv_clear([*keys[4:], *(f"{step - 1}-{n}" for n in range(4))], "p")
        tqlite.save_checkpoint(tmp_path / f"saved-{step}")
        sizes.append(disk_use(tmp_path / f"saved-{step}"))
    assert max(sizes) == sizes[0] < 400_000
    store.compact(drop_cleared=True)
    assert all(file.stat().st_nlink == 1 for file in files_of(tmp_path))
    tqlite.load_checkpoint(tmp_path / "saved-2")
    assert all(row.equal(image + 2) for row in column(store, ["2-0", "2-3"], "p", "image"))
    with tqlite.open(tmp_path / "saved-2") as saved:
        assert (saved.verify(), saved.info()["cleared_samples"]) == ([], 0)
        assert saved.info()["shared_bytes"] > 3 * image.nbytes


def test_a_checkpoint_offers_again_what_others_were_at(store, tmp_path):
    put(store, "ab")
    client, has_them, saved = tqlite.TransferQueueClient(store=store), FORK.Event(), FORK.Event()

    def hold():
        for task in ("train", "score"):
            client.get_meta(["x"], 1, "p", task_name=task)
        has_them.set()
        saved.wait(30)

    child = Child(hold)
    assert has_them.wait(30)
    client.get_meta(["x"], 1, "p", task_name="train")
    with store.claim("p", "block", 1):
        store.save_checkpoint(tmp_path / "saved")
    saved.set()
    child.result()
    store.load_checkpoint(tmp_path / "saved")
    waiting = {each["task"]: each["waiting"] for each in store.tasks()}
    assert (waiting, os.path.exists(tmp_path / "saved" / "holders")) == (
        {"train": 0, "score": 2, "block": 2},
        False,
    )
