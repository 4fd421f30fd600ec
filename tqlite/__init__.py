"""The SQLite of training samples: TransferQueue's KV API on disk, with no server.

Start with `tqlite.open`, which returns a `Store`, or with `tqlite.init` for TransferQueue's
module-level functions. Each name is imported when it is first used, so that `import tqlite` does
not wait for torch.
"""

import importlib
import pathlib
import re

__version__ = "0.2.0"

# The stub, which type checkers read, is the one list of public names.
_stub = pathlib.Path(__file__).with_suffix(".pyi").read_text()
_HOMES = {
    name: statement.split()[0]
    for statement in _stub.split("\nfrom ")[1:]
    for name in re.findall(r" as (\w+)", statement)
}

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"tqlite has no {name!r}; dir(tqlite) lists what it supports")
    value = globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return __all__
