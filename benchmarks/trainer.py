"""A verl-shaped training step and task queues, beside TransferQueue."""

import asyncio
import contextlib
import functools
import importlib
import multiprocessing
import statistics
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from tensordict import TensorDict

import tqlite

from . import workloads
from .harness import OURS, Contender, Result, against_best, race, scratch
from .peers import both, contenders
from .workloads import checksum, new_keys

PROMPTS, ROLLOUTS, WORKERS = 1024, 5, 4

_worker: dict[str, Any] = {}


def _start_worker(name: str) -> None:
    torch.set_num_threads(1)
    if name != "tqlite":
        import ray

        ray.init(address="auto", logging_level="ERROR", log_to_driver=False)
    _worker["tq"] = importlib.import_module(name)
    _worker["tq"].init()
    torch.manual_seed(0)
    _worker["rollouts"] = [_lone_rollout() for _ in range(ROLLOUTS)]
    _worker["loop"] = asyncio.new_event_loop()


def _lone_rollout() -> TensorDict:
    """verl stacks a lone row into a dense tensor."""
    fields = dict(workloads.rollouts(1).items())
    for name, value in fields.items():
        if getattr(value, "is_nested", False):
            fields[name] = value.values()[None]
    return TensorDict(fields, [1])


def _generate(prompts: list[str]) -> int:
    tq, tag = _worker["tq"], workloads.tags(1)

    async def answer(prompt: str) -> None:
        await tq.async_kv_put(prompt, "train", tag={"status": "running"})
        await asyncio.gather(
            *(
                tq.async_kv_batch_put([f"{prompt}_{n}"], "train", rollout, tag)
                for n, rollout in enumerate(_worker["rollouts"])
            )
        )
        await tq.async_kv_put(prompt, "train", tag={"status": "finished"})

    async def answer_all() -> None:
        await asyncio.gather(*map(answer, prompts))

    _worker["loop"].run_until_complete(answer_all())
    return len(prompts) * sum(map(checksum, _worker["rollouts"]))


def _step(tq: Any, pool: ProcessPoolExecutor) -> bool:
    prompts = new_keys(PROMPTS)
    tq.kv_batch_put(prompts, "train", tags=[{"status": "pending"}] * PROMPTS)
    jobs = [pool.submit(_generate, prompts[n::WORKERS]) for n in range(WORKERS)]
    while sum(tag.get("status") == "finished" for tag in tq.kv_list()["train"].values()) < PROMPTS:
        for job in jobs:
            if job.done():
                job.result()
        time.sleep(0.1)
    keys = [f"{prompt}_{n}" for prompt in prompts for n in range(ROLLOUTS)]
    expected = sum(job.result() for job in jobs) % (1 << 32)
    right = checksum(tq.kv_batch_get(keys, "train")) == expected
    for name in ("old_log_probs", "advantages", "log_probs"):
        data = tq.kv_batch_get(keys, "train", ["input_ids", "log_probs"])
        checksum(data)
        tq.kv_batch_put(keys, "train", TensorDict({name: data["log_probs"]}, [len(keys)]))
    checksum(tq.kv_batch_get(keys, "train"))
    tq.kv_clear([*keys, *prompts], "train")
    return right


@contextlib.contextmanager
def _stepping(tq: Any) -> Iterator[Contender]:
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(WORKERS, spawn, _start_worker, (tq.__name__,)) as pool:
        yield Contender(functools.partial(_step, tq, pool), expected=True)


def _consumer(tq: Any, partition: str, batches: int) -> Contender:
    client, data = tq.get_client(), workloads.dense(256, 4, 128)
    for _ in range(batches):
        client.put(data, partition_id=partition)

    def consume() -> int:
        meta = client.get_meta(list(data.keys()), len(data), partition, task_name="train")
        return checksum(client.get_data(meta))

    return Contender(consume, expected=checksum(data))


@contextlib.contextmanager
def _consuming(tq: Any) -> Iterator[Contender]:
    yield _consumer(tq, "queue", 40)


def _waiting(store: tqlite.Store) -> Iterator[Result]:
    used, started = time.process_time(), time.perf_counter()
    try:
        store.wait("nothing", timeout=3)
    except TimeoutError:
        yield Result(
            "an idle waiter's share of a core",
            100 * (time.process_time() - used) / (time.perf_counter() - started),
            "allowed",
            2,
            1,
            unit="%",
        )
    delays = []
    for count in range(1, 40):
        put = threading.Timer(
            0.03 + count / 7919,
            lambda n=count: store.kv_put(str(n), "late", tag={"at": time.perf_counter()}),
        )
        put.start()
        store.wait("late", count=count)
        delays.append(time.perf_counter() - store.kv_list("late")["late"][str(count)]["at"])
        put.join()
    yield Result(
        "from the start of a put until a waiter wakes",
        statistics.median(delays),
        "allowed",
        0.005,
        1,
    )


def run() -> Iterator[Result]:
    with scratch() as folder:
        with tqlite.open(f"{folder}/waiting") as store:
            yield from _waiting(store)
        with both(folder) as stores:
            with contenders(stores, _stepping) as steps:
                yield against_best("a verl-shaped step", race(steps, 3), 10)
            with contenders(stores, _consuming) as consumers:
                times = race(consumers, 7, repeat=5)
            yield against_best("get_meta and get_data, 256 samples", times, 10)
            client = tqlite.get_client()
            for _ in range(10):
                client.put(TensorDict({"old": torch.zeros(100000)}, [100000]), partition_id="long")
                client.get_meta(["old"], 100000, "long", task_name="train")
            consumers = {
                OURS: _consumer(tqlite, "long", 80),
                "none consumed": _consumer(tqlite, "short", 80),
            }
            times = race(consumers, 15, repeat=5)
            yield against_best("the same, behind a million consumed", times, 0.9)
