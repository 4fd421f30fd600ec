"""`Store.map`: a dataset of the samples that lack the outputs, whose transform puts them."""

import contextlib
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import click
import numpy as np
from tensordict import is_tensor_collection
from torch.utils import data

from tqlite.catalog.changes import Terms
from tqlite.data.dataset import Dataset
from tqlite.engine.compaction import Progress
from tqlite.engine.engine import Handle
from tqlite.engine.put import Block, Put
from tqlite.errors import InvalidInputError, InvalidTypeError, brief, listed
from tqlite.formats import tables, users
from tqlite.scans.scan import Scan
from tqlite.tensors import convert, encode

Function = Callable[[dict[str, Any]], Any]

_BATCHES_AHEAD = 8  # So that one slow batch does not hold up the other processes.


class Work(NamedTuple):
    keys: list[str]
    fields: list[str]  # Those that all these samples have.

    @classmethod
    def left_in(cls, samples: Scan, outputs: list[str]) -> "Work":
        keys, schemas = list[str](), set[frozenset[str]]()
        for page in samples._pages():
            lacking = {each for each in set(page.schemas) if not each.names >= set(outputs)}
            keys += page.where(map(lacking.__contains__, page.schemas)).keys
            schemas |= {frozenset(each.names) for each in lacking}
        common = frozenset.intersection(*schemas) if schemas else frozenset()
        return cls(keys, sorted(common.difference(outputs)))


def putting(handle: Handle, partition: str, function: Function, outputs: list[str]) -> Function:
    """The transform. Its batches have keys, and it returns how many samples it has put."""

    def put(batch: dict[str, Any]) -> int:
        keys = list(batch["_key"])
        result = function(batch)
        if not isinstance(result, Mapping) and not is_tensor_collection(result):
            raise InvalidTypeError(
                f"the function must return a dict of columns, not {brief(result)}"
            )
        result = {name: column for name, column in result.items() if name != "_key"}
        if absent := [name for name in outputs if name not in result]:
            raise InvalidInputError(
                f"the function has not returned the outputs {listed(absent)}, but only "
                f"{listed(list(result))}"
            )
        blocks = _blocks(encode.batch_columns(result, len(keys)), handle)
        return len(handle.put(Put(partition, keys, None, blocks, Terms(only_existing=True))))

    return put


def _blocks(columns: encode.Columns, handle: Handle) -> Iterator[Block]:
    """Lists of numbers, as tokenizers give them, and arrays become tensors."""
    for name, column in columns.items():
        if type(column) is list:
            numbers = tables.Values(column).numbers()
            if numbers and len(numbers.rows) == len(column) and (kind := numbers.kind()).is_numeric:
                yield users.numbers_block(name, numbers, kind)
                continue
            column = list(map(_as_tensor, column))
        yield from encode.blocks({name: column}, handle.options.pickling)


def _as_tensor(row: Any) -> Any:
    tensor = convert.from_numpy(row) if type(row) is np.ndarray else None
    return row if tensor is None else tensor


def run(dataset: Dataset, total: int, processes: int, progress: Progress | None) -> int:
    counts = _in_processes(dataset, processes) if processes > 1 else iter(dataset)
    done = 0
    try:
        with contextlib.nullcontext(progress) if progress else _bar(total) as moved:
            for count in counts:
                moved(done := done + count, total)
    except BaseException as error:
        if processes > 1:  # They go on putting for as long as anything holds their iterator.
            traceback.clear_frames(error.__traceback__)
            del counts
        raise
    return done


def _in_processes(dataset: Dataset, processes: int) -> Iterator[int]:
    """They come from a fork server, since a fork of a process with threads may deadlock."""
    options: dict[str, Any] = {"num_workers": processes, "prefetch_factor": _BATCHES_AHEAD}
    try:
        return iter(data.DataLoader(dataset, None, multiprocessing_context="forkserver", **options))
    except ChildProcessError:  # This process is a fork, and cannot use its parent's server.
        return iter(data.DataLoader(dataset, None, multiprocessing_context="spawn", **options))


@contextlib.contextmanager
def _bar(total: int) -> Iterator[Progress]:
    bar: Any
    with click.progressbar(length=total, label="mapping", show_pos=True, file=sys.stderr) as bar:
        yield lambda done, _: bar.update(done - bar.pos)
