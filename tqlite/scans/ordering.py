"""Sorting samples by an expression. Those without a value come last, in either direction."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from tqlite.catalog import reads
from tqlite.disk.reader import Reader
from tqlite.engine.lookups import Lookups
from tqlite.errors import FieldNotFoundError, brief
from tqlite.values.batch import ID_BITS, Batch, Partition
from tqlite.values.expressions import SORTABLE, Expression, compile_value


def has_order(value: Any) -> bool:
    return isinstance(value, str | int | float) and value == value


class Order(NamedTuple):
    text: str
    expression: Expression
    descending: bool

    @classmethod
    def of(cls, sort: str) -> "Order":
        text = sort[1:] if sort.startswith(("+", "-")) else sort
        return cls(text, compile_value(text, SORTABLE), sort.startswith("-"))

    def _key(self, value: Any) -> tuple[bool, bool, float | str]:
        if has_order(value):
            return self.descending, isinstance(value, str), value
        return not self.descending, False, 0

    def sorted(self, reader: Reader, pages: Iterable[Batch], limit: int | None) -> Iterator[Batch]:
        def best(keys: list[Any]) -> list[int]:
            return sorted(range(len(keys)), key=keys.__getitem__, reverse=self.descending)[:limit]

        held: list[Batch] = []
        keys: list[Any] = []
        partitions: dict[int, Partition] = {}
        for page in pages:
            keys += map(self._key, Lookups(reader, page).compute(self.expression))
            held.append(page.undecoded())
            partitions[page.partition.id] = page.partition
            if limit is not None and len(keys) > 2 * limit:
                order = best(keys)
                held, keys = [Batch.concatenated(held).take(order)], [keys[at] for at in order]
        order = best(keys)
        if order and keys[order[0]] == self._key(None):
            raise FieldNotFoundError(
                f"no sample has a number or a text for {brief(self.text)} to be ordered by"
            )
        if order:
            yield from _pages_of(Batch.concatenated(held), order, partitions)


def _pages_of(whole: Batch, order: list[int], partitions: dict[int, Partition]) -> Iterator[Batch]:
    """Those rows of a batch that may span partitions, in pages that do not."""
    for id, run in itertools.groupby(order, lambda at: whole.numbers[at] >> ID_BITS):
        for positions in itertools.batched(run, reads.PAGE):
            page = whole.take(positions)
            page.partition = partitions[id]
            yield page
