"""What a dataset selects and delivers."""

import asyncio
import itertools
import math
import pickle

import numpy as np
import pytest
import torch
from support import Child, memory, python, rows, same
from torch.utils.data import DataLoader

import tqlite

COUNT = 101
KEYS = list(map(str, range(COUNT)))


def curve(n):
    return torch.arange(4 + n % 7) + n


@pytest.fixture
def filled(store):
    fields = {
        "n": torch.arange(COUNT),
        "curve": list(map(curve, range(COUNT))),
        "pair": torch.arange(2.0 * COUNT).reshape(-1, 2),
        "text": KEYS,
    }
    store.kv_batch_put(
        KEYS,
        "p",
        fields,
        [{"split": "val" if n % 10 == 0 else "train", "weight": n / 2} for n in range(COUNT)],
    )
    return store


def numbers(batches):
    return [batch["n"].tolist() for batch in batches]


@pytest.mark.parametrize("options", [{}, {"verify": True}, {"compression": "zstd"}])
def test_batches_hold_the_right_rows_in_the_right_layouts(filled, path, options):
    with tqlite.open(path, **options) as store:
        store.kv_batch_put(KEYS[::2], "p", {"curve": list(map(curve, range(0, COUNT, 2)))})
        dataset = store.dataset(
            "p",
            tags=["weight", "split"],
            batch_size=10,
            shuffle=True,
            with_keys=True,
            with_lengths=True,
        )
    batches = list(dataset)
    assert len(batches) == len(dataset) == 11
    assert sorted(n for batch in numbers(batches) for n in batch) == list(range(COUNT))
    for batch in batches:
        own = batch["n"].tolist()
        assert type(batch) is dict
        assert batch["curve"].layout == torch.jagged  # Even in the last batch, of one row.
        assert same(rows(batch["curve"]), list(map(curve, own)))
        assert batch["pair"].tolist() == [[2 * n, 2 * n + 1] for n in own]
        assert batch["text"] == batch["_key"] == list(map(str, own))
        assert batch["weight"].tolist() == [n / 2 for n in own]
        assert batch["split"] == ["val" if n % 10 == 0 else "train" for n in own]
        assert batch["_lengths"]["curve"].tolist() == [len(curve(n)) for n in own]


def test_samples_padding_transforms_and_the_indexed_view(filled):
    dataset = filled.dataset(
        "p",
        fields=["n", "curve", "text"],
        transform=lambda sample: sample | {"twice": 2 * sample["n"]},
    )
    expected = {"n": torch.tensor(3), "curve": curve(3), "text": "3", "twice": torch.tensor(6)}
    assert same(list(dataset)[3], expected)
    assert same(dataset.indexed()[3 - COUNT], expected)
    assert len(pickle.dumps(dataset.indexed()[3]["curve"])) < 600
    assert numbers(DataLoader(filled.dataset("p", fields="n").indexed(), batch_size=100))[1] == [
        100
    ]
    [batch] = filled.dataset(
        "p", keys=["1", "0"], fields="curve", batch_size=2, layout="padded", pad_value=-1
    )
    assert batch["curve"].tolist() == [[1, 2, 3, 4, 5], [0, 1, 2, 3, -1]]


@pytest.mark.parametrize("verify", [False, True])
@pytest.mark.parametrize(
    "index",
    [
        0,
        -1,
        slice(4),
        slice(2, None),
        slice(-3, None),
        slice(1, -1),
        slice(0, 4, 2),
        slice(None, None, -1),
        [3, 0],
    ],
)
def test_a_window_is_the_index_of_each_row(filled, path, index, verify):
    with tqlite.open(path, verify=verify) as store:
        [batch] = store.dataset("p", fields={"w": ("curve", index)}, batch_size=COUNT)
    expected = [torch.from_numpy(curve(n).numpy()[index, ...].copy()) for n in range(COUNT)]
    assert same(rows(batch["w"]), expected)
    assert batch["w"].is_nested == (len({row.shape for row in expected}) > 1)


def test_views_are_stored_by_name(filled, path):
    filled.add_view(
        "val",
        "p",
        fields={"x": ("curve", slice(2)), "y": "n"},
        tags=["weight"],
        where="split == 'val'",
    )
    filled.close()
    with tqlite.open(path) as store:
        [batch] = store.dataset(view="val", where=lambda tag: tag["weight"] < 6, batch_size=9)
        assert {name: value.tolist() for name, value in batch.items()} == {
            "x": [[0, 1], [10, 11]],
            "y": [0, 10],
            "weight": [0, 5],
        }
        with pytest.raises(TypeError, match="function"):
            store.add_view("no", "p", where=len)
        store.remove_view("val")
        assert store.info()["views"] == {}


def test_numbers_and_arrays_arrive_as_tensors_and_nested_fields_as_dicts(store):
    for n, reward in enumerate([1, 0.5]):
        store.kv_put(
            str(n),
            "p",
            {
                "reward": reward,
                "a": np.ones(n + 1, np.int16),
                "mixed": torch.ones([2] * n),
                "list": [n],
            },
        )
    store.kv_batch_put(
        ["0", "1"],
        "p",
        {"obs": {"eye": torch.eye(2)}, "image": [torch.ones(1, 2), torch.ones(2, 1)]},
    )
    [batch] = store.dataset("p", batch_size=2)
    assert batch["reward"].tolist() == [1, 0.5]
    assert same(rows(batch["a"]), [torch.ones(n, dtype=torch.int16) for n in (1, 2)])
    assert same(rows(batch["image"]), [torch.ones(1, 2), torch.ones(2, 1)])
    assert same(
        [batch["mixed"], batch["list"], batch["obs"]],
        [[torch.ones(()), torch.ones(2)], [[0], [1]], {"eye": torch.eye(2)}],
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"fields": ["n", "extra"]}, "'extra'.*100 of 101.*missing=\"skip\""),
        ({}, "'extra'"),
        ({"fields": "n", "tags": ["nope"]}, "tag 'nope'"),
        ({"keys": ["1", "nope"]}, "'nope'.*missing=\"skip\""),
        ({"fields": "nope", "missing": "skip"}, "empty.*'nope'"),
        ({"where": "weight < 0"}, "empty"),
        ({"fields": {"w": ("curve", slice(5))}}, "'curve' of key '0'.*too short"),
        ({"fields": {"w": ("text", 0)}}, "no window"),
        ({"fields": "curve", "layout": "dense"}, "'curve'.*shape"),
        ({"fields": "curve", "max_tokens": 9}, "key '6'.*max_tokens"),
        ({"fields": {"split": "n"}, "tags": ["split"]}, "'split' names two"),
        ({"fields": "n", "batch_size": 200, "tail": "drop"}, "empty"),
        ({"batch_size": 0}, "batch_size"),
        ({"rank": 2, "world_size": 2}, "rank"),
        ({"view": "nope"}, "view 'nope'"),
    ],
)
def test_errors_come_at_construction_and_name_the_cause(filled, options, cause):
    filled.kv_put("5", "p", {"extra": 1})
    with pytest.raises(ValueError, match=cause):
        filled.dataset("p", **options)


def test_skipping_logs_the_counts(filled, caplog):
    filled.kv_batch_put(["5", "7"], "p", {"extra": [1, 2]})
    assert numbers(filled.dataset("p", keys=["5", "6", "7", "nope"], missing="skip")) == [5, 7]
    assert "1 keys" in caplog.text
    assert "1 samples" in caplog.text


@pytest.mark.slow
def test_the_first_worker_that_a_program_spawns_follows_its_epochs(filled):
    program = """
        import sys, torch, tqlite
        dataset = tqlite.open(sys.argv[1]).dataset("p", fields="n", batch_size=101, shuffle=True)
        options = {"num_workers": 1, "multiprocessing_context": "spawn", "persistent_workers": True}
        loader = torch.utils.data.DataLoader(dataset, None, **options)
        for epoch in (0, 5):
            dataset.set_epoch(epoch)
            print(next(iter(loader))["n"].equal(next(iter(dataset))["n"]))
    """
    assert python(program, filled.path) == "True\nTrue\n"


@pytest.mark.parametrize(
    ("method", "persistent"),
    [
        *itertools.product(["fork", "forkserver"], [False, True]),
        pytest.param("spawn", True, marks=pytest.mark.slow),
    ],
)
def test_the_stream_of_batches_does_not_depend_on_workers(filled, method, persistent):
    dataset = filled.dataset("p", batch_size=8, shuffle=True, rank=1, world_size=2)
    loader = DataLoader(
        dataset,
        None,
        num_workers=3 if method == "fork" else 2,
        multiprocessing_context=method,
        persistent_workers=persistent,
    )
    epochs = []
    for epoch in range(2):
        dataset.set_epoch(epoch)
        batches = list(loader)
        epochs.append(numbers(batches))
        assert epochs[-1] == numbers(dataset)
        assert all(
            same(rows(batch["curve"]), list(map(curve, batch["n"].tolist()))) for batch in batches
        )
        filled.clear_partition("p")
        filled.compact()
    assert epochs[0] != epochs[1]


def test_ranks_come_from_the_environment_and_repeat_only_where_they_must(
    filled, monkeypatch, caplog
):
    monkeypatch.setenv("WORLD_SIZE", "4")
    shares = []
    for rank in range(4):
        monkeypatch.setenv("RANK", str(rank))
        shares += numbers(filled.dataset("p", keys=KEYS[:3], batch_size=2))
    assert shares == [[0], [1], [2], [0]]
    assert "repeating 1 of 3" in caplog.text
    assert len(filled.dataset("p", rank=0, world_size=1)) == COUNT


def test_a_snapshot_survives_appends_and_compaction_but_not_overwrites(filled):
    snapshot = pickle.loads(pickle.dumps(filled.dataset("p", fields="n").snapshot))
    filled.kv_put("later", "p", {"unscored": 1})
    filled.kv_put("3", "p", {"text": "changed"})
    filled.compact(compress=True)
    assert numbers(filled.dataset("p", fields="n", snapshot=snapshot)) == list(range(COUNT))
    filled.kv_put("3", "p", {"n": torch.tensor(-3)})
    with pytest.raises(tqlite.SnapshotError):
        filled.dataset("p", fields="n", snapshot=snapshot)


def test_a_workers_private_memory_stays_flat(store):
    store.kv_batch_put(list(map(str, range(100000))), "p", {"x": torch.ones(100000, 64)})
    dataset = store.dataset("p", batch_size=100, shuffle=True, with_keys=True)

    def growth():
        marks = [memory() for step, _ in enumerate(dataset) if step in (10, 999)]
        return marks[1] - marks[0]

    assert Child(growth).result() < 2 << 20


def test_one_row_never_changes_anothers_value_or_dtype(store):
    stamp = 1767225600123456789
    columns = {"small": [1, 0.5], "stamp": [stamp, math.nan], "flag": [True, 2]}
    tags = [{f"t_{name}": column[row] for name, column in columns.items()} for row in (0, 1)]
    arrays = {"a": [np.ones(1, np.float32), np.ones(1)], "u": [np.uint64(2**64 - 1), -1]}
    store.kv_batch_put(["a", "b"], "p", columns | arrays, tags)
    first, _ = store.dataset("p", tags=list(tags[0]))
    [batch] = store.dataset("p", tags=list(tags[0]), batch_size=2)
    for prefix in ("", "t_"):
        alone = [first[prefix + name] for name in columns]
        assert same(alone, [torch.tensor(1), torch.tensor(stamp), torch.tensor(True)])
        assert batch[f"{prefix}small"].tolist() == [1, 0.5]
        assert batch[f"{prefix}stamp"][0].item() == stamp
    assert same(batch["a"], [torch.ones(1), torch.ones(1, dtype=torch.float64)])
    assert [number.item() for number in batch["u"]] == [2**64 - 1, -1]


def test_lists_of_numbers_are_tensors_where_a_layout_or_length_is_asked_for(store):
    ids = [[7, 8, 9], [], [4]]
    others = {"text": list("abc"), "calls": [[], [], [{"name": "f"}]], "w": [[1], [0.5], [2]]}
    store.kv_batch_put(list("abc"), "p", {"ids": ids} | others)
    store.kv_put("d", "p", {"ids": torch.tensor([5, 6]), "text": "d", "calls": [], "w": [3]})
    padded = torch.tensor([[7, 8, 9], [-1, -1, -1], [4, -1, -1], [5, 6, -1]])
    options = {"layout": "padded", "pad_value": -1}
    [batch] = store.dataset("p", batch_size=4, with_lengths=True, **options)
    got = store.kv_batch_get(list("abcd"), "p", **options)
    for result in (batch, got):
        assert same(result["ids"], padded)
        assert result["w"].tolist() == [[1], [0.5], [2], [3]]
        assert list(result["calls"]) == [*others["calls"], []]
    assert batch["_lengths"]["ids"].tolist() == [3, 0, 1, 2]
    by_tokens = store.dataset("p", fields="ids", max_tokens=4)
    assert [batch["ids"].values().tolist() for batch in by_tokens] == [[7, 8, 9], [5, 6, 4], []]
    [window] = store.dataset("p", keys="a", fields={"x": ("ids", slice(1, 3))})
    assert window["x"].tolist() == [8, 9]
    assert [sample["ids"] for sample in store.dataset("p", keys=list("abc"))] == ids
    assert rows(store.kv_batch_get(list("abc"), "p").get("ids")) == ids


def test_lists_that_no_dtype_holds_are_not_rounded_into_one(store):
    store.kv_batch_put(["a", "b"], "p", {"x": [[2**53 + 1], [0.5]]})
    with pytest.raises(ValueError, match=r"'x'.*dtype"):
        store.dataset("p", batch_size=2, layout="padded")
    with pytest.raises(ValueError, match=r"'x'.*dtype"):
        store.kv_batch_get(["a", "b"], "p", layout="dense")


def test_a_view_delivers_only_its_own_fields(filled):
    filled.kv_batch_put(KEYS, "p", {"obs": {"a": torch.ones(COUNT), "b": torch.zeros(COUNT)}})
    filled.add_view("v", "p", fields={"x": "n", "seen": "obs"})
    sample = next(iter(filled.dataset(view="v", fields=[("seen", "b")])))
    assert same(sample, {"seen": {"b": torch.tensor(0.0)}})
    for outside in ("text", "n"):
        with pytest.raises(tqlite.FieldNotFoundError, match=f"'{outside}'.*view.*'x', 'seen'"):
            filled.dataset(view="v", fields=outside)


def test_a_key_comes_as_often_as_it_was_asked_for(filled):
    assert numbers(filled.dataset("p", keys=["3", "1", "3"], batch_size=9)) == [[3, 1, 3]]


@pytest.mark.parametrize(
    "index",
    [
        np.s_[1, 2],
        np.s_[:2, 1:],
        np.s_[..., 0],
        np.s_[0, :, [2, 0]],
        np.s_[-1, ..., ::2],
        np.s_[:, 1],
    ],
)
def test_a_window_may_have_several_dimensions(store, index):
    cubes = [torch.arange(length * 12).reshape(length, 3, 4) for length in (2, 3)]
    store.kv_batch_put(["a", "b"], "p", {"cube": cubes})
    store.add_view("v", "p", fields={"w": ("cube", index)})
    [batch] = store.dataset(view="v", batch_size=2)
    assert same(rows(batch["w"]), [cube[index] for cube in cubes])
    for wrong, cause in ((np.s_[0, 0, 0, 0], "too few"), (np.s_[:, 3], "too short")):
        with pytest.raises(ValueError, match=cause):
            store.dataset("p", fields={"w": ("cube", wrong)})


def stop(*_):
    raise StopIteration


def test_stop_iteration_from_users_code_is_an_error(filled):
    stopping = filled.dataset("p", transform=stop)
    for use in (
        lambda: list(stopping),
        lambda: list(DataLoader(stopping, None, num_workers=1)),
        lambda: list(DataLoader(stopping.indexed(), 4)),
        lambda: list(tqlite.Loader(filled.dataset("p", batch_size=4, transform=stop))),
        lambda: filled.dataset("p", where=stop),
        lambda: asyncio.run(filled.async_kv_put("k", "q", {"x": 1}, data_parser=stop)),
    ):
        with pytest.raises(RuntimeError, match="raised StopIteration"):
            use()
    with pytest.raises(IndexError):
        list(filled.dataset("p", transform=lambda _: [][0]).indexed())


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.device("meta")])
@pytest.mark.slow
def test_ambient_modes_do_not_leak_into_a_dataset(filled, mode):
    filled.kv_batch_put(
        KEYS, "p", {"grid": [torch.ones(1 + n % 2, 1 + n % 3) for n in range(COUNT)]}
    )
    with mode():
        samples = iter(filled.dataset("p", shuffle=True, with_lengths=True))
        next(samples)
        padded = filled.dataset("p", batch_size=4, layout="padded", pad_value=-1)
        ragged = next(iter(filled.dataset("p", batch_size=4)))
    padded.set_epoch(1)
    later = next(samples)
    assert not any(later[name].is_inference() for name in ("n", "curve"))
    assert later["_lengths"]["curve"].item() == len(later["curve"])
    assert next(iter(padded))["curve"][0].tolist() == [0, 1, 2, 3, -1, -1, -1]
    assert (ragged["curve"].device.type, ragged["grid"].device.type) == ("cpu", "cpu")
