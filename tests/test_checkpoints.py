import itertools
import json
import os

import pytest
import torch
from support import FORK, Child, column, contents, in_child, same, segments
from tensordict import TensorDict

import tqlite


def test_a_checkpoint_is_a_store_that_shares_sealed_segments(store, tmp_path):
    store.kv_put("a", "p", {"x": torch.ones(1000)}, {"n": 1})
    store.add_view("v", "p")
    store.from_schema("sim", batch_size=[2])[1] = {"y": 5}
    expected = contents(store)
    for name in ("first", "second"):
        store.save_checkpoint(tmp_path / name, {"step": 7})
    assert [file.stat().st_nlink for file in segments(store.path)] == [3]
    assert json.loads((tmp_path / "first" / "metadata.json").read_text())["user_metadata"] == {
        "step": 7
    }
    store.kv_put("a", "p", {"x": torch.zeros(3)})
    store.buffer("sim")[1] = {"y": 6}
    store.compact()
    with tqlite.open(tmp_path / "first") as opened:
        assert same(contents(opened), expected)
        opened.kv_put("b", "p", {"x": 1})
    with tqlite.open(tmp_path / "other") as other:
        for target in (store, other):
            assert target.load_checkpoint(tmp_path / "second") == {"step": 7}
            assert same(contents(target), expected)
            assert (target.buffer("sim")[1]["y"], len(target.dataset(view="v"))) == (5, 1)


def test_saving_beside_a_writer_catches_one_moment(small_segments, store, tmp_path):
    stop = FORK.Event()

    def write():
        for step in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
            store.kv_batch_put(["a", "b"], "p", {"x": torch.full((2, 5000), step)})

    store.kv_batch_put(["a", "b"], "p", {"x": torch.full((2, 5000), -1)})
    writer = Child(write)
    try:
        for _ in range(10):
            store.save_checkpoint(tmp_path / "checkpoint")
            with tqlite.open(tmp_path / "checkpoint", readonly=True, verify=True) as saved:
                assert len(saved.kv_batch_get(["a", "b"], "p")["x"].values().unique()) == 1
    finally:
        stop.set()
    writer.result()


def test_loading_reaches_every_process_and_spares_datasets(store, tmp_path):
    store.kv_put("a", "p", {"x": 1})
    store.save_checkpoint(tmp_path / "checkpoint")
    store.kv_batch_put(["a", "b"], "p", {"x": [2, 3]})
    dataset = store.dataset("p", batch_size=2)
    in_child(store.load_checkpoint, tmp_path / "checkpoint")
    assert (column(store, "a", "p", "x"), list(store.kv_list()["p"])) == ([1], ["a"])
    assert [batch["x"].tolist() for batch in dataset] == [[2, 3]]


def test_consumption_is_restored_and_no_index_comes_to_mean_another_sample(tmp_path):
    def started(name):
        client = tqlite.TransferQueueClient(store=tqlite.open(tmp_path / name))
        return client, client.put(
            TensorDict({"x": torch.arange(4) + len(name)}, [4]), partition_id="p"
        )

    (ours, our_meta), (theirs, their_meta) = started("a"), started("other")
    ours.get_meta(["x"], 3, "p", task_name="t")
    ours.store.save_checkpoint(tmp_path / "checkpoint")
    ours.clear_partition("p")
    for client in (ours, theirs):
        client.store.load_checkpoint(tmp_path / "checkpoint")
        assert client.get_data(client.get_meta(["x"], 1, "p", task_name="t"))["x"].tolist() == [4]
    assert ours.get_data(our_meta)["x"].tolist() == [1, 2, 3, 4]
    with pytest.raises(tqlite.KeyNotFoundError, match="stale"):
        theirs.get_data(their_meta)


def test_nothing_but_a_checkpoint_is_replaced(store, tmp_path):
    store.kv_put("a", "p", {"x": 1})
    (tmp_path / "models").mkdir()
    (tmp_path / "models" / "weights").write_text("mine")
    tqlite.open(tmp_path / "live").close()
    for target in (tmp_path / "models", tmp_path / "live", tmp_path, f"{store.path}/inside"):
        with pytest.raises(ValueError, match="checkpoint"):
            store.save_checkpoint(target)
    with pytest.raises(FileNotFoundError):
        store.load_checkpoint(tmp_path / "models")
    assert (os.listdir(tmp_path / "models"), column(store, "a", "p", "x")) == (["weights"], [1])


def test_metadata_is_what_json_makes_of_it(store, tmp_path):
    store.save_checkpoint(tmp_path / "saved", {1: (2, torch.tensor(3)), "ranks": {0: "a"}})
    assert store.load_checkpoint(tmp_path / "saved") == {"1": [2, 3], "ranks": {"0": "a"}}
    with pytest.raises(TypeError, match=r"metadata.*bytes"):
        store.save_checkpoint(tmp_path / "saved", {"x": b""})
