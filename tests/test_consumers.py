"""What becomes of a batch of `get_meta`, by how its consumer ends."""

import asyncio
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time

import pytest
import torch
from support import FORK, Child, eventually, script

import tqlite as tq


@pytest.fixture
def client(path):
    tq.init({"controller": {"polling_mode": True}}, path=path)
    tq.kv_batch_put(list("abcd"), "p", {"x": torch.arange(4)})
    return tq.get_client()


def ask(client, count=2, task="t", **config):
    return client.get_meta(["x"], count, "p", task_name=task, sampling_config=config).global_indexes


def killed_after(work):
    def run():
        work()
        os.kill(os.getpid(), signal.SIGKILL)

    child = Child(run)
    child.process.join(60)
    assert child.process.exitcode == -signal.SIGKILL


def test_only_the_batch_that_a_killed_consumer_was_at_is_offered_again(client):
    killed_after(lambda: [ask(client), ask(client)])
    assert not client.check_consumption_status("t", "p")
    assert client.get_consumption_status("t", "p")[1].tolist() == [1, 1, 0, 0]
    assert (ask(client), client.check_consumption_status("t", "p")) == ([2, 3], True)


def test_asking_in_vain_or_in_another_partition_finishes_a_batch_too(client):
    def work():
        assert [ask(client, 4), ask(client, 4), ask(client, 4, "u")] == [
            [0, 1, 2, 3],
            [],
            [0, 1, 2, 3],
        ]
        client.get_meta(["x"], 1, "next", task_name="u")

    killed_after(work)
    assert (ask(client), ask(client, task="u")) == ([], [])


FINISHING = ["pass", "sys.exit()", "raise SystemExit(0)", "tq.close(); os._exit(1)"]
FAILING = [
    *("1 / 0", "sys.exit('no')", "raise SystemExit(3)", "raise KeyboardInterrupt", "os._exit(0)"),
    "try:\n    1 / 0\nfinally:\n    tq.close()",
    "atexit.register(tq.close); sys.exit(1)",
]
PROGRAM = """
import atexit, multiprocessing, os, sys
import tqlite as tq

def consume(task, ending):
    tq.get_client().get_meta(["x"], 4, "p", task_name=task)
    exec(ending)

if __name__ == "__main__":
    tq.get_client()
    multiprocessing.set_forkserver_preload(["tqlite.transferqueue.client"])
    for at, ending in enumerate(sys.argv[1:]):
        for method in ("fork", "forkserver"):
            context = multiprocessing.get_context(method)
            child = context.Process(target=consume, args=[f"{method}{at}", ending])
            child.start()
            child.join()
        if not (pid := os.fork()):
            sys.exit(consume(f"main{at}", ending))
        os.waitpid(pid, 0)
"""


@pytest.mark.slow
def test_only_a_clean_exit_finishes_a_batch(client, tmp_path):
    endings = FINISHING + FAILING
    script(tmp_path, PROGRAM, *endings)
    for kind in ("main", "fork", "forkserver"):
        said = {
            each: client.check_consumption_status(f"{kind}{at}", "p")
            for at, each in enumerate(endings)
        }
        assert [ending for ending in endings if said[ending]] == FINISHING
        assert [each for at, each in enumerate(endings) if ask(client, 4, f"{kind}{at}")] == FAILING


@pytest.mark.slow
def test_a_program_that_has_raised_gives_its_batch_back_while_its_threads_go_on(client):
    program = """
    import sys, threading, tqlite as tq
    threading.Thread(target=sys.stdin.read).start()
    print(tq.get_client().get_meta(["x"], 4, "p", task_name="t").size, flush=True)
    1 / 0
    """
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", textwrap.dedent(program)], **pipes) as process:
        assert process.stdout.readline() == b"4\n"
        eventually(lambda: ask(client, 4), 5)
        assert b"ZeroDivisionError" in process.communicate()[1]


def in_thread(work):
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()


def test_each_thread_finishes_its_own_batch(client):
    def work():
        has_it = threading.Event()
        threading.Thread(target=lambda: (ask(client, 1), has_it.set(), time.sleep(60))).start()
        has_it.wait()
        in_thread(lambda: ask(client, 1))
        assert [ask(client, 1), ask(client, 1)] == [[2], [3]]

    killed_after(work)
    assert [ask(client, 2), ask(client, 1)] == [[0, 3], []]


def test_a_thread_or_an_asyncio_task_that_raises_gives_its_batch_back(client, monkeypatch, caplog):
    reported = []
    monkeypatch.setattr(threading, "excepthook", reported.append)
    in_thread(lambda: ask(client) and 1 / 0)
    assert [each.exc_type for each in reported] == [ZeroDivisionError]

    async def consume(count, then):
        meta = await client.async_get_meta(["x"], count, "p", task_name="t")
        return then(meta.global_indexes)

    with pytest.raises(ZeroDivisionError):
        asyncio.run(consume(2, lambda _: 1 / 0))
    eventually(lambda: tq.current_store().tasks()[0]["waiting"] == 4, 5)
    eventually(lambda: "ZeroDivisionError" in caplog.text, 5)  # asyncio itself no longer would.
    assert [asyncio.run(consume(2, list)) for _ in range(3)] == [[0, 1], [2, 3], []]
    assert tq.current_store().tasks()[0]["finished"] == 4


def test_a_ranks_batch_is_given_back_only_when_all_its_processes_are_gone(path):
    tq.init({"controller": {"polling_mode": True, "sampler": "RankAwareSampler"}}, path=path)
    tq.kv_batch_put(list("abcdef"), "p", {"x": torch.arange(6)})
    client, has_it = tq.get_client(), FORK.Event()
    killed_after(lambda: ask(client, dp_rank=1, batch_index=0))
    twin = Child(lambda: (ask(client, dp_rank=1, batch_index=0), has_it.set(), time.sleep(60)))
    assert has_it.wait(30)
    killed_after(lambda: ask(client, dp_rank=1, batch_index=0))
    assert tq.current_store().tasks()[0]["held"] == 2
    assert ask(client, dp_rank=0, batch_index=0) == [2, 3]
    twin.kill()
    assert ask(client, dp_rank=0, batch_index=1) == [0, 1]
    assert ask(client, dp_rank=1, batch_index=0) == [4, 5]


def test_a_stream_goes_on_with_what_a_killed_reader_had(client):
    def stream():
        return iter(tq.StreamingDataset(None, 2, 2, ["x"], "p", "t", 0, True))

    killed_after(lambda: next(stream()))
    assert [data["x"].tolist() for data, _ in stream()] == [[0, 1], [2, 3]]
