"""Which tags and fields a partition's samples have, with an example of each."""

import collections
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import tqlite

from ..display import FieldPath


class Source(NamedTuple):
    """The samples that a section of the page is about."""

    store: tqlite.Store
    partition: str
    where: str | None
    cleared: bool

    def scan(self, fields: Iterable[str | FieldPath]) -> tqlite.Scan:
        return self.store.scan(
            self.partition, where=self.where, cleared=self.cleared, fields=fields
        )

    def by_ids(self, ids: Iterable[int]) -> tqlite.Scan:
        """A running job may have cleared some of them by now."""
        return self.store.scan(self.partition, ids=ids, cleared=True, missing="skip")

    def bytes_a_sample(self) -> float:
        totals = self.store.partitions(cleared=True)[self.partition]
        stored = totals["bytes"] + totals["cleared_bytes"]
        return max(1, stored / max(1, totals["samples"] + totals["cleared_samples"]))


class Field(NamedTuple):
    samples: int
    type: tqlite.FieldType
    example: Any


@dataclass
class Inventory:
    tags: dict[str, Any]
    fields: dict[FieldPath, Field]
    without_fields: int

    @classmethod
    def of(cls, source: Source) -> "Inventory":
        tags: dict[Any, Any] = {}
        first_of_kind: dict[tuple[FieldPath, ...], int] = {}
        kinds = collections.Counter[tuple[FieldPath, ...]]()
        with source.scan(()) as samples:
            for sample in samples:
                kind = tuple(sample.types)
                kinds[kind] += 1
                first_of_kind.setdefault(kind, sample.id)
                tags.update(item for item in sample.tag.items() if item[1] is not None)
        counts, example_ids = collections.Counter[FieldPath](), []
        for kind, count in kinds.most_common():
            if not counts.keys() >= set(kind):
                example_ids.append(first_of_kind[kind])
            counts.update(dict.fromkeys(kind, count))
        fields: dict[FieldPath, Field] = {}
        with source.by_ids(example_ids) as examples:
            for sample in examples:
                for path, value in sample.leaves.items():
                    fields.setdefault(path, Field(counts[path], sample.types[path], value))
        named = {name: value for name, value in tags.items() if isinstance(name, str)}
        return cls(named, dict(sorted(fields.items())), kinds[()])

    def has(self, name: str) -> bool:
        return name in self.tags or (name,) in self.fields

    def example(self, name: str) -> Any:
        return self.tags[name] if name in self.tags else self.fields[(name,)].example

    def first(self, names: Iterable[str]) -> str | None:
        return next(filter(self.has, names), None)

    def expression(self, name: str) -> str:
        """For a name that it has, which may be any text."""
        return f"tag[{name!r}]" if name in self.tags else field_expression((name,))


def field_expression(steps: Iterable[str]) -> str:
    return "field" + "".join(f"[{step!r}]" for step in steps)
