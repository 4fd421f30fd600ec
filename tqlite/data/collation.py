"""Taking over the default collation of a `DataLoader` that batches a dataset's samples.

Where nothing stands between the two, the dataset reads each batch whole, and gives that in place of
each of its samples. Otherwise tensors are stacked as torch would, but not in /dev/shm.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.data import Subset, default_collate, get_worker_info

from tqlite.data.sending import Sender
from tqlite.private import loaders
from tqlite.tensors import convert


def take_over(dataset: object, *, can_batch: bool) -> bool:
    """Whether the dataset is to give whole batches in place of its samples."""
    fetchers = loaders.running_fetchers()
    _prepare_worker(fetchers)
    if not fetchers or not fetchers[0].auto_collation or not _usual_collation():
        return False
    fetcher = fetchers[0]
    whole = can_batch and _beneath_subsets(fetcher.dataset) is dataset
    collating = fetcher.collate_fn if type(fetcher.collate_fn) is Sender else fetcher
    if collating.collate_fn is default_collate:
        collating.collate_fn = _the_batch if whole else collate
    return whole and collating.collate_fn is _the_batch


def _prepare_worker(fetchers: list[loaders.Fetcher]) -> None:
    """Its own fetcher need not be the innermost, since a dataset may hold a `DataLoader`."""
    if (worker := get_worker_info()) is None:
        return
    own = next((each for each in fetchers if each.dataset is worker.dataset), None)
    if own and type(own.collate_fn) is not Sender:
        own.collate_fn = Sender(own.collate_fn)
        if usual := _usual_collation():  # The program's `collate_fn` may call the default one.
            usual.by_type[torch.Tensor] = _stack


def _usual_collation() -> loaders.Collation | None:
    """None if the program has changed how tensors or dicts are collated."""
    found = loaders.collation()
    if found and found.by_type.get(torch.Tensor) in (found.stack, _stack):
        return None if dict in found.by_type else found
    return None


def _beneath_subsets(dataset: Any) -> Any:
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return dataset


def _the_batch(copies: list[Any]) -> Any:
    assert copies[0] is copies[-1], "the DataLoader's batch size has changed within a pass"
    return copies[0]


def collate(samples: list[Any]) -> Any:
    """As `default_collate`, with `_stack` for tensors."""
    if (found := loaders.collation()) is None:
        return default_collate(samples)
    return found.collate(samples, collate_fn_map={**found.by_type, torch.Tensor: _stack})


def _stack(tensors: Sequence[torch.Tensor], *, collate_fn_map: Any = None) -> torch.Tensor:
    if not convert.is_dense(tensors[0]) and (found := loaders.collation()):
        return found.stack(tensors)
    try:
        return torch.stack(list(tensors))
    except RuntimeError as error:  # It stays one, as some programs catch it.
        if len({tensor.shape for tensor in tensors}) == 1:
            raise
        raise RuntimeError(
            f"{error}. These samples are ragged, and the DataLoader cannot batch them: give "
            "batch_size to store.dataset, which makes jagged or padded batches, and "
            "batch_size=None to the DataLoader; or give the DataLoader a collate_fn that pads"
        ) from None
