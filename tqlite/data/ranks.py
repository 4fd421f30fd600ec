"""Finding this process's rank, and agreeing with the other ranks on a snapshot."""

import contextlib
import datetime
import itertools
import json
import logging
import os
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from tqlite.columns import shortcuts
from tqlite.data.order import check_count
from tqlite.errors import InvalidInputError, SnapshotError

log = logging.getLogger("tqlite")

TIMEOUT = 300.0

_datasets_made = itertools.count()


class Ranks:
    """Ranks meet in the launcher's key-value store: it has a timeout, and needs no GPU."""

    def __init__(self, rank: int, world_size: int, board: Any = None) -> None:
        self.rank, self.world_size = (
            check_count("rank", rank, 0),
            check_count("world_size", world_size, 1),
        )
        if rank >= world_size:
            raise InvalidInputError(f"rank {rank} must be less than world_size {world_size}")
        self._board, self.communicate = board, board is not None
        self._rounds = 0
        if board is not None:
            restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
            self._prefix = f"tqlite/{restarts}/{next(_datasets_made)}"

    @classmethod
    def find(cls, rank: int | None, world_size: int | None) -> "Ranks":
        if rank is not None and world_size is not None:
            return cls(rank, world_size)
        if rank is not None or world_size is not None:
            raise InvalidInputError("give both rank and world_size, or neither")
        if dist.is_available() and dist.is_initialized():
            alone = dist.get_world_size() == 1
            return cls(
                dist.get_rank(), dist.get_world_size(), None if alone else shortcuts.group_store()
            )
        if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
            return cls(0, 1)
        try:
            rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        except ValueError as error:
            raise InvalidInputError(f"RANK and WORLD_SIZE must be integers: {error}") from None
        if world_size > 1 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
            address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
            return cls(rank, world_size, dist.TCPStore(*address, timeout=_timeout()))  # type: ignore[attr-defined]
        if world_size > 1:
            log.warning(
                "tqlite: with no process group, ranks cannot compare their snapshots; if the store "
                "has a writer, start the group first, or give all ranks one snapshot="
            )
        return cls(rank, world_size)

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's value."""
        if self._board is None:
            return [value]
        keys, values = self._post({"value": value}), []
        for rank, key in enumerate(keys):
            try:
                self._board.wait([key], _timeout())
            except RuntimeError:
                raise SnapshotError(
                    f"rank {rank} did not construct this dataset in "
                    f"{_timeout().total_seconds():.0f} s. Every rank must; to read everything on "
                    "one rank, pass rank=0, world_size=1"
                ) from None
            posted = json.loads(self._board.get(key))
            if "error" in posted:
                raise SnapshotError(
                    f"rank {rank} could not construct this dataset: {posted['error']}"
                )
            values.append(posted["value"])
        return values

    def _post(self, message: dict[str, Any]) -> list[str]:
        self._rounds += 1
        keys = [f"{self._prefix}/{self._rounds}/{rank}" for rank in range(self.world_size)]
        self._board.set(keys[self.rank], json.dumps(message))
        return keys

    @contextlib.contextmanager
    def sharing_failure(self) -> Iterator[None]:
        """Tell the other ranks of an error at once, rather than let them time out."""
        try:
            yield
        except Exception as error:
            if self._board is not None:
                with contextlib.suppress(RuntimeError):
                    self._post({"error": str(error)})
            raise


def _timeout() -> datetime.timedelta:
    return datetime.timedelta(seconds=float(os.environ.get("TQLITE_RANK_TIMEOUT", TIMEOUT)))
