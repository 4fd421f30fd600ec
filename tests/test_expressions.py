"""Expressions in filters, orders, groups and computed fields."""

import math

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from support import cli, cli_json, segments
from tensordict import TensorDict

import tqlite
from tqlite.engine import lookups

TAGS = {
    "a": {"score": 0.9, "split": "train", "my tag": 1, "info": {"ok": True}, "done": True},
    "b": {"score": 0.1, "split": "val", "limit": 0.5, "pair": [1, 2], "done": False},
    "c": {"score": None, "split": "test"},
    "d": {},
}


@pytest.mark.parametrize(
    ("where", "keys"),
    [
        ({"split": "train"}, "a"),
        ({"score": None}, "c"),
        ({"pair": (1, 2)}, "b"),
        (lambda tag: "split" not in tag, "d"),
        ("score > 0.5 and split in ('train', 'val')", "a"),
        ("split != 'train'", "bc"),
        ("not split == 'train'", "bc"),
        ("not (score > 0.5)", "b"),
        ("not (limit > 1 and score > 0.5)", "b"),
        ("limit > 0 or split == 'test'", "bc"),
        ("split not in ['train']", "bc"),
        ("-1 < score <= 0.1", "b"),
        ("score < limit", "b"),
        ("score == null", "c"),
        ("score is not None", "ab"),
        ("tag['my tag'] == 1 and info.ok == true", "a"),
        ("'ai' in split", "a"),
        ("not done", "b"),
        ("pair == (1, 2) and pair[0] == 1", "b"),
        ("split.__class__ != 1", ""),
    ],
)
def test_where_selects_by_tag_and_a_missing_tag_never_matches(store, where, keys):
    store.kv_batch_put(list(TAGS), "p", tags=list(TAGS.values()))
    assert "".join(store.kv_list("p", where=where)["p"]) == keys


@pytest.mark.parametrize(
    "where",
    [
        "",
        "split = 'a'",
        "print(1)",
        "a == open('x', 'w')",
        "a ** 2 > 2",
        "median(a) > 1",
        "sum(a + 1) > 1",
        "a[1:2] == 3",
        "a.upper() == 'A'",
        "a + 1",
        "1 == 1",
        "a\0",
        "not " * 5000 + "a",
        "(" * 500,
        "a" * 200000,
        3,
    ],
    ids=range(16),
)
def test_text_that_is_no_comparison_is_refused_and_never_run(store, where):
    with pytest.raises(ValueError, match="where"):
        store.kv_list(where=where)


@pytest.fixture
def run(store):
    """As verl leaves a store: rows of a tag alone for prompts, and the rest in fields."""
    store.kv_put("prompt", "p", tag={"step": 1, "is_prompt": True})
    rewards = [[0, 0.1], [0, 0, 0, 1.0], [], [math.nan]]
    fields = {
        "uid": ["u", "u", "v", "v"],
        "index": torch.tensor([3, 3, 4, 4]),
        "rm_scores": [torch.tensor(row, dtype=torch.float32) for row in rewards],
        "ids": [torch.arange(n) for n in (2, 4, 0, 1)],
        "info": [{"n": n, "calls": [n, 2], "logits": torch.ones(n)} for n in range(4)],
        "obs": TensorDict({"pos": torch.arange(8.0).view(4, 2).bfloat16()}, [4]),
        "reward/acc": [0.0, 1.0, 1.0, 0.5],
        "version": [0, 0, 0, 5],
    }
    tags = [{"step": 1}, {"step": 1, "version": -7}, {"step": 2}, {"step": 2}]
    store.kv_batch_put(["a41", "a42", "b", "c"], "p", fields, tags)
    return store


def claimed(store, where, count):
    with store.claim("p", repr(where), count, where=where, timeout=0) as meta:
        return meta.keys


@pytest.mark.parametrize(
    ("where", "keys"),
    [
        ("uid == 'u'", "a41 a42"),
        ({"uid": "v", "step": 2, "index": 4}, "b c"),
        ("index > 3 or is_prompt", "prompt b c"),
        ("not index > 3", "a41 a42"),
        ("info.n == 3 or info['calls'][0] == 1", "a42 c"),
        ("sum(rm_scores) > 0.1", "a42"),
        ("sum(rm_scores) == 0.1 and rm_scores[-1] == 0.1", "a41"),
        ("sum(rm_scores) == 0", "b"),
        ("sum(rm_scores) != sum(rm_scores)", "c"),
        ("mean(ids) == 1.5 and min(ids) == 0 and max(ids) == 3", "a42"),
        ("not max(ids) > 0", "c"),
        ("len(ids) >= 2 and len(uid) == 1 and len(info.logits) == 1", "a42"),
        ("sum(info.calls) == 4 and sum(info.logits) == 2 and sum(step) == 2", "b"),
        ("max(obs.pos) == 3 or obs.pos[0] == 4", "a42 b"),
        ("3 in ids or ids == []", "a42 b"),
        ("step - version > 2", "a42"),
        ("field['version'] == 0 and step * 2 == -(1 - 3)", "a41 a42"),
        ("tag['version'] < 9", "a42"),
        ("step / version > 0", "c"),
        ("uid * 3 == 'uuu' or field['reward/acc'] == 0.5", "c"),
        ("key.startswith('a4') and not key.endswith(('2', '3'))", "a41"),
        ("uid.startswith('v') and attempt == 0 and put_at > 0 and cleared_at is None", "b c"),
    ],
)
def test_every_kind_of_call_takes_the_same_filter(run, where, keys):
    keys = keys.split()
    assert [sample.key for sample in run.scan("p", where=where, fields=())] == keys
    assert list(run.kv_list("p", where=where)["p"]) == keys
    assert run.wait("p", where=where, count=len(keys), timeout=0) == keys
    assert [sample.key for sample in next(run.follow("p", where=where))] == keys
    dataset = run.dataset("p", fields=(), tags="step", where=where, with_keys=True)
    assert [sample["_key"] for sample in dataset] == keys
    assert claimed(run, where, 1) == keys[:1]
    assert run.tasks()[0]["waiting"] == len(keys) - 1
    assert run.clear_where("p", where) == len(keys)


def test_kept_samples_are_dropped_by_a_field(path):
    with tqlite.open(path, keep_cleared=True) as store:
        store.kv_batch_put(["a", "b"], "p", {"rewards": [[0, 1], [0, 0]]})
        store.clear_partition("p")
        store.compact(drop_cleared="sum(rewards) == 0")
        assert [sample.key for sample in store.scan(cleared=True)] == ["a"]


def test_a_claim_groups_by_a_field_and_sees_one_change(run):
    with run.claim("p", "t", 2, where="index == 4", group_by="uid", group_size=2) as meta:
        assert meta.keys == ["b", "c"]
    run.kv_put("a42", "p", {"index": torch.tensor(4)})
    with run.claim("p", "t", 1, where="index == 4") as meta:
        assert meta.keys == ["a42"]


def test_a_claim_takes_no_sample_whose_field_has_just_ceased_to_match(run, monkeypatch):
    compute = lookups.Lookups.compute

    def compute_and_change(*args):
        monkeypatch.setattr(lookups.Lookups, "compute", compute)
        results = compute(*args)
        run.kv_put("a41", "p", {"uid": "other"})
        return results

    monkeypatch.setattr(lookups.Lookups, "compute", compute_and_change)
    assert claimed(run, "uid == 'u'", 1) == ["a42"]


@pytest.mark.parametrize(
    "keys_matching",
    [
        lambda store, where: list(store.kv_list("p", where=where)["p"]),
        lambda store, where: store.wait("p", where=where, timeout=0),
        lambda store, where: [sample.key for sample in next(store.follow("p", where=where))],
        lambda store, where: claimed(store, where, 1),
    ],
)
def test_a_filter_finds_values_that_compaction_moves_meanwhile(run, monkeypatch, keys_matching):
    compute = lookups.Lookups.compute

    def compact_first(*args):
        monkeypatch.setattr(lookups.Lookups, "compute", compute)
        before = segments(run.path)
        run.compact(compress=True)
        assert not set(before) & set(segments(run.path))
        return compute(*args)

    monkeypatch.setattr(lookups.Lookups, "compute", compact_first)
    assert keys_matching(run, "sum(rm_scores) == 1") == ["a42"]


@pytest.mark.parametrize("name", ["rm_scores", "info.calls", "info.logits", "obs.pos"])
def test_a_field_of_several_numbers_is_not_compared_as_one(run, name):
    with pytest.raises(tqlite.InvalidInputError, match=rf"several values.* sum\({name}\)"):
        run.kv_list(where=f"{name} > 0.5")


def test_only_what_is_named_and_still_undecided_is_read(path):
    for key, fields in (("a", {"ids": torch.ones(3), "x": 1}), ("b", {"ids": torch.ones(2)})):
        with tqlite.open(path) as store:
            store.kv_put(key, "p", fields, {"name": key})
    with tqlite.open(path) as store:
        store.kv_put("b", "p", {"x": 2})
    first, second, _ = segments(path)
    for segment in (first, second):
        segment.write_bytes(bytes(segment.stat().st_size))
    with tqlite.open(path, readonly=True) as store:
        assert list(store.kv_list(where="len(ids) == 2 and x == 2")["p"]) == ["b"]
        assert [s.fields for s in store.scan(fields="len(ids)")] == [
            {"len(ids)": n} for n in (3, 2)
        ]
        with pytest.raises(tqlite.DamagedError, match="'x' of key 'a'"):
            store.kv_list(where="x == 2")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int16, torch.bool])
def test_reductions_agree_with_numpy(store, dtype, monkeypatch):
    monkeypatch.setattr(lookups, "BYTES_AT_ONCE", 500)
    torch.manual_seed(0)
    rows = [(torch.randn(n % 7, 1 + n % 3) * 9000).to(dtype) for n in range(200)]
    store.kv_batch_put(list(map(str, range(200))), "p", {"x": rows})
    for name in ("sum", "mean", "min", "max"):
        got = [sample.fields.get(f"{name}(x)") for sample in store.scan(fields=f"{name}(x)")]
        empty = 0 if name == "sum" else None
        expected = [getattr(np, name)(row.double().numpy()) if len(row) else empty for row in rows]
        assert got == pytest.approx(expected)


@pytest.mark.parametrize(
    ("sort", "keys", "values"),
    [
        ("-sum(rm_scores)", "a42 a41 b", [1, 0.1, 0]),
        ("-rm_scores", "a42 a41 b", [1, 0.1, 0]),
        ("len(ids)", "b c a41", [0, 1, 2]),
        ("-step - version", "a42 b a41", [8, 2, 1]),
        ("-info.n", "c b a42", [3, 2, 1]),
        ("reward/acc", "a41 c a42", [0, 0.5, 1]),
    ],
)
def test_sorting_by_an_expression(run, sort, keys, values):
    samples = list(run.scan(sort=sort, limit=3, fields=()))
    assert [sample.key for sample in samples] == keys.split()
    assert [sample.sort_value for sample in samples] == values


def test_an_expression_is_a_field_of_a_scan_and_of_an_export(run, tmp_path):
    fields = ["uid", "sum(ids)", "info.n", "step", "index > 3"]
    first, second = run.scan(fields=fields, limit=2)
    assert first.fields == {"step": 1}
    assert second.fields == {"uid": "u", "sum(ids)": 1, "info.n": 0, "step": 1, "index > 3": False}
    assert run.scan(fields=fields).to_arrow()["sum(ids)"].to_pylist() == [None, 1, 6, 0, 0]
    for name in ("out.parquet", "out.jsonl", "out"):
        run.export_to(tmp_path / name, fields=fields)
        with tqlite.open(tmp_path / f"copy of {name}") as copy:
            copy.import_from(tmp_path / name)
            assert [each.fields.get("sum(ids)") for each in copy.scan()] == [None, 1, 6, 0, 0]
    assert "rm_scores" not in pq.read_schema(tmp_path / "out.parquet").names
    assert "sum(ids) (int): 6" in cli("get", run.path, "p", "a42", "--field", "sum(ids)").stdout


def test_statistics_sum_a_reward_and_say_what_they_are_over(store):
    for step, (reward, length) in enumerate([(0.5, 10), (1.0, 100)]):
        scores = torch.zeros(2, length)
        scores[:, -1] = reward
        fields = {"rm_scores": scores, "rewards": scores.tolist(), "ones": torch.ones(2, length)}
        fields |= {"uid": ["u", "v"], "info": [{"n": step}] * 2}
        store.kv_batch_put([f"{step}u", f"{step}v"], "p", fields, [{"step": step}] * 2)
    for name in ("rm_scores", "rewards"):
        figures = [group["fields"][name] for group in store.stats(by="step")]
        assert [(each["mean"], each["over"], each["summed"]) for each in figures] == [
            (0.5, "samples", True),
            (1.0, "samples", True),
        ]
    [whole] = store.stats(fields=["ones", "sum(ones)", "step", "step + 1"])
    assert {name: (each["over"], each["mean"]) for name, each in whole["fields"].items()} == {
        "ones": ("elements", 1),
        "sum(ones)": ("samples", 55),
        "step + 1": ("samples", 1.5),
    }
    groups = cli_json("stats", store.path, "--by", "info.n", "--by", "uid", "--field", "len(ones)")
    assert [(each["group"], each["fields"]["len(ones)"]["max"]) for each in groups] == [
        ([0, "u"], 10),
        ([0, "v"], 10),
        ([1, "u"], 100),
        ([1, "v"], 100),
    ]


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (["ls", "--where", "stpe == 1"], "did you mean 'step'?"),
        (["ls", "p", "--where", "step == 9 and sum(rm_score) > 0"], "did you mean 'rm_scores'?"),
        (["ls", "p", "--sort", "-info.cals"], "did you mean 'info.calls'?"),
        (["ls", "p", "--sort", "reward/ac"], "did you mean 'reward/acc'?"),
        (["ls", "p", "--sort", "info"], "no sample has a number or a text for 'info'"),
        (["get", "p", "--where", "len(calls) > 0"], "did you mean 'info.calls'?"),
        (["get", "p", "b", "--field", "uuid"], "did you mean 'uid'?"),
        (["stats", "--by", "step", "--by", "zzz"], "there are: 'attempt', "),
        (["stats", "--field", "median(x)"], "is not sum, mean, min, max, len of one name"),
        (["stats", "--where", "obs > 0"], "did you mean 'obs.pos'?"),
        (["clear", "p", "--where", "not is_promt", "--yes"], "did you mean 'is_prompt'?"),
        (["export", "-o", "-", "--where", "indx == 3"], "did you mean 'index'?"),
        (["report", "-o", "page.html", "--where", "indx == 3"], "did you mean 'index'?"),
        (["compact", "--where", "indx == 3"], "did you mean 'index'?"),
    ],
)
def test_a_command_refuses_a_name_that_no_sample_has(run, tmp_path, monkeypatch, command, words):
    monkeypatch.chdir(tmp_path)
    assert words in cli(command[0], run.path, *command[1:], status=1).stderr


def test_a_name_that_only_a_late_sample_has_is_found(store):
    store.kv_batch_put(list(map(str, range(1000))), "p", tags=[{"n": n} for n in range(1000)])
    store.kv_put("999", "p", {"info": {"late": 1}})
    [found] = cli_json("ls", store.path, "p", "--where", "info.late == 1")
    assert found["key"] == "999"
