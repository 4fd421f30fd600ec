"""The KV API's behaviour, case by case."""

import asyncio
import io
import os
import pickle
import shutil

import numpy as np
import pytest
import torch
from support import column, descriptors, in_child, jagged, memory, python, rows, same
from tensordict import LazyStackedTensorDict, NonTensorData, NonTensorStack, TensorDict

import tqlite
from tqlite import KVBatchMeta
from tqlite.catalog import joined


def test_kv_put_takes_one_sample_and_any_other_value_is_one_object(store):
    fields = {
        "x": torch.arange(3),
        "items": [1, 2],
        "stack": NonTensorStack("a", "b"),
        "d": {"a": 1},
    }
    store.kv_put("k", "p", fields)
    got = store.kv_batch_get("k", "p")
    assert got.batch_size == (1,)
    assert same(rows(got["x"]), [torch.arange(3)])
    assert [rows(got.get(name)) for name in ("items", "stack", "d")] == [
        [[1, 2]],
        [["a", "b"]],
        [{"a": 1}],
    ]


def test_kv_put_takes_a_tensordict_of_one_row(store):
    store.kv_put("k", "p", TensorDict({"x": torch.ones(1, 3)}, [1]))
    assert same(column(store, "k", "p", "x"), [torch.ones(3)])
    with pytest.raises(ValueError, match="batch size"):
        store.kv_put("k", "p", TensorDict({"x": torch.ones(2, 3)}, [2]))


def test_a_put_replaces_the_named_fields_and_merges_tags(store):
    store.kv_put("k", "p", {"a": torch.ones(2), "b": torch.ones(2)}, {"x": {"deep": 1}, "y": 1})
    meta = store.kv_put(
        "k", "p", {"b": torch.zeros(3, 4), "c": "new"}, {"x": {"other": 2}, "z": None}
    )
    assert (meta.fields, meta.tags) == (["a", "b", "c"], [{"x": {"other": 2}, "y": 1, "z": None}])
    assert same(column(store, "k", "p", "a"), [torch.ones(2)])
    assert same(column(store, "k", "p", "b"), [torch.zeros(3, 4)])


def test_a_put_returns_the_fields_that_all_its_keys_have(store):
    store.kv_put("a", "p", {"only_a": 1, "both": 1})
    assert store.kv_batch_put(["a", "b"], "p", {"z": [1, 2], "both": [1, 2]}).fields == [
        "both",
        "z",
    ]
    assert store.kv_put("tag only", "p", tag={}).fields == []


def test_get_keeps_the_order_and_repeats_and_sorts_fields(store):
    store.kv_batch_put(list("abc"), "p", {"z": torch.arange(3), "a": torch.arange(3) * 2})
    got = store.kv_batch_get(list("cac"), "p", ["z", "a"])
    assert list(got.keys()) == ["a", "z"]
    assert got["z"].tolist() == [2, 0, 2]
    assert not got["z"].is_nested


def test_a_field_that_some_key_lacks_is_left_out(store):
    store.kv_batch_put(["a", "b"], "p", {"x": [1, 2]})
    store.kv_put("a", "p", {"y": 1})
    assert list(store.kv_batch_get(["a", "b"], "p", ["x", "y"]).keys()) == ["x"]
    with pytest.raises(ValueError, match=r"'y'.*not found.*'x'"):
        store.kv_batch_get(["a", "b"], "p", "y")


def test_missing_keys_are_named(store):
    store.kv_put("a", "p", {"x": 1})
    for partition in ("p", "unknown"):
        with pytest.raises(tqlite.KeyNotFoundError, match=r"'nope'.*not found"):
            store.kv_batch_get(["a", "nope"], partition)


def test_get_by_meta_reads_the_metas_fields(store):
    meta = store.kv_put("a", "p", {"x": 1})
    store.kv_put("a", "p", {"y": 2})
    assert list(store.kv_batch_get_by_meta(meta).keys()) == ["x"]
    with pytest.raises(ValueError, match=r"select_fields.*not found"):
        store.kv_batch_get_by_meta(meta, "y")


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        ([torch.ones(2), torch.ones(2)], torch.jagged),
        ([torch.rand(2, 3), torch.rand(0, 3)], torch.jagged),
        ([torch.rand(3, 2, 2), torch.rand(3, 5, 2)], torch.jagged),
        ([torch.rand(2, 3), torch.rand(4, 5)], torch.strided),
        ([torch.ones(2), torch.ones(2, 2)], NonTensorStack),
        ([torch.ones(2), None], NonTensorStack),
        ([torch.ones(2), torch.ones(2, dtype=torch.int8)], NonTensorStack),
        (["same", "same"], NonTensorStack),
        ([[1, 2], [3, 4]], NonTensorStack),
        ([1, 0.5], NonTensorStack),
    ],
)
def test_the_type_of_a_column_follows_its_rows(store, values, kind):
    store.kv_batch_put(["a", "b"], "together", {"x": values})
    for key, value in zip("ab", values, strict=True):
        store.kv_put(key, "apart", {"x": value})
    for partition in ("together", "apart"):
        got = store.kv_batch_get(["a", "b"], partition).get("x")
        assert (
            isinstance(got, kind)
            if kind is NonTensorStack
            else got.is_nested and got.layout == kind
        )
        assert same(rows(got), values)


def test_equal_rows_keep_the_ragged_dimension_of_their_field(store):
    values = torch.arange(24).reshape(4, 6)
    store.kv_batch_put(
        ["a", "b"],
        "put",
        {
            "x": torch.nested.nested_tensor_from_jagged(
                values, torch.tensor([0, 3, 6]), jagged_dim=2
            )
        },
    )
    for key, length in zip("abc", (3, 3, 5), strict=True):
        store.kv_put(key, "seen", {"x": torch.ones(4, length)})
    for partition in ("put", "seen"):
        assert store.kv_batch_get(["a", "b"], partition)["x"].values().shape == (4, 6)


def test_jagged_input_may_have_holes_or_a_patched_dimension(store):
    holes = torch.nested.nested_tensor_from_jagged(
        torch.arange(10), torch.tensor([1, 5, 10]), torch.tensor([2, 3])
    )
    patched = torch.nested.nested_tensor_from_jagged(
        torch.arange(20).reshape(4, 5), torch.tensor([0, 2, 5])
    )
    patched._ragged_idx = 2
    store.kv_batch_put(["a", "b"], "p", {"holes": holes, "patched": patched})
    assert [row.tolist() for row in column(store, ["a", "b"], "p", "holes")] == [[1, 2], [5, 6, 7]]
    assert same(
        column(store, ["a", "b"], "p", "patched"),
        list(torch.arange(20).reshape(4, 5).split([2, 3], 1)),
    )


def test_jagged_fields_with_equal_lengths_combine_and_pad(store):
    store.kv_batch_put(
        ["a", "b"], "p", {name: jagged([torch.ones(1) * 2, torch.ones(3) * 3]) for name in "xy"}
    )
    got = store.kv_batch_get(["a", "b"], "p")
    assert (got["x"] * got["y"]).to_padded_tensor(0).tolist() == [[4, 0, 0], [9, 9, 9]]


def test_dense_and_padded_layouts(store):
    ragged, images = [torch.arange(1), torch.arange(3)], [torch.ones(1, 2), torch.ones(2, 1)]
    store.kv_batch_put(
        ["a", "b"], "p", {"r": ragged, "i": images, "d": torch.ones(2, 2), "s": ["x", "y"]}
    )
    got = store.kv_batch_get(["a", "b"], "p", layout="padded", pad_value={"r": -100})
    assert got["r"].tolist() == [[0, -100, -100], [0, 1, 2]]
    assert got["i"].tolist() == [[[1, 1], [0, 0]], [[1, 0], [1, 0]]]
    assert same(
        store.kv_batch_get(["a", "b"], "p", ["d", "s"], layout="dense")["d"], torch.ones(2, 2)
    )
    with pytest.raises(ValueError, match=r"'r'.*shape"):
        store.kv_batch_get(["a", "b"], "p", "r", layout="dense")
    with pytest.raises(ValueError, match=r"pad_value 0\.5.*'r'"):
        store.kv_batch_get(["a", "b"], "p", "r", layout="padded", pad_value=0.5)


def test_every_kind_of_column_can_be_put(store):
    nested = TensorDict({"a": torch.arange(2), "deep": {"b": torch.ones(2, 3)}}, [2])
    lazy = LazyStackedTensorDict(TensorDict({"v": torch.ones(1)}), TensorDict({"v": torch.ones(2)}))
    frozen = np.arange(4.0).reshape(2, 2)[::-1]
    frozen.flags.writeable = False
    store.kv_batch_put(
        ["a", "b"], "p", TensorDict({"n": nested, "same": NonTensorData("x", batch_size=[2])}, [2])
    )
    store.kv_batch_put(["a", "b"], "p", {"np": frozen, "text": np.array(["u", "vw"]), "lazy": lazy})
    got = store.kv_batch_get(["b", "a"], "p")
    assert got["n", "a"].tolist() == [1, 0]
    assert same(rows(got["n", "deep", "b"]), [torch.ones(3)] * 2)
    assert same(rows(got["lazy", "v"]), [torch.ones(2), torch.ones(1)])
    assert same(rows(got["np"])[0], torch.tensor([0.0, 1.0], dtype=torch.float64))
    assert same([rows(got.get("same")), rows(got.get("text"))], [["x", "x"], ["vw", "u"]])
    assert list(store.kv_batch_get("a", "p", [("n", "a")]).keys(True, True)) == [("n", "a")]


def test_data_parser_gets_plain_columns_and_may_run_a_loop(store):
    def parser(columns):
        assert type(columns) is dict
        assert (type(columns["dense"]), type(columns["ragged"]), columns["size"]) == (
            torch.Tensor,
            list,
            [1, 2],
        )
        asyncio.run(asyncio.sleep(0))
        return {**columns, "size": [torch.ones(n) for n in columns["size"]]}

    async def in_a_loop():
        fields = {
            "dense": torch.ones(2),
            "ragged": jagged([torch.ones(1), torch.ones(2)]),
            "size": [1, 2],
        }
        store.kv_batch_put(["a", "b"], "p", fields, data_parser=parser)
        await store.async_kv_batch_put(["c", "d"], "p", fields, data_parser=parser)

    asyncio.run(in_a_loop())
    assert store.kv_batch_get(list("abcd"), "p")["size"].offsets().tolist() == [0, 1, 3, 4, 6]


def test_list_is_in_first_put_order_and_an_emptied_partition_stays(store):
    for key in "cab":
        store.kv_put(key, "p", tag={"n": 1})
    store.kv_put("c", "p", tag={"n": 2})
    assert list(store.kv_list("p")["p"].items()) == [
        ("c", {"n": 2}),
        ("a", {"n": 1}),
        ("b", {"n": 1}),
    ]
    assert store.kv_list("unknown") == {}
    store.kv_clear(["a", "a", "b", "c", "unknown"], "p")
    store.kv_clear("a", "unknown")
    with pytest.raises(ValueError, match="empty"):
        store.kv_clear([], "p")
    assert store.kv_list() == {"p": {}}
    store.clear_partition("p")
    assert store.kv_list() == {}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((["a", "new"], "p"), "at least one"),
        (([], "p", {"x": []}), "empty"),
        ((["new", "new"], "p", {"x": [1, 2]}), "duplicate"),
        ((["a", "new"], "p", {"x": [1]}), "length"),
        ((["a", "new"], "p", None, [{}]), "length"),
        ((["a", 1], "p", {"x": [1, 2]}), "must be a str"),
        ((["a", "\ud800"], "p", {"x": [1, 2]}), "surrogate"),
        ((["a", "k" * 70000], "p", {"x": [1, 2]}), "characters"),
        ((["a", "new"], "p", {"x": "no"}), "one value a key"),
        ((["a", "new"], "new", {"w": torch.ones(2), "x": [1, object()]}), "'x'.*allow_pickle"),
        ((["a", "new"], "p", {"x": torch.eye(2).to_sparse()}), "'x'.*sparse"),
        ((["a", "new"], "p", {"x": [1, 2]}, [{}, {"t": {1}}]), "'t'"),
        ((["a", "new"], "p", {"x": [1, 2]}, None, lambda columns: {}), "data_parser"),
        ((["a", "new"], "p", {"x": [1, 2]}, None, lambda columns: {"x": [1]}), "data_parser"),
    ],
)
def test_a_bad_put_names_the_cause_and_changes_nothing(store, arguments, cause):
    store.kv_put("a", "p", {"x": 0}, {"t": 0})
    with pytest.raises(ValueError, match=cause):
        store.kv_batch_put(*arguments)
    assert store.kv_list() == {"p": {"a": {"t": 0}}}
    assert column(store, "a", "p", "x") == [0]


def test_kv_put_refuses_a_nested_tensor(store):
    with pytest.raises(ValueError, match="kv_batch_put"):
        store.kv_put("a", "p", {"x": jagged([torch.ones(1)])})


def test_any_text_is_a_name(store, tmp_path):
    names = [
        "",
        "../up",
        "a\0b",
        "a\0c",
        "'; DROP TABLE samples; --",
        "日本語",
        "1",
        "01",
        "shape",
        "a.b",
    ]
    for name in names:
        store.kv_batch_put(names, name, {name: torch.arange(len(names))})
    for name in names:
        assert list(store.kv_list(name)[name]) == names
        assert store.kv_batch_get(names, name)[name].tolist() == list(range(len(names)))
    assert os.listdir(tmp_path) == ["store"]


def test_results_belong_to_the_caller(store):
    keys = list(map(str, range(2000)))
    store.kv_batch_put(keys, "p", {"x": torch.ones(2000, 256), "y": torch.ones(2000)})
    store.kv_batch_get("0", "p")["x"].values().zero_()
    before = descriptors()
    held = [store.kv_batch_get(key, "p") for key in keys[:200]]
    assert descriptors() == before
    store.clear_partition("p")
    store.close()
    saved = io.BytesIO()
    torch.save(held[0]["y"], saved)
    assert len(pickle.dumps(held[0])) < 6000
    assert len(saved.getvalue()) < 3000
    assert pickle.loads(pickle.dumps(held[0]))["x"].values().sum() == 256


def test_large_batches_come_back_whole_in_any_order(store, small_segments):
    data, keys = torch.rand(300, 30000), list(map(str, range(300)))
    ragged = [row[: 100 * n] for n, row in enumerate(data)]
    store.kv_batch_put(keys, "p", {"x": data, "r": jagged(ragged), "t": data.T.contiguous().T})
    order = torch.randperm(300).tolist()
    got = store.kv_batch_get([keys[n] for n in order], "p")
    assert torch.equal(got["x"].values(), data[order].flatten())
    assert torch.equal(got["t"].values(), data[order].flatten())
    assert torch.equal(got["r"].values(), torch.cat([ragged[n] for n in order]))


def test_a_put_makes_no_second_copy_of_its_batch(store):
    data = torch.ones(1 << 16, 1024).T  # 256 MB, and not even contiguous.
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")
    before = memory("VmHWM")
    store.kv_batch_put(list(map(str, range(1024))), "p", {"x": data})
    assert memory("VmHWM") - before < 100 << 20


def test_drop_fields_removes_them_from_every_sample(store):
    store.kv_batch_put(["a", "b"], "p", {"x": [1, 2], "y": [3, 4]})
    store.kv_put("c", "p", {"y": 5})
    store.drop_fields("p", ["y", "unknown"])
    assert store.info()["partitions"]["p"]["fields"] == ["x"]
    assert (column(store, ["a", "b"], "p", "x"), list(store.kv_list()["p"])) == (
        [1, 2],
        ["a", "b", "c"],
    )


def test_meta_selects_reorders_chunks_and_joins():
    meta = KVBatchMeta(
        keys=list("abcde"),
        tags=[{"n": n} for n in range(5)],
        partition_id="p",
        fields=["x"],
        extra_info={"e": torch.ones(2)},
    )
    parts = pickle.loads(pickle.dumps(meta)).chunk(3)
    assert [part.keys for part in parts] == [["a", "b"], ["c", "d"], ["e"]]
    assert KVBatchMeta.concat(parts).tags == meta.tags
    assert meta.select_keys(["e", "a"]).tags == [{"n": 4}, {"n": 0}]
    meta.reorder([4, 3, 2, 1, 0])
    assert (meta.keys[0], meta.tags[0], meta.size, len(meta)) == ("e", {"n": 4}, 5, 5)
    for wrong in (
        lambda: meta.reorder([0] * 5),
        lambda: meta.select_keys(["z"]),
        lambda: KVBatchMeta.concat([meta, meta]),
    ):
        with pytest.raises(ValueError, match=r"duplicate|not found"):
            wrong()


def test_opening_refuses_what_is_no_store(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for target in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(FileExistsError, match="not a tqlite store"):
            tqlite.open(target)
    with pytest.raises(FileNotFoundError, match="no tqlite store"):
        tqlite.open(tmp_path / "typo", readonly=True)
    assert os.listdir(tmp_path) == ["notes.txt"]


def test_a_store_pickles_as_its_path_and_options(store, path):
    store.kv_put("a", "p", {"x": 1})
    with tqlite.open(path, readonly=True) as reader, pickle.loads(pickle.dumps(reader)) as copy:
        assert column(copy, "a", "p", "x") == [1]
        assert "read-only, 1 samples" in repr(copy)
        with pytest.raises(PermissionError, match="read-only"):
            copy.kv_clear("a", "p")
    with pytest.raises(tqlite.ClosedError):
        copy.kv_list()


def test_importing_and_listing_load_no_torch(path):
    code = (
        "import sys, tqlite; s = tqlite.open(sys.argv[1]); s.kv_put('a', 'p', tag={}); "
        "print(s.kv_list(), 'torch' in sys.modules)"
    )
    assert python(code, path).strip() == "{'p': {'a': {}}} False"


def test_a_handle_never_touches_the_store_that_replaced_its_own(path):
    old = tqlite.open(path)
    old.kv_batch_put(["a", "b"], "p", {"x": torch.ones(2, 10)})
    dataset = old.dataset("p")
    old.kv_clear("a", "p")
    shutil.rmtree(path)
    with tqlite.open(path) as new:
        new.kv_put("a", "p", {"x": torch.zeros(999)})
        for use in (
            lambda: old.kv_batch_get("b", "p"),
            lambda: old.kv_clear("b", "p"),
            old.compact,
            dataset.__iter__,
        ):
            with pytest.raises(FileNotFoundError, match="replaced"):
                use()
        with pytest.raises(FileNotFoundError, match="replaced"):
            old.kv_put("c", "p", {"x": 1})
        old.close()
        new.kv_put("b", "p", {"x": torch.zeros(999)})
        assert in_child(lambda: new.kv_batch_get(["a", "b"], "p", layout="dense")["x"].shape) == (
            2,
            999,
        )
        assert new.verify() == []


def test_a_column_that_a_get_returned_can_be_put_as_one_object(store):
    store.kv_batch_put(["a", "b"], "p", {"text": ["x", "y"]})
    store.kv_put("all", "p", {"text": store.kv_batch_get(["a", "b"], "p")["text"]})
    assert same(column(store, "all", "p", "text"), [["x", "y"]])


def test_old_sqlite_joins_columns_as_hex(store, monkeypatch):
    monkeypatch.setattr(joined, "JOINS_BYTES", False)
    store.kv_batch_put(["", "a\0é"], "p", {"x": [torch.zeros(2), "text"]})
    assert same(column(store, list(store.kv_list()["p"]), "p", "x"), [torch.zeros(2), "text"])
    assert [sample["_key"] for sample in store.dataset("p", with_keys=True)] == ["", "a\0é"]
