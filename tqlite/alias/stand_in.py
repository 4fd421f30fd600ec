"""Importing this makes `import transfer_queue` give tqlite, whatever is on the import path."""

import sys
from importlib.machinery import ModuleSpec, PathFinder

from tqlite.alias import FOLDER


class _Finder:
    @staticmethod
    def find_spec(name: str, *_: object) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [FOLDER]) if name == "transfer_queue" else None


sys.meta_path.insert(0, _Finder)  # type: ignore[arg-type]
