"""Taking over the default collation of a `DataLoader` that batches a dataset's samples.

Where nothing stands between the two, the dataset yields positions in place of samples, and each
batch is read whole. Otherwise tensors are stacked as torch would, but not in /dev/shm.
"""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, default_collate, get_worker_info

from tqlite.data import callers, parcels
from tqlite.data.batching import Batcher
from tqlite.tensors import private

_prepared_worker = 0  # A process id.


def take_over(dataset: object, batcher: Batcher, *, plain: bool, may_be_ragged: bool) -> bool:
    """Whether the dataset must yield positions. It is `plain` if it has no transform."""
    _prepare_worker()
    fetcher = callers.fetcher()
    if fetcher is None or not fetcher.auto_collation or not _collates_as_usual():
        return False
    if fetcher.collate_fn is default_collate:
        if plain and _beneath_subsets(fetcher.dataset) is dataset:
            fetcher.collate_fn = _FromPositions(batcher, may_be_ragged)
        else:
            fetcher.collate_fn = _collate
    return type(fetcher.collate_fn) is _FromPositions and fetcher.collate_fn.batcher is batcher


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


class _FromPositions:
    def __init__(self, batcher: Batcher, may_be_ragged: bool) -> None:
        self.batcher, self._may_be_ragged = batcher, may_be_ragged

    def __call__(self, positions: Sequence[int]) -> dict[str, Any]:
        return self.batcher.collated(np.array(positions), _collate, self._may_be_ragged)


def _collate(samples: list[Any]) -> Any:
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
