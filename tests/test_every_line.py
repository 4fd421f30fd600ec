"""An interrupt at each line of each operation in turn, and another call made from there.

A trace function stands in for the signal handler. It reaches every line that the main thread runs,
which is more than signals do. A thread and a process use the store meanwhile.
"""

import asyncio
import collections
import contextlib
import gc
import itertools
import json
import os
import sys
import threading

import pytest
import torch
from support import FORK, Child, column, eventually, open_files
from tensordict import TensorDict
from torch.utils.data import DataLoader

import tqlite
from tqlite.data import sweeps
from tqlite.disk import prefetch
from tqlite.engine import put, staging

pytestmark = pytest.mark.slow

PACKAGE = os.path.dirname(tqlite.__file__)
KEYS = ["a", "b", "c"]


def value(step, length=40):
    return torch.arange(length) + 1000 * step


def state_of(store):
    """{key: the step that wrote it}. Tags and every element must agree on that."""
    tags = store.kv_list("p").get("p", {})
    for key, tag in tags.items():
        [row] = column(store, key, "p", "x")
        assert torch.equal(row, value(tag["step"], len(row)))
    return {key: tag["step"] for key, tag in tags.items()}


def put_all(store, step, length=40):
    store.kv_batch_put(KEYS, "p", {"x": [value(step, length)] * 3}, [{"step": step}] * 3)


def all_at(step):
    return dict.fromkeys(KEYS, step)


# Each starts from `all_at(0)`, and gives what to run and the state after that. What it runs
# returns False if it has read something wrong. Anything after its `yield` is checked last.


def putting(store, step):
    yield lambda: put_all(store, step), all_at(step)


def putting_in_blocks(store, step):
    with pytest.MonkeyPatch.context() as patch:
        for module in (put, staging):
            patch.setattr(module, "BLOCK_BYTES", 500)
        yield lambda: put_all(store, step), all_at(step)


def clearing(store, step):
    yield lambda: store.kv_clear(KEYS[:2], "p"), {"c": 0}


def clearing_by_filter(store, step):
    yield lambda: store.clear_where("p", "step == 0"), {}


def getting(store, step):
    yield lambda: store.kv_batch_get(KEYS, "p")["x"].values().equal(value(0).repeat(3)), all_at(0)


def getting_in_threads(store, step):
    if "large" not in store.partitions():
        store.kv_put("k", "large", {"x": value(1, 600_000)})
    yield lambda: column(store, "k", "large", "x")[0].equal(value(1, 600_000)), all_at(0)


def listing(store, step):
    yield lambda: store.kv_list("p")["p"] == {key: {"step": 0} for key in KEYS}, all_at(0)


def scanning(store, step):
    yield lambda: [each.fields["x"][1] for each in store.scan("p")] == [1] * 3, all_at(0)


def loading(store, step):
    yield lambda: [int(each["x"][1]) for each in store.dataset("p")] == [1] * 3, all_at(0)


def loading_cold(store, step):
    def load():
        loaders = [DataLoader(store.dataset("p", shuffle=how), 2) for how in (True, "blocks")]
        return [batch["x"][:, 1].sum() for each in loaders for batch in each] == [2, 1] * 2

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(prefetch, "are_cold", lambda *_: True)
        patch.setattr(sweeps, "_MANY", 0)
        yield load, all_at(0)


def compacting(store, step):
    yield store.compact, all_at(0)


def saving(store, step):
    target = f"{store.path}-saved"
    store.save_checkpoint(target, {"step": 0})
    put_all(store, step)
    yield lambda: store.save_checkpoint(target, {"step": step}), all_at(step)
    with tqlite.open(target, readonly=True) as saved, open(f"{target}/metadata.json") as file:
        assert state_of(saved) == all_at(json.load(file)["user_metadata"]["step"])


def restoring(store, step):
    """It replaces what neighbours put too, so it has a store of its own."""
    with tqlite.open(f"{store.path}-other") as other:
        put_all(other, step)
        other.save_checkpoint(f"{store.path}-saved")
        put_all(other, 0)
        yield lambda: other.load_checkpoint(f"{store.path}-saved") == {}, all_at(0)
        assert state_of(other) in (all_at(0), all_at(step))


def importing(store, step):
    with open(source := f"{store.path}.jsonl", "w") as file:
        for key in KEYS:
            print(json.dumps({"key": key, "step": step, "x": value(step, 4).tolist()}), file=file)
    yield lambda: store.import_from(source, "p", tags="step", replace=True), all_at(step)


def opening(store, step):
    def use():
        with tqlite.open(store.path) as again:
            put_all(again, step)

    yield use, all_at(step)


def filling_a_buffer(store, step):
    buffer = store.from_schema(f"b{step}", batch_size=[2])
    buffer.tensordict[0] = {"u": 0, "v": 0}
    yield lambda: buffer.__setitem__(0, {"u": 1, "v": 1}), all_at(0)
    assert buffer[0]["u"] == buffer[0]["v"] == int(buffer._assigned[0])
    buffer.delete()


def committing_a_buffer(store, step):
    buffer = store.from_schema("p", batch_size=[3])
    buffer[:] = {"x": value(step).repeat(3, 1)}
    yield lambda: buffer.commit(keys=KEYS, tags=[{"step": step}] * 3), all_at(step)
    assert buffer._assigned.all() == (state_of(store) == all_at(0))
    buffer.delete()


def fetching(store, step):
    client, got = tqlite.TransferQueueClient(store=store), []
    client.put(TensorDict({"n": torch.arange(2)}, [2]), partition_id="queue")
    asked = ["n"], 2, "queue", "fetch", "task"
    yield lambda: got.append(client.get_meta(*asked)), all_at(0)
    client.clear_samples(got[0] if got else client.get_meta(*asked, timeout=0))


def claiming(store, step):
    """An interrupt that neither end of the block sees leaves it until the claim is collected."""
    store.kv_put(str(step), "claimed", tag={})

    def finish(timeout):
        with store.claim("claimed", "task", 1, timeout=timeout) as meta:
            return meta.keys == [str(step)]

    yield lambda: finish(0), all_at(0)
    if any(task["held"] for task in store.tasks("claimed")):
        KEPT.clear()
    eventually(lambda: not any(task["held"] for task in store.tasks("claimed")))
    if not store.tasks("claimed") or store.tasks("claimed")[0]["waiting"]:
        assert finish(30)
    assert store.tasks("claimed")[0]["finished"] == step


def forking(store, step):
    def fork():
        with contextlib.suppress(KeyboardInterrupt):  # As Python does with a fork hook's.
            if (pid := os.fork()) == 0:
                sys.settrace(None)
                try:
                    store.kv_put("child", "q", tag={"step": step})
                finally:
                    os._exit(0)
            os.waitpid(pid, 0)
        return store.kv_list("q")["q"]["child"] == {"step": step}

    yield fork, all_at(0)


OPERATIONS = [
    *(putting, putting_in_blocks, clearing, clearing_by_filter, getting, getting_in_threads),
    *(listing, scanning, loading, compacting, saving, restoring, importing, opening),
    *(filling_a_buffer, committing_a_buffer, loading_cold, fetching, claiming, forking),
]


class AtLine:
    """Calls `action` before one of the lines that this thread runs in tqlite."""

    def __init__(self, chosen=None, action=None):
        self._chosen, self._action = chosen, action
        self.turns, self.places = collections.Counter(), []  # A place is a line and its turn.
        self.reached = False

    def run(self, work):
        sys.settrace(lambda frame, *_: self._trace if self._is_ours(frame) else None)
        try:
            return work()
        finally:
            sys.settrace(None)

    @staticmethod
    def _is_ours(frame):
        return frame.f_code.co_filename.startswith(PACKAGE)

    def _trace(self, frame, event, _):
        if event == "line":
            line = frame.f_code.co_filename, frame.f_lineno
            self.turns[line] += 1
            self.places.append((line, self.turns[line]))
            if self.places[-1] == self._chosen:
                self.reached = True
                self._action()
        return self._trace


def neighbour(store, name, stop):
    """Whatever it has put, it must read back."""
    for step in itertools.count():
        if stop.wait(0.004):
            return step
        store.kv_put(name, name, {"x": value(step, 3000)})
        assert torch.equal(column(store, name, name, "x")[0], value(step, 3000))


@contextlib.contextmanager
def beside_others(store):
    stop, steps = FORK.Event(), []
    process = Child(neighbour, store, "process", stop)
    thread = threading.Thread(target=lambda: steps.append(neighbour(store, "thread", stop)))
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
    assert process.result() > 0
    assert steps[0] > 0


def at_each_line(store, operation, full, act):
    """Run the operation once for each of its lines, with `act(step)` called there."""
    steps = itertools.count(1)

    @contextlib.contextmanager
    def prepared():
        put_all(store, 0)
        with contextlib.contextmanager(operation)(store, step := next(steps)) as (work, after):
            yield work, after, step

    for _ in range(2):  # The first pass fills caches.
        with prepared() as (work, _, _):
            (counting := AtLine()).run(work)
    # A line that is run often is tried at its first and its last turn.
    places = [(line, turn) for line, turn in counting.places if turn in (1, counting.turns[line])]
    places = places if full else places[:: len(places) // 30 + 1]
    reached = 0
    with beside_others(store):
        for place in places:
            with prepared() as (work, after, step):
                before = state_of(store)
                tracer = AtLine(place, lambda step=step: act(step))
                try:
                    assert tracer.run(work) is not False, place
                    allowed = [after]
                except KeyboardInterrupt as error:
                    KEPT.append(error)
                    allowed = [before, after]
                assert state_of(store) in allowed, place
                reached += tracer.reached
    assert reached > len(places) / 2


KEPT = collections.deque(maxlen=100)  # As a notebook keeps its tracebacks, and what they pin.


def nothing_is_left_held(store):
    KEPT.clear()
    gc.collect()
    store.compact()
    assert (store.verify(), store.info()["dead_bytes"]) == ([], 0)
    store.close()
    assert open_files(store.path) == []
    eventually(lambda: gc.get_threshold()[0])


@pytest.mark.parametrize("operation", OPERATIONS)
def test_raising_at_each_line(small_segments, store, full, monkeypatch, operation):
    monkeypatch.setattr(sys, "unraisablehook", lambda _: None)  # Those in finalizers and hooks.

    def interrupt(step):
        raise KeyboardInterrupt

    at_each_line(store, operation, full, interrupt)
    nothing_is_left_held(store)


@pytest.mark.parametrize("operation", OPERATIONS)
def test_calling_in_again_at_each_line(small_segments, store, full, operation):
    def reopen():
        tqlite.open(store.path).close()

    extras = [
        *(store.flush, store.compact, store.info, store.verify, reopen),
        lambda: store.save_checkpoint(f"{store.path}-by-handler"),
        lambda: list(store.dataset("handler", keys="k")),
        lambda: Child(lambda: list(store.kv_list("handler"))).result(30),
    ]
    if operation is not forking:  # Other threads wait for the fork, so its handler cannot for them.
        extras.append(
            lambda: Child(lambda: store.kv_put("child", "handler", {"x": 1}).size).result(30)
        )
        extras.append(lambda: asyncio.run(store.async_kv_put("async", "handler", {"x": 1})))
    handled = []

    def handler(step):
        store.kv_put("k", "handler", {"x": value(step)})
        assert torch.equal(column(store, "k", "handler", "x")[0], value(step))
        extras[step % len(extras)]()
        handled.append(step)

    failures = []

    def watched(step):
        try:
            handler(step)
        except BaseException as error:  # A fork hook or a finalizer would swallow it.
            failures.append(error)

    at_each_line(store, operation, full, watched)
    assert handled
    assert failures == []
    nothing_is_left_held(store)
