"""The inside of torch's `DataLoader`, which tells a dataset nothing about what reads it."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch.utils.data import DataLoader, IterableDataset

from tqlite.private import self_test, stack, unsupported

_FETCH = "torch.utils.data._utils.fetch"


def _start_loader(dataset: Any, **options: Any) -> Iterator[Any]:
    """For a self-test, which must not draw from the program's random numbers."""
    with torch.device("cpu"):
        return iter(DataLoader(dataset, generator=torch.Generator(), **options))


# How an iterator batches. Nothing public tells that while it is asked for its next batch.


class Batching(NamedTuple):
    dataset: Any = None
    batch_size: int | None = None
    drop_last: bool = False


def _batching(iterator: Any) -> Batching:
    batch_size = getattr(iterator._index_sampler, "batch_size", None)
    return Batching(iterator._dataset, batch_size, iterator._drop_last)


@self_test
def _iterator_class() -> type | None:
    from torch.utils.data.dataloader import _BaseDataLoaderIter

    iterator = _start_loader(range(3), batch_size=2, drop_last=True)
    is_as_known = (
        isinstance(iterator, _BaseDataLoaderIter)
        and _batching(iterator) == (range(3), 2, True)
        and iterator._num_workers == 0
    )
    return _BaseDataLoaderIter if is_as_known else None


def batching_of(running: list[Any]) -> Batching:
    """That of the first `DataLoader` or iterator of one among objects whose methods are running."""
    kind = _iterator_class()
    for each in running:
        if isinstance(each, DataLoader):
            return Batching(each.dataset, each.batch_size, each.drop_last)
        # torchdata's iterator reads the dataset before it has a sampler.
        if kind and isinstance(each, kind) and hasattr(each, "_index_sampler"):
            return _batching(each)
    if running and not kind:
        raise unsupported(
            "torch",
            "a dataset inside one of your own cannot tell how its DataLoader batches it",
            "give the dataset itself to the DataLoader",
        )
    return Batching()


# Watching an iterator that has workers. Only that tells a look at the first batch from an epoch.


@self_test
def can_watch() -> bool:
    """It only looks for the names, since starting workers would take seconds."""
    from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

    methods = ("_reset", "_next_data", "_try_put_index", "_process_data")
    has_methods = all(hasattr(_MultiProcessingDataLoaderIter, name) for name in methods)
    return has_methods and _iterator_class() is not None


def watchable(running: list[Any]) -> Any:
    """The first iterator with workers among objects whose methods are running, if any."""
    if (kind := _iterator_class()) is None or not can_watch():
        return None
    iterators = (each for each in running if isinstance(each, kind))
    return next((each for each in iterators if getattr(each, "_num_workers", 0)), None)


def watch(
    iterator: Any,
    on_restart: Callable[[], None],
    on_batch: Callable[[], None],
    on_end: Callable[[], None],
) -> None:
    """Have a `watchable` iterator report. It restarts if its workers are persistent."""
    kind, held = type(iterator), weakref.ref(iterator)  # Its workers stop when it is dropped.

    def reset(loader: Any, first_iter: bool = False, **options: Any) -> None:
        if not first_iter:
            _await_workers(held())  # Or a late one would take the next pass's start for the last's.
            on_restart()
        kind._reset(held(), loader, first_iter, **options)

    def next_data() -> Any:
        try:
            batch = kind._next_data(held())
        except StopIteration:
            on_end()
            raise
        on_batch()
        return batch

    iterator._reset, iterator._next_data = reset, next_data


def _await_workers(iterator: Any) -> None:
    """Take and drop what they were asked for, as a restart would, and ask for no more."""
    iterator._try_put_index = iterator._process_data = lambda *_, **__: None
    try:
        with contextlib.suppress(StopIteration):
            while True:
                type(iterator)._next_data(iterator)
    finally:
        del iterator._try_put_index, iterator._process_data


# Collation. `default_collate` takes three times as long as reading a batch whole, makes no jagged
# batches, and in a worker stacks into /dev/shm.


class Fetcher(Protocol):
    """The part of a `DataLoader` that takes samples from its dataset and collates them."""

    dataset: Any
    auto_collation: bool  # Whether it makes batches.
    collate_fn: Any


@self_test
def _can_change_fetcher() -> bool:
    class Probe(IterableDataset[int]):
        def __iter__(self) -> Iterator[int]:
            fetcher, *_ = stack.owners(_FETCH)
            if fetcher.auto_collation and fetcher.dataset is self:
                fetcher.collate_fn = sum
            return iter([1, 2])

    return next(_start_loader(Probe(), batch_size=2, collate_fn=list)) == 3


def running_fetchers() -> list[Fetcher]:
    """Innermost first."""
    return stack.owners(_FETCH) if _can_change_fetcher() else []


class Collation(NamedTuple):
    """What `default_collate` is made of."""

    collate: Callable[..., Any]  # It takes the samples, and a `collate_fn_map` by type.
    by_type: dict[Any, Callable[..., Any]]  # The map that `default_collate` gives it.
    stack: Callable[..., Any]  # What torch puts in that map for tensors.


@self_test
def collation() -> Collation | None:
    from torch.utils.data._utils import collate

    found = Collation(collate.collate, collate.default_collate_fn_map, collate.collate_tensor_fn)
    collated = found.collate([{"n": 1}, {"n": 2}], collate_fn_map={int: lambda ns, **_: sum(ns)})
    return found if collated == {"n": 3} and torch.Tensor in found.by_type else None
