"""Epochs, peeks and loaded states, under each way of reading a dataset."""

import functools
import itertools
import json
import time

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import tqlite
from tqlite import Loader

COUNT = 41


class Wrapped(IterableDataset):
    """A dataset of the user's own around tqlite's."""

    def __init__(self, inner, laps=1):
        self.inner, self.laps = inner, laps

    def __iter__(self):
        for _ in range(self.laps):
            yield from self.inner


def start_late(worker):
    time.sleep(worker / 5)


READERS = {
    "itself": lambda dataset: dataset,
    "Loader": lambda dataset: Loader(dataset, threads=2),
    "no workers": lambda dataset: DataLoader(dataset, None),
    "workers": lambda dataset: DataLoader(dataset, None, num_workers=2),
    "persistent": lambda dataset: DataLoader(dataset, None, num_workers=2, persistent_workers=True),
    "one is late": lambda dataset: DataLoader(
        dataset,
        None,
        num_workers=2,
        persistent_workers=True,
        worker_init_fn=start_late,
    ),
    "wrapped": lambda dataset: DataLoader(Wrapped(dataset), None, num_workers=2),
}


def started_by(method):
    options = {"num_workers": 1, "multiprocessing_context": method, "persistent_workers": True}
    reader = functools.partial(DataLoader, batch_size=None, **options)
    return pytest.param(reader, id=method, marks=[pytest.mark.slow] if method == "spawn" else [])


each_reader = pytest.mark.parametrize(
    "reader",
    [
        *(pytest.param(reader, id=name) for name, reader in READERS.items()),
        *map(started_by, ["fork", "forkserver", "spawn"]),
    ],
)


@pytest.fixture
def make(store):
    store.kv_batch_put(list(map(str, range(COUNT))), "p", {"n": torch.arange(COUNT)})
    return lambda **options: store.dataset("p", **{"batch_size": 4, "shuffle": True} | options)


def numbers(batches):
    return [n for batch in batches for n in batch["n"].reshape(-1).tolist()]


def epoch(dataset, number):
    dataset.set_epoch(number)
    return numbers(dataset)


@each_reader
def test_each_pass_is_the_next_epoch_and_a_peek_is_no_pass(make, reader):
    share = {"rank": 1, "world_size": 4}  # So short that workers read all of it ahead.
    dataset, expected = make(**share), [epoch(make(**share), number) for number in range(4)]
    loader = reader(dataset)
    next(iter(loader))
    assert numbers(loader) == expected[0]
    assert numbers(itertools.islice(loader, len(dataset))) == expected[1]  # As Lightning does.
    next(iter(loader))
    assert numbers(itertools.islice(loader, 2)) == expected[2][:8]
    assert numbers(loader) == expected[3]
    dataset.set_epoch(1)
    assert numbers(loader) == numbers(loader) == expected[1]


def test_a_loader_that_starts_in_the_middle_of_anothers_pass_disturbs_nothing(make):
    train, val = (READERS["workers"](make(seed=seed)) for seed in (0, 1))
    for number in range(2):
        batches = iter(train)
        assert numbers(val) == epoch(make(seed=1), number)
        assert numbers(batches) == epoch(make(), number)


def test_a_dataset_that_loops_in_a_worker_gets_a_new_epoch_each_lap(make):
    loader = DataLoader(Wrapped(make(), laps=2), None, num_workers=1)
    assert numbers(loader) == epoch(make(), 0) + epoch(make(), 1)


@pytest.mark.parametrize("workers", [0, 3])
def test_samples_that_a_dataloader_batches_come_in_order_and_in_len_batches(make, workers):
    loader = DataLoader(make(batch_size=None), batch_size=6, num_workers=workers)
    for number in range(2):
        batches = list(loader)
        assert (len(batches), numbers(batches)) == (len(loader), epoch(make(), number))


@pytest.mark.parametrize(
    ("size", "drop_last", "total"), [(8, False, 41), (5, False, 42), (7, True, 42)]
)
def test_a_sample_repeats_only_if_a_rank_would_lack_a_batch(make, size, drop_last, total):
    datasets = [make(batch_size=None, rank=rank, world_size=2) for rank in range(2)]
    loaders = [DataLoader(dataset, size, drop_last=drop_last) for dataset in datasets]
    first, second = map(list, loaders)
    assert len(first) == len(second) == len(loaders[1])
    assert (len(numbers(first + second)), len(set(numbers(first + second)))) == (total, COUNT)


@pytest.mark.parametrize("workers", [0, 1])
def test_batching_twice_is_an_error(make, workers):
    with pytest.raises(ValueError, match="batch_size=None"):
        list(DataLoader(make(), num_workers=workers))
    assert len(list(DataLoader(Wrapped(make(keys=list("01234567"))), 2))) == 1


def state_after(dataset, batches):
    dataset.set_epoch(3)
    list(itertools.islice(dataset, batches))
    return json.loads(json.dumps(dataset.state_dict()))


@each_reader
def test_a_loaded_state_is_used_once(make, reader):
    dataset = make()
    loader = reader(dataset)
    list(loader)
    dataset.load_state_dict(state_after(make(), 7))
    next(iter(loader))
    assert numbers(loader) == epoch(make(), 3)[28:]
    assert numbers(loader) == epoch(make(), 4)


@pytest.mark.parametrize("batches", [11, 99])
@pytest.mark.parametrize("name", ["itself", "Loader", "workers"])
def test_a_state_from_the_end_of_an_epoch_leads_into_the_next(make, name, batches):
    state = state_after(make(), batches)
    for chosen, first in ((None, epoch(make(), 4)), (3, []), (4, epoch(make(), 4))):
        dataset = make()
        loader = READERS[name](dataset)
        dataset.load_state_dict(state)
        if chosen:
            dataset.set_epoch(chosen)
        assert numbers(loader) == first
        assert numbers(loader) == epoch(make(), chosen or 5)


def test_a_loader_that_has_begun_takes_a_state(make):
    state = state_after(make(), 7)
    with Loader(make()) as loader:
        for load in (loader.load_state_dict, loader.dataset.load_state_dict):
            next(loader)
            load(state)
            assert loader.state_dict() == state
            assert numbers([next(loader)]) == epoch(make(), 3)[28:32]
            assert loader.state_dict() == loader.dataset.state_dict() == state_after(make(), 8)


def test_a_state_beside_plain_workers_is_refused_until_their_pass_has_ended(make):
    dataset, resumed = make(), make()
    batches = iter(READERS["workers"](dataset))
    next(batches)
    with pytest.raises(tqlite.SnapshotError, match="StatefulDataLoader"):
        dataset.state_dict()
    list(batches)
    resumed.load_state_dict(dataset.state_dict())
    assert numbers(resumed) == epoch(make(), 1)


@pytest.mark.parametrize("taken", [3, 7, 99])
@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
def test_a_resumed_stateful_dataloader_goes_on_as_the_first_would(make, workers, persistent, taken):
    def new_loader():
        options = {"num_workers": workers, "persistent_workers": persistent}
        return StatefulDataLoader(make(batch_size=None), 6, **options)

    loader, resumed = new_loader(), new_loader()
    list(loader)
    seen = numbers(itertools.islice(loader, taken))
    resumed.load_state_dict(loader.state_dict())
    seen += numbers(resumed) + numbers(resumed)
    expected = [n for number in (1, 2, 3) for n in epoch(make(), number)]
    assert seen == expected[: COUNT * (3 if taken == 99 else 2)]


def test_a_state_from_before_workers_took_runs_resumes(make):
    state = state_after(make(), 7)
    del state["run"]
    dataset = make()
    dataset.load_state_dict(state)
    assert numbers(dataset) == epoch(make(), 3)[28:]
