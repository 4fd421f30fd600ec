"""Real signals, finalizers, exit handlers and cancelled tasks."""

import asyncio
import contextlib
import functools
import gc
import logging
import random
import signal
import threading
import time

import pytest
import torch
from support import FORK, Child, column, eventually, in_child, python, stopped_in_a_commit
from tensordict import TensorDict

import tqlite
from tqlite import crashpoints
from tqlite.disk import collector


def interrupted(work, after):
    """Run `work` over and over until Ctrl-C, and return that, with its traceback."""

    def repeat():  # In Python 3.13, a `try` misses an interrupt at the jump of its own `while`.
        signal.setitimer(signal.ITIMER_REAL, after)
        while signal.getitimer(signal.ITIMER_REAL)[0]:
            work()
        time.sleep(0.02)  # A finalizer has swallowed it.

    signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        repeat()
    except KeyboardInterrupt as error:
        return error


def test_ctrl_c_in_a_put_that_another_thread_commits_harms_nobody(small_segments, store):
    def main():
        rng, stop, counts = random.Random(0), threading.Event(), []
        crashpoints.hook = lambda name: name == "commit:before" and time.sleep(0.002)

        def neighbour(key):
            count = 0
            while not stop.is_set():
                store.kv_put(key, "other", tag={"count": (count := count + 1)})
            counts.append((key, {"count": count}))

        threads = [threading.Thread(target=neighbour, args=[key]) for key in "abc"]
        [thread.start() for thread in threads]
        store.kv_put("k", "p", {"x": torch.full((50_000,), 0)})
        for step in range(1, 40):
            fields = {"x": torch.full((50_000,), step)}
            interrupted(
                lambda fields=fields: store.kv_put("k", "p", fields), rng.uniform(1e-4, 0.01)
            )
            fields["x"].fill_(-1)  # The caller may use its tensor again.
            store.compact()
            [value] = column(store, "k", "p", "x")[0].unique().tolist()
            assert 0 <= value <= step
        stop.set()
        [thread.join() for thread in threads]
        return dict(counts) == store.kv_list("other")["other"], len(counts)

    assert in_child(main) == (True, 3)


def test_reads_are_fresh_and_writes_go_through_while_tracebacks_are_kept(store):
    for n in range(30):
        store.kv_put("k", f"p{n}", {"x": 0})

    def main():
        rng, kept = random.Random(0), []
        ours, theirs = FORK.Pipe()

        def other():
            while value := theirs.recv():
                theirs.send(store.kv_put("k", "p0", {"x": value}).size)

        child = Child(other)
        for value in range(1, 100):
            kept.append(interrupted(store.kv_list, rng.uniform(1e-4, 0.003)))
            ours.send(value)
            ours.recv()
            assert column(store, "k", "p0", "x") == [value]
            store.kv_put("k", "p1", {"x": value})
        ours.send(0)
        child.result()

    in_child(main)


def test_ctrl_c_stays_an_interrupt_inside_torchs_constructors(store):
    store.kv_put("k", "p", {"x": torch.ones(3)})

    def main():
        rng = random.Random(0)
        get = functools.partial(store.kv_batch_get, "k", "p")
        get()
        return sum(bool(interrupted(get, rng.uniform(1e-4, 1e-3))) for _ in range(400))

    assert in_child(main) > 200


def test_ctrl_c_in_a_large_get_is_no_crash(store):
    keys = [store.kv_put(str(n), "p", {"x": torch.full((1 << 20,), n)}).keys[0] for n in range(8)]

    def main():
        rng = random.Random(0)
        for _ in range(60):
            interrupted(lambda: store.kv_batch_get(keys, "p"), rng.uniform(1e-3, 0.02))
            store._handle.engine.reader.forget()  # Only the copying threads hold the mappings now.
        return [int(row[-1]) for row in column(store, keys, "p", "x")]

    assert in_child(main) == list(range(8))


@pytest.mark.parametrize("action", ["close", "kv_put", "save_checkpoint"])
def test_a_handler_may_use_the_store_and_exit(tmp_path, action):
    def main(path, after):
        gc.freeze()  # Python drops what a handler raises in a finalizer, as of pytest's garbage.
        store, step = tqlite.open(path), 0
        arguments = {"kv_put": ("last", "q", {"x": 1}), "save_checkpoint": (f"{path}-saved",)}

        def on_notice(*_):
            getattr(store, action)(*arguments.get(action, ()))
            raise SystemExit

        store.kv_put("k", "p", {"x": 0})
        signal.signal(signal.SIGALRM, on_notice)
        signal.setitimer(signal.ITIMER_REAL, after)
        with contextlib.suppress(SystemExit):
            while True:
                store.kv_put("k", "p", {"x": step + 1})
                step += 1
        return step

    for n in range(6):
        path = tmp_path / str(n)
        step = Child(main, path, 0.005 + 0.0013 * n).result(20)
        with tqlite.open(f"{path}-saved" if action == "save_checkpoint" else path) as store:
            assert column(store, "k", "p", "x") in ([step], [step + 1])
            assert ("q" in store.kv_list(), store.verify()) == (action == "kv_put", [])


def test_a_handler_may_save_to_where_the_program_is_saving(store, tmp_path):
    def main():
        def on_notice(*_):
            store.kv_put("k", "p", {"x": 2})
            store.save_checkpoint(tmp_path / "saved", {"by": "handler"})

        def notify_once(point):
            if point == "checkpoint:written":
                crashpoints.hook = None
                signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
                time.sleep(0.2)

        store.kv_put("k", "p", {"x": 1})
        signal.signal(signal.SIGUSR1, on_notice)
        crashpoints.hook = notify_once
        store.save_checkpoint(tmp_path / "saved", {"by": "program"})

    Child(main).result(30)
    assert store.load_checkpoint(tmp_path / "saved") == {"by": "handler"}
    assert column(store, "k", "p", "x") == [2]


def test_a_handler_may_log_through_the_store_while_the_program_logs(store):
    """The main thread holds the log's lock, and the handler's call has something to say."""
    store.kv_put("a", "p", {"x": 1})

    def main():
        said = []

        class Interrupted(logging.Handler):
            def emit(self, record):
                said.append(record.getMessage())
                if len(said) == 1:
                    tqlite.init(path=store.path)

        logging.getLogger().addHandler(Interrupted())
        logging.warning("first")
        return said

    assert "already holds 1 samples" in Child(main).result(20)[1]


def test_ctrl_c_ends_a_wait_for_a_stopped_writer_and_that_put_never_lands(store):
    store.kv_put("k", "p", {"x": 1})

    def main():
        with stopped_in_a_commit(store):
            assert interrupted(lambda: store.kv_put("k", "p", {"x": 2}), 0.2)
            assert interrupted(lambda: store.kv_clear("k", "p"), 0.2)
        store.kv_put("other", "p", {"x": 3})
        return column(store, "k", "p", "x")

    assert Child(main).result(30) == [1]


@pytest.mark.parametrize("in_thread", [False, True])
def test_finalizers_may_use_the_store_wherever_the_collector_runs(store, in_thread):
    def main():
        finalized = []

        class Rollout:
            def __init__(self):
                self.itself = self

            def __del__(self):
                key = str(len(finalized))
                store.kv_put(key, "finalized", {"x": 1})
                finalized.append(column(store, key, "finalized", "x"))
                if len(finalized) < 300:
                    Rollout()

        def work():
            Rollout()
            while len(finalized) < 300:
                store.kv_put("k", "p", {"x": torch.ones(9)})
                store.kv_batch_get("k", "p")
                store.kv_clear("k", "p")

        gc.freeze()
        gc.set_threshold(1, 1, 1)
        if in_thread:
            (thread := threading.Thread(target=work)).start()
            thread.join()
        else:
            work()
        return finalized, len(store.kv_list("finalized")["finalized"])

    assert Child(main).result(60) == ([[1]] * 300, 300)


def test_garbage_is_collected_while_a_call_lasts(store, monkeypatch):
    monkeypatch.setattr(collector, "_OVERDUE", 100)
    store.kv_put("k", "p", {"x": 1})
    collected, thresholds = [], gc.get_threshold()

    class Cycle:
        def __del__(self):
            collected.append(None)

    with stopped_in_a_commit(store):
        (waiting := threading.Thread(target=store.kv_clear, args=("k", "p"))).start()
        eventually(lambda: not gc.get_threshold()[0])
        for _ in range(500):
            cycle = Cycle()
            cycle.itself = cycle
        eventually(lambda: len(collected) > 400)
    waiting.join()
    eventually(lambda: gc.get_threshold() == thresholds)


def test_exit_handlers_and_the_last_finalizers_may_use_the_store(path):
    program = """
        import atexit, sys

        @atexit.register
        def after_tqlites_own():
            store.kv_put("at exit", "p", {"x": 2})
            store.save_checkpoint(sys.argv[1] + "-saved")
            print([int(sample["x"]) for sample in dataset])

        import tqlite

        class Run:
            def __del__(self):
                self.store.kv_put("finalizer", "p", tag={"n": len(self.store.kv_list()["p"])})
                self.store.close()

        store = tqlite.open(sys.argv[1], sync=False)
        store.kv_put("first", "p", {"x": 1})
        dataset, run = store.dataset("p"), Run()
        run.store = store
    """
    assert python(program, path) == "[1]\n"
    with tqlite.open(path) as store, tqlite.open(f"{path}-saved") as saved:
        assert store.kv_list()["p"] == {"first": {}, "at exit": {}, "finalizer": {"n": 2}}
        assert list(saved.kv_list()["p"]) == ["first", "at exit"]


@pytest.mark.slow
def test_a_module_may_put_its_own_objects_while_it_is_imported(tmp_path):
    """Pickling them imports the module, which only the importing thread can do."""
    (tmp_path / "own.py").write_text(
        "import torch, tqlite\n"
        "class Own: pass\n"
        "fields = {'large': torch.ones(5 << 20), 'own': Own()}\n"
        "print(tqlite.open('store', allow_pickle=True).kv_put('k', 'p', fields).fields)\n"
    )
    assert python("import own", cwd=tmp_path) == "['large', 'own']\n"


class Counting(tqlite.BaseSampler):
    def sample(self, ready_indexes, batch_size, *args, **kwargs):
        self._states["calls"] = self._states.get("calls", 0) + 1
        return ready_indexes[:batch_size], ready_indexes[:batch_size]


@pytest.mark.parametrize("sampler", [None, tqlite.RankAwareSampler, Counting])
def test_a_cancelled_get_meta_consumes_nothing(path, sampler):
    tqlite.init({"controller": {"polling_mode": True, "sampler": sampler}}, path=path)
    client, got = tqlite.get_client(), []
    client.put(TensorDict({"x": torch.arange(60)}, [60]), partition_id="p")

    def asked():
        config = {"dp_rank": 0, "batch_index": len(got), "task_name": "t", "partition_id": "p"}
        return ["x"], 1, "p", "fetch", "t", config

    async def main():
        cancelled = 0
        for n in range(2000):
            try:
                meta = await asyncio.wait_for(
                    client.async_get_meta(*asked()), 1e-4 + n % 100 * 3e-5
                )
            except TimeoutError:
                cancelled += 1
                continue
            if not meta:
                break
            got.extend(meta.global_indexes)
        return cancelled

    assert asyncio.run(main()) > 0
    while meta := client.get_meta(*asked()):
        got.extend(meta.global_indexes)
    assert sorted(got) == list(range(60))


@pytest.mark.parametrize("turns", range(4))
def test_puts_go_on_after_all_tasks_were_cancelled(store, turns):
    async def main():
        for n in range(5):
            asyncio.ensure_future(store.async_kv_put(str(n), "p", {"x": n}))  # noqa: RUF006
        for _ in range(turns):
            await asyncio.sleep(0)
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()
        return await asyncio.wait_for(store.async_kv_put("later", "p", {"x": 1}), 20)

    assert asyncio.run(main()).keys == ["later"]


@pytest.mark.parametrize("rows", [1, 100])
def test_a_cancelled_write_does_not_land_after_a_later_one(store, rows):
    keys = list(map(str, range(rows)))
    store.kv_batch_put(keys, "p", {"x": [1] * rows})

    async def main():
        with stopped_in_a_commit(store):
            for write in (
                store.async_kv_batch_put(keys, "p", {"x": [2] * rows}),
                store.async_kv_clear(keys, "p"),
            ):
                with pytest.raises(asyncio.TimeoutError):
                    await asyncio.wait_for(write, 0.1)
        await store.async_kv_put("other", "p", {"x": 3})

    asyncio.run(main())
    assert column(store, keys, "p", "x") == [1] * rows


def test_a_progress_function_that_needs_its_own_lock_is_an_error_and_no_deadlock(store):
    store.kv_put("a", "p", {"x": torch.ones(9)})
    with pytest.raises(tqlite.UsageError, match="compaction lock"):
        store.compact(compress=True, progress=lambda done, total: store.compact())


def test_forks_during_checkpoints_and_scans_do_not_hang(store, monkeypatch):
    monkeypatch.setattr(tqlite.catalog.reads, "LARGE_PAGE", 100)
    store.kv_batch_put(list(map(str, range(5000))), "p", tags=[{}] * 5000)
    stop, rounds = threading.Event(), []

    def keep_saving():
        while not stop.is_set():
            store.save_checkpoint(f"{store.path}-saved")
            rounds.append(store.scan("p").count())

    (thread := threading.Thread(target=keep_saving)).start()
    try:
        for n in range(30):
            assert Child(lambda n=n: store.kv_put(str(n), "q", {"x": n}).size).result(20) == 1
    finally:
        stop.set()
        thread.join()
    assert set(rounds) == {5000}
