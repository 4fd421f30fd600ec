"""Scans, statistics, export and import from Python."""

import json
import os
import pickle

import numpy as np
import pandas
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from support import cli, contents, python, same, segments
from tensordict import TensorDict

import tqlite
from tqlite.catalog import reads


@pytest.fixture(params=["read at once", "from a copy"])
def run(store, request, monkeypatch):
    if request.param == "from a copy":
        monkeypatch.setattr(reads, "LARGE_PAGE", 2)
    rewards = torch.tensor([0.5, 2.0, -1.0, 2.0], dtype=torch.bfloat16)
    fields = {"ids": [torch.arange(n) for n in range(4)], "reward": rewards, "text": list("wxyz")}
    tags = [{"step": n // 2, "split": "ab"[n % 2]} for n in range(4)]
    store.kv_batch_put(list("abcd"), "p", fields, tags)
    store.kv_put("e", "q", {"reward": 1.0}, {"step": 7})
    return store


def keys(scan):
    return "".join(sample.key for sample in scan)


def test_a_sample_has_its_values_as_numpy_arrays(store):
    nested = TensorDict({"b": torch.ones(2, dtype=torch.bfloat16)}, [])
    fields = {"a": nested, "n": 3, "o": {"t": [torch.arange(2)]}, "s": np.float32(2)}
    store.kv_put("k", "p", fields, {"step": 1})
    [sample] = store.scan()
    assert (sample.partition, sample.key, sample.tag, sample.cleared) == (
        "p",
        "k",
        {"step": 1},
        False,
    )
    expected = fields | {"a": {"b": np.ones(2, np.float32)}, "o": {"t": [np.arange(2)]}}
    assert same(pickle.loads(pickle.dumps(sample)).fields, expected)
    assert sample.types[("a", "b")] == ("bfloat16", (2,))
    assert sample.as_json()["fields"] == {"a": {"b": [1, 1]}, "n": 3, "o": {"t": [[0, 1]]}, "s": 2}
    for name in ("a", "a.b", ("a", "b")):
        assert [list(each.leaves) for each in store.scan(fields=[name])] == [[("a", "b")]]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "abcde"),
        ({"partition": "p", "keys": ["d", "a", "d"]}, "dad"),
        ({"partition": "p", "keys": ["d", "x"], "missing": "skip"}, "d"),
        ({"partition": "p", "keys": []}, ""),
        ({"where": "split == 'b'"}, "bd"),
        ({"where": lambda tag: tag["step"] > 0, "limit": 2}, "cd"),
        ({"limit": 1}, "a"),
        ({"limit": 0}, ""),
        ({"sort": "-reward"}, "bdeac"),
        ({"sort": "reward", "limit": 2, "fields": ()}, "ca"),
        ({"sort": "-reward", "limit": 1}, "b"),
        ({"sort": "-split"}, "bdace"),
        ({"sort": "-key"}, "edcba"),
    ],
)
def test_what_a_scan_yields(run, options, expected):
    scan = run.scan(**options)
    assert (keys(scan), keys(scan), scan.count()) == (expected, expected, len(expected))
    assert [sample.partition for sample in scan] == ["q" if key == "e" else "p" for key in expected]


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"partition": "r"}, tqlite.KeyNotFoundError, "there are: 'p', 'q'"),
        ({"partition": "p", "keys": "x"}, tqlite.KeyNotFoundError, "'x'"),
        ({"keys": "a"}, tqlite.UsageError, "partition"),
        ({"fields": "idz"}, tqlite.FieldNotFoundError, "mean 'ids'"),
        ({"where": "step ="}, tqlite.UsageError, "where"),
        ({"limit": -1}, tqlite.InvalidInputError, "limit"),
    ],
)
def test_a_wrong_scan_is_refused_at_the_call(run, options, error, words):
    with pytest.raises(error, match=words):
        run.scan(**options)


def test_a_scan_is_of_one_moment_and_holds_its_values_until_it_is_closed(run, path):
    with run.scan("p") as scan:
        before = [sample.as_json() for sample in scan]
        next(iter(scan)).tag.clear()
        run.kv_put("a", "p", {"text": "new"}, {"step": 9})
        for partition in run.partitions():
            run.clear_partition(partition)
        run.compact()
        assert [sample.as_json() for sample in scan] == before
    run.compact()
    assert segments(path) == []
    with pytest.raises(tqlite.ClosedError):
        list(scan)


def test_without_fields_no_value_is_read(run, path):
    run.flush()
    [segment] = segments(path)
    away = segment.rename(segment.with_suffix(".away"))
    assert [sample.fields for sample in run.scan("p", fields=())] == [{}] * 4
    away.rename(segment)


def test_kept_samples_come_in_first_put_order(path):
    with tqlite.open(path, keep_cleared=True) as store:
        store.kv_batch_put(["a", "b"], "p", {"n": [1, 2]})
        store.kv_clear("a", "p")
        store.kv_put("a", "p", {"n": 3})
        seen = [(each.key, each.fields["n"], each.cleared) for each in store.scan(cleared=True)]
        assert seen == [("a", 1, True), ("b", 2, False), ("a", 3, False)]
        ids = [each.id for each in store.scan(cleared=True)]
        by_id = store.scan("p", ids=[ids[2], ids[0], 99], cleared=True, missing="skip")
        assert [each.fields["n"] for each in by_id] == [3, 1]
        with pytest.raises(tqlite.KeyNotFoundError, match=f"ids {ids[0]} were not"):
            store.scan("p", ids=ids)
        assert "CLEARED" in cli("ls", path).stdout
        assert store.scan(cleared=True).clear() == 2


def test_scans_and_statistics_need_no_torch(run, path):
    program = f"""
        import sys, tqlite
        store = tqlite.open({str(path)!r}, readonly=True)
        print([s.fields["ids"].tolist() for s in store.scan("p")][2], len(store.stats()))
        print("torch" in sys.modules)
    """
    assert python(program).split("\n")[:2] == ["[0, 1] 2", "False"]


def test_arrow_has_the_columns_of_a_parquet_export(run, tmp_path):
    assert run.export_to(tmp_path / "out.parquet", "p") == 4
    scan = run.scan("p")
    assert scan.to_arrow().to_pylist() == pq.read_table(tmp_path / "out.parquet").to_pylist()
    assert pa.table(scan).equals(scan.to_arrow())
    assert scan.to_pandas().groupby("tag_step")["reward"].sum().tolist() == [2.5, 1.0]
    assert isinstance(run.scan(limit=0).to_pandas(), pandas.DataFrame)


def test_stats_are_what_the_command_prints(run, path):
    printed = cli("stats", path, "--by", "step", "--json").stdout.splitlines()
    assert run.stats(by="step") == list(map(json.loads, printed))
    groups = run.stats("p", by=["split", "step"], fields="reward")
    means = [(group["group"], group["fields"]["reward"]["mean"]) for group in groups]
    assert means == [(["a", 0], 0.5), (["a", 1], -1), (["b", 0], 2), (["b", 1], 2)]
    assert run.stats(where="step > 99") == []
    with pytest.raises(tqlite.FieldNotFoundError, match="'stp'"):
        run.stats(by="stp")


def test_clear_where_leaves_a_sample_that_changed_meanwhile(run):
    def is_early(tag):
        run.kv_put("a", "p", tag={"step": 5})
        return tag["step"] == 0

    assert run.clear_where("p", is_early) == 1
    assert run.clear_where("p", {"split": "b"}) == 1
    assert keys(run.scan("p")) == "ac"
    with pytest.raises(tqlite.UsageError):
        run.clear_where("p", None)


def test_follow_goes_on_with_what_changes(run):
    batches = run.follow("p", where="step == 1")
    assert keys(next(batches)) == "cd"
    run.kv_put("a", "p", tag={"step": 1})
    assert keys(next(batches)) == "a"


@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet", "out"])
def test_an_export_comes_back_whole_and_replaces_nothing_unasked(run, tmp_path, name):
    assert run.export_to(tmp_path / name) == 5
    with pytest.raises(tqlite.AlreadyExistsError, match="replace=True"):
        run.export_to(tmp_path / name)
    with tqlite.open(tmp_path / "copy") as copy:
        assert copy.import_from(tmp_path / name) == 5
        copy.kv_put("e", "q", {"reward": 3.0})
        changed = contents(copy)
        with pytest.raises(tqlite.AlreadyExistsError, match="replace=True"):
            copy.import_from(tmp_path / name)
        assert same(contents(copy), changed)
        assert copy.import_from(tmp_path / name, replace=True) == 5
        assert same(contents(copy), contents(run))


def test_importing_a_file_of_your_own(store, tmp_path):
    (source := tmp_path / "rows.jsonl").write_text('{"id": "a", "ids": [1, 2], "split": "val"}')
    assert store.import_from(source, "p", key="id", tags="split", dtypes={"ids": torch.int16}) == 1
    [sample] = store.scan()
    assert (sample.key, sample.tag) == ("a", {"split": "val"})
    assert same(sample.fields, {"ids": np.array([1, 2], np.int16)})


def test_create_false_opens_only_a_store_that_exists(path):
    with pytest.raises(tqlite.StoreNotFoundError):
        tqlite.open(path, create=False)
    assert not os.path.exists(path)
    tqlite.open(path).close()
    with tqlite.open(path, create=False) as store:
        assert store.kv_put("a", "p", {"x": 1}).keys == ["a"]


def test_follow_refuses_a_limit_that_scan_would(store):
    with pytest.raises(tqlite.InvalidInputError, match="limit"):
        store.follow("p", limit=-1)


def test_a_notebook_shows_small_tables_in_which_text_stays_text(run):
    run.kv_batch_put(list("fghij"), "p", {"text": ["<b>$x$" * 99] * 5}, [{"<i>": 1}] * 5)
    dataset = run.dataset("p", keys=list("dcba"), batch_size=2, shuffle=True)
    store, scan, batches = (each._repr_html_() for each in (run, run.scan("p"), dataset))
    assert "<td>p</td><td>9</td>" in store
    assert "<td>b</td><td>0</td><td>b</td><td>int64[1]</td><td>2</td>" in scan
    assert (scan.count("<tr>"), "<b>" in scan, "<i>" in scan) == (7, False, False)
    assert "<td>d</td><td>int64[3]</td><td>2</td><td>z</td>" in batches
    assert dataset.epoch == 0


def test_kept_samples_are_known_as_such_however_large_they_are(path):
    with tqlite.open(path, keep_cleared=True) as store:
        store.kv_batch_put(list("abc"), "p", {"x": torch.rand(3, 1_500_000)})
        store.kv_clear(["a", "c"], "p")
        assert [sample.cleared for sample in store.scan(cleared=True)] == [True, False, True]
