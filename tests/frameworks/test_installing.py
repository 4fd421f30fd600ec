"""What users install works outside the checkout."""

import shutil
import sys
import sysconfig

import pytest
import torch
from reports import byte_tokenizer
from support import ROOT, TQLITE, run

PIP = [sys.executable, "-m", "pip", "--quiet"]


def new_environment(folder):
    """Its folder of programs. It borrows this one's packages, but none of its start-up files."""
    run([sys.executable, "-m", "venv", "--without-pip", folder])
    [site] = folder.glob("lib/python*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return folder / "bin", site


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_installs_and_runs_outside_the_checkout(tmp_path, source):
    copy = tmp_path / "copy"
    ignored = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__", "tqlite-runs")
    shutil.copytree(ROOT, copy, ignore=ignored)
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
    programs, site = new_environment(tmp_path / "environment")
    run([programs / "python", *PIP[1:], "install", "--force-reinstall", "--no-deps", what])
    run([programs / "python", *PIP[1:], "install", what])  # The latest releases meet its needs.
    assert {path.name for path in site.glob("*tqlite*") if "dist-info" not in path.name} == {
        *("tqlite", "tqlite_cli"),
        *("_tqlite_start.py", "tqlite-stand-in.pth", "tqlite-stand-in.start"),
    }
    shipped = {
        path.relative_to(ROOT) for path in (ROOT / "tqlite").rglob("*.py*") if path.suffix != ".pyc"
    }
    assert all((site / path).exists() for path in [*shipped, "tqlite/py.typed"])

    def tqlite(*arguments):
        return run([programs / "tqlite", *arguments], cwd=tmp_path)

    program = "import transfer_queue as tq; tq.kv_put('a', 'p', {'x': 1}); print(tq.__file__)"
    launched = ["env", "-u", "PYTHONPATH", programs / "python", "-c", program]
    assert tqlite("run", "store", "--", *launched).stdout.startswith(str(site))
    assert "wrote" in tqlite("report", "store").stderr
    assert "x (int64): 1" in tqlite("get", "store", "p", "a").stdout
    started = run([programs / "python", "-v", "-c", "import sys; print('tqlite' in sys.modules)"])
    assert started.stdout == "False\n"
    assert "tqlite-stand-in.pth are deprecated" not in started.stderr


def test_tokens_are_shown_with_the_latest_tokenizers_too(store, tmp_path):
    """transformers holds this environment at an older release than other users get."""
    run([*PIP, "install", "--no-deps", "--target", tmp_path / "site", "tokenizers>=1"])
    ids = byte_tokenizer(tmp_path).encode("déjà vu").ids
    store.kv_put("a", "p", {"responses": torch.tensor([*ids, -100])}, {"step": 1, "reward": 1.0})
    latest = {"PYTHONPATH": str(tmp_path / "site")}
    get = [*TQLITE, "get", store.path, "p", "a", "--tokenizer", tmp_path]
    assert "déjà vu<1 not tokens>" in run(get, env=latest).stdout
    for name, env in (("old.html", {}), ("new.html", latest)):
        page = ["--tokenizer", tmp_path, "--output", tmp_path / name]
        run([*TQLITE, "report", store.path, *page], env=env)
    assert (tmp_path / "old.html").read_text() == (tmp_path / "new.html").read_text()
