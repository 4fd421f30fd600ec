"""`store.claim`, and what `store.tasks` says of it."""

import asyncio
import gc
import os
import signal
import threading
import time

import pytest
import torch
from support import FORK, Child, cli, cli_json, eventually, in_child, open_files

import tqlite
from tqlite.queues import claim
from tqlite.values.progress import Progress


def fill(store, count, start=0, **tag_functions):
    numbers = range(start, start + count)
    tags = [{name: make(n) for name, make in tag_functions.items()} for n in numbers]
    store.kv_batch_put(list(map(str, numbers)), "p", {"x": torch.tensor(numbers)}, tags)


def take(store, count, task="t", **options):
    """The numbers of a batch, which is finished, or None if none is ready."""
    try:
        with store.claim("p", task, count, timeout=0, **options) as meta:
            return list(map(int, meta.keys))
    except TimeoutError:
        return None


def counts(store):
    [task] = store.tasks()
    return [task[name] for name in ("waiting", "held", "finished", "set_aside")]


def holding(store, count):
    """A child that holds a claim until it is killed."""
    has_it = FORK.Event()

    def hold():
        with store.claim("p", "t", count):
            has_it.set()
            time.sleep(60)

    child = Child(hold)
    assert has_it.wait(30)
    return child


def fail(store, count, error=ZeroDivisionError):
    with pytest.raises(error), store.claim("p", "t", count, timeout=0):
        raise error


def test_a_claim_gives_samples_that_are_ready_and_leaving_it_finishes_them(store):
    fill(store, 6, split=lambda n: "val" if n == 1 else "train")
    store.kv_batch_put(list("1245"), "p", {"y": [1, 2, 4, 5]})
    with store.claim("p", "t", 2, fields="y", where="split == 'train'") as meta:
        assert (meta.keys, meta.tags, meta.fields) == (["2", "4"], [{"split": "train"}] * 2, ["y"])
        assert list(store.kv_batch_get_by_meta(meta)["y"]) == [2, 4]
        assert counts(store) == [1, 2, 0, 0]
        assert take(store, 4) == [0, 1, 3, 5]
    assert (take(store, 1), counts(store)) == (None, [0, 0, 6, 0])
    assert take(store, 6, "other") == list(range(6))


def test_groups_come_whole_however_they_arrive(store):
    groups = {"group_by": "uid", "group_size": 3}
    fill(store, 7, uid=lambda n: [n % 3])
    store.kv_put("99", "p", {"x": 0})
    assert (take(store, 6, **groups), take(store, 3, **groups)) == (None, [0, 3, 6])
    fill(store, 4, 7, uid=lambda n: [{7: 2, 8: 1}.get(n, 1)])
    assert take(store, 6, **groups) == [2, 5, 7, 1, 4, 8]
    with pytest.raises(TimeoutError, match="groups of 3 by 'uid' for task 't'"):
        store.claim("p", "t", 3, timeout=0.01, **groups).__enter__()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"count": 0}, "count"),
        ({"group_by": "uid"}, "go together"),
        ({"group_by": "uid", "group_size": 3}, "multiple of group_size"),
        ({"where": "step >"}, "where"),
        ({"task": None}, "task"),
    ],
)
def test_a_claim_that_cannot_be_met_is_refused(store, options, message):
    with pytest.raises(tqlite.TqliteError, match=message):
        store.claim("p", **{"task": "t", "count": 4} | options)


def test_a_sample_that_comes_to_match_is_offered_also_behind_many_that_do_not(store, monkeypatch):
    monkeypatch.setattr(claim, "_MANY_PASSED_OVER", 10)
    monkeypatch.setattr(claim, "_SHARE_FOR_LOOKING_BACK", 1e-9)
    fill(store, 103, done=lambda n: n >= 100)
    seen = []
    where = {"where": lambda tag: seen.append(tag) or tag["done"]}
    assert take(store, 1, **where) == [100]
    store.kv_put("5", "p", tag={"done": True})
    seen.clear()
    assert (take(store, 2, **where), len(seen)) == ([101, 102], 2)
    assert take(store, 1, **where) == [5]


def test_a_killed_holders_batch_reaches_a_waiter_within_a_second(store):
    fill(store, 4)
    child, killed = holding(store, 3), []
    assert store.tasks()[0]["holders"] == [child.process.pid]
    threading.Timer(0.3, lambda: (killed.append(time.monotonic()), child.kill())).start()
    with store.claim("p", "t", 4, timeout=30) as meta:
        assert time.monotonic() - killed[0] < 1
    assert (meta.keys, counts(store)) == (list("0123"), [0, 0, 4, 0])


def test_a_stopped_holder_keeps_its_batch_and_its_children_do_not(store):
    fill(store, 1)
    ours, theirs = FORK.Pipe()

    def hold():
        with store.claim("p", "t", 1):
            if not (grandchild := os.fork()):
                theirs.send(os.getpid())
                time.sleep(60)
            os.waitpid(grandchild, 0)

    child = Child(hold)
    grandchild = ours.recv()
    try:
        os.kill(child.process.pid, signal.SIGSTOP)
        assert take(store, 1) is None
        os.kill(child.process.pid, signal.SIGKILL)
        eventually(lambda: take(store, 1) == [0], 5)
    finally:
        os.kill(grandchild, signal.SIGKILL)
        child.kill()


def test_a_batch_that_keeps_failing_is_set_aside_loudly(store, caplog):
    fill(store, 4)
    for error in (KeyboardInterrupt, KeyboardInterrupt, KeyboardInterrupt, ZeroDivisionError):
        fail(store, 2, error)
    holding(store, 2).kill()
    assert counts(store) == [4, 0, 0, 0]
    holding(store, 3).kill()
    assert counts(store) == [2, 0, 0, 2]
    assert take(store, 2) == [2, 3]
    [record] = [each for each in caplog.records if each.levelname == "ERROR"]
    assert "2 samples of partition 'p', so they are set aside: '0', '1'" in record.getMessage()
    assert "set aside, as its consumers kept failing: 0, 1" in cli("status", store.path).stdout
    store.kv_clear("0", "p")
    assert (take(store, 1), store.retry("p", "t"), take(store, 1)) == (None, 1, [1])
    with pytest.raises(KeyError, match="no task 'typo'"):
        store.retry("p", "typo")


def test_what_was_cleared_before_a_failure_is_finished(store):
    fill(store, 3)
    child = holding(store, 3)
    store.kv_clear(["0", "2"], "p")
    assert counts(store) == [0, 1, 2, 0]
    child.kill()
    assert (take(store, 2), take(store, 1), counts(store)) == (None, [1], [0, 0, 3, 0])


def test_consumers_that_are_killed_at_random_finish_every_group_once(store):
    fill(store, 600, uid=lambda n: n % 150)
    kills = 0

    def consume(doomed):
        for turn in range(99):
            with store.claim("p", "t", 8, group_by="uid", group_size=4, timeout=0.5) as meta:
                if turn == doomed:
                    os.kill(os.getpid(), signal.SIGKILL)
                store.kv_batch_put(
                    [f"{key}-{os.getpid()}" for key in meta.keys], "done", {"x": [0] * 8}
                )

    while counts(store)[0] if store.tasks() else True:
        children = [Child(consume, doomed) for doomed in (3, 5, 8)]
        for child in children:
            child.process.join(60)
            kills += child.process.exitcode == -signal.SIGKILL
        store.retry("p", "t")
    done = [int(key.partition("-")[0]) for key in store.kv_list("done")["done"]]
    assert (sorted(done), kills > 5) == (list(range(600)), True)
    assert len(os.listdir(f"{store.path}/holders")) <= 6


def test_async_claims_wait_without_a_thread_and_cancelling_gives_back(store):
    async def work(pause):
        async with store.claim("p", "t", 2) as meta:
            await asyncio.sleep(pause)
            return meta.keys

    async def main():
        slow = asyncio.create_task(work(60))
        await asyncio.sleep(0.02)
        fill(store, 2)
        while not store.tasks():
            await asyncio.sleep(0.01)
        quick = asyncio.create_task(work(0))
        slow.cancel()
        return await asyncio.wait_for(quick, 30)

    assert (asyncio.run(main()), counts(store)) == (["0", "1"], [0, 0, 2, 0])


def test_a_claim_that_is_never_left_is_not_finished(store):
    fill(store, 2)
    in_child(lambda: (kept := store.claim("p", "t", 2)).__enter__() and setattr(gc, "kept", kept))
    assert counts(store) == [2, 0, 0, 0]
    store.claim("p", "t", 2).__enter__()
    eventually(lambda: take(store, 2) == [0, 1], 5)
    store.close()
    assert open_files(store.path) == []


def test_the_slow_stage_is_plain_in_the_status(store):
    assert "no task has asked" in cli("status", store.path).stderr
    fill(store, 100, keep=lambda n: n % 2)
    for start in range(0, 100, 50):
        with store.claim("p", "quick", 50) as meta:
            store.kv_batch_put(meta.keys, "p", {"y": range(start, start + 50)})
    assert take(store, 1, "starved", fields="z") is None
    with store.claim("p", "slow", 5, fields="y", where={"keep": 1}):
        time.sleep(0.1)
    quick, starved, slow = cli_json("status", store.path, "p")
    assert [task["waiting"] for task in (quick, starved, slow)] == [0, 0, 45]
    assert (quick["oldest_wait"], starved["rate"]) == (None, None)
    assert 0.1 < slow["oldest_wait"] < 30
    assert 0 < slow["rate"] < min(50, quick["rate"])
    last_line = cli("status", store.path).stdout.splitlines()[-1]
    assert last_line.split()[:6] == ["p", "slow", "45", "0", "5", "0"]
    assert "not found" in cli("status", store.path, "q", status=1).stderr


def test_the_rate_is_that_of_the_last_minutes():
    progress, second = Progress(), 1_000_000
    for now in range(2, 1000):
        progress = progress.after(100 if now < 800 else 5, (now - 1) * second, now * second)
    assert progress.rate(999 * second) == 5
    slow = Progress().after(60, second, 601 * second).after(60, 601 * second, 1801 * second)
    assert slow.rate(1801 * second) == 0.05
