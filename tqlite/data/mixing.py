"""`mix`: one dataset over several."""

import contextlib
import math
from collections.abc import Iterable, Sequence
from typing import Any

from tqlite.data import shares
from tqlite.data.batching import Batcher
from tqlite.data.dataset import Dataset
from tqlite.data.drawing import Weights
from tqlite.errors import InvalidInputError, InvalidTypeError, brief
from tqlite.values.names import check_count


def mix(
    datasets: Iterable[Dataset],
    weights: Sequence[float] | None = None,
    *,
    samples: int | None = None,
) -> Dataset:
    """A `Dataset` over several, of any stores. Without `weights` or `samples`, it is their union.

    With `weights`, an epoch has `samples` (by default the sum of their sizes) in those shares, and
    a source repeats nothing before it has given everything. It takes its batching, shuffling, ranks
    and transform from the sources, which must agree on those and on the names that they deliver.

    >>> tqlite.mix([store.dataset(name, batch_size=8, pack=2048) for name in names], [3, 1])
    """
    sources = None if isinstance(datasets, Dataset) else list(datasets)
    if not sources or not all(isinstance(source, Dataset) for source in sources):
        raise InvalidTypeError(f"mix takes a list of tqlite's datasets, not {brief(datasets)}")
    members = [source._reading.share for source in sources]
    first = members[0]
    first.ranks.refresh()
    meeting = shares.meeting_for_new_dataset(first.ranks)
    with meeting.sharing_failure() if meeting else contextlib.nullcontext():
        _check_agreement(sources)
        weighing = None
        if weights is not None or samples is not None:
            parts = tuple(len(member.batcher.parts) for member in members)
            total = None if samples is None else check_count("samples", samples, 1)
            weighing = Weights(parts, _checked(weights, len(sources)), total)
        batcher = Batcher([p for each in members for p in each.batcher.parts], first.batcher.style)
        share = shares.Share(batcher, first.sharding, first.shuffle, first.ranks, meeting, weighing)
    return Dataset(share, sources[0]._transform)


def _settings(dataset: Dataset) -> dict[str, Any]:
    share = dataset._reading.share
    style = {
        name: value for name, value in vars(share.batcher.style).items() if name != "by_tokens"
    }
    ranks = {"rank": dataset.rank, "world_size": dataset.world_size}
    shuffle = {"shuffle": share.shuffle.on, "seed": share.shuffle.seed}
    return {**vars(share.sharding), **style, **shuffle, **ranks, "transform": dataset._transform}


def _check_agreement(sources: list[Dataset]) -> None:
    expected = _settings(sources[0])
    for at, source in enumerate(sources):
        if source._reading.share.weights:
            raise InvalidInputError(f"source {at} is a mix with weights; give its own sources here")
        for name, value in _settings(source).items():
            if value != expected[name]:
                raise InvalidInputError(
                    f"the sources of a mix must agree, and source {at} has {name}={brief(value)} "
                    f"where source 0 has {brief(expected[name])}"
                )


def _checked(weights: Any, count: int) -> tuple[float, ...] | None:
    if weights is None:
        return None
    with contextlib.suppress(TypeError, ValueError):
        numbers = tuple(map(float, weights))
        if len(numbers) == count and any(numbers) and all(0 <= each < math.inf for each in numbers):
            return numbers
    raise InvalidInputError(
        f"weights must be {count} numbers, one for each source, none negative and not all 0; not "
        f"{brief(weights)}"
    )
