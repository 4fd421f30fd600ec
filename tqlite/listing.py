"""Listing keys and tags as of one moment, which reads no value and needs no torch."""

from collections.abc import Sequence

from tqlite.catalog import reads
from tqlite.catalog.connection import Database
from tqlite.engine.engine import Handle
from tqlite.tensors import tagging
from tqlite.values.batch import Batch, Partition
from tqlite.values.names import FieldPath
from tqlite.values.schema import Schema
from tqlite.values.tags import Tag
from tqlite.values.where import Test

_KEYS_AND_TAGS = reads.Parts(numbers=False, extents=False)


def _pages(db: Database, partition: Partition, schemas: Sequence[Schema] | None) -> list[Batch]:
    scope = reads.Scope(schemas=schemas)
    return list(reads.pages(reads.within(db), partition, scope, _KEYS_AND_TAGS, reads.LARGE_PAGE))


def _matching(handle: Handle, pages: list[Batch], where: Test | None) -> dict[str, Tag]:
    """Filters are users' code, so this runs after the transaction."""
    matches: dict[str, Tag] = {}
    for page in pages:
        pairs = zip(page.keys, tagging.opened(page.tags, handle.options), strict=True)
        matches.update(pairs if where is None else ((key, tag) for key, tag in pairs if where(tag)))
    return matches


def tags_by_key(handle: Handle, name: str | None, where: Test | None) -> dict[str, dict[str, Tag]]:
    def query(db: Database) -> dict[str, list[Batch]]:
        partitions = reads.partitions(db) if name is None else [reads.partition(db, name)]
        return {each.name: _pages(db, each, None) for each in partitions if each.listed}

    listed = handle.read(query)
    return {partition: _matching(handle, pages, where) for partition, pages in listed.items()}


def ready_keys(
    handle: Handle, name: str, paths: list[FieldPath], where: Test | None, count: int
) -> list[str] | None:
    """The keys that have the fields and match, if there are at least `count`."""

    def query(db: Database) -> list[Batch]:
        partition = reads.partition(db, name)
        usage = reads.live_usage(db, partition, paths)
        if sum(used.samples for used in usage) < count:
            return []
        return _pages(db, partition, [used.schema for used in usage])

    pages = handle.read(query)
    if where:
        keys = list(_matching(handle, pages, where))
    else:
        keys = [key for page in pages for key in page.keys]
    return keys if len(keys) >= count else None
