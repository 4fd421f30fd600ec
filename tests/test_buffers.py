import multiprocessing
import os
import pickle
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from support import FORK, Child, cli, column, disk_use, files_of, in_child, memory, same
from tensordict import TensorDict, tensorclass

import tqlite
from tqlite.buffers import commit

SCHEMA = {
    "pos": ([3], torch.float32),
    "shape": ([], torch.int32),
    "a/b": ([2], torch.bfloat16),
    ("obs", "eye"): ([], torch.bool),
}


@pytest.fixture
def buffer(store):
    return store.from_schema("sim", SCHEMA, batch_size=[10])


def test_rows_are_written_and_read_as_on_a_tensordict(buffer):
    plain = buffer.tensordict.clone()
    assert not plain["pos"].any()
    mask = torch.arange(10) % 3 == 0
    for step, index in enumerate(
        [
            0,
            -1,
            slice(2, 4),
            torch.tensor([7, 5]),
            [4, 6],
            mask,
            torch.tensor(8),
            (slice(1, 2),),
            ...,
        ]
    ):
        values = plain[index].apply(
            lambda tensor, step=step: (torch.rand(tensor.shape) * 9 + step).to(tensor.dtype)
        )
        buffer[index], plain[index] = values.to_dict() if step % 2 else values, values
        assert buffer[index].batch_size == plain[index].batch_size
        assert same(buffer[index].to_dict(), plain[index].to_dict())
        assert same(buffer.tensordict.to_dict(), plain.to_dict())
    buffer[1:]["pos"].zero_()
    assert not buffer["pos"][1:].any()
    assert buffer.tensordict.is_memmap()
    assert isinstance(buffer.tensordict, TensorDict)


def test_with_no_schema_the_first_write_allocates_and_later_ones_land_in_place(store):
    buffer = store.from_schema("sim", batch_size=[10, 3])
    view = buffer.tensordict
    view[1] = TensorDict({"a": torch.ones(3, 2)}, [3])
    first = view["a"]
    buffer[2, 1] = {"a": torch.full((2,), 2.0), "n": {"b": 5}}
    view["a"] = first + 1
    view["a"] += 1
    view.update({"c": torch.ones(10, 3)})
    view[3].update_({"c": torch.zeros(3)})
    assert buffer.tensordict["a"] is first
    again = in_child(
        lambda: {name: store.buffer("sim")[name].tolist() for name in ("a", ("n", "b"), "c")}
    )
    assert again["a"][:3] == [[[2, 2]] * 3, [[3, 3]] * 3, [[2, 2], [4, 4], [2, 2]]]
    assert (again["n", "b"][2], again["c"][2:4]) == ([0, 5, 0], [[1] * 3, [0] * 3])
    assert buffer.commit().keys == ["2"]
    assert column(store, "2", "sim", "a")[0].shape == (3, 2)


@pytest.mark.parametrize(
    ("row", "field"),
    [
        ({"pos": torch.ones(4)}, "pos"),
        ({"pos": torch.ones(1)}, "pos"),
        ({"pos": torch.ones(3, dtype=torch.float64)}, "pos"),
        ({"a/b": torch.ones(2, dtype=torch.float16)}, "a/b"),
        ({"shape": 1.5}, "shape"),
        ({"shape": torch.tensor(1 << 40)}, "shape"),
        ({"obs": {"eye": 2}}, "eye"),
        ({"shape": "text"}, "shape"),
        ({"typo": 1}, "typo"),
    ],
)
def test_a_bad_row_names_its_field_and_writes_nothing(buffer, row, field):
    with pytest.raises(ValueError, match=field):
        buffer[0] = {"a/b": torch.ones(2, dtype=torch.bfloat16)} | row
    assert not buffer["a/b"].any()
    buffer[0] = {
        "pos": [0.1, 2, 3],
        "shape": torch.tensor(7),
        "a/b": torch.ones(2, dtype=torch.uint8),
    }
    assert buffer[0]["shape"] == 7


def test_commit_puts_the_assigned_rows_which_then_never_change(buffer, store):
    buffer[[7, 2]] = {"shape": torch.tensor([70, 20], dtype=torch.int32)}
    buffer.tensordict["shape"][5] = 50
    assert store.kv_list() == {}
    assert buffer.commit(tags=[{"n": 2}, {"n": 7}]).keys == ["2", "7"]
    with pytest.raises(ValueError, match="nothing to commit"):
        buffer.commit()
    buffer.commit(rows=[5, 5], keys=["a", "b"])
    buffer[:] = {"shape": -1}
    assert store.kv_batch_get(["2", "7", "a", "b"], "sim")["shape"].tolist() == [20, 70, 50, 50]
    assert "BUFFER" in cli("ls", store.path).stdout
    with pytest.raises(IndexError):
        buffer.commit(rows=[10])


def fill(buffer, rows, barrier=None):
    if barrier:
        barrier.wait()
    for row in rows:
        buffer[row] = {f"f{n}": torch.full((2,), row) for n in range(5)}
    buffer.commit()


@pytest.mark.slow
def test_processes_fill_rows_at_once_and_race_to_allocate(store):
    buffer, barrier = store.from_schema("sim", batch_size=[50]), FORK.Barrier(4)
    children = [Child(fill, buffer, range(n, 50, 5), barrier) for n in range(4)]
    spawned = multiprocessing.get_context("spawn").Process(
        target=fill, args=(buffer, range(4, 50, 5))
    )
    spawned.start()
    for child in children:
        child.result()
    spawned.join()
    got = store.kv_batch_get(map(str, range(50)), "sim", layout="dense")
    for n in range(5):
        assert got[f"f{n}"][:, 1].tolist() == buffer[f"f{n}"][:, 1].tolist() == list(range(50))


def test_flushed_rows_survive_a_kill_and_are_no_samples(buffer, store):
    def work():
        buffer[3] = {"shape": 3}
        buffer.flush()
        os.kill(os.getpid(), signal.SIGKILL)

    Child(work).process.join()
    assert (store.buffer("sim")[3]["shape"], store.kv_list()) == (3, {})


def test_a_deleted_buffer_is_an_error_and_never_zeros(buffer, store, path):
    with pytest.raises(FileExistsError, match=r"store\.buffer"):
        store.from_schema("sim", batch_size=[1])
    buffer[0] = {"shape": 1}
    buffer.commit()
    pickles, view = [pickle.dumps(buffer), pickle.dumps(buffer.tensordict)], buffer.tensordict
    assert pickle.loads(pickles[1])["shape"][0] == 1
    in_child(lambda: store.buffer("sim").delete())
    assert files_of(f"{path}/buffers") == []
    store.from_schema("sim", SCHEMA, batch_size=[10])
    uses = [
        lambda: buffer[0],
        lambda: buffer.__setitem__(0, {}),
        lambda: view["pos"],
        buffer.flush,
        buffer.commit,
    ]
    for use in [*uses, *(lambda saved=saved: pickle.loads(saved) for saved in pickles)]:
        with pytest.raises(tqlite.ClosedError, match="deleted"):
            use()
    assert "(deleted)" not in "".join(
        line
        for line in Path("/proc/self/maps").read_text().splitlines()
        if path in line and ".bin" in line
    )
    assert column(store, "0", "sim", "shape") == [1]


def test_space_is_reserved_without_touching_it_or_refused_without_a_trace(store, path):
    before = memory("VmRSS")
    buffer = store.from_schema("big", {"x": ([1 << 18], torch.float32)}, batch_size=[1024])
    assert sum(file.stat().st_blocks * 512 for file in files_of(f"{path}/buffers")) >= 1 << 30
    assert memory("VmRSS") - before < 20 << 20
    buffer.delete()
    with pytest.raises(OSError, match="No space"):
        store.from_schema("huge", {"x": ([1 << 30], torch.float32)}, batch_size=[1 << 20])
    assert (disk_use(f"{path}/buffers"), store.info()["buffers"]) == (0, {})


def test_a_large_commit_is_atomic_and_takes_bounded_memory(store):
    count = 300000
    buffer = store.from_schema(
        "sim", {"x": ([256], torch.float32), "n": ([], torch.int64)}, batch_size=[count]
    )
    buffer["n"] = torch.arange(count)
    with pytest.raises(TypeError, match="'bad'"):
        buffer.commit(slice(40000), tags=[{}] * 39999 + [{"bad": b""}])
    assert store.kv_list() == {}
    Path("/proc/self/clear_refs").write_text("5")
    before = memory("VmHWM")
    meta = buffer.commit()
    assert memory("VmHWM") - before < 200 << 20
    assert (meta.size, meta.keys[-1], meta.tags[-1], meta.fields) == (
        count,
        "299999",
        {},
        ["n", "x"],
    )
    assert column(store, ["0", "299999"], "sim", "n") == [0, 299999]


def test_a_read_only_store_reads_a_buffer_and_a_truncated_one_is_an_error(buffer, store, path):
    buffer[0] = {"shape": 4}
    with tqlite.open(path, readonly=True) as reader:
        assert reader.buffer("sim")[0]["shape"] == 4
        with pytest.raises(PermissionError):
            reader.buffer("sim")[0] = {"shape": 5}
    os.truncate(next(Path(path, "buffers").glob("*/0.bin")), 1)
    with pytest.raises(tqlite.DamagedError, match="'pos'"):
        store.buffer("sim")
    assert [problem.field for problem in store.verify()] == ["pos"]
    buffer.delete()


@tensorclass
class Step:
    x: torch.Tensor
    goal: str


@pytest.mark.parametrize(
    "rows",
    [
        TensorDict({"x": torch.ones(2), "goal": ["left", "right"]}, [2]),
        TensorDict({"x": torch.ones(2), "inner": {"goal": "left"}}, [2]),
        Step(torch.ones(2), "left", batch_size=[2]),
        {"x": torch.ones(2), "goal": np.ma.array([1, 2], mask=[True, False])},
        {"x": torch.ones(2), "goal": [2**53 + 1, 0.5]},
    ],
)
def test_what_a_buffer_cannot_hold_is_refused_and_nothing_is_written(store, rows):
    buffer = store.from_schema("p", batch_size=[2])
    for write in (
        lambda: buffer.__setitem__(slice(None), rows),
        lambda: buffer.tensordict.update(rows),
    ):
        with pytest.raises(tqlite.InvalidTypeError, match="goal"):
            write()
    assert list(buffer.keys()) == []


@pytest.mark.parametrize("count", [4, 20000])
def test_default_keys_never_replace_an_earlier_commits_samples(store, count):
    buffer = store.from_schema("p", batch_size=[count])
    store.kv_put("0", "p", {"other": 1})
    buffer[count - 1] = {"step": torch.tensor(1)}
    buffer.commit()
    buffer[:] = {"step": torch.full((count,), 2)}
    with pytest.raises(tqlite.AlreadyExistsError, match=f"'{count - 1}'.*keys="):
        buffer.commit()
    assert len(store.kv_list()["p"]) == 2
    assert buffer.commit(keys=list(map(str, range(count)))).size == count


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.device("meta")])
def test_ambient_modes_do_not_leak_into_a_buffer(store, mode):
    ones = torch.ones(2, 3)
    with mode():
        buffer = store.from_schema("p", batch_size=[2])
        buffer[:] = {"x": ones, "y": [1.0, 2.0]}
        view = buffer.tensordict
        assert buffer[[1]]["y"].tolist() == [2.0]
    view["x"].add_(1)
    assert buffer[0]["x"].tolist() == [2.0] * 3


def test_a_large_commits_meta_is_as_of_that_commit(store, monkeypatch):
    monkeypatch.setattr(commit, "_ROWS_A_PUT", 2)
    store.kv_batch_put(list("01234"), "p", {"earlier": [1] * 5}, [{"was": n} for n in range(5)])
    buffer = store.from_schema("p", batch_size=[5])
    buffer[:] = {"x": torch.arange(5)}
    meta = buffer.commit(tags=[{"is": 1}] * 5)
    store.clear_partition("p")
    store.close()
    assert (meta.keys, meta.fields) == (list("01234"), ["earlier", "x"])
    assert meta.tags == [{"was": n, "is": 1} for n in range(5)]


def test_from_schema_takes_tensordicts_arguments(store):
    schema = {"x": (torch.Size([2]), torch.float32), "y": ([], torch.int64)}
    options = {
        "batch_size": torch.Size([3]),
        "storage": "memmap",
        "device": "cpu",
        "existsok": True,
    }
    store.from_schema("sim", schema, **options)[1] = {"y": 5}
    again = store.from_schema("sim", dict(reversed(schema.items())), **options)
    assert again["y"].tolist() == [0, 5, 0]
    for other, changes in (({"y": schema["y"]}, {}), (None, {}), (schema, {"batch_size": 4})):
        with pytest.raises(FileExistsError, match="another schema or batch size"):
            store.from_schema("sim", other, **options | changes)
    for name, value in (("storage", "shared"), ("device", "cuda"), ("device", 0)):
        with pytest.raises(tqlite.InvalidInputError, match=name):
            store.from_schema("new", schema, **options | {name: value})
    assert list(store.info()["buffers"]) == ["sim"]


def test_an_assignment_that_would_not_reach_the_files_is_refused(store):
    view = store.from_schema("sim", batch_size=[4]).tensordict
    view[0] = {"x": 1, "inner": {"x": 1}}
    view[1] = {"later": 1}
    for part in (view[2], view.unbind(0)[0], view["inner"], view["inner"][0]):
        with pytest.raises(RuntimeError, match="locked"):
            part["x"] = torch.ones_like(part["x"])
