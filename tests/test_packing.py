"""`max_length`, `pad_side`, `with_masks` and `pack`."""

import collections
import itertools
import pickle
import random

import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import tqlite

SPAN = 100_000  # An element is its sample's number times this, plus its place and 1.


def documents(store, lengths, partition="p", first=0):
    rows = [n * SPAN + 1 + torch.arange(length) for n, length in enumerate(lengths, first)]
    fields = {"ids": rows, "twice": [2 * row for row in rows], "text": ["a"] * len(rows)}
    store.kv_batch_put(map(str, range(first, first + len(rows))), partition, fields)
    return sorted(torch.cat(rows).tolist())


def rows_of(items, name="ids"):
    return [row for item in items for row in item[name].reshape(-1, item[name].shape[-1]).tolist()]


def tokens(items):
    return [token for row in rows_of(items) for token in row if token]


def test_rows_are_cut_padded_on_either_side_and_masked(store):
    lengths = [1, 4, 0, 3]
    store.kv_batch_put(
        list("abcd"),
        "p",
        {
            "ids": [list(range(1, n + 1)) for n in lengths],
            "grid": [torch.ones(2, n) for n in lengths],
            "fixed": torch.ones(4, 5),
            "label": range(4),
        },
    )
    options = {"max_length": 3, "with_masks": True, "with_lengths": True}
    [right] = store.dataset("p", batch_size=4, **options)
    [left] = DataLoader(store.dataset("p", pad_side="left", pad_value=-1, **options), 4)
    assert right["ids"].tolist() == [[1, 0, 0], [1, 2, 3], [0, 0, 0], [1, 2, 3]]
    assert left["ids"].tolist() == [[-1, -1, 1], [1, 2, 3], [-1, -1, -1], [1, 2, 3]]
    for batch in (left, right):
        assert batch["_masks"]["ids"].equal(batch["ids"] > 0)
        assert batch["_masks"]["grid"].equal(batch["grid"][:, 1] > 0)
        assert batch["_lengths"]["grid"].tolist() == [1, 3, 0, 3]
        assert (batch["fixed"].shape, batch["_masks"]["fixed"].all()) == ((4, 5), True)
    cut = store.dataset("p", max_length=2, max_tokens=4, fields="ids")
    assert sorted(batch["ids"].offsets().diff().tolist() for batch in cut) == [[1, 0], [2, 2]]


def test_only_the_start_of_a_long_row_is_read(store):
    documents(store, [90_000, 80_000])
    with open(f"{store.path}/segments/00000001.seg", "r+b") as file:
        file.seek(400_000)
        original = file.read(1)
        file.seek(400_000)
        file.write(b"x")
        file.flush()
        [batch] = store.dataset("p", fields="ids", batch_size=2, max_length=3, layout="dense")
        with pytest.raises(tqlite.DamagedError, match="'0'"):
            list(store.dataset("p", fields="ids", batch_size=1, pack=1000))
        file.seek(400_000)
        file.write(original)
    assert batch["ids"].tolist() == [[1, 2, 3], [SPAN + 1, SPAN + 2, SPAN + 3]]
    packed = store.dataset("p", batch_size=3, pack=1000, shuffle=True)
    assert len(set(tokens(packed))) == 170_000


def test_packed_rows_split_samples_and_restart_their_positions(store):
    documents(store, [3, 0, 6, 1])
    options = {"pack": 4, "with_masks": True, "with_keys": True, "with_lengths": True}
    dataset = store.dataset("p", batch_size=9, pad_value={"twice": -100}, **options)
    [batch] = dataset
    assert (batch["ids"] % SPAN).tolist() == [[1, 2, 3, 1], [2, 3, 4, 5], [6, 1, 0, 0]]
    assert batch["position_ids"].tolist() == [[0, 1, 2, 0], [0, 1, 2, 3], [0, 0, 0, 1]]
    assert batch["twice"].equal(torch.where(batch["_masks"]["twice"], 2 * batch["ids"], -100))
    assert (batch["_key"], "text" in batch) == ([["0", "2"], ["2"], ["2", "3"]], False)
    assert batch["_lengths"]["ids"].tolist() == [4, 4, 2]
    assert (
        rows_of(dataset.indexed()) == rows_of(DataLoader(dataset.indexed(), 2)) == rows_of([batch])
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pack": 4, "fields": ["ids", "text"]}, "'text' cannot be packed"),
        ({"pack": 4, "fields": {"a": "ids", "b": ("ids", slice(1))}}, "key '0' differ in length"),
        ({"pack": 4, "max_tokens": 8}, "max_tokens"),
        ({"pack": 0}, "pack"),
        ({"pack": 4, "fields": {"position_ids": "ids"}}, "names two things"),
        ({"with_masks": True, "layout": "jagged"}, "layout='padded'"),
        ({"max_length": 2, "fields": "text"}, "max_length needs"),
        ({"pad_side": "top"}, "pad_side"),
    ],
)
def test_what_cannot_be_delivered_is_refused(store, options, message):
    documents(store, [3, 2])
    with pytest.raises(ValueError, match=message):
        store.dataset("p", **options)


def on_ranks(make, world, state=None):
    datasets = [make(rank=rank, world_size=world) for rank in range(world)]
    for dataset in datasets if state else ():
        dataset.load_state_dict(state)
    return datasets


@pytest.mark.parametrize("seed", range(40))
def test_packing_loses_no_token_on_any_ranks_and_through_any_resume(store, seed):
    rng = random.Random(seed)
    expected = documents(
        store, [rng.choice([0, 1, 7, 30]) for _ in range(rng.randint(1, 60))] + [9]
    )
    options = {"pack": rng.choice([8, 16]), "shuffle": rng.choice([False, True, "blocks"])}
    seen, state = [], None
    for is_last in (False, False, True):
        world, size = rng.randint(1, 5), rng.choice([None, 1, 3])
        make = lambda size=size, **ranks: store.dataset("p", batch_size=size, **options, **ranks)  # noqa: E731
        ranks = on_ranks(make, world, state)
        steps = None if is_last else rng.randint(1, 2)
        shares = [list(itertools.islice(dataset, steps)) for dataset in ranks]
        assert len(set(map(len, shares))) == 1
        assert not any(0 in row for share in shares for row in rows_of(share)[:-1])
        seen += [token for share in shares for token in tokens(share)]
        state = rng.choice(ranks).state_dict()
        if len(set(seen)) == len(expected):
            break
    repeats = collections.Counter(seen) - collections.Counter(expected)
    assert sorted(set(seen)) == expected
    assert not repeats or sum(map(bool, rows_of(shares[0])[-1])) < world  # Too few to share out.


@pytest.mark.parametrize("shuffle", [True, "blocks"])
def test_the_packed_stream_is_the_same_with_any_workers_and_resumes_in_them(store, shuffle):
    documents(store, [n % 23 for n in range(200)])

    def make(**options):
        return store.dataset("p", pack=16, shuffle=shuffle, **options)

    expected = rows_of(make(batch_size=4))
    assert rows_of(DataLoader(make(), 4, num_workers=2)) == expected
    assert (
        rows_of(tqlite.Loader(pickle.loads(pickle.dumps(make(batch_size=5))), threads=2))
        == expected
    )
    loaders = [StatefulDataLoader(make(batch_size=4), None, num_workers=2) for _ in range(2)]
    first = rows_of(itertools.islice(loaders[0], 7))
    loaders[1].load_state_dict(loaders[0].state_dict())
    assert first + rows_of(loaders[1]) == expected
    with pytest.raises(tqlite.SnapshotError, match="'pack': 16"):
        store.dataset("p", pack=8, shuffle=shuffle).load_state_dict(make().state_dict())
