"""Starting `tqlite run` again on its store."""

import os
import signal
import subprocess
import sys

import pytest
import torch
from support import TQLITE, cli, cli_json, eventually, in_child

import tqlite
from tqlite.engine import attempts


@pytest.fixture(autouse=True)
def little_patience(monkeypatch):
    monkeypatch.setattr(attempts, "_TIME_TO_DIE", 0.1)


def attempt(path, work=lambda store: None, **options):
    """Run `work` in a process that has the environment of a run."""

    def program(environment):
        os.environ.update(environment)
        return work(tqlite.current_store())

    with tqlite.program_environment(path, **options) as environment:
        return in_child(program, environment)


def samples(path):
    with tqlite.open(path, readonly=True) as store:
        assert store.verify() == []
        return [(each.key, each.attempt, each.cleared) for each in store.scan(cleared=True)]


def step(store):
    """Returns what it found in the queue, and what its task was given."""
    found = store.kv_list()
    store.kv_batch_put(["a", "b"], "p", {"x": torch.ones(2)}, [{"step": 1}] * 2)
    client = tqlite.TransferQueueClient(store=store)
    return found, client.get_meta(["x"], 1, "p", task_name="t", timeout=0).global_indexes


def test_a_new_attempt_starts_empty_and_keeps_what_was_left(path, caplog):
    assert [attempt(path, step) for _ in range(2)] == [({}, [0]), ({}, [2])]
    assert "attempt 2 starts with an empty queue; the 2 samples" in caplog.text
    assert samples(path) == [("a", 1, True), ("b", 1, True), ("a", 2, False), ("b", 2, False)]
    assert attempt(path, step, keep_queue=True)[1] == [3]
    assert [
        line.split()[:3] for line in cli("ls", path, "p", "--cleared").stdout.splitlines()[:2]
    ] == [
        ["KEY", "KEPT", "ATTEMPT"],
        ["a", "yes", "1"],
    ]
    assert "3, which has ended" in cli("info", path).stdout


def test_samples_that_no_run_put_are_never_taken_out_of_the_queue(path):
    with tqlite.open(path) as store:
        store.kv_put("mine", "p", {"x": 1})
    for _ in range(2):
        with pytest.raises(tqlite.AlreadyExistsError, match=r"1 samples .* --keep-queue"):
            attempt(path)
        attempt(path, lambda store: store.kv_put("mine", "p", {"y": 1}).size, keep_queue=True)
    assert samples(path) == [("mine", 2, False)]


def test_a_living_attempt_is_joined_but_not_ended_and_a_notebook_is_no_part_of_it(path):
    with tqlite.program_environment(path):
        with pytest.raises(tqlite.WriterConflictError, match="earlier job still runs"):
            attempt(path)
        assert "cannot be moved aside" in cli("run", path, "--fresh", "true", status=1).stderr
        attempt(path, step, keep_queue=True)
    with tqlite.open(path):
        attempt(path)
    assert samples(path) == [("a", 1, True), ("b", 1, True)]


WRITER = "import tqlite; tqlite.kv_put('a', 'p', tag={}); print(flush=True); input()"
SURVIVORS = {
    "the program, before it has opened the store": ["sh", "-c", "echo; read line"],
    "a writer that it has started": [
        *(sys.executable, "-c"),
        f"import subprocess, sys; subprocess.Popen([sys.executable, '-c', {WRITER!r}])",
    ],
}


@pytest.mark.parametrize("survivor", SURVIVORS)
def test_an_attempt_lives_on_when_only_its_launcher_is_gone(path, survivor):
    command = [*TQLITE, "run", path, "--", *SURVIVORS[survivor]]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as launcher:
        launcher.stdout.readline()
        launcher.send_signal(signal.SIGKILL)
        launcher.wait()
        with pytest.raises(tqlite.WriterConflictError):
            attempt(path)
        launcher.stdin.write(b"\n")
    eventually(lambda: not cli_json("info", path)[0]["running"])
    assert attempt(path, lambda store: (store.kv_list(), store.info()["attempt"])) == ({}, 2)


def test_a_run_can_compress_and_go_without_syncs(path):
    program = """
import os, tqlite
tqlite.current_store().kv_put("a", "p", tag={})
print(tqlite.current_store()._handle.options.sync, flush=True)
os._exit(0)
"""
    command = [*TQLITE, "run", path, "--no-sync", "--compress", "--", sys.executable, "-c", program]
    assert subprocess.run(command, capture_output=True, check=True).stdout == b"False\n"
    assert (cli_json("info", path)[0]["compression"], samples(path)) == ("zstd", [("a", 1, False)])
