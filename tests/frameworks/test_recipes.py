"""The recipes that open docs/training.md, run as they stand."""

import re
import sys

import pytest
from support import LET_GLOO_FINISH, ROOT, on_loopback, python, torchrun

PAGE = (ROOT / "docs" / "training.md").read_text()
BLOCKS = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
RECIPES = {match[1]: block for block in BLOCKS if (match := re.match(r"# (\w+\.py)", block))}


@pytest.mark.parametrize("framework", ["loop", "trainer", "accelerate", "lightning"])
def test_a_recipe_learns_the_slope_on_two_ranks(tmp_path, framework):
    python(BLOCKS[0], cwd=tmp_path)
    script = f"with_{framework}.py"
    (tmp_path / script).write_text(RECIPES[script] + LET_GLOO_FINISH)
    if framework == "lightning":
        done = on_loopback([sys.executable, script], cwd=tmp_path)
    else:
        done = torchrun(script, cwd=tmp_path, env={"ACCELERATE_USE_CPU": "true"})
    assert re.findall(r"slope (\d\.\d)", done.stdout) == ["3.0", "3.0"]
