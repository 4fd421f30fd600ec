"""Batches that a `DataLoader` collates, and their way out of its workers."""

import collections
import multiprocessing
import os
import resource
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from support import START_METHODS, jagged, rows, run, same
from tensordict import TensorDict
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset, default_collate
from torchdata.stateful_dataloader import StatefulDataLoader

from tqlite.data import sending
from tqlite.disk import libc

COUNT = 300
ALIKE = ["n", "x", "half", "flag", "empty", "text", "ids", "mixed", "deep"]
Pair = collections.namedtuple("Pair", "first second")


@pytest.fixture
def make(store):
    numbers = torch.arange(COUNT)
    fields = {
        "n": numbers,
        "x": torch.rand(COUNT, 3, 5),
        "half": torch.rand(COUNT, 2).bfloat16(),
        "flag": numbers % 2 == 0,
        "empty": torch.ones(COUNT, 0),
        "text": [f"text {n}" for n in range(COUNT)],
        "ids": [[n, n + 1] for n in range(COUNT)],
        "mixed": [n if n % 3 else n / 2 for n in range(COUNT)],
        "deep": {"er": torch.rand(COUNT, 2)},
        "ragged": jagged(torch.full((1 + n % 9,), n) for n in range(COUNT)),
        "mask": jagged(torch.ones(1 + n % 9) for n in range(COUNT)),
    }
    tags = [{"step": n, "name": str(n), "either": n if n % 2 else 0.5} for n in range(COUNT)]
    store.kv_batch_put(map(str, range(COUNT)), "p", fields, tags)
    return lambda **options: store.dataset("p", **{"shuffle": True, "fields": ALIKE} | options)


def by_hand(samples, size):
    samples = list(samples)
    return [default_collate(samples[at : at + size]) for at in range(0, len(samples), size)]


class Wrapped(IterableDataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        for sample in self.dataset:
            yield {**sample, "double": 2 * sample["n"]}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("size", [1, 7, 290])
def test_batches_are_those_of_the_default_collation(make, workers, size):
    options = {"tags": ["step", "name", "either"], "with_keys": True, "with_lengths": True}
    expected = by_hand(make(**options), size)
    for transform in (None, dict):
        loader = DataLoader(make(**options, transform=transform), size, num_workers=workers)
        assert same(list(loader), expected)
    whole = list(DataLoader(make(**options), size, num_workers=workers, drop_last=True))
    assert same(whole, expected[: COUNT // size])


@pytest.mark.parametrize("workers", [0, 2])
def test_datasets_around_ours_still_see_samples(make, workers):
    indexed, chosen = make().indexed(), [5, 3, 3, 200, 17]
    for dataset in (indexed, Subset(Subset(indexed, range(250)), chosen), ConcatDataset([indexed])):
        expected = by_hand((dataset[n] for n in range(len(dataset))), 4)
        assert same(list(DataLoader(dataset, 4, num_workers=workers)), expected)
    assert same(
        list(DataLoader(Wrapped(make()), 4, num_workers=workers)), by_hand(Wrapped(make()), 4)
    )
    assert same(list(DataLoader(indexed, None, num_workers=workers)), list(indexed))


@pytest.mark.parametrize("workers", [0, 2])
def test_ragged_samples_become_jagged_batches(make, workers):
    fields = ["n", "ragged", "mask"]
    batches = list(DataLoader(make(fields=fields), 13, num_workers=workers))
    assert len(batches[-1]["n"]) == 1
    for batch in batches:
        expected = [torch.full((1 + n % 9,), n) for n in batch["n"].tolist()]
        assert batch["ragged"].layout == torch.jagged
        assert same(rows(batch["ragged"] * batch["mask"].long()), expected)
        assert batch["ragged"].to_padded_tensor(0).shape[1] == max(map(len, expected))
    padded = next(iter(DataLoader(make(fields=fields, layout="padded"), 50, num_workers=workers)))
    assert padded["ragged"].shape == (50, 9)
    singly = list(DataLoader(make(fields=fields), 1, num_workers=workers))
    assert same(singly, by_hand(make(fields=fields), 1))


@pytest.mark.parametrize("workers", [0, 2])
def test_ragged_samples_that_cannot_become_jagged_name_the_fix(make, workers):
    fields = ["n", "ragged"]
    plain = make(fields=fields)
    for dataset in (make(fields=fields, transform=dict), plain.indexed(), Wrapped(plain)):
        batches = iter(DataLoader(dataset, 150, num_workers=workers))
        for _ in range(2):
            with pytest.raises(RuntimeError, match=r"ragged.*give batch_size to store\.dataset"):
                next(batches)
        assert list(batches) == []  # Or torch would take seconds to stop its workers.
    alike = [[0, 9, 18], [1, 10]]
    loader = DataLoader(plain.indexed(), batch_sampler=alike, num_workers=workers)
    assert [batch["ragged"].shape for batch in loader] == [(3, 1), (2, 2)]


def all_kinds(batch):
    x = batch["x"]
    twice = x + 1
    holes = torch.nested.narrow(x, 1, torch.tensor([0, 1]), torch.tensor([2, 1]), torch.jagged)
    return {
        "same": [twice, twice],
        "pair": Pair(x[0, 0, 0], x[:, :0]),
        "permuted": x.permute(0, 2, 1),
        "expanded": x[:1].expand(1 << 30, 3, 5),
        "strided": x[:, ::2, 1],
        "complex": torch.complex(x, x).conj(),
        "narrow": x.to(torch.float8_e4m3fn),
        "many": list(torch.arange(3000)),
        "arrays": [x.numpy(), x.numpy().T, x.numpy()[:, ::2], np.float32(3), b"\0" * 100_000],
        "learns": x.clone().requires_grad_(),
        "sparse": x.to_sparse(),
        "shared": x.clone().share_memory_(),
        "nested": [jagged([x[0], x[1, :1]]), holes],
        "tensordict": TensorDict({"x": x, "inner": {"y": x[:, 0]}}, [2]),
    }


def test_whatever_a_collate_fn_returns_arrives_as_it_was(make):
    options = {"fields": "x", "keys": ["1", "2"], "batch_size": 2}
    [made] = DataLoader(make(**options), None, collate_fn=all_kinds)
    [sent] = DataLoader(make(**options), None, collate_fn=all_kinds, num_workers=1)
    for name in ("same", "pair", "permuted", "strided", "complex", "narrow", "many", "arrays"):
        assert same(sent[name], made[name]), name
    assert sent["same"][0] is sent["same"][1]
    assert sent["permuted"].stride() == made["permuted"].stride()
    assert sent["expanded"].shape == made["expanded"].shape
    assert same(sent["expanded"][-1], made["expanded"][0])
    assert sent["learns"].requires_grad
    assert sent["shared"].is_shared()
    assert same(sent["sparse"].to_dense(), made["sparse"].to_dense())
    assert same(list(map(rows, sent["nested"])), list(map(rows, made["nested"])))
    assert same(sent["tensordict"].to_dict(), made["tensordict"].to_dict())


def with_default_collate(samples):
    return Pair(default_collate(samples), len(samples))


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize("start", START_METHODS)
def test_batches_are_ordinary_and_may_be_kept(make, kind, start):
    indexed = kind is StatefulDataLoader and start == "spawn"
    dataset, reference = (make().indexed() if indexed else make() for _ in range(2))
    options = {"num_workers": 1 if start == "spawn" else 3, "persistent_workers": True}
    loader = kind(
        dataset, 8, collate_fn=with_default_collate, multiprocessing_context=start, **options
    )
    kept = [batch for _ in range(2) for batch, _ in loader]
    assert len(outboxes()) == options["num_workers"]
    del loader
    assert same(kept, by_hand(reference, 8) + by_hand(reference, 8))
    assert type(kept[0]) is dict
    assert type(kept[0]["x"]) is torch.Tensor
    assert not kept[0]["x"].is_shared()
    second = kept[1]["x"].clone()
    kept[0]["x"].zero_()
    assert same(kept[1]["x"], second)


def test_changing_a_batch_does_not_disturb_the_gradients_of_another(make):
    weight, total = torch.ones(1, requires_grad=True), 0
    for batch in DataLoader(make(fields="x"), 4):
        total = total + (weight * batch["x"].mul_(2)).sum()
    total.backward()
    assert weight.grad.item() == pytest.approx(total.item(), rel=1e-4)


def outboxes():
    """The files through which this process's workers send."""
    folders = (Path(f"/proc/{child.pid}/fd") for child in multiprocessing.active_children())
    links = (link for folder in folders for link in folder.iterdir())
    return [link for link in links if "tqlite-batches" in os.path.realpath(link)]


def test_a_worker_holds_only_the_batches_on_their_way(make):
    dataset = make(batch_size=3, transform=lambda batch: batch["n"].new_ones(1 << 17))
    loader = DataLoader(dataset, None, num_workers=2, persistent_workers=True)
    assert sum(int(batch.sum()) for batch in loader) == 100 << 17
    assert 0 < sum(outbox.stat().st_blocks * 512 for outbox in outboxes()) < 10 << 20


@pytest.mark.parametrize("start", ["fork", "forkserver"])
@pytest.mark.parametrize("large", [torch.ones(1 << 18), "x" * (1 << 20)], ids=["tensor", "text"])
def test_a_worker_that_is_killed_with_batches_on_their_way_is_an_error(make, start, large):
    """Under a fork server no signal tells the loader, which would wait for a message's rest."""
    others = set(multiprocessing.active_children())
    dataset = make(batch_size=4, transform=lambda _: large)
    batches = iter(DataLoader(dataset, None, num_workers=1, multiprocessing_context=start))
    next(batches)
    time.sleep(0.2)
    [worker] = set(multiprocessing.active_children()) - others
    with pytest.raises(RuntimeError, match="worker"):
        worker.kill()
        worker.join()
        list(batches)
    assert "tqlite-batches" not in str(list(map(os.path.realpath, Path("/proc/self/fd").iterdir())))


def test_a_place_in_a_file_that_is_not_the_workers_is_refused(tmp_path):
    (other := tmp_path / "other").write_bytes(b"another process's file")
    with pytest.raises(ProcessLookupError):
        sending._receive(str(other), os.urandom(8), 0, 1)
    assert other.read_bytes() == b"another process's file"


@pytest.mark.parametrize("obstacle", ["no memory files", "a limit on file size"])
def test_batches_take_the_pipe_where_there_is_no_file(make, obstacle):
    def hinder(_):
        if obstacle == "no memory files":
            libc.memfd_create = None
        else:
            resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))

    options = {"worker_init_fn": hinder, "multiprocessing_context": "fork"}
    assert same(list(DataLoader(make(), 50, num_workers=2, **options)), by_hand(make(), 50))


def test_a_dataloader_inside_a_workers_dataset_gives_that_its_batches(make):
    loader = DataLoader(Wrapped(DataLoader(make(shuffle=False), 100)), None, num_workers=1)
    assert torch.cat([batch["double"] for batch in loader]).tolist() == list(range(0, 600, 2))


@pytest.mark.slow
def test_a_small_dev_shm_is_enough(store):
    store.kv_batch_put(map(str, range(64)), "p", {"x": torch.ones(64, 1 << 17)})
    program = """
        import multiprocessing, sys, tqlite
        from torch.utils.data import DataLoader, default_collate
        multiprocessing.set_start_method("fork")
        store = tqlite.open(sys.argv[1], readonly=True)
        own = lambda samples: default_collate(samples)
        for loader in (
            DataLoader(store.dataset("p"), 8, num_workers=2),
            DataLoader(store.dataset("p", transform=dict), 8, num_workers=2),
            DataLoader(store.dataset("p"), 8, num_workers=2, collate_fn=own),
            DataLoader(store.dataset("p").indexed(), 8, num_workers=2),
            DataLoader(store.dataset("p", batch_size=8), None, num_workers=2),
        ):
            print(sum(int(batch["x"].sum()) for batch in loader))
    """
    if os.geteuid() or subprocess.run(["unshare", "--mount", "true"]).returncode:
        pytest.skip("a /dev/shm of its own needs root")
    mount = 'mount -t tmpfs -o size=1m tmpfs /dev/shm && exec "$@"'
    command = ["unshare", "--mount", "sh", "-c", mount, "-", sys.executable, "-c"]
    done = run([*command, textwrap.dedent(program), store.path])
    assert done.stdout.split() == [str(64 << 17)] * 5


def test_batches_pass_through_the_thread_that_pins_them(make, monkeypatch):
    """Without a GPU, pinning itself is a stand-in. The thread and the queues are torch's."""
    if not torch.cuda.is_available():
        monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
        monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
        monkeypatch.setattr(torch.accelerator, "set_device_index", lambda _: None)
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *_: tensor.share_memory_())
        monkeypatch.setattr(torch.Tensor, "is_pinned", torch.Tensor.is_shared)
    batches = list(DataLoader(make(), 8, num_workers=2, pin_memory=True))
    assert all(batch["x"].is_pinned() for batch in batches)
    assert same(batches, by_hand(make(), 8))
