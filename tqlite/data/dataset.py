"""`Dataset`: a snapshot of a partition, as torch's loaders want it."""

import copy
import operator
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch.utils import data

from tqlite.data import collation, unions, workers
from tqlite.data.ahead import Manner, ReadAhead
from tqlite.data.batching import Batcher
from tqlite.data.packing import PackedRows
from tqlite.data.reading import Reading
from tqlite.data.selection import Snapshot
from tqlite.data.shares import Share
from tqlite.data.transforms import Transform
from tqlite.scans import notebook
from tqlite.values.extents import Ints
from tqlite.values.names import check_count


class Dataset(data.IterableDataset[Any]):
    """Made by `Store.dataset`. It yields dicts: samples, or whole batches if it has a batch size.

    It divides each epoch among the ranks and among `DataLoader` workers by itself. Under Trainer or
    `accelerator.prepare` it leaves the ranks to Accelerate.
    """

    def __init__(self, share: Share, transform: Callable[[Any], Any] | None) -> None:
        self._reading = Reading(share, None if transform is None else Transform(transform))
        workers.register(self._reading)

    def __getstate__(self) -> dict[str, Any]:
        for_workers = workers.link(self._reading)
        if for_workers:
            self._reading.share.meet()
        self._reading.share.ranks.refresh()
        reading = copy.copy(self._reading)
        reading.passes = copy.deepcopy(reading.passes)
        reading.workers_end = reading.workers_end if for_workers else None
        return {**vars(self), "_reading": reading}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        workers.register(self._reading)

    @property
    def _transform(self) -> Callable[[Any], Any] | None:
        return None if self._reading.transform is None else self._reading.transform.function

    @property
    def snapshot(self) -> Snapshot:
        """A small value that makes `Store.dataset` select these very samples again."""
        return self._reading.share.snapshot

    @property
    def rank(self) -> int:
        """Which share of each epoch this process reads."""
        self._reading.share.ranks.refresh()
        return self._reading.share.ranks.rank

    @property
    def world_size(self) -> int:
        """How many shares there are."""
        self._reading.share.ranks.refresh()
        return self._reading.share.ranks.world_size

    @property
    def epoch(self) -> int:
        """That of the last pass, or of the next if one was chosen or loaded since."""
        passes = self._reading.passes
        return (passes.current or passes.upcoming()).epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the shuffle of the next passes, in workers too. Until this is first called, each
        pass is the next epoch."""
        self._reading.set_epoch(check_count("epoch", epoch, 0))

    def __len__(self) -> int:
        """How many samples or batches this rank yields in a whole epoch."""
        return self._reading.length()

    def __repr__(self) -> str:
        batcher = self._reading.share.batcher
        return (
            f"<tqlite.Dataset of {len(batcher)} samples of {batcher.partitions}, rank "
            f"{self.rank} of {self.world_size}>"
        )

    def _repr_html_(self) -> str:
        batcher = self._reading.share.batcher
        first = np.arange(min(len(batcher), notebook.ROWS + 1))
        named = [(("key",), batcher.keys), *batcher.fields, *batcher.tags]
        names = [".".join(path) for path, _ in named]
        rows = zip(*(source.rows(first) for _, source in named), strict=True)
        return notebook.of_rows(repr(self), (dict(zip(names, row, strict=True)) for row in rows))

    def __iter__(self) -> Iterator[Any]:
        reading = self._reading
        cursor, caller = reading.begin()
        can_batch = caller.direct and not reading.transform
        whole = collation.take_over(self, can_batch=can_batch)
        items = reading.batches_for_samples if whole else reading.items
        return reading.consumed(items(cursor, caller), cursor, caller)

    def state_dict(self) -> dict[str, Any]:
        """The position in the current pass, as plain values. Any rank's state serves all ranks.

        Raises `SnapshotError` while plain `DataLoader` workers or Accelerate read ahead. Use
        torchdata's `StatefulDataLoader` there, which asks each worker for its own.
        """
        return self._reading.state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a state in the next pass, and only in that. Samples appended since it was
        saved are left out."""
        self._reading.load(state)

    def indexed(self) -> "Indexed":
        """A map-style view of all the samples or packed rows, unshuffled and unsharded."""
        share = self._reading.share
        transform = None if share.batched else self._reading.transform
        return Indexed(share.batcher, share.all_rows(), transform, self.world_size)


class Indexed(data.Dataset[Any]):
    def __init__(
        self,
        batcher: Batcher,
        rows: Batcher | PackedRows,
        transform: Transform | None,
        world_size: int,
    ) -> None:
        self._batcher, self._rows, self._transform = batcher, rows, transform
        self._manner = Manner(True, world_size, parts=len(batcher.parts))
        self._ahead: tuple[int, list[ReadAhead]] | None = None  # With the process that it is of.

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_ahead": None}

    def _fetch(self, positions: Ints) -> None:
        parts = self._batcher.parts
        if self._ahead is None or self._ahead[0] != os.getpid():
            self._ahead = os.getpid(), [ReadAhead(part, self._manner) for part in parts]
        for at, _, in_part in unions.by_part(self._batcher.bounds, positions):
            parts[at].check_segments(in_part)
            self._ahead[1][at].fetch_now(in_part)

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[Any]:
        """Python's own loop over indexes would end at a transform's `IndexError`."""
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([operator.index(index)])[0]

    def __getitems__(self, indexes: Sequence[int]) -> list[Any]:
        positions, count = np.asarray(indexes, np.int64), len(self)
        if not len(positions):
            return []
        if not -count <= positions.min() <= positions.max() < count:
            raise IndexError(f"index out of range for a dataset of {count} samples")
        positions = positions % count
        self._fetch(self._rows.positions(positions))
        if collation.take_over(self, can_batch=not self._transform):
            return self._rows.collated(positions, len(positions), may_be_ragged=False)
        samples = self._rows.samples(positions)
        return samples if self._transform is None else list(map(self._transform, samples))
