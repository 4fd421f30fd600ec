"""The examples that download a model, and train it."""

import sys

from support import ROOT, TQLITE, cli, cli_json, figure, run, torchrun


def test_finetune(path):
    assert (
        figure("validation accuracy", torchrun(ROOT / "examples" / "finetune.py", path).stdout)
        > 0.8
    )


def test_grpo(path):
    run(
        [
            *TQLITE,
            "run",
            path,
            "--keep-cleared",
            "--",
            sys.executable,
            ROOT / "examples" / "grpo.py",
        ]
    )
    rewards = [
        group["fields"]["reward"]["mean"]
        for group in cli_json("stats", path, "train", "--cleared", "--by", "step")
    ]
    assert len(rewards) == 6
    assert rewards[-1] > 1.5 * rewards[0]
    best = ["--where", "step == 5", "--sort", "-reward", "--limit", 1, "--field", "tokens"]
    assert (
        " the"
        in cli(
            "get", path, "train", "--cleared", *best, "--tokenizer", "distilbert/distilgpt2"
        ).stdout
    )
