"""The examples that download a model, and train it."""

import collections
import contextlib
import itertools
import os
import re
import signal
import subprocess
import sys

from support import ROOT, TQLITE, cli, cli_json, eventually, figure, run, torchrun

import tqlite

GRPO = ROOT / "examples" / "grpo.py"


def test_finetune(path):
    assert (
        figure("validation accuracy", torchrun(ROOT / "examples" / "finetune.py", path).stdout)
        > 0.8
    )


def scorer_at_work(path):
    """The id of the process, once it holds a batch."""
    with contextlib.suppress(tqlite.StoreNotFoundError), tqlite.open(path, readonly=True) as store:
        return next((task["holders"] for task in store.tasks() if task["task"] == "reward"), [])


def test_grpo_outlives_its_scorer_and_then_its_whole_job(path):
    command = [*TQLITE, "run", path, "--keep-cleared", "--", sys.executable, GRPO]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, start_new_session=True, **pipes) as job:
        try:
            eventually(
                lambda: [os.kill(pid, signal.SIGKILL) for pid in scorer_at_work(path) or ()], 200
            )
            said = "".join(itertools.takewhile(lambda line: "step 2:" not in line, job.stdout))
            eventually(lambda: scorer_at_work(path), 60)
        finally:
            os.killpg(job.pid, signal.SIGKILL)
    assert "reward has died" in said
    assert "left 8 samples of task 'reward' unfinished" in said
    again = run(command)
    assert "the 33 samples that were left in it are kept" in again.stderr
    assert re.findall(r"step (\d):", again.stdout) == ["3", "4", "5"]
    samples = cli_json("ls", path, "train", "--cleared")
    steps = collections.Counter((each["attempt"], each["tag"]["step"]) for each in samples)
    assert steps == dict.fromkeys([(1, 0), (1, 1), (1, 2), (1, 3), (2, 3), (2, 4), (2, 5)], 32)
    rewards = [
        group["fields"]["reward"]["mean"]
        for group in cli_json("stats", path, "train", "--cleared", "--by", "step")
    ]
    assert rewards[-1] > 1.5 * rewards[0]
    best = ["--where", "step == 5", "--sort", "-reward", "--limit", 1, "--field", "tokens"]
    assert (
        " the"
        in cli(
            "get", path, "train", "--cleared", *best, "--tokenizer", "distilbert/distilgpt2"
        ).stdout
    )
