"""Samplers: which of a task's ready samples `get_meta` hands out."""

import abc
from collections.abc import Sequence
from typing import Any

from tqlite.errors import InvalidInputError

Choice = tuple[list[int], list[int]]  # The indexes to hand out, and those to mark as consumed.


class BaseSampler(abc.ABC):
    """Subclass it and write `sample`.

    It runs in the process that asks, one call at a time across all of them. What `save_checkpoint`
    returns (by default `_states`) is kept in the store between calls; other attributes are not.
    """

    def __init__(self) -> None:
        self._states: dict[Any, Any] = {}

    @abc.abstractmethod
    def sample(
        self, ready_indexes: list[int], batch_size: int, *args: Any, **kwargs: Any
    ) -> Choice:
        """Choose among the ready indexes. `kwargs` holds the caller's `sampling_config`."""

    def __call__(self, *args: Any, **kwargs: Any) -> Choice:
        return self.sample(*args, **kwargs)

    def has_cached_result(
        self, partition_id: str, task_name: str, sampling_config: dict[str, Any] | None = None
    ) -> bool:
        """Whether it can answer from memory, and so is asked though too few samples are ready."""
        config = sampling_config or {}
        ranks = getattr(self, "_states", {}).get(partition_id, {}).get(task_name, {})
        return config.get("dp_rank") is not None and config.get("batch_index") in ranks.get(
            config["dp_rank"], {}
        )

    def clear_cache(self, partition_id: str) -> None:
        """Forget what it remembers of a partition, which was cleared."""
        self._states.pop(partition_id, None)

    def save_checkpoint(self) -> dict[str, Any]:
        """What it must remember between calls."""
        return {"_states": getattr(self, "_states", {})}

    def load_checkpoint(self, state: dict[str, Any]) -> None:
        """Take back what `save_checkpoint` returned."""
        self._states = state["_states"]


class SequentialSampler(BaseSampler):
    """The oldest samples first."""

    def sample(
        self, ready_indexes: list[int], batch_size: int, *args: Any, **kwargs: Any
    ) -> Choice:
        return ready_indexes[:batch_size], ready_indexes[:batch_size]


class RememberingSampler(BaseSampler):
    """Callers with the same `dp_rank` and `batch_index` get the same samples."""

    @abc.abstractmethod
    def _deal(
        self, ready: list[int], batch_size: int, dp_rank: Any, partition: Any
    ) -> dict[Any, list[int]]:
        """The samples of one batch by rank, or nothing if too few are ready."""

    def _rank_and_batch(self, config: dict[str, Any]) -> tuple[Any, Any]:
        return config.get("dp_rank"), config.get("batch_index")

    def sample(
        self,
        ready_indexes: list[int],
        batch_size: int,
        task_name: str = "",
        partition_id: str = "",
        *args: Any,
        **kwargs: Any,
    ) -> Choice:
        rank, batch = self._rank_and_batch(kwargs)
        ranks: dict[Any, dict[Any, list[int]]] = {}
        if rank is not None:
            ranks = self._states.setdefault(partition_id, {}).setdefault(task_name, {})
        if batch not in ranks.get(rank, {}):
            dealt = self._deal(ready_indexes, batch_size, rank, kwargs.get("partition"))
            for owner, indexes in dealt.items():
                ranks.setdefault(owner, {})[batch] = indexes
        chosen = ranks.get(rank, {}).get(batch, [])
        return list(chosen), list(chosen)


class RankAwareSampler(RememberingSampler):
    """The oldest samples first, the same for all processes of a data-parallel rank."""

    def sample(  # type: ignore[override]
        self,
        ready_indexes: list[int],
        batch_size: int,
        dp_rank: int | None = None,
        batch_index: int | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Choice:
        return super().sample(
            ready_indexes, batch_size, *args, dp_rank=dp_rank, batch_index=batch_index, **kwargs
        )

    def _rank_and_batch(self, config: dict[str, Any]) -> tuple[Any, Any]:
        rank, batch = super()._rank_and_batch(config)
        if rank is None or batch is None or rank < 0:
            raise InvalidInputError(
                "RankAwareSampler needs a sampling_config with a batch_index, and a dp_rank "
                f"greater than or equal to 0, not {rank}"
            )
        return rank, batch

    def _deal(
        self, ready: list[int], batch_size: int, dp_rank: Any, partition: Any
    ) -> dict[Any, list[int]]:
        return {dp_rank: ready[:batch_size]} if len(ready) >= batch_size else {}


class GRPOGroupNSampler(RememberingSampler):
    """Whole groups only: runs of `n_samples_per_prompt` consecutive indexes, as one put
    gives them."""

    def __init__(self, n_samples_per_prompt: int = 1) -> None:
        super().__init__()
        self.n_samples_per_prompt = _positive("n_samples_per_prompt", n_samples_per_prompt)

    def _groups(self, ready: Sequence[int], size: int) -> list[list[int]]:
        """The first groups that make `size` samples, or none if there are too few."""
        each = self.n_samples_per_prompt
        if size % each:
            raise InvalidInputError(
                f"batch_size ({size}) must be a multiple of n_samples_per_prompt ({each})"
            )
        groups: list[list[int]] = []
        run: list[int] = []
        for index in sorted(ready):
            if run and index != run[-1] + 1:
                run = []
            run.append(index)
            if len(run) == each:
                groups.append(run)
                run = []
                if len(groups) * each == size:
                    return groups
        return []

    def _deal(
        self, ready: list[int], batch_size: int, dp_rank: Any, partition: Any
    ) -> dict[Any, list[int]]:
        chosen = [index for group in self._groups(ready, batch_size) for index in group]
        return {dp_rank: chosen} if chosen else {}


class SeqlenBalancedSampler(GRPOGroupNSampler):
    """Whole groups, dealt to `dp_size` ranks so that their sums of the tag `total_lengths` are
    close. Each rank gets the same number of groups."""

    def __init__(self, n_samples_per_prompt: int = 1, dp_size: int = 1) -> None:
        super().__init__(n_samples_per_prompt)
        self.dp_size = _positive("dp_size", dp_size)

    def _rank_and_batch(self, config: dict[str, Any]) -> tuple[Any, Any]:
        rank = config.get("dp_rank", 0)
        if rank not in range(self.dp_size):
            raise InvalidInputError(f"dp_rank must be from 0 to {self.dp_size - 1}, not {rank}")
        return rank, config.get("batch_index", 0)

    def _deal(
        self, ready: list[int], batch_size: int, dp_rank: Any, partition: Any
    ) -> dict[Any, list[int]]:
        self._groups([], batch_size)  # Refuses a size that would split a group between ranks.
        groups = self._groups(ready, batch_size * self.dp_size)
        each = batch_size // self.n_samples_per_prompt
        if not groups:
            return {}
        shares = [list(range(rank * each, (rank + 1) * each)) for rank in range(self.dp_size)]
        if partition is not None:
            tags = partition.get_custom_meta([index for group in groups for index in group])
            weights = [
                sum(tags.get(index, {}).get("total_lengths", 1) for index in group)
                for group in groups
            ]
            shares = _balanced(weights, self.dp_size)
        return {
            rank: [index for at in sorted(share) for index in groups[at]]
            for rank, share in enumerate(shares)
        }


def _balanced(weights: list[float], count: int) -> list[list[int]]:
    """Equal shares with close sums, by differencing: the most uneven rounds are laid against each
    other, the heaviest share of one with the lightest of the other, until one round is left."""
    order = sorted(range(len(weights)), key=weights.__getitem__)
    rounds = [
        [(weights[at], [at]) for at in order[start : start + count]]
        for start in range(0, len(order), count)
    ]
    while len(rounds) > 1:
        rounds.sort(key=lambda shares: shares[-1][0] - shares[0][0])
        pairs = zip(rounds.pop(), reversed(rounds.pop()), strict=True)
        rounds.append(sorted((a + b, these + those) for (a, these), (b, those) in pairs))
    return [members for _, members in rounds[0]]


def _positive(name: str, value: int) -> int:
    if value <= 0:
        raise InvalidInputError(f"{name} must be positive, got {value}")
    return value


BUILT_IN: dict[str, type[BaseSampler]] = {
    kind.__name__: kind
    for kind in (SequentialSampler, RankAwareSampler, GRPOGroupNSampler, SeqlenBalancedSampler)
}
