"""Taking over the default collation of a `DataLoader` that batches a dataset's samples.

Where nothing stands between the two, the dataset reads each batch whole, and gives that in place of
each of its samples. Otherwise tensors are stacked as torch would, but not in /dev/shm.
"""

import os
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.data import Subset, default_collate, get_worker_info

from tqlite.data import callers, parcels
from tqlite.tensors import private

_prepared_worker = 0  # A process id.


def take_over(dataset: object, *, can_batch: bool) -> bool:
    """Whether the dataset is to give whole batches in place of its samples."""
    _prepare_worker()
    fetcher = callers.fetcher()
    if fetcher is None or not fetcher.auto_collation or not _collates_as_usual():
        return False
    whole = can_batch and _beneath_subsets(fetcher.dataset) is dataset
    if fetcher.collate_fn is default_collate:
        fetcher.collate_fn = _the_batch if whole else collate
    return whole and fetcher.collate_fn is _the_batch


def _prepare_worker() -> None:
    global _prepared_worker
    worker = get_worker_info()
    if worker and _prepared_worker != os.getpid() and (queue := callers.worker_queue()):
        _prepared_worker = os.getpid()
        parcels.use_in_worker(queue, worker.id)
        if _collates_as_usual():  # A `collate_fn` of the program's own may call the default one.
            private.COLLATORS[torch.Tensor] = _stack


def _collates_as_usual() -> bool:
    stacks = private.COLLATORS.get(torch.Tensor) in (private.stack_as_torch, _stack)
    return stacks and dict not in private.COLLATORS


def _beneath_subsets(dataset: Any) -> Any:
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return dataset


def _the_batch(copies: list[Any]) -> Any:
    assert copies[0] is copies[-1], "the DataLoader's batch size has changed within a pass"
    return copies[0]


def collate(samples: list[Any]) -> Any:
    return private.collate(samples, collate_fn_map={**private.COLLATORS, torch.Tensor: _stack})


def _stack(tensors: Sequence[torch.Tensor], *, collate_fn_map: Any = None) -> torch.Tensor:
    if tensors[0].is_nested or tensors[0].layout is not torch.strided:
        return private.stack_as_torch(tensors)  # type: ignore[no-any-return]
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
