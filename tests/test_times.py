"""When a sample was put and cleared."""

import itertools
import time

import pytest
import torch
from support import cli, cli_json

import tqlite


def history(store):
    return [(each.key, each.put_at, each.cleared_at) for each in store.scan("p", cleared=True)]


@pytest.fixture
def moments(path, store):
    """The times around putting a, putting b, putting over a, and clearing a."""
    tqlite.open(path, keep_cleared=True).close()
    moments = [time.time()]
    for step in (
        lambda: store.kv_put("a", "p", {"x": torch.ones(3)}),
        lambda: store.kv_put("b", "p", {"x": torch.ones(3)}),
        lambda: store.kv_put("a", "p", {"x": torch.zeros(3)}, {"step": 1}),
        lambda: store.kv_clear("a", "p"),
    ):
        step()
        moments.append(time.time())
    return list(itertools.pairwise(moments))


def test_a_sample_has_the_times_of_its_first_put_and_its_clearing(store, moments):
    a, b = store.scan("p", cleared=True)
    events = zip([a.put_at, b.put_at, a.cleared_at], [*moments[:2], moments[3]], strict=True)
    assert all(before <= moment <= after for moment, (before, after) in events)
    assert (b.cleared_at, a.attempt, b.attempt) == (None, 0, 0)
    store.compact()
    for choice in ({"keys": ["a", "b"]}, {"sort": "key"}, {"where": lambda tag: True}):
        again = store.scan("p", cleared=True, **choice)
        assert [each.put_at for each in again] == [a.put_at, b.put_at]
    assert next(store.follow("p"))[0].put_at == b.put_at


@pytest.mark.parametrize("name", ["copy", "copy.jsonl", "copy.parquet"])
def test_times_survive_an_export(store, moments, tmp_path, name):
    store.export_to(tmp_path / name, cleared=True)
    with tqlite.open(tmp_path / "other") as other:
        other.import_from(tmp_path / name)
        assert history(other) == history(store)


def test_times_are_shown(store, moments):
    a, b = store.scan("p", cleared=True)
    frame = store.scan("p", cleared=True).to_pandas()
    assert [moment.timestamp() for moment in frame["put_at"]] == [a.put_at, b.put_at]
    assert frame["cleared_at"].isna().tolist() == [False, True]
    for command in (["ls", store.path, "p"], ["get", store.path, "p", "a", "b"]):
        lines = cli_json(*command, "--cleared")
        assert [(each["key"], each["put_at"], each["cleared_at"]) for each in lines] == history(
            store
        )
    shown = cli("get", store.path, "p", "a", "--cleared").stdout
    assert time.strftime("cleared %Y-%m-%d %H:%M:%S", time.localtime(a.cleared_at)) in shown


def test_a_field_keeps_its_column_name_beside_the_times(store):
    store.kv_put("a", "p", {"attempt": "mine"})
    [row] = store.scan("p").to_arrow().select(["attempt", "attempt_"]).to_pylist()
    assert row == {"attempt": "mine", "attempt_": 0}
