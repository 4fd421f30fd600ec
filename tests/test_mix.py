"""`tqlite.mix`."""

import collections
import itertools

import pytest
import torch
from support import on_two_ranks
from test_packing import SPAN, documents, on_ranks, rows_of, tokens
from torch.utils.data import DataLoader

import tqlite
from tqlite.disk import prefetch


@pytest.fixture
def stores(store, tmp_path):
    """Samples 0 to 9 in one, and 100 to 139 in the other."""
    with tqlite.open(tmp_path / "other") as other:
        documents(store, [2] * 10)
        documents(other, [1 + n % 5 for n in range(40)], first=100)
        yield store, other


def mixed(stores, weights=None, samples=None, **options):
    return tqlite.mix([each.dataset("p", **options) for each in stores], weights, samples=samples)


def numbers(items):
    rows = [
        row
        for item in items
        for row in (item["ids"].unbind() if item["ids"].ndim > 1 else [item["ids"]])
    ]
    return [int(row[0]) // SPAN for row in rows]


def test_without_weights_it_is_the_union(stores):
    everything = [*range(10), *range(100, 140)]
    assert numbers(mixed(stores)) == numbers(mixed(stores).indexed()) == everything
    for each, score in zip(stores, (1, 0.5), strict=True):
        keys = list(each.kv_list("p")["p"])
        each.kv_batch_put(keys, "p", {"y": [score] * len(keys)}, [{"s": score}] * len(keys))
    [batch] = mixed(stores, batch_size=50, shuffle=True, with_keys=True, tags="s", with_masks=True)
    assert list(map(int, batch["_key"])) == numbers([batch]) != everything
    assert batch["twice"].equal(2 * batch["ids"])
    assert batch["_masks"]["ids"].equal(batch["ids"] > 0)
    assert (
        batch["y"].tolist()
        == batch["s"].tolist()
        == [0.5 if n > 9 else 1 for n in numbers([batch])]
    )
    nested = tqlite.mix([mixed(stores), stores[0].dataset("p")], [0, 1], samples=3)
    assert numbers(nested) == [0, 1, 2]


@pytest.mark.parametrize("shuffle", [False, True, "blocks"])
def test_a_source_repeats_nothing_before_it_has_given_everything(stores, shuffle, monkeypatch):
    monkeypatch.setattr(prefetch, "are_cold", lambda *_: True)
    dataset, seen = mixed(stores, [1, 1], 30, shuffle=shuffle, batch_size=4), []
    for _ in range(8):
        epoch = numbers(dataset)
        assert (len(dataset), sum(n < 100 for n in epoch), len(epoch)) == (8, 15, 30)
        seen += epoch
        for source in (range(10), range(100, 140)):
            counts = [seen.count(n) for n in source]
            assert max(counts) - min(counts) <= 1
    if shuffle != "blocks":
        small = [n for n in seen if n < 100]
        assert all(len(set(small[at : at + 10])) == 10 for at in range(0, len(small), 10))
    assert (seen[:4] == [0, 100, 1, 101]) == (not shuffle)


@pytest.mark.parametrize("shuffle", [True, "blocks"])
@pytest.mark.parametrize("batching", [{"batch_size": 3}, {"max_tokens": 9}, {"pack": 4}])
def test_a_mix_resumes_under_another_world_size_after_appends(stores, shuffle, batching):
    def make(**ranks):
        return mixed(stores, [2, 1], shuffle=shuffle, **batching, **ranks)

    def counted(items):
        return collections.Counter(tokens(items) if "pack" in batching else numbers(items))

    expected = counted(make())
    ranks = on_ranks(make, 2)
    before = [item for dataset in ranks for item in itertools.islice(dataset, 2)]
    documents(stores[0], [2] * 5, first=10)
    rest = [list(dataset) for dataset in on_ranks(make, 3, ranks[1].state_dict())]
    assert len(set(map(len, rest))) == 1
    assert counted(before + [item for share in rest for item in share]) == expected
    with pytest.raises(tqlite.SnapshotError, match="shares"):
        mixed(stores, [1, 2], shuffle=shuffle, **batching).load_state_dict(ranks[0].state_dict())


def test_a_packed_mix_is_the_same_in_workers(stores):
    def make():
        return mixed(stores, [3, 1], shuffle=True, pack=8)

    assert rows_of(DataLoader(make(), 2, num_workers=2)) == rows_of(make())
    assert any(min(row) < 10 * SPAN < max(row) for row in rows_of(make()))


@pytest.mark.slow
def test_real_ranks_share_a_mix_and_find_out_if_theirs_differ(store, tmp_path):
    expected = documents(store, [3] * 20) + documents(store, [5] * 20, "q", 100)
    body = """
sources = [store.dataset(name, pack=4, batch_size=2, shuffle=True) for name in "pq"]
torch.distributed.init_process_group("gloo")
result = [[n for batch in tqlite.mix(sources) for n in batch["ids"].flatten().tolist()]]
result.append(error_of(lambda: list(tqlite.mix(sources, [1, 1 + torch.distributed.get_rank()]))))
"""
    first, second = on_two_ranks(tmp_path, body)
    assert sorted(first[0] + second[0]) == expected
    assert "shares" in first[1]


def test_sources_that_disagree_are_refused(stores):
    one, other = stores
    other.kv_put("0", "int32", {"ids": torch.ones(2, dtype=torch.int32)})
    for sources, weights, message in [
        ([one.dataset("p"), other.dataset("p", batch_size=2)], None, "source 1 has batch_size=2"),
        ([one.dataset("p"), other.dataset("p", fields="ids")], None, "deliver 'text', 'twice'"),
        ([one.dataset("p")], [1, 2], "weights must be 1 numbers"),
        ([one.dataset("p"), other.dataset("p")], [1, 1e-6], "source 1 .* none"),
        ([mixed(stores, [1, 2])], None, "a mix with weights"),
        (one.dataset("p"), None, "list of tqlite's datasets"),
        (
            [one.dataset("p", fields="ids", pack=2), other.dataset("int32", pack=2)],
            None,
            "one dtype",
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            tqlite.mix(sources, weights)
