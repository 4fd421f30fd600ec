"""Finding this process's rank. It is looked up at each use, as a process group may come later."""

import os
from typing import Literal

import torch.distributed as dist

from tqlite.errors import InvalidInputError
from tqlite.values.names import check_count


def has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def from_environment() -> tuple[int, int] | None:
    if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
        return None
    try:
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    except ValueError as error:
        raise InvalidInputError(f"RANK and WORLD_SIZE must be integers: {error}") from None


def on_this_host(world_size: int) -> int:
    """How many of the ranks run here, at least, as far as their launcher says."""

    def number(name: str) -> int:
        value = os.environ.get(name, "")
        return int(value) if value.isdecimal() else 0

    sizes = map(number, ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE"))
    return min(world_size, max(number("LOCAL_RANK") + 1, *sizes))


class Ranks:
    """What was given, else the process group's, else the environment's, else rank 0 of 1."""

    def __init__(self, rank: int | None, world_size: int | None) -> None:
        if (rank is None) != (world_size is None):
            raise InvalidInputError("give both rank and world_size, or neither")
        self.rank, self.world_size = 0, 1
        self.source: Literal["given", "group", "environment", "none"] = "none"
        self._pid = os.getpid()
        if rank is not None and world_size is not None:
            self._set(rank, world_size)
            self.source = "given"
        self.refresh()

    def _set(self, rank: int, world_size: int) -> None:
        self.rank = check_count("rank", rank, 0)
        self.world_size = check_count("world_size", world_size, 1)
        self._pid = os.getpid()
        if rank >= world_size:
            raise InvalidInputError(f"rank {rank} must be less than world_size {world_size}")

    def refresh(self) -> None:
        """A group's ranks are kept once it is gone, since a spawned worker has none."""
        if self.source == "given":
            return
        if has_group():
            self._set(dist.get_rank(), dist.get_world_size())
            self.source = "group"
            return
        in_another_process = self.source == "environment" and self._pid != os.getpid()
        if (self.source == "none" or in_another_process) and (place := from_environment()):
            self._set(*place)
            self.source = "environment"
