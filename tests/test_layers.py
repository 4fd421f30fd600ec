"""The package is layered as the docs say."""

import ast
import re

from support import ROOT

import tqlite

LAYERS = [
    *(
        "errors",
        "crashpoints",
        "private",
        "values",
        "disk",
        "catalog",
        "engine",
        "tensors",
        "formats",
    ),
    *("meta", "listing", "scans", "asynchronous", "queues", "data", "buffers"),
    *("store", "transferqueue", "alias"),
]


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
