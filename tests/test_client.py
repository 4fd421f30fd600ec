"""TransferQueue's client: samples by index, task queues, samplers and streaming."""

import asyncio
import inspect
import multiprocessing
import pickle
import time

import numpy as np
import pytest
import torch
from support import Child, in_child, jagged, python, rows, same
from tensordict import TensorDict

import tqlite as tq
from tqlite import BatchMeta


@pytest.fixture
def connect(path):
    def connect(**controller):
        tq.init({"controller": {"polling_mode": True} | controller}, path=path)
        return tq.get_client()

    yield connect
    assert tq.current_store().verify() == []


def batch(values, name="x"):
    return TensorDict({name: torch.tensor(list(values))}, [len(values)])


def take(client, size, task="t", fields=("x",), **config):
    meta = client.get_meta(list(fields), size, "p", task_name=task, sampling_config=config)
    return client.get_data(meta)["x"].tolist() if meta else []


def test_each_task_gets_each_sample_once_when_its_fields_exist(connect):
    client = connect()
    meta = client.put(batch(range(6)), partition_id="p")
    assert take(client, 7) == take(client, 1, fields=["x", "y"]) == []
    client.put(batch([1, 1], "y"), meta[3:5])
    assert take(client, 2, fields=["x", "y"]) == [3, 4]
    assert client.get_consumption_status("t", "p")[1].tolist() == [0, 0, 0, 1, 1, 0]
    assert client.get_production_status(["y"], "p")[1].flatten().tolist() == [0, 0, 0, 1, 1, 0]
    assert (
        client.check_production_status(["x"], "p"),
        client.check_production_status(["y"], "p"),
    ) == (True, False)
    client.clear_samples(meta[0])
    tq.close()
    client = connect()
    assert (take(client, 2), client.check_consumption_status("t", "p")) == ([1, 2], False)
    assert (take(client, 1), client.check_consumption_status("t", "p")) == ([5], True)
    assert take(client, 5, "other") == [1, 2, 3, 4, 5]
    client.reset_consumption("p", "t")
    assert (take(client, 1), take(client, 1, "other")) == ([1], [])
    client.clear_partition("p")
    assert (client.get_partition_list(), client.get_consumption_status("t", "p")) == (
        [],
        (None, None),
    )


def test_get_data_sees_what_has_happened_since_get_meta(connect):
    client = connect()
    client.put(batch(range(6)), partition_id="p")
    meta = client.get_meta(["x"], 2, "p", task_name="t")
    client.put(batch([9]), meta[1])
    assert client.get_data(meta)["x"].tolist() == [0, 9]
    meta = client.get_meta(["x"], 2, "p", task_name="t")
    client.store.compact()
    assert client.get_data(meta)["x"].tolist() == [2, 3]
    meta = client.get_meta(["x"], 2, "p", task_name="t")
    client.clear_samples(meta[0])
    with pytest.raises(KeyError, match="stale"):
        client.get_data(meta)


def test_competing_processes_share_the_samples(connect):
    client = connect()

    def consume():
        seen = []
        while not client.check_consumption_status("t", "p") or len(client.kv_list()["p"]) < 400:
            seen += take(client, 4)
        return seen

    children = [Child(consume) for _ in range(4)]
    for start in range(0, 400, 10):
        client.put(batch(range(start, start + 10)), partition_id="p")
    assert sorted(n for child in children for n in child.result()) == list(range(400))


def test_without_polling_mode_get_meta_waits(connect):
    client = connect(polling_mode=False)
    with pytest.raises(TimeoutError, match="task 't'"):
        client.get_meta(["x"], 1, "p", task_name="t", timeout=0.02)
    producer = Child(
        lambda: [
            time.sleep(0.05) or client.put(batch([n]), partition_id="p").size for n in range(4)
        ]
    )
    assert take(client, 2) == [0, 1]

    async def many_waiters():
        idle = [
            asyncio.create_task(client.async_get_meta(["never"], 1, "p", task_name=str(n)))
            for n in range(50)
        ]
        data = await client.async_get_data(
            await client.async_get_meta(["x"], 2, "p", task_name="t")
        )
        for task in idle:
            task.cancel()
        return data["x"].tolist()

    assert asyncio.run(many_waiters()) == [2, 3]
    producer.result()


def test_keys_and_indexes_name_the_same_samples_and_a_stale_meta_is_an_error(connect):
    client = connect()
    tq.kv_batch_put(["a", "b"], "p", {"x": [torch.ones(1), torch.ones(2)]}, [{"n": 1}, {"n": 2}])
    meta = client.kv_retrieve_meta(["b", "a"], "p")
    assert (meta.is_ready, meta.get_shapes("x"), meta.get_dtypes("x")) == (
        True,
        [(2,), (1,)],
        [torch.float32] * 2,
    )
    assert client.kv_retrieve_keys(meta.global_indexes, "p") == ["b", "a"]
    meta.update_custom_meta([{"more": 1}, {}])
    in_child(lambda sent: tq.get_client().set_custom_meta(pickle.loads(sent)), pickle.dumps(meta))
    assert tq.kv_list()["p"] == {"a": {"n": 1}, "b": {"n": 2, "more": 1}}
    tq.kv_clear("a", "p")
    tq.kv_put("a", "p", {"x": torch.zeros(5)})
    for use in (
        client.get_data,
        client.set_custom_meta,
        lambda stale: client.put(batch([1, 2]), stale),
    ):
        with pytest.raises(tq.KeyNotFoundError, match="stale"):
            use(meta)
    client.clear_samples(meta)
    assert list(tq.kv_list()["p"]) == ["a"]
    assert client.kv_retrieve_meta("nope", "p").size == 0
    assert not client.kv_retrieve_meta(["a", "new"], "p", create=True).is_ready


def test_a_meta_may_span_partitions_and_be_inserted_first(connect):
    client = connect()
    first = client.put(batch([1, 2]), client.get_meta(["x"], 2, "p", mode="insert"))
    both = BatchMeta.concat([first, client.put(batch([3]), partition_id="q")])
    both.reorder([0, 2, 1])
    ragged = [torch.ones(n) for n in (1, 2, 3)]
    data = client.get_data(client.put(TensorDict({"r": jagged(ragged)}, [3]), both))
    assert data["x"].tolist() == [1, 3, 2]
    assert same(rows(data["r"]), ragged)
    assert client.get_meta(["x", "r"], 1, "p", mode="force_fetch").get_shapes("r") == [(1,), (3,)]


def test_batch_meta_methods():
    meta = BatchMeta(
        [5, 6, 7], ["p", "q", "p"], extra_info={"e": 1}, custom_meta=[{"n": n} for n in range(3)]
    )
    assert not meta.is_ready
    other = meta.copy()
    other.set_extra_info("a", 1)
    other.update_extra_info({"b": 2})
    other.clear_custom_meta()
    assert (other.remove_extra_info("e"), other.get_all_extra_info()) == (1, {"a": 1, "b": 2})
    other.clear_extra_info()
    assert (other.has_extra_info("a"), other.custom_meta) == (False, [{}] * 3)
    meta.add_fields(
        TensorDict({"r": jagged(torch.ones(n) for n in (1, 2, 3)), "d": torch.ones(3, 4)}, [3])
    )
    assert (meta.is_ready, meta.field_names, meta.samples[1].fields["r"]["shape"]) == (
        True,
        ["d", "r"],
        (2,),
    )
    assert [part.global_indexes for part in meta.chunk(2) + meta.chunk_by_partition()] == [
        [5, 6],
        [7],
        [5, 7],
        [6],
    ]
    joined = BatchMeta.concat([meta[-1], BatchMeta.empty(), meta[:2]])
    assert (
        joined.get_shapes("r"),
        joined.get_all_custom_meta()[0],
        joined.get_extra_info("e"),
    ) == ([(3,), (1,), (2,)], {"n": 2}, 1)
    assert (
        meta.select_fields(["d"]).union(meta.select_fields(["r", "nope"])).field_schema
        == meta.field_schema
    )
    for wrong in (
        lambda: meta.union(joined),
        lambda: BatchMeta([1], []),
        lambda: BatchMeta.concat([meta, meta.select_fields(["d"])]),
    ):
        with pytest.raises(ValueError, match="match"):
            wrong()


def test_grpo_hands_out_whole_groups(connect):
    client = connect(sampler=tq.GRPOGroupNSampler(n_samples_per_prompt=2))
    meta = client.put(batch(range(40)), partition_id="p")
    client.put(batch([0] * 12, "y"), meta.select_samples([*range(0, 20, 2), 30, 31]))
    assert take(client, 4, fields=["x", "y"]) == []
    assert in_child(take, client, 2, "t", ["x", "y"]) == [30, 31]
    with pytest.raises(ValueError, match="multiple"):
        take(client, 3)


@pytest.mark.slow
def test_ranks_with_one_dp_rank_get_the_same_batch_in_any_process(connect):
    client = connect(sampler="RankAwareSampler")
    client.put(batch(range(4)), partition_id="p")
    assert [take(client, 2, dp_rank=rank, batch_index=0) for rank in (1, 0)] == [[0, 1], [2, 3]]
    code = (
        "import tqlite as tq; print(tq.get_client().get_meta(['x'], 2, 'p', 'fetch', 't', "
        "{'dp_rank': 1, 'batch_index': 0}).global_indexes)"
    )
    assert python(code).strip() == "[0, 1]"
    assert take(client, 2, dp_rank=1, batch_index=1) == []


def test_length_balanced_ranks_get_close_sums_and_no_sample_twice(connect):
    client, lengths = (
        connect(sampler=tq.SeqlenBalancedSampler(dp_size=2)),
        [90, 80, 20, 10, 1, 2, 3, 4],
    )
    tq.kv_batch_put(list("abcdefgh"), "p", batch(lengths), [{"total_lengths": n} for n in lengths])
    ahead = [take(client, 2, dp_rank=0, batch_index=n) for n in range(2)]
    assert not client.check_consumption_status("t", "p")
    behind = [take(client, 2, dp_rank=1, batch_index=n) for n in range(2)]
    assert list(map(sum, ahead)) == list(map(sum, behind)) == [100, 5]
    assert sorted(n for part in ahead + behind for n in part) == sorted(lengths)


def test_samplers_also_work_alone():
    sampler, config = (
        tq.RankAwareSampler(),
        {"dp_rank": 0, "batch_index": 0, "task_name": "t", "partition_id": "p"},
    )
    assert sampler([1, 2, 3], 2, **config) == sampler([3], 2, **config) == ([1, 2], [1, 2])
    assert sampler.has_cached_result("p", "t", config)
    assert tq.GRPOGroupNSampler(2)([0, 2, 3, 5], 2) == ([2, 3], [2, 3])


class Alternating(tq.BaseSampler):
    """Takes from the front and the back in turn, and leaves the first that it takes unconsumed."""

    def sample(self, ready_indexes, batch_size, *args, **kwargs):
        self._states["calls"] = self._states.get("calls", 0) + 1
        chosen = ready_indexes[:: 1 if self._states["calls"] % 2 else -1][:batch_size]
        return chosen, chosen[1:]


def second_call():
    assert take(tq.get_client(), 2) == [5, 4]


@pytest.mark.slow
def test_a_custom_sampler_and_its_state_reach_spawned_processes(connect):
    client = connect(sampler=Alternating)
    client.put(batch(range(6)), partition_id="p")
    assert take(client, 2) == [0, 1]
    child = multiprocessing.get_context("spawn").Process(target=second_call)
    child.start()
    child.join()
    assert (child.exitcode, take(client, 3)) == (0, [0, 2, 3])


@pytest.mark.parametrize("workers", [0, 2])
def test_streaming_yields_micro_batches_until_all_is_consumed(connect, monkeypatch, workers):
    monkeypatch.setenv("TQ_PRE_ALLOC_SAMPLE_NUM", "12")
    client = connect(sampler=tq.RankAwareSampler, polling_mode=False)

    def produce():
        for start in range(0, 12, 4):
            time.sleep(0.05)
            client.put(
                batch(range(start, start + 4)).set(
                    "r", jagged(torch.ones(n + 1) for n in range(start, start + 4))
                ),
                partition_id="p",
            )

    producer = Child(produce)
    loader = tq.StreamingDataLoader(
        tq.StreamingDataset(None, 4, 3, ["x", "r"], "p", "t", 0, True), num_workers=workers
    )
    seen = list(loader)
    producer.result()
    assert sorted(n for data, _ in seen for n in data["x"].tolist()) == list(range(12))
    for data, meta in seen:
        assert (
            data["x"].tolist() == meta.global_indexes == (data["r"].offsets().diff() - 1).tolist()
        )
    loader.reset()
    assert len(list(loader)) == len(seen) == 6


def test_a_meta_that_crossed_ray_can_be_changed(connect):
    client, buffers = connect(), []
    meta = client.get_meta(["x"], 2, "p", mode="insert")
    sent = pickle.dumps(meta, 5, buffer_callback=buffers.append)
    for change in (client.put, lambda data, meta: meta.add_fields(data)):
        arrived = pickle.loads(sent, buffers=map(bytes, buffers))
        assert change(batch([1, 2]), arrived).is_ready


def test_tags_that_a_meta_has_lost_are_removed_and_those_of_others_stay(connect):
    client = connect()
    tq.kv_batch_put(["a", "b"], "p", batch([1, 2]), [{"n": 1, "old": 1}] * 2)
    meta = client.kv_retrieve_meta(["a", "b"], "p")
    tq.kv_batch_put(["a", "b"], "p", tags=[{"n": 2, "other": 1}] * 2)
    del meta.custom_meta[0]["old"]
    client.put(batch([3, 4], "y"), meta)
    assert tq.kv_list()["p"] == {"a": {"n": 1, "other": 1}, "b": {"n": 1, "old": 1, "other": 1}}
    meta.clear_custom_meta()
    meta.update_custom_meta([{}, {"new": 1}])
    client.set_custom_meta(pickle.loads(pickle.dumps(BatchMeta.concat(meta.chunk(2)))))
    assert tq.kv_list()["p"] == {"a": {}, "b": {"new": 1}}


def test_a_put_may_repeat_an_index(connect):
    client = connect()
    repeated = client.put(batch([1, 2]), partition_id="p").select_samples([0, 1, 0])
    data = batch([3, 4, 5], "y").set("r", jagged(torch.ones(n) for n in (1, 2, 3)))
    got = client.get_data(client.put(data, repeated))
    assert (got["y"].tolist(), got["r"].offsets().diff().tolist()) == ([5, 4, 5], [3, 2, 3])


def test_a_field_that_was_put_nested_or_has_varied_is_nested_in_every_meta(connect):
    client, alike = connect(), torch.ones(2, 3)
    data = TensorDict({"nested": jagged(alike), "dense": alike, "varied": alike}, [2])
    first = client.put(data, partition_id="p")
    client.put(data.clone().set("varied", torch.ones(2, 4)), partition_id="p")
    fetched = client.get_meta(first.field_names, 2, "p", task_name="t")
    for meta, nested in ((first, ["nested"]), (fetched, ["nested", "varied"])):
        assert [name for name in meta.field_names if meta.field_schema[name]["is_nested"]] == nested
        assert meta.get_shapes("nested") == [(3,), (3,)]


def test_production_status_outlasts_the_samples(connect):
    client = connect()
    client.clear_samples(client.put(batch([1, 2]), partition_id="p"))
    indexes, produced = client.get_production_status(["x"], "p")
    assert (indexes.shape, produced.shape) == ((0,), (0, 1))
    assert [client.check_production_status([name], "p") for name in "xy"] == [True, False]
    assert client.get_production_status(["y"], "p") == (None, None)
    assert not client.check_consumption_status("t", "p")


@pytest.mark.parametrize("sampler", [tq.RankAwareSampler(), tq.SeqlenBalancedSampler(dp_size=2)])
def test_a_reset_replays_each_ranks_own_batches(connect, sampler):
    client = connect(sampler=sampler)
    client.put(batch(range(8)), partition_id="p")
    asks = [{"dp_rank": rank, "batch_index": step} for step in (0, 1) for rank in (0, 1)]
    first = [take(client, 2, **ask) for ask in asks]
    client.reset_consumption("p")
    assert not client.check_consumption_status("t", "p")
    assert [take(client, 2, **ask) for ask in asks[::-1]] == first[::-1]
    assert client.check_consumption_status("t", "p")


class Picky(tq.BaseSampler):
    def sample(self, ready_indexes, batch_size, *args, **kwargs):
        raise LookupError("nothing good")


def test_drain_loops_end_on_the_errors_of_transfer_queue(connect, monkeypatch):
    monkeypatch.setenv("TQ_CONTROLLER_GET_METADATA_CHECK_INTERVAL", "0.05")
    client = connect(polling_mode=False, sampler=Picky)
    meta = client.put(batch([1]), partition_id="p")
    with pytest.raises(RuntimeError, match="Timeout"):
        take(client, 2)
    with pytest.raises(RuntimeError, match="Picky failed with LookupError: nothing good"):
        take(client, 1)
    client.clear_partition("p")
    with pytest.raises(KeyError, match=r"^samples with indexes"):
        client.get_data(meta)
    with pytest.raises(RuntimeError, match="not found"):
        client.get_meta(["x"], 1, "p", mode="force_fetch")


class Lottery(tq.BaseSampler):
    def __init__(self):
        super().__init__()
        self._states["rng"] = np.random.RandomState(0)

    def sample(self, ready_indexes, batch_size, *args, **kwargs):
        return self._states["rng"].choice(ready_indexes, batch_size, replace=False).tolist(), []


@pytest.mark.slow
def test_a_sampler_and_its_random_state_reach_a_process_that_never_imported_it(path, tmp_path):
    ask = (
        "import tqlite as tq; "
        "print(tq.get_client().get_meta(['x'], 3, 'p', 'fetch', 't').global_indexes)"
    )
    script = f"""
import subprocess, sys, numpy as np, tqlite as tq
{inspect.getsource(Lottery)}
tq.init({{"controller": {{"sampler": Lottery()}}}}, path=sys.argv[1])
tq.kv_batch_put(list("abcdefgh"), "p", {{"x": range(8)}})
subprocess.run([sys.executable, "-c", {ask!r}], check=True)
{ask}
"""
    rng = np.random.RandomState(0)
    draws = [str(rng.choice(8, 3, replace=False).tolist()) for _ in range(2)]
    assert python(script, path, cwd=tmp_path).splitlines() == draws
