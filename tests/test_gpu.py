"""Putting tensors that are on a GPU, and bringing batches to one."""

import asyncio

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


def test_a_program_that_keeps_to_the_cpu_takes_no_gpu(path):
    program = """
        import asyncio, sys, torch, tqlite
        store = tqlite.open(sys.argv[1])
        asyncio.run(store.async_kv_put("a", "p", {"x": torch.ones(2)}))
        print(len(list(tqlite.Loader(store.dataset("p")))), torch.cuda.is_initialized())
    """
    assert python(program, path) == "1 False\n"
