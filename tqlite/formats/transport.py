"""Telling formats apart, and counting the samples that go out."""

import os
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import Literal, get_args

from tqlite.engine import directory
from tqlite.engine.compaction import Progress
from tqlite.errors import UsageError, brief, listed
from tqlite.formats import jsonl
from tqlite.values.sample import Sample

Format = Literal["jsonl", "parquet", "store"]

_SUFFIXES: dict[str, Format] = {
    "": "store",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".parquet": "parquet",
    ".pq": "parquet",
}


def format_of(path: str, given: Format | None) -> Format:
    if given is not None and given not in get_args(Format):
        raise UsageError(f"format must be one of {listed(get_args(Format))}, not {brief(given)}")
    suffix = "" if directory.is_store(path) else os.path.splitext(path.rstrip("/"))[1].lower()
    if given is None and suffix not in _SUFFIXES:
        raise UsageError(
            f"cannot tell the format of {path!r}; end it in .jsonl or .parquet, or give it as "
            "format= (--format in a shell)"
        )
    return given or _SUFFIXES[suffix]


def module_of(format: Format) -> ModuleType:
    """It has `write(path, batches)`, and `read(path, importing, progress)`, which returns whether
    keys are made up, and each sample with its place in the file."""
    if format == "jsonl":
        return jsonl
    try:
        from tqlite.formats import parquet
    except ImportError as error:
        raise ImportError("this needs pyarrow; install tqlite with its extra [parquet]") from error
    return parquet


class Counted:
    """Batches that can be gone through again, with how many samples the last pass has had."""

    def __init__(
        self, batches: Callable[[], Iterable[list[Sample]]], total: int, progress: Progress | None
    ) -> None:
        self._batches, self._total, self._progress = batches, total, progress
        self.count = 0

    def __call__(self) -> Iterator[list[Sample]]:
        self.count = 0
        for batch in self._batches():
            yield batch
            self.count += len(batch)
            if self._progress:
                self._progress(self.count, self._total)

    def samples(self) -> Iterator[Sample]:
        return (sample for batch in self() for sample in batch)
