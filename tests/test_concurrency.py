"""Threads, processes, forks and event loops at once."""

import asyncio
import os
import random
import shutil
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import FORK, Child, column, contents, in_child, jagged, rows, same

import tqlite
from tqlite import crashpoints
from tqlite.catalog import reads
from tqlite.disk import files, forks


def churn(store, name):
    """Own keys must read back exactly. Shared ones must be whole: all of one put."""
    rng, own, shared = random.Random(name), {}, ["s0", "s1", "s2"]
    for step in range(60):
        key, value = f"{name}-{rng.randrange(5)}", rng.randrange(1 << 40)
        store.kv_put(key, "own", {"x": torch.full((rng.randrange(1, 9000),), value)})
        own[key] = value
        store.kv_put("tally", "tags", tag={f"{name}-{step}": step})
        store.kv_batch_put(shared, "shared", {"a": torch.full((3, 2000), value), "b": [value] * 3})
        got = store.kv_batch_get(shared, "shared")
        assert len({*got["a"].values().unique().tolist(), *rows(got.get("b"))}) == 1
        if step % 7 == 0:
            store.kv_clear(key, "own")
            del own[key]
        if step % 29 == 5:
            store.compact()
        for key, value in own.items():
            assert column(store, key, "own", "x")[0].unique().tolist() == [value]
    return own


@pytest.mark.parametrize("sync", [True, False])
def test_processes_and_threads_lose_no_update(small_segments, store, path, sync):
    def process(number):
        with tqlite.open(path, sync=sync) as own, ThreadPoolExecutor(2) as pool:
            return list(pool.map(churn, [own] * 2, [f"{number}a", f"{number}b"]))

    children = [Child(process, number) for number in range(8)]
    expected = {
        key: value for child in children for own in child.result() for key, value in own.items()
    }
    assert {
        key: int(column(store, key, "own", "x")[0][0]) for key in store.kv_list("own")["own"]
    } == expected
    assert len(store.kv_list("tags")["tags"]["tally"]) == 16 * 60


@pytest.mark.parametrize("disk", ["local", "shared"])
def test_threads_open_write_and_close_at_once(path, monkeypatch, disk):
    monkeypatch.setenv("TQLITE_DISK", disk)

    def write(key):
        with tqlite.open(path) as store:
            return store.kv_put(key, "p", {"x": key}).keys[0]

    with ThreadPoolExecutor(4) as pool:
        keys = list(pool.map(write, map(str, range(120))))
    with tqlite.open(path, readonly=True) as store:
        assert (column(store, keys, "p", "x"), store.info()["writer"]["active"]) == (keys, False)


def test_a_read_only_process_follows_writers_that_come_and_go(path):
    tqlite.open(path).close()

    def write(number):
        for step in range(40):
            with tqlite.open(path) as store:
                store.kv_put(f"{number}-{step}", "p", {"x": step})

    def read():
        with tqlite.open(path, readonly=True) as store:
            seen = 0
            while seen < 80:
                keys = list(store.kv_list().get("p", ()))
                assert len(keys) >= seen
                seen = len(keys)
                assert not keys or column(store, keys, "p", "x") == [int(key[2:]) for key in keys]
        return seen

    reader, writers = Child(read), [Child(write, number) for number in range(2)]
    assert [child.result() for child in (*writers, reader)] == [None, None, 80]


@pytest.mark.parametrize("child_does", ["write", "close", "exit"])
def test_forking_during_a_put_loses_no_commit(store, child_does):
    stop, written = threading.Event(), []

    def keep_putting():
        while not stop.is_set():
            written.extend(store.kv_put(f"t{len(written)}", "p", {"x": torch.ones(999)}).keys)

    def child(number):
        if child_does == "write":
            store.kv_put(f"c{number}", "p", {"x": torch.ones(1 << 19)})
            asyncio.run(store.async_kv_put(f"c{number}", "p", tag={"n": number}))
        elif child_does == "close":
            store.close()

    thread = threading.Thread(target=keep_putting)
    thread.start()
    try:
        for number in range(15):
            in_child(child, number)
    finally:
        stop.set()
        thread.join()
    expected = {*written, *(f"c{number}" for number in range(15) if child_does == "write")}
    assert written
    assert in_child(lambda: set(store.kv_list()["p"])) == expected


def test_a_child_still_commits_after_its_parent_closed(path):
    store, closed = tqlite.open(path), FORK.Event()
    store.kv_put("parent", "p", {"x": 1})
    child = Child(lambda: closed.wait() and store.kv_put("child", "p", {"x": 2}).keys)
    store.close()
    closed.set()
    child.result()
    with tqlite.open(path) as store:
        assert column(store, ["parent", "child"], "p", "x") == [1, 2]


def test_sixteen_processes_create_one_store(tmp_path):
    for attempt in range(3):
        barrier, path = FORK.Barrier(16), tmp_path / str(attempt) / "deep" / "store"

        def create(number, barrier=barrier, path=path):
            barrier.wait()
            with tqlite.open(path) as store:
                store.kv_put(str(number), "p", {"x": number})

        for child in [Child(create, number) for number in range(16)]:
            child.result()
        with tqlite.open(path) as store:
            assert column(store, map(str, range(16)), "p", "x") == list(range(16))


def test_concurrent_async_puts_share_their_syncs_and_fail_alone(store, monkeypatch):
    steps, sync, write = [], files.sync, files.write
    monkeypatch.setattr(files, "sync", lambda fd: (sync(fd), steps.append("sync")))
    monkeypatch.setattr(files, "write", lambda *args: (write(*args), steps.append("write")))
    monkeypatch.setattr(crashpoints, "hook", lambda at: at == "commit:before" and steps.append(at))

    async def main():
        puts = [
            store.async_kv_put(str(n), "p", {"x": object() if n == 7 else n}, {"n": n})
            for n in range(200)
        ]
        return await asyncio.gather(*puts, return_exceptions=True)

    results = asyncio.run(main())
    assert isinstance(results.pop(7), tqlite.PickleNotAllowedError)
    assert [meta.tags for meta in results] == [[{"n": n}] for n in range(200) if n != 7]
    assert 0 < steps.count("write") <= steps.count("sync") < 10
    assert "write commit" not in " ".join(steps)
    assert len(store.kv_list()["p"]) == 199


def test_concurrent_async_puts_leave_what_they_would_one_by_one(store, tmp_path):
    rng = random.Random(0)

    def arguments(n):
        keys = rng.sample("abcdefghijklmnopqrstuvwxyz", rng.choice([1, 1, 3]))
        columns = {
            "ids": jagged([torch.arange(rng.randrange(40)) + n for _ in keys]),
            "grid": torch.full((len(keys), rng.randrange(3), 2), n),
            "text": [str(n)] * len(keys),
            "mixed": [rng.choice([n, "text", torch.ones(n)]) for _ in keys],
            "large": torch.full((len(keys), 20_000), n % 3),
        }
        fields = {name: columns[name] for name in rng.sample(list(columns), rng.randrange(3))}
        tags = [{rng.choice("xy"): n} for _ in keys] if n % 2 or not fields else None
        return keys, rng.choice("pq"), fields or None, tags

    puts = list(map(arguments, range(700)))
    too_long = ["z"], "p", None, [{"x": "x" * (17 << 20)}]  # It fails among others of its kind.

    async def main():
        started = (store.async_kv_batch_put(*put) for put in [too_long, *puts])
        return await asyncio.gather(*started, return_exceptions=True)

    error, *metas = asyncio.run(main())
    assert "a tag is over 16 MiB" in str(error)
    with tqlite.open(tmp_path / "one by one", sync=False) as other:
        assert metas == [other.kv_batch_put(*put) for put in puts]
        assert same(contents(store), contents(other))


def test_async_calls_leave_the_loop_running_while_the_store_is_busy(store):
    async def main():
        await store.async_kv_put("a", "p", {"x": 1})
        with store._handle.engine.catalog._lock:
            calls = [
                store.async_kv_put("b", "p", {"x": 2}),
                store.async_kv_batch_get("a", "p"),
                store.async_kv_list(),
                store.async_kv_clear("c", "p"),
            ]
            waiting = asyncio.gather(*calls)
            await asyncio.sleep(0.05)
            assert not waiting.done()
        await waiting
        return await store.async_kv_batch_get_by_meta(tqlite.KVBatchMeta(["a", "b"], [{}, {}], "p"))

    assert rows(asyncio.run(main()).get("x")) == [1, 2]


def test_wait_returns_when_another_process_has_put_enough(store):
    def produce():
        for n in range(4):
            time.sleep(0.02)
            store.kv_put(str(n), "p", {"x": n} if n else {"other": n}, {"good": n != 2})

    child = Child(produce)
    assert store.wait("p", fields="x", where="good", count=2, timeout=60) == ["1", "3"]
    child.result()
    with pytest.raises(TimeoutError, match="5 samples"):
        store.wait("p", count=5, timeout=0.05)


def test_an_unclosed_store_lets_go_of_its_descriptors(path):
    tqlite.open(path).kv_put("a", "p", {"x": 1})
    descriptors, threads = len(os.listdir("/proc/self/fd")), threading.active_count()
    for _ in range(20):
        tqlite.open(path).kv_put("a", "p", {"x": 1})
    assert len(os.listdir("/proc/self/fd")) <= descriptors
    assert threading.active_count() <= threads


def test_puts_in_one_commit_may_build_on_each_other(store):
    """Each makes a schema that no catalog or cache has seen, and the next replaces it."""
    names = [uuid.uuid4().hex for _ in range(4)]

    async def main():
        puts = (store.async_kv_put("k", "p", {name: 1}, {name: 1}) for name in names)
        return await asyncio.gather(*puts)

    assert [meta.fields for meta in asyncio.run(main())] == [
        sorted(names[:n]) for n in (1, 2, 3, 4)
    ]
    assert len(store._handle.read(reads.usage)) == 1


def test_a_fork_survives_a_store_that_was_deleted_while_open(store, tmp_path):
    store.kv_put("a", "p", {"x": 1})
    deleted = tqlite.open(tmp_path / "deleted")
    shutil.rmtree(deleted.path)
    assert Child(lambda: store.kv_put("b", "p", {"x": 2}).keys).result(20) == ["b"]


def test_a_step_of_a_fork_that_fails_stops_no_other(store, monkeypatch):
    store.kv_put("a", "p", {"x": 1})
    monkeypatch.setitem(forks.in_child, forks.Stage.MEMORY, lambda: 1 / 0)
    assert Child(lambda: list(store.kv_list()["p"])).result(20) == ["a"]
