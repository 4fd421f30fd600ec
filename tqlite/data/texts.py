"""Many short strings without an object each, whose reference counts would dirty shared pages."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tqlite.values.extents import Ints


class Texts(NamedTuple):
    joined: str
    bounds: Ints

    @classmethod
    def of(cls, texts: Sequence[str]) -> "Texts":
        return cls._measured("".join(texts), np.fromiter(map(len, texts), np.int64, len(texts)))

    @classmethod
    def concatenated(cls, parts: Sequence["Texts"]) -> "Texts":
        lengths = [np.zeros(0, np.int64), *(np.diff(part.bounds) for part in parts)]
        return cls._measured("".join(part.joined for part in parts), np.concatenate(lengths))

    @classmethod
    def _measured(cls, joined: str, lengths: Ints) -> "Texts":
        bounds = np.zeros(len(lengths) + 1, np.int64)
        lengths.cumsum(out=bounds[1:])
        return cls(joined, bounds)

    def at(self, positions: Ints | Sequence[int]) -> list[str]:
        starts, ends = self.bounds[:-1][positions].tolist(), self.bounds[1:][positions].tolist()
        return [self.joined[start:end] for start, end in zip(starts, ends, strict=True)]

    def take(self, positions: Ints) -> "Texts":
        step = 1 << 16
        runs = (positions[at : at + step] for at in range(0, len(positions), step))
        return Texts.concatenated([Texts.of(self.at(run)) for run in runs])
