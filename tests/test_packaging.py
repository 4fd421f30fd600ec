"""What users install works outside the checkout, and is layered as the docs say."""

import ast
import re
import shutil
import sys

import pytest
from support import ROOT, run

import tqlite

PIP = [sys.executable, "-m", "pip", "--quiet"]
LAYERS = [
    *("errors", "crashpoints", "values", "disk", "catalog", "engine", "tensors", "formats"),
    *("meta", "listing", "scan", "stats", "asynchronous", "queues", "data", "buffers"),
    *("store", "transferqueue", "alias"),
]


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
    assert (
        "x (int64): 1" in run([site / "bin" / "tqlite", "get", "store", "p", "a"], **options).stdout
    )


def layer(module):
    return max(
        (len(name), at)
        for at, name in enumerate(LAYERS)
        if f"{module}.".startswith(f"tqlite.{name}.")
    )[1]


def imported(node):
    """The names of tqlite's that a statement imports."""
    names = [name.name for name in node.names] if isinstance(node, ast.Import) else []
    if isinstance(node, ast.ImportFrom) and not node.level:
        names = [f"{node.module}.{name.name}" for name in node.names]
    return [name for name in names if name.startswith("tqlite.")]


def test_imports_point_down():
    for file in (ROOT / "tqlite").rglob("*.py"):
        module = ".".join(file.relative_to(ROOT).with_suffix("").parts)
        for node in ast.walk(ast.parse(file.read_text())):
            for name in imported(node):
                assert layer(name) <= layer(module), (module, name)


def test_the_command_line_uses_only_public_names():
    public = {"tqlite", "tqlite.__version__", *(f"tqlite.{name}" for name in dir(tqlite))}
    for file in (ROOT / "cli").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            assert set(imported(node)) <= public, file
            if isinstance(node, ast.Attribute):
                owner = ast.unparse(node.value)
                assert owner != "tqlite" or f"tqlite.{node.attr}" in public, (file, node.attr)
                is_private = re.fullmatch("_[a-z_]*[a-z]", node.attr) and node.attr != "_asdict"
                assert owner == "self" or not is_private, (file, node.attr)


def test_one_module_knows_each_of_these():
    owners = {
        r"register_at_fork": {"forks.py"},
        r"ctypes\.(C|Py)DLL": {"libc.py"},
        r"from_address": {"memory.py"},
        r"fcntl\.(lockf|F_SETLK)": {"byte_locks.py"},
        r"sqlite3\.connect": {"connection.py"},
        r"\._words\b": {"extents.py"},
    }
    texts = {file: file.read_text() for file in (ROOT / "tqlite").rglob("*.py")}
    for pattern, expected in owners.items():
        assert {file.name for file, text in texts.items() if re.search(pattern, text)} == expected
