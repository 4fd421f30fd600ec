"""The command line, on a million samples and on ten."""

import json
import subprocess
import sys
from collections.abc import Iterator

import torch

import tqlite

from . import workloads
from .harness import OURS, Result, against_best, race, scratch

TQLITE = [sys.executable, "-m", "tqlite"]

# The peak of a child that a large process starts would include the parent's.
_PEAK = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], stdout=-3, check=True); "
    "print(resource.getrusage(-1).ru_maxrss)"
)


def run_quietly(*command: str) -> None:
    subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, check=True)


def _filled(path: str, count: int) -> str:
    with tqlite.open(path) as store:
        for start in range(0, count, 50000):
            rows = min(50000, count)
            fields = {"ids": torch.randint(0, 50000, (rows, 16)), "reward": torch.rand(rows)}
            store.kv_batch_put(
                [f"k{start + n}" for n in range(rows)], "p", fields, workloads.tags(rows)
            )
    return path


def run() -> Iterator[Result]:
    with scratch() as folder:
        ten, tenth, million = (
            _filled(f"{folder}/{count}", count) for count in (10, 100_000, 1_000_000)
        )
        calls = {
            OURS: lambda: run_quietly(*TQLITE, "ls", ten),
            "import torch": lambda: run_quietly(sys.executable, "-c", "import torch"),
        }
        yield against_best("ls", race(calls, 7), 4)
        for name, *rest in map(str.split, ("ls", "ls p --limit 20", "get p k7", "info")):
            calls = {
                contender: lambda p=path, n=name, r=rest: run_quietly(*TQLITE, n, p, *r)
                for contender, path in ((OURS, million), ("on ten samples", ten))
            }
            yield against_best(
                f"{' '.join([name, *rest])}, on a million samples", race(calls, 5), 0.5
            )
        texts = list(map(json.dumps, workloads.tags(50000))) * 20
        calls = {
            OURS: lambda: run_quietly(
                *TQLITE, "ls", million, "p", "--where", "step == 140 and seq_len < 150"
            ),
            "json.loads of each tag": lambda: sum(1 for _ in map(json.loads, texts)),
        }
        yield against_best("ls --where, on a million samples", race(calls, 3), 0.5)
        peaks = [
            int(
                subprocess.check_output(
                    [sys.executable, "-c", _PEAK, *TQLITE, "ls", path, "p", "--json"]
                )
            )
            / 1e3
            for path in (million, tenth)
        ]
        yield Result(
            "peak memory of ls --json, on a million samples",
            peaks[0],
            "on 100,000",
            peaks[1],
            0.8,
            unit="MB",
        )
        others = ["ls {} p --json", "stats {}", "stats {} --by step"]
        others += [
            line
            for kind in ("jsonl", "parquet")
            for line in (
                f"export {{}} -o {folder}/out.{kind}",
                f"import {folder}/{kind} {folder}/out.{kind}",
            )
        ]
        for line in others:
            seconds = race(
                {OURS: lambda line=line: run_quietly(*TQLITE, *line.format(tenth).split())},
                1,
                warm_up=False,
            )[OURS]
            yield Result(
                f"{line.replace(folder + '/', '').replace(' {}', '')}, on 100,000 samples", seconds
            )
