"""Putting tensors that are on a GPU, and bringing batches to one."""

import asyncio
import threading
import time

import pytest
import torch
from support import column, jagged, python, rows, same
from tensordict import TensorDict
from torch.utils.data import DataLoader

import tqlite
from tqlite import Loader

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

KEYS = list(map(str, range(16)))
RAGGED = [torch.arange(1.0 + n) for n in range(16)]


def on_gpu(tensors):
    return [tensor.cuda() for tensor in tensors]


def computed_late(*shape):
    """Ones, once the current stream has come to them, and until then zeros."""
    late = torch.zeros(shape, device="cuda")
    torch.cuda.synchronize()
    torch.cuda._sleep(10**9)
    return late.add_(1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.bool])
def test_each_kind_of_column_comes_back_on_the_cpu(store, dtype):
    dense, ragged = torch.randn(16, 3).to(dtype), [row.to(dtype) for row in RAGGED]
    fields = {
        "dense": dense.cuda(),
        "transposed": dense.T.contiguous().cuda().T,
        "jagged": jagged(ragged).cuda(),
        "list": on_gpu(ragged),
        "dicts": [{"x": row} for row in on_gpu(ragged)],
    }
    store.kv_batch_put(KEYS, "p", fields)
    assert same(column(store, KEYS, "p", "dense"), list(dense))
    assert same(column(store, KEYS, "p", "transposed"), list(dense))
    assert same(column(store, KEYS, "p", "jagged"), ragged)
    assert same(column(store, KEYS, "p", "list"), ragged)
    assert same(column(store, KEYS, "p", "dicts"), [{"x": row} for row in ragged])


def test_a_models_outputs_are_put_as_they_are(store):
    scores = torch.nn.Linear(1, 1, device="cuda")(torch.rand(16, 1, device="cuda"))[:, 0]
    batch = TensorDict({"score": scores}, [16], device="cuda")
    store.kv_batch_put(KEYS, "p", batch, [{"score": score} for score in scores])
    assert store.kv_batch_get(KEYS, "p")["score"].tolist() == scores.tolist()
    assert [tag["score"] for tag in store.kv_list()["p"].values()] == scores.tolist()


def test_an_image_that_rollouts_share_is_stored_once(store):
    image = torch.rand(1 << 18)
    store.kv_batch_put(KEYS, "p", {"image": [image.cuda()] * 16})
    assert store.info()["shared_bytes"] >= 15 * image.nbytes
    assert all(row.equal(image) for row in column(store, KEYS, "p", "image"))


@pytest.mark.parametrize("length", [4, 1 << 24])
@pytest.mark.parametrize("how", ["sync", "async", "client", "buffer"])
def test_a_put_waits_for_the_callers_stream(path, how, length):
    tqlite.init(path=path)
    store = tqlite.current_store()
    buffer = store.from_schema("p", batch_size=[2])
    with torch.cuda.stream(torch.cuda.Stream()):
        fields = TensorDict({"x": computed_late(2, length)}, [2])
        if how == "sync":
            store.kv_batch_put(["a", "b"], "p", fields)
        elif how == "async":
            asyncio.run(store.async_kv_batch_put(["a", "b"], "p", fields))
        elif how == "client":
            asyncio.run(tqlite.get_client().async_put(fields, partition_id="p"))
        else:
            buffer[:] = fields
            buffer.commit()
    keys = list(store.kv_list()["p"])
    assert store.kv_batch_get(keys, "p", layout="dense")["x"].equal(torch.ones(2, length))


def test_a_simulation_fills_a_buffer_by_an_index_on_the_gpu(store):
    buffer = store.from_schema("sim", {"x": ([2], torch.float32)}, batch_size=[4])
    chosen = torch.tensor([3, 1], device="cuda")
    buffer[chosen] = {"x": torch.ones(2, 2, device="cuda")}
    buffer[torch.arange(4, device="cuda") == 0] = {"x": torch.full((1, 2), 2.0, device="cuda")}
    buffer[2] = {"x": torch.full((2,), 3.0, device="cuda")}
    assert buffer[:]["x"][:, 0].tolist() == [2, 1, 3, 1]
    assert buffer[chosen]["x"].tolist() == [[1, 1], [1, 1]]
    assert buffer.commit(rows=chosen).keys == ["3", "1"]


def test_map_stores_what_a_gpu_computes(store):
    store.kv_batch_put(KEYS, "p", {"x": torch.arange(16)})
    store.map("p", lambda batch: {"y": batch["x"].cuda() * 2}, outputs="y", batch_size=5)
    assert store.kv_batch_get(KEYS, "p")["y"].tolist() == list(range(0, 32, 2))


def test_jagged_fields_can_be_multiplied_on_the_gpu(store):
    store.kv_batch_put(KEYS, "p", {"a": RAGGED, "b": RAGGED})
    [batch] = Loader(store.dataset("p", batch_size=16), device="cuda")
    assert same(rows((batch["a"] * batch["b"]).cpu()), [row * row for row in RAGGED])


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("batched_by", ["dataset", "loader"])
def test_a_data_loader_pins_ragged_batches(store, workers, batched_by):
    store.kv_batch_put(KEYS, "p", {"a": RAGGED, "b": RAGGED, "n": torch.arange(16)})
    sizes = (16, None) if batched_by == "dataset" else (None, 16)
    dataset = store.dataset("p", batch_size=sizes[0])
    [batch] = DataLoader(dataset, sizes[1], num_workers=workers, pin_memory=True)
    assert batch["n"].is_pinned()
    assert batch["a"].values().is_pinned()
    assert same(rows(batch["a"].cuda().cpu()), RAGGED)


@pytest.mark.parametrize("threads", [1, 3])
def test_a_batch_is_not_overwritten_while_the_gpu_lags_behind(store, threads):
    keys = list(map(str, range(64)))
    store.kv_batch_put(keys, "p", {"x": torch.arange(64).repeat(1 << 16, 1).T})
    sums = []
    for batch in Loader(store.dataset("p", batch_size=1), device="cuda", threads=threads):
        torch.cuda._sleep(10**7)
        sums.append(batch["x"].sum())
    assert torch.stack(sums).tolist() == [n << 16 for n in range(64)]


def test_a_batch_waits_for_a_transform_that_uses_the_gpu(store):
    store.kv_put("a", "p", {"x": 1})
    dataset = store.dataset("p", transform=lambda _: {"x": computed_late(4)})
    with torch.cuda.stream(torch.cuda.Stream()):
        assert [batch["x"].tolist() for batch in Loader(dataset, device="cuda")] == [[1.0] * 4]


def test_strided_rows_arrive_on_the_last_gpu_and_leave_the_first_alone():
    last, grids = torch.cuda.device_count() - 1, [torch.rand(1, 2), torch.rand(2, 1)]
    devices = []

    def source():
        for _ in range(2):
            devices.append(torch.cuda.current_device())
            yield torch.nested.nested_tensor(grids)

    for batch in Loader(source(), device=f"cuda:{last}"):
        assert same([row.cpu() for row in batch.unbind()], grids)
    assert devices == [last, last]


@pytest.mark.parametrize("device", [None, "cuda"])
def test_a_transform_runs_on_the_trainers_gpu_and_beside_its_work(store, device):
    last = torch.cuda.device_count() - 1
    store.kv_batch_put(KEYS, "p", {"x": torch.arange(16.0)})
    dataset = store.dataset("p", transform=lambda sample: (sample["x"].cuda() + 1).cpu())
    with torch.cuda.device(last):
        places = store.dataset("p", transform=lambda sample: sample["x"].cuda().device.index)
        assert set(Loader(places, device=device)) == {last}
        list(Loader(dataset, device=device))  # Loading a kernel waits for the whole device.
        loader = Loader(dataset, device=device)
        next(loader)
        torch.cuda._sleep(10**10)
        trainers_work = torch.cuda.current_stream().record_event()
        later = [next(loader) for _ in range(15)]
        assert not trainers_work.query()
    assert torch.stack(later).tolist() == list(range(2, 17))


class Boxed:
    def __init__(self, x):
        self.x = x


def test_what_a_transform_made_is_not_overwritten_while_the_gpu_lags_behind(store):
    store.kv_batch_put(KEYS, "p", {"x": torch.arange(16)})
    torch.cuda.init()
    dataset = store.dataset("p", transform=lambda each: Boxed(each["x"].cuda().repeat(1 << 16)))
    sums = []
    for box in Loader(dataset):
        torch.cuda._sleep(10**8)
        sums.append(box.x.sum())
    assert torch.stack(sums).tolist() == [n << 16 for n in range(16)]


@pytest.mark.parametrize("options", [{"device": "cuda"}, {"pin_memory": True}], ids=str)
def test_tensors_of_every_layout_arrive(options):
    x = torch.rand(4, 6)
    holes = torch.nested.narrow(x, 1, torch.arange(4), torch.tensor([2, 1, 3, 1]), torch.jagged)
    dense = [x[:1].expand(5, 6), x.T, x[:, ::2], x[:0], x[0, 0], x.bfloat16(), x > 0.5]
    sparse = [x.to_sparse(), x.to_sparse_csr(), x.to_sparse_csc()]
    batch = [dense, sparse, holes, TensorDict({"x": x}, [4])]
    with torch.inference_mode():
        for got in Loader([batch] * 6, **options):
            assert all(each.is_cuda or each.is_pinned() or not each.numel() for each in got[0])
            assert same([each.cpu() for each in got[0]], dense)
            assert all(each.to_dense().cpu().equal(x) for each in got[1])
            assert same([row.cpu() for row in got[2].unbind()], rows(holes))
            assert got[3]["x"].cpu().equal(x)


def test_later_epochs_take_no_more_memory(store):
    store.kv_batch_put(KEYS, "p", {"x": torch.ones(16, 1 << 20)})
    loader, reserved = Loader(store.dataset("p", batch_size=4), device="cuda"), []
    for _ in range(20):
        assert sum(batch["x"].sum().item() for batch in loader) == 16 << 20
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] - reserved[0] <= 64 << 20


def test_a_graph_is_captured_while_the_loader_reads_ahead():
    capturing = threading.Event()

    def growing():
        for n in range(8):
            if n > 1:
                capturing.wait()
            yield torch.full((1 << (18 + n),), n, dtype=torch.uint8)

    loader = Loader(growing(), device="cuda", prefetch=4)
    next(loader), next(loader)
    graph, total = torch.cuda.CUDAGraph(), torch.zeros((), device="cuda")
    with torch.cuda.graph(graph):
        capturing.set()
        time.sleep(0.5)
        total += 1
    graph.replay()
    assert total.item() == 1
    assert [next(loader).unique().item() for _ in range(6)] == list(range(2, 8))


@pytest.mark.parametrize("length", [4, 1 << 14])
def test_a_list_of_rows_is_put_with_one_copy(store, length):
    given = [torch.rand(length + n) for n in range(16)]
    column_on_gpu = on_gpu(given)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="synchronizing") as waits:
            store.kv_batch_put(KEYS, "p", {"x": column_on_gpu})
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(waits) == 1
    assert same(column(store, KEYS, "p", "x"), given)


def test_a_program_that_keeps_to_the_cpu_takes_no_gpu(path):
    program = """
        import asyncio, sys, torch, tqlite
        store = tqlite.open(sys.argv[1])
        asyncio.run(store.async_kv_put("a", "p", {"x": torch.ones(2)}))
        print(len(list(tqlite.Loader(store.dataset("p")))), torch.cuda.is_initialized())
    """
    assert python(program, path) == "1 False\n"
