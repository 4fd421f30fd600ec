"""The recipes of the docs, run as they stand."""

import re
import sys

import pytest
from support import LET_GLOO_FINISH, code_blocks, figure, on_loopback, python, recipe, torchrun

import tqlite


@pytest.mark.parametrize("framework", ["loop", "trainer", "accelerate", "lightning"])
def test_a_recipe_learns_the_slope_on_two_ranks(tmp_path, framework):
    python(code_blocks("training.md")[0], cwd=tmp_path)
    script = f"with_{framework}.py"
    (tmp_path / script).write_text(recipe("training.md", script) + LET_GLOO_FINISH)
    if framework == "lightning":
        done = on_loopback([sys.executable, script], cwd=tmp_path)
    else:
        done = torchrun(script, cwd=tmp_path, env={"ACCELERATE_USE_CPU": "true"})
    assert re.findall(r"slope (\d\.\d)", done.stdout) == ["3.0", "3.0"]


def test_trl_trains_on_a_partition_of_chats(tmp_path):
    chats = [
        [{"role": "user", "content": f"{n} + 1?"}, {"role": "assistant", "content": str(n + 1)}]
        for n in range(6)
    ]
    with tqlite.open(tmp_path / "data") as store:
        store.kv_batch_put(map(str, range(6)), "chats", {"messages": chats})
    check = """
assert trainer.state.global_step == 3
print(trainer.processing_class.decode(trainer.train_dataset[5]["input_ids"]))
"""
    output = python(recipe("data.md", "with_trl.py") + check, cwd=tmp_path)
    assert figure("loss", output) > 0
    assert re.search(r"user\n5 \+ 1\?.*assistant\n6", output, re.DOTALL)
