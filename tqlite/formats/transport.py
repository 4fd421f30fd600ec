"""The names of formats, and what needs pyarrow."""

import importlib
import os
from types import ModuleType
from typing import Literal, get_args

from tqlite.engine import directory
from tqlite.errors import UsageError, brief, listed

Format = Literal["jsonl", "parquet", "store"]
SourceFormat = Literal["jsonl", "json", "csv", "tsv", "parquet", "arrow", "images", "store"]

STANDARD_STREAM = "-"

_SUFFIXES: dict[str, Format] = {
    "": "store",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".parquet": "parquet",
    ".pq": "parquet",
}


def format_of(target: str, given: Format | None) -> Format:
    if given is not None and given not in get_args(Format):
        raise UsageError(f"format must be one of {listed(get_args(Format))}, not {brief(given)}")
    if target == STANDARD_STREAM:
        if given == "store":
            raise UsageError("a store is a directory, and cannot go to standard output")
        return given or "jsonl"
    suffix = "" if directory.is_store(target) else os.path.splitext(target.rstrip("/"))[1].lower()
    if given is None and suffix not in _SUFFIXES:
        raise UsageError(
            f"cannot tell the format of {target!r}; end it in .jsonl or .parquet, or give it as "
            "format= (--format in a shell)"
        )
    return given or _SUFFIXES[suffix]


def needing_arrow(module: str) -> ModuleType:
    try:
        return importlib.import_module(f"tqlite.formats.{module}")
    except ImportError as error:
        raise ImportError("this needs pyarrow; install tqlite with its extra [parquet]") from error
