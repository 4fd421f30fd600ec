"""Who is reading a dataset, found on the call stack.

An iterable dataset is told nothing of what reads it. Yet its right output depends on that: a
`DataLoader` with workers keeps the order only if each takes whole batches, and Accelerate divides
among the ranks whatever it is given. A forked worker still has its parent's stack, and a spawned
one is sent the answer.
"""

import sys
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader

from tqlite.private import frameworks, loaders, stack
from tqlite.private.frameworks import ACCELERATE, ACCELERATE_DISPATCHER, ACCELERATE_SHARD

_LOADERS = (DataLoader.__module__, frameworks.STATEFUL_LOADER)


@dataclass(frozen=True)
class Caller:
    batch_size: int | None = None  # How many items a `DataLoader` makes one batch of.
    drop_last: bool = False
    direct: bool = False  # No dataset of the user's own stands between that loader and this one.
    stateful: bool = False  # That loader is torchdata's, which saves and loads the dataset's state.
    accelerate: bool = False
    divided_among: int = 1  # The ranks among which Accelerate divides the items.
    sliced: bool = False  # It does that on every rank, rather than send them out from rank 0.
    predicting: bool = False  # Lightning's `predict`, whose ranks need not take equal steps.
    lightning_epoch: int = 0  # The one that Lightning's `fit` is in.

    @property
    def run(self) -> int:
        """How many consecutive items a worker must take."""
        return (self.batch_size or 1) * (self.divided_among if self.sliced else 1)

    @property
    def peek(self) -> int:
        """How many of its loader's batches a look at the first takes. Accelerate reads ahead."""
        return 2 * self.divided_among if self.accelerate else 1


def _is_named(value: Any, name: str) -> bool:
    return type(value).__name__ == name  # Accelerate's loaders give a false `__class__`.


def starting_workers() -> Any:
    """The `DataLoader` iterator that is starting its workers in this thread, if one is."""
    return loaders.watchable(stack.owners(*_LOADERS))


def accelerate_loader() -> Any:
    """The prepared loader whose method is running, if one is."""
    return next((owner for owner in stack.owners(ACCELERATE) if hasattr(owner, "reset")), None)


def find(reading: object) -> Caller:
    """Find out what is iterating the dataset that holds `reading`, by looking at the call stack."""
    modules = [module for module, _ in stack.frames()]
    source, batch_size, drop_last = loaders.batching_of(stack.owners(*_LOADERS))
    accelerated = stack.owners(ACCELERATE)
    shards = (owner for owner in (source, *accelerated) if _is_named(owner, ACCELERATE_SHARD))
    shard, divided_among = next(shards, None), 1
    if shard is not None:
        source, divided_among = shard.dataset, shard.num_processes
    elif any(_is_named(owner, ACCELERATE_DISPATCHER) for owner in accelerated):
        divided_among = sys.modules["accelerate"].PartialState().num_processes
    # Trainer also measures the dataset itself, for the figures that it reports.
    outside = next((module for module in modules if not module.startswith("tqlite.")), "")
    fit_loops = stack.owners(*frameworks.FIT_LOOPS)
    return Caller(
        batch_size=batch_size,
        drop_last=drop_last,
        direct=getattr(source, "__dict__", {}).get("_reading") is reading,
        stateful=frameworks.STATEFUL_LOADER in modules,
        accelerate=bool(accelerated) or outside.startswith(frameworks.TRAINER),
        divided_among=divided_among,
        sliced=shard is not None,
        predicting=any(module in frameworks.PREDICTION_LOOPS for module in modules),
        lightning_epoch=fit_loops[0].trainer.current_epoch if fit_loops else 0,
    )
