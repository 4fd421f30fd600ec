"""The names by which training frameworks are found on the call stack, and the ranks' own store.

A framework that went unseen could divide a dataset a second time, and half of it would be lost.
"""

import functools
import importlib.util
import sys
from typing import Any

import torch.distributed

from tqlite.private import unsupported

ACCELERATE = "accelerate.data_loader"
ACCELERATE_SHARD, ACCELERATE_DISPATCHER = "IterableDatasetShard", "DataLoaderDispatcher"
STATEFUL_LOADER = "torchdata.stateful_dataloader.stateful_dataloader"
TRAINER = "transformers.trainer"

_LIGHTNING = ("lightning.pytorch", "pytorch_lightning")
FIT_LOOPS = tuple(f"{package}.loops.fit_loop" for package in _LIGHTNING)
PREDICTION_LOOPS = tuple(f"{package}.loops.prediction_loop" for package in _LIGHTNING)

# What we look for, by the public module of each framework: its modules, and names in them.
_LOOKED_FOR: dict[str, dict[str, list[str]]] = {
    "accelerate": {ACCELERATE: [ACCELERATE_SHARD, ACCELERATE_DISPATCHER, "DataLoaderStateMixin"]},
    "torchdata.stateful_dataloader": {STATEFUL_LOADER: []},
    "transformers": {TRAINER: []},
    _LIGHTNING[0]: {FIT_LOOPS[0]: [], PREDICTION_LOOPS[0]: []},
    _LIGHTNING[1]: {FIT_LOOPS[1]: [], PREDICTION_LOOPS[1]: []},
}


def _has(module: str, names: list[str]) -> bool:
    """A module is imported only to look for names in it: Trainer's takes seconds."""
    try:
        if names:
            return set(names) <= set(dir(importlib.import_module(module)))
        return importlib.util.find_spec(module) is not None
    except ImportError:
        return False


@functools.cache
def _is_as_known(framework: str) -> bool:
    return all(_has(module, names) for module, names in _LOOKED_FOR[framework].items())


def check_loaded() -> None:
    """Raise if the program has imported a framework that we would not find."""
    for framework in _LOOKED_FOR:
        if sys.modules.get(framework) and not _is_as_known(framework):
            raise unsupported(
                framework.partition(".")[0],
                "a dataset cannot tell whether that divides its samples or counts its epochs",
                "call set_epoch before each epoch, and give the dataset rank and world_size (0 and "
                "1 under Trainer or accelerator.prepare)",
            )


def group_store() -> Any:
    """The key-value store in which the default process group met. The public route is a
    collective, which would hang inside `main_process_first()`."""
    try:
        return torch.distributed.distributed_c10d._get_default_store()
    except AttributeError:
        raise unsupported(
            "torch",
            "the ranks cannot agree on a dataset's samples",
            "start them with torchrun, or give the dataset rank and world_size",
        ) from None
