"""How the ranks see to it that their datasets hold the same samples.

They append to one log for each dataset. Ranks that come together agree at once. One that comes
alone, as inside `main_process_first()`, goes on, and those that come later must match it.
"""

import contextlib
import json
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from tqlite.data import board
from tqlite.errors import SnapshotError

GRACE = 2.0  # Seconds that a rank gives the others before it goes on alone.


class Offer(NamedTuple):
    samples: int
    version: int  # Of the catalog in which they were counted.


class Meeting:
    def __init__(self, store: Any, name: str, rank: int, world_size: int) -> None:
        self._store, self._name, self._rank, self._world_size = store, name, rank, world_size
        self._pid = os.getpid()
        self._came_together = self._all_agree = self._finished_a_pass = False

    @property
    def reachable(self) -> bool:
        """A forked child must not use its parent's connection."""
        return self._pid == os.getpid()

    def _post(self, kind: str, value: Any) -> None:
        self._store.append(self._name, json.dumps([kind, self._rank, value]) + "\n")

    def _posted(self, wanted: str) -> dict[int, Any]:
        """Each rank's message of one kind, in the order of their arrival."""
        messages: dict[int, Any] = {}
        for kind, rank, value in map(json.loads, self._store.get(self._name).splitlines()):
            if kind == "error" and rank != self._rank:
                raise SnapshotError(f"rank {rank} could not make this dataset: {value}")
            if kind == wanted:
                messages.setdefault(rank, value)
        return messages

    @contextlib.contextmanager
    def sharing_failure(self) -> Iterator[None]:
        """Tell the other ranks of an error at once, rather than let them time out."""
        try:
            yield
        except Exception as error:
            with contextlib.suppress(RuntimeError):
                self._post("error", str(error))
            raise

    def choose(self, offer: Offer) -> Offer:
        """The fewest samples that a rank has, among those that came in time."""
        self._post("offer", offer)
        for _ in board.pauses(GRACE):
            offers = self._posted("offer")
            self._came_together = len(offers) == self._world_size
            if self._came_together or self._posted("choice"):
                break
        self._post("choice", min(offers.values()))
        return Offer(*next(iter(self._posted("choice").values())))

    def report(self, digest: str, settings: str) -> None:
        self._post("dataset", [digest, settings])
        self.compare(wait=self._came_together)

    def compare(self, *, wait: bool) -> None:
        """Raise if a rank has reported other samples or settings."""
        if self._all_agree:
            return
        if wait:
            board.wait_for(self._awaited, board.EVERY_RANK_MUST)
        else:
            self._awaited()

    def _awaited(self) -> str | None:
        try:
            reports = self._posted("dataset")
        except SnapshotError:
            raise
        except RuntimeError:  # Rank 0 held the store and has ended, after comparing for itself.
            self._all_agree = True
            return None
        own_digest, own_settings = reports[self._rank]
        for rank, (digest, settings) in reports.items():
            if settings != own_settings:
                raise SnapshotError(
                    f"rank {rank} has {settings}, and rank {self._rank} has {own_settings}; they "
                    "must be the same, and the ranks must make their datasets in the same order"
                )
            if digest != own_digest:
                raise SnapshotError(
                    f"ranks {rank} and {self._rank} have different snapshots: they asked for "
                    "different samples, or the samples changed between their reads. Make the "
                    "dataset on all ranks, once the process group has started and the puts are done"
                )
        absent = sorted(set(range(self._world_size)) - reports.keys())
        self._all_agree = not absent
        return f"rank {absent[0]} to make this dataset" if absent else None

    def compare_epochs(self, epoch: int) -> None:
        """Raise if this rank's first whole pass was in another epoch than some other rank's."""
        if self._finished_a_pass:
            return
        self._finished_a_pass, epochs = True, {}
        with contextlib.suppress(RuntimeError):  # As above.
            self._post("epoch", epoch)
            epochs = self._posted("epoch")
        for rank, theirs in epochs.items():
            if theirs != epoch:
                raise SnapshotError(
                    f"rank {self._rank} shuffled this pass as epoch {epoch} and rank {rank} as "
                    f"{theirs}, because one of them had read more than a batch by itself; call "
                    "dataset.set_epoch(n) before each pass"
                )
