"""Resuming, the loader, and real ranks."""

import asyncio
import collections
import dataclasses
import itertools
import json
import sys
import threading
import time

import pytest
import torch
from support import jagged, rows, run, same, torchrun
from tensordict import NonTensorStack, TensorDict, tensorclass
from torchdata.stateful_dataloader import StatefulDataLoader

import tqlite
from tqlite import Loader


@pytest.fixture
def make(store):
    store.kv_batch_put(
        list(map(str, range(101))),
        "p",
        {"n": torch.arange(101), "r": jagged(torch.ones(1 + n % 9) for n in range(101))},
    )
    return lambda **options: store.dataset("p", **{"batch_size": 8, "shuffle": True} | options)


def numbers(batches):
    return [batch["n"].tolist() for batch in batches]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("taken", [5, 13, 99])
def test_stateful_dataloader_resumes_mid_epoch_and_at_the_boundary(make, store, workers, taken):
    dataset = make()
    dataset.set_epoch(3)
    whole, loader = numbers(dataset), StatefulDataLoader(dataset, None, num_workers=workers)
    first = numbers(itertools.islice(loader, taken))
    state = loader.state_dict()
    dataset.set_epoch(4)
    following = numbers(dataset)
    if taken < 13:
        store.kv_put("appended", "p", {"n": torch.tensor(-1), "r": torch.ones(1)})
    dataset = make()
    loader = StatefulDataLoader(dataset, None, num_workers=workers)
    loader.load_state_dict(state)
    if taken < 13:
        assert first + numbers(loader) == whole
    else:
        dataset.set_epoch(4)
        assert sorted(numbers(loader)) == sorted(following)  # It may begin with another worker.


@pytest.mark.parametrize("options", [{}, {"batch_size": None, "max_tokens": 30}])
def test_loader_resumes_under_another_world_size(make, store, options):
    seen = []
    for rank in range(2):
        loader = Loader(make(rank=rank, world_size=2, **options), prefetch=4)
        loader.set_epoch(1)
        seen += numbers(itertools.islice(loader, 3))
        state = json.loads(json.dumps(loader.state_dict()))
    store.kv_put("appended", "p", {"n": torch.tensor(-1), "r": torch.ones(1)})
    steps = set()
    for rank in range(3):
        loader = Loader(make(rank=rank, world_size=3, **options), threads=2)
        loader.load_state_dict(state)
        assert loader.state_dict()["epoch"] == 1
        seen += (rest := numbers(loader))
        steps.add(len(rest))
    assert sorted(n for batch in seen for n in batch) == list(range(101))
    assert len(steps) == 1


@pytest.mark.parametrize("options", [{}, {"batch_size": None, "max_tokens": 60}])
def test_blocks_keep_a_datasets_promises(store, options):
    def make(rank, world_size):
        place = {"rank": rank, "world_size": world_size}
        return store.dataset("p", shuffle="blocks", **{"batch_size": 8} | options | place)

    fields = {"n": torch.arange(3001), "r": jagged(torch.ones(1 + n % 9) for n in range(3001))}
    store.kv_batch_put(map(str, range(3001)), "p", fields)
    dataset = make(1, 2)
    first, second = numbers(dataset), numbers(dataset)
    assert first != second
    assert numbers(torch.utils.data.DataLoader(make(1, 2), None, num_workers=3)) == first
    seen = []
    for dataset in (make(0, 2), make(1, 2)):
        seen += numbers(itertools.islice(dataset, 30))
    state, steps = json.loads(json.dumps(dataset.state_dict())), set()
    for dataset in (make(rank, 3) for rank in range(3)):
        dataset.load_state_dict(state)
        seen += (rest := numbers(dataset))
        steps.add(len(rest))
    assert sorted(n for batch in seen for n in batch) == list(range(3001))
    assert len(steps) == 1
    with pytest.raises(tqlite.SnapshotError, match="blocks"):
        store.dataset("p", shuffle=True).load_state_dict(state)
    with pytest.raises(tqlite.InvalidInputError, match="True, False or 'blocks'"):
        store.dataset("p", shuffle="block")


def test_a_state_of_other_data_or_another_seed_is_refused(make):
    state = make().state_dict()
    for options in ({"seed": 1}, {"keys": list(map(str, range(1, 101)))}, {"fields": "n"}):
        with pytest.raises(tqlite.SnapshotError):
            make(**options).load_state_dict(state)


def test_errors_are_raised_in_the_consumer_and_break_stops_the_threads(make):
    def transform(batch):
        if batch["n"][0] == 16:
            raise KeyError("third")
        return batch

    seen, finals = [], []
    with pytest.raises(KeyError, match="third"):
        seen.extend(Loader(make(shuffle=False, transform=transform), on_final=finals.append))
    for _ in Loader(make(), on_final=finals.append):
        break
    assert (len(seen), [stats.num_items for stats in finals]) == (2, [2, 1])
    assert not [
        thread
        for thread in threading.enumerate()
        if thread.name in ("tqlite-loader", "tqlite-stats")
    ]


@pytest.mark.parametrize("ask", ["next(loader)", "next(batches := iter(loader))"])
@pytest.mark.slow
def test_a_program_may_exit_in_the_middle_of_an_iteration_in_silence(make, path, ask):
    code = f"""
import sys, torch, tqlite
def busy(batch):
    torch.rand(500, 500).svd()
    return batch
loader = tqlite.Loader(tqlite.open(sys.argv[1]).dataset("p", batch_size=2, transform=busy))
print({ask}["n"].tolist())
"""
    done = run([sys.executable, "-c", code, path])
    assert (done.stdout, done.stderr) == ("[0, 1]\n", "")


def test_the_queue_is_bounded(make):
    made = []
    with Loader(make(transform=lambda batch: made.append(1) or batch), prefetch=2) as loader:
        next(loader)
        time.sleep(0.2)
        assert len(made) <= 4


@pytest.mark.parametrize("slow", ["data", "training"])
def test_stats_say_which_side_waits(make, slow):
    reports = []

    def report(stats):
        reports.append(threading.current_thread())
        raise RuntimeError("a broken callback stops nothing")

    dataset = make(fields="n", transform=lambda batch: time.sleep(0.03 * (slow == "data")) or batch)
    loader = Loader(dataset, interval=0.05, on_interval=report)
    for _ in loader:
        time.sleep(0.03 * (slow == "training"))
    stats = loader.stats
    waiting, busy = (stats.consumer_wait, stats.producer_wait)[:: 1 if slow == "data" else -1]
    assert (stats.num_items, stats.num_bytes, stats.qps) == (13, 808, 13 / stats.elapsed)
    assert waiting.p99 >= waiting.p90 > 0.02 > busy.mean
    assert (stats.occupancy_rate > 0.5) == (slow == "training")
    assert len(reports) > 1
    assert threading.current_thread() not in reports


needs_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("device", ["cpu", "meta", pytest.param("cuda", marks=needs_a_gpu)])
def test_batches_arrive_on_the_device(make, device):
    for moved, batch in zip(Loader(make(), device=device), make(), strict=True):
        assert moved["n"].device.type == moved["r"].device.type == device
        assert device == "meta" or same(rows(moved["r"].cpu()), rows(batch["r"]))


RANKS = """
import json, os, sys, threading, torch, torch.distributed as dist, tqlite
from torch.utils.data import DataLoader

store, stop = tqlite.open(sys.argv[1]), threading.Event()

def append():
    for n in range(101, 5000):
        store.kv_put(str(n), "p", {"n": torch.tensor(n), "r": torch.ones(1)})
        if stop.wait(0.001):
            return

writer = threading.Thread(target=append if os.environ["RANK"] == "0" else int)
writer.start()
early = store.dataset("p", batch_size=8)
dist.init_process_group("gloo")
dataset = store.dataset("p", batch_size=8, shuffle=True)
stop.set()
writer.join()
seen = []
for batch in DataLoader(dataset, None, num_workers=3, multiprocessing_context="fork"):
    dist.all_reduce(torch.ones(1))
    seen += batch["n"].tolist()
errors = []
rank = dist.get_rank()
for options in ({"keys": ["1", "2", str(3 + rank)]}, {"fields": ["n", "nope"][: 1 + rank]}):
    try:
        store.dataset("p", **options)
    except ValueError as error:
        errors.append(str(error))
with open(f"rank{rank}.json", "w") as file:
    json.dump([seen, dataset.snapshot, early.snapshot, errors], file)
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_two_real_ranks_agree_while_a_writer_appends(make, path, tmp_path):
    (tmp_path / "ranks.py").write_text(RANKS)
    torchrun("ranks.py", path, cwd=tmp_path)
    first, second = (json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in range(2))
    assert first[1:3] == second[1:3]
    assert sorted(first[0] + second[0]) == list(range(first[1][0]))
    for mismatch, failure in (first[3], second[3]):
        assert "different snapshots" in mismatch
        assert "'nope'" in failure


@dataclasses.dataclass(frozen=True)
class Pair:
    x: torch.Tensor
    name: str


@tensorclass
class Step:
    x: torch.Tensor
    name: str


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=needs_a_gpu)])
def test_moving_a_batch_keeps_its_types_and_leaves_it_alone(device):
    x = torch.ones(2)
    table = TensorDict({"x": x, "r": jagged([x, x[:1]]), "name": NonTensorStack(1, 2)}, [2], "cpu")
    batch = {
        "table": table.lock_(),
        "dict": collections.UserDict(x=x),
        "pair": Pair(x, "a"),
        "step": Step(x, "a", batch_size=[2]),
        "list": [x],
    }

    def tensors(batch):
        by_name = [batch["table"]["x"], batch["table"]["r"], batch["dict"]["x"]]
        return [*by_name, batch["pair"].x, batch["step"].x, *batch["list"]]

    [moved] = Loader([batch], device=device)
    assert list(map(type, moved.values())) == list(map(type, batch.values()))
    assert {tensor.device.type for tensor in tensors(batch)} == {"cpu"}
    assert {part.device.type for part in [*tensors(moved), moved["table"]]} == {device}
    assert (moved["table"].get("name").tolist(), moved["step"].name) == ([1, 2], "a")


def test_an_interval_is_reported_by_itself_and_async_callbacks_are_awaited():
    def source():
        yield from range(3000)
        for item in range(10):
            time.sleep(0.05)
            yield item

    intervals, finals = [], []

    async def final(stats):
        await asyncio.sleep(0)
        finals.append(stats)

    list(Loader(source(), interval=0.2, on_interval=intervals.append, on_final=final))
    assert [stats.num_items for stats in finals] == [3010]
    assert sum(stats.num_items for stats in intervals) <= 3010
    assert intervals[-1].consumer_wait.p90 > 0.03 > finals[0].consumer_wait.p90
