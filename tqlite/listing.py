"""Listing keys and tags as of one moment, which needs no torch."""

import itertools
from collections.abc import Iterable, Sequence

from tqlite.catalog import reads
from tqlite.catalog.connection import Database
from tqlite.engine import lookups
from tqlite.engine.engine import Handle
from tqlite.tensors import tagging
from tqlite.values.batch import Batch, Partition
from tqlite.values.expressions import Expression
from tqlite.values.names import FieldPath
from tqlite.values.schema import Schema
from tqlite.values.tags import Tag

_KEYS_AND_TAGS = reads.Parts(numbers=False, extents=False)


def _pages(
    db: Database, partition: Partition, schemas: Sequence[Schema] | None, where: Expression | None
) -> list[Batch]:
    scope = reads.Scope(schemas=schemas)
    parts = lookups.parts_for(db, partition, [where], _KEYS_AND_TAGS)
    return list(reads.pages(reads.within(db), partition, scope, parts, reads.LARGE_PAGE))


def _matching(handle: Handle, pages: list[Batch], where: Expression | None) -> dict[str, Tag]:
    """Filters are users' code, so this runs after the transaction."""
    matches: dict[str, Tag] = {}
    for page in pages:
        tags = tagging.opened(page.tags, handle.options)
        pairs: Iterable[tuple[str, Tag]] = zip(page.keys, tags, strict=True)
        if where:
            results = lookups.Lookups(handle.engine.reader, page, tags).compute(where)
            pairs = itertools.compress(pairs, results)
        matches.update(pairs)
    return matches


def tags_by_key(
    handle: Handle, name: str | None, where: Expression | None
) -> dict[str, dict[str, Tag]]:
    def query(db: Database) -> dict[str, list[Batch]]:
        partitions = reads.partitions(db) if name is None else [reads.partition(db, name)]
        return {each.name: _pages(db, each, None, where) for each in partitions if each.listed}

    def look() -> dict[str, dict[str, Tag]]:
        listed = handle.read(query)
        return {partition: _matching(handle, pages, where) for partition, pages in listed.items()}

    return lookups.despite_compaction(handle, look)


def ready_keys(
    handle: Handle, name: str, paths: list[FieldPath], where: Expression | None, count: int
) -> list[str] | None:
    """The keys that have the fields and match, if there are at least `count`."""

    def query(db: Database) -> list[Batch]:
        partition = reads.partition(db, name)
        usage = reads.live_usage(db, partition, paths)
        if sum(used.samples for used in usage) < count:
            return []
        return _pages(db, partition, [used.schema for used in usage], where)

    def look() -> list[str]:
        pages = handle.read(query)
        if where:
            return list(_matching(handle, pages, where))
        return [key for page in pages for key in page.keys]

    keys = lookups.despite_compaction(handle, look)
    return keys if len(keys) >= count else None
