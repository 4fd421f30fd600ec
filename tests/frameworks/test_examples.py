"""The examples run, and do what they say."""

import re
import sys

import pytest
from support import ROOT, figure, run


def example(name, folder):
    return run([sys.executable, ROOT / "examples" / name], cwd=folder).stdout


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


def test_pretrain(tmp_path):
    output = example("pretrain.py", tmp_path)
    assert figure("last loss", output) < 0.55 * figure("first loss", output)
