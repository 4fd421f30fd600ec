"""Who is reading a dataset, found on the call stack.

An iterable dataset is told nothing of what reads it. Yet its right output depends on that: a
`DataLoader` with workers keeps the order only if each takes whole batches, and Accelerate divides
among the ranks whatever it is given. A forked worker still has its parent's stack, and a spawned
one is sent the answer.
"""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

from torch.utils.data import DataLoader

from tqlite.tensors import private

_STATEFUL = "torchdata.stateful_dataloader.stateful_dataloader"
_LOADERS = ("torch.utils.data.dataloader", _STATEFUL)
_FETCH = "torch.utils.data._utils.fetch"
_ACCELERATE = "accelerate.data_loader"
_LIGHTNING = ("lightning.pytorch", "pytorch_lightning")
_SHARD = "IterableDatasetShard"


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


def _frames() -> Iterator[tuple[str, FrameType]]:
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        yield frame.f_globals.get("__name__", ""), frame
        frame = frame.f_back


def _owners(*modules: str) -> list[Any]:
    """The `self` of each running method of those modules, innermost first."""
    owners = (frame.f_locals.get("self") for module, frame in _frames() if module in modules)
    return [owner for owner in owners if owner is not None]


def _is_named(value: Any, name: str) -> bool:
    return type(value).__name__ == name  # Accelerate's loaders give a false `__class__`.


def starting_workers() -> Any:
    """The `DataLoader` iterator that is starting its workers in this thread, if one is."""
    return next(filter(private.has_workers, _owners(*_LOADERS)), None)


def fetcher() -> Any:
    """The part of a `DataLoader` that takes items from its dataset and collates them."""
    return next((frame.f_locals["self"] for module, frame in _frames() if module == _FETCH), None)


def worker_queue() -> Any:
    """The queue by which this worker answers its loader."""
    loops = (frame for _, frame in _frames() if frame.f_code.co_name == "_worker_loop")
    return next((frame.f_locals.get("data_queue") for frame in loops), None)


def accelerate_loader() -> Any:
    """The prepared loader whose method is running, if one is."""
    return next((owner for owner in _owners(_ACCELERATE) if hasattr(owner, "reset")), None)


def find(reading: object) -> Caller:
    """Of the dataset that holds `reading`."""
    modules = [module for module, _ in _frames()]
    source, batch_size, drop_last = _innermost_loader()
    accelerated = _owners(_ACCELERATE)
    shard = next((owner for owner in (source, *accelerated) if _is_named(owner, _SHARD)), None)
    divided_among = 1
    if shard is not None:
        source, divided_among = shard.dataset, shard.num_processes
    elif any(_is_named(owner, "DataLoaderDispatcher") for owner in accelerated):
        divided_among = sys.modules["accelerate"].PartialState().num_processes
    # Trainer also measures the dataset itself, for the figures that it reports.
    outside = next((module for module in modules if not module.startswith("tqlite.")), "")
    fit_loops = _owners(*(f"{package}.loops.fit_loop" for package in _LIGHTNING))
    return Caller(
        batch_size=batch_size,
        drop_last=drop_last,
        direct=getattr(source, "__dict__", {}).get("_reading") is reading,
        stateful=_STATEFUL in modules,
        accelerate=bool(accelerated) or outside.startswith("transformers.trainer"),
        divided_among=divided_among,
        sliced=shard is not None,
        predicting=any(f"{package}.loops.prediction_loop" in modules for package in _LIGHTNING),
        lightning_epoch=fit_loops[0].trainer.current_epoch if fit_loops else 0,
    )


def _innermost_loader() -> tuple[Any, int | None, bool]:
    """Its dataset, its batch size, and whether it drops a short batch."""
    for owner in _owners(*_LOADERS):
        if isinstance(owner, DataLoader):
            return owner.dataset, owner.batch_size, owner.drop_last
        if batching := private.batching_of(owner):
            return batching
    return None, None, False
