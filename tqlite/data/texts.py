"""Many short strings without an object each, whose reference counts would dirty shared pages."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tqlite.values import compact
from tqlite.values.compact import Array
from tqlite.values.extents import Ints


class Texts(NamedTuple):
    joined: str
    bounds: Array

    @classmethod
    def of(cls, texts: Sequence[str]) -> "Texts":
        made = cls._unmeasured("".join(texts), len(texts))
        np.fromiter(map(len, texts), np.int64, len(texts)).cumsum(out=made.bounds[1:])
        return made

    @classmethod
    def concatenated(cls, parts: Sequence["Texts"]) -> "Texts":
        joined = "".join(part.joined for part in parts)
        made, end = cls._unmeasured(joined, sum(part.size for part in parts)), 0
        for part in parts:
            start, end = end, end + part.size
            made.bounds[start + 1 : end + 1] = part.bounds[1:]
            made.bounds[start + 1 : end + 1] += made.bounds[start]
        return made

    @classmethod
    def _unmeasured(cls, joined: str, count: int) -> "Texts":
        return cls(joined, np.zeros(count + 1, compact.index_type(len(joined))))

    @property
    def size(self) -> int:
        return len(self.bounds) - 1

    def at(self, positions: Ints | Sequence[int]) -> list[str]:
        starts, ends = self.bounds[:-1][positions].tolist(), self.bounds[1:][positions].tolist()
        return [self.joined[start:end] for start, end in zip(starts, ends, strict=True)]

    def take(self, positions: Ints) -> "Texts":
        runs = (positions[rows] for rows in compact.runs(len(positions)))
        return Texts.concatenated([Texts.of(self.at(run)) for run in runs])
