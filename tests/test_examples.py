"""The examples run, and do what they say. Two of them download a model."""

import re
import sys

import pytest
from support import ROOT, TQLITE, cli, cli_json, run, torchrun


def example(name, folder):
    return run([sys.executable, ROOT / "examples" / name], cwd=folder).stdout


def figure(label, output):
    return float(re.findall(rf"{label} ([\d.]+)", output)[-1])


def test_pipeline(tmp_path):
    output = example("pipeline.py", tmp_path)
    assert re.search(r"rollouts +16 .* prompt, response, reward", output)
    assert "good=True" in output


def test_kv_tour(tmp_path):
    output = example("kv_tour.py", tmp_path)
    assert "padded [[1, 2, 3, -1], [0, 1, 2, 3]]" in output
    assert "audio [8000, 16000]" in output


def test_sensor_curves(tmp_path):
    assert figure("test error", example("sensor_curves.py", tmp_path)) < 0.01


def test_particles(tmp_path):
    assert figure("learned gravity", example("particles.py", tmp_path)) == pytest.approx(
        9.81, abs=0.05
    )


def test_finetune(path):
    pytest.importorskip("transformers")
    assert (
        figure("validation accuracy", torchrun(ROOT / "examples" / "finetune.py", path).stdout)
        > 0.8
    )


def test_grpo(path):
    pytest.importorskip("transformers")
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
