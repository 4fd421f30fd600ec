"""Taking jagged tensors apart."""

import itertools
import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from tqlite.private import nested


class Parts(NamedTuple):
    values: torch.Tensor
    starts: list[int]  # Of each row in the values. There may be holes between rows.
    lengths: list[int]
    dimension: int  # The ragged one of a row.


def parts(tensor: Any) -> Parts:
    *starts, end = tensor.offsets().tolist()
    if tensor.lengths() is None:
        lengths = list(map(operator.sub, [*starts[1:], end], starts))
    else:
        lengths = tensor.lengths().tolist()
    return Parts(nested.values_of(tensor), starts, lengths, nested.ragged_dimension(tensor))


def shapes(tensor: torch.Tensor) -> list[tuple[int, ...]]:
    """Of its rows, without making them."""
    values, _, lengths, ragged = parts(tensor)
    before, after = tuple(values.shape[:ragged]), tuple(values.shape[ragged + 1 :])
    return [(*before, length, *after) for length in lengths]


def is_simple(tensor: Any) -> bool:
    """Whether it is on the CPU, with no holes and no gradient, so that `arguments` describe it."""
    values = nested.values_of(tensor)
    return tensor.lengths() is None and values.is_cpu and not tensor.requires_grad


def arguments(tensor: Any) -> tuple[torch.Tensor, torch.Tensor, int, int, int]:
    """Those with which `nested.jagged` makes a simple one again."""
    offsets = tensor.offsets()
    lengths = np.diff(offsets.numpy())
    shortest, longest = (int(lengths.min()), int(lengths.max())) if len(lengths) else (0, 0)
    return nested.values_of(tensor), offsets, nested.ragged_dimension(tensor), shortest, longest


def cut(tensor: torch.Tensor, runs: Iterable[slice]) -> list[torch.Tensor]:
    """Copies of runs of rows, from a jagged tensor without holes."""
    values, starts, all_lengths, dimension = parts(tensor)
    copies = []
    for run in runs:
        lengths = all_lengths[run]
        offsets = torch.tensor([0, *itertools.accumulate(lengths)], device=values.device)
        rows = values.narrow(dimension, starts[run.start], sum(lengths)).clone()
        copies.append(nested.jagged(rows, offsets, dimension, min(lengths), max(lengths)))
    return copies
