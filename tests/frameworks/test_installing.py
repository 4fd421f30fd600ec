"""What users install works outside the checkout."""

import shutil
import sys

import pytest
from support import ROOT, run

PIP = [sys.executable, "-m", "pip", "--quiet"]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_installs_and_runs_outside_the_checkout(tmp_path, source):
    copy, site = tmp_path / "copy", tmp_path / "site"
    shutil.copytree(
        ROOT,
        copy,
        ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__", "tqlite-runs"),
    )
    if source == "wheel":
        run([*PIP, "wheel", "--no-deps", "--wheel-dir", tmp_path, copy])
        [what] = tmp_path.glob("*.whl")
    else:
        for arguments in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "all"],
        ):
            run(["git", *arguments], cwd=copy)
        what = f"git+file://{copy}"
    run([*PIP, "install", "--no-deps", "--target", site, what])
    assert {path.name for path in site.iterdir() if "dist-info" not in path.name} == {
        "bin",
        "tqlite",
        "tqlite_cli",
        "tqlite-stand-in.pth",
    }
    shipped = {
        path.relative_to(ROOT) for path in (ROOT / "tqlite").rglob("*.py*") if path.suffix != ".pyc"
    }
    assert all((site / path).exists() for path in [*shipped, "tqlite/py.typed"])
    program = "import transfer_queue as tq; tq.kv_put('a', 'p', {'x': 1}); print(tq.__file__)"
    options = {"env": {"PYTHONPATH": str(site)}, "cwd": tmp_path}
    assert run(
        [site / "bin" / "tqlite", "run", "store", "--", sys.executable, "-c", program], **options
    ).stdout.startswith(str(site))
    assert "wrote" in run([site / "bin" / "tqlite", "report", "store"], **options).stderr
    assert (
        "x (int64): 1" in run([site / "bin" / "tqlite", "get", "store", "p", "a"], **options).stdout
    )
