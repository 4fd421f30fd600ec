"""The KV operations on an open store. torch is imported only when values are put or read."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tqlite.catalog import bulk, queries
from tqlite.catalog.changes import Stored
from tqlite.catalog.connection import Database
from tqlite.engine.handle import Handle
from tqlite.engine.reading import ValueReader
from tqlite.engine.staging import Put
from tqlite.errors import (
    FieldNotFoundError,
    InvalidInputError,
    KeyNotFoundError,
    SegmentMissingError,
    brief,
    listed,
)
from tqlite.meta import KVBatchMeta
from tqlite.tensors import tagging
from tqlite.values import names, tags
from tqlite.values.layouts import Layout, Table, selected
from tqlite.values.names import FieldPath, shown
from tqlite.values.where import Test

if TYPE_CHECKING:
    from tensordict import TensorDict

Parser = Callable[[Any], Any] | None
_Pages = list[tuple[list[str], str]]


def prepare(
    handle: Handle,
    keys: Any,
    partition: str,
    fields: Any,
    given_tags: Any,
    parser: Parser,
    *,
    single: bool = False,
) -> Put:
    """Check a put. With `single`, `fields` are one sample's, with no batch dimension."""
    if fields is None and given_tags is None:
        raise InvalidInputError("a put needs at least one of fields and tags")
    put = Put.checked(keys, partition, given_tags, tagging.encoder(handle.options))
    if fields is not None:
        from tqlite.tensors import encode

        count = len(put.keys)
        columns = encode.sample_columns(fields) if single else encode.batch_columns(fields, count)
        if parser is not None:
            from tqlite.tensors.parser import parse

            columns = parse(columns, count, parser)
        put.blocks = encode.blocks(columns, handle.options.pickling)
    return put


def common_names(layouts: Sequence[Layout]) -> list[str]:
    return sorted(frozenset.intersection(*(layout.names for layout in set(layouts))))


def meta_of(handle: Handle, partition: str, stored: Stored) -> KVBatchMeta:
    rows, merged = stored.rows, tagging.opened_where_possible(stored.tags, handle.options)
    return KVBatchMeta.of_put(list(rows.keys), merged, partition, common_names(rows.layouts))


class Plan(NamedTuple):
    """The samples of a get, and what their partition has seen of shapes."""

    keys: Sequence[str]
    extents: bulk.Extents
    partition: str
    shapes: str


def keys_not_found(partition: str, keys: Sequence[str], found: Sequence[str]) -> KeyNotFoundError:
    present = set(found)
    missing = [key for key in dict.fromkeys(keys) if key not in present]
    return KeyNotFoundError(
        f"keys {listed(missing)} were not found in partition {brief(partition)}"
    )


def _plan(db: Database, partition: str, keys: list[str]) -> Plan:
    found = queries.partition(db, partition)
    if found is None:
        raise KeyNotFoundError(
            f"keys {listed(keys)} were not found: there is no partition {brief(partition)}"
        )
    extents = bulk.extents_by_keys(db, found.id, keys)
    if len(extents.layouts) != len(keys):
        raise keys_not_found(partition, keys, queries.by_keys(db, found.id, keys).keys)
    return Plan(keys, extents, partition, found.shapes)


def get(
    handle: Handle, keys: Any, partition: str, select: Any, layout: str | None, pad_value: Any
) -> "TensorDict":
    partition, keys = names.check_name(partition, "partition"), names.check_keys(keys)
    asked = None if select is None else names.field_paths(select)
    return read(handle, lambda: handle.read(_plan, partition, keys), asked, layout, pad_value)


def read(
    handle: Handle,
    plan: Callable[[], Plan],
    asked: list[FieldPath] | None,
    layout: str | None = None,
    pad_value: Any = 0,
) -> "TensorDict":
    from tqlite.tensors import decode, fetch

    if layout is not None:
        decode.check_layout(layout)
    engine, options, failed = handle.engine, handle.options, None
    engine.upkeep.start()
    while True:
        keys, extents, partition, shapes = plan()
        table = Table(*extents)
        common = table.common_paths()
        paths = common if asked is None else selected(common, asked)
        if not paths:
            wanted = (
                "no field was found"
                if asked is None
                else f"fields {listed([shown(p) for p in asked])} were not found"
            )
            raise FieldNotFoundError(
                f"{wanted} in all of keys {listed(keys, 3)} of partition {brief(partition)}; "
                f"the fields that they all have are: {listed([shown(path) for path in common], 30)}"
            )
        reader = ValueReader(engine.core.reader, partition, keys.__getitem__, verify=options.verify)
        try:
            return fetch.batch(
                reader, table, paths, shapes, layout, pad_value, options.allow_pickle
            )
        except SegmentMissingError:
            if extents == failed:  # The catalog still names it, so it was not reclaimed.
                raise
            failed = extents


def listing(
    handle: Handle, partition: str | None, where: Test | None
) -> dict[str, dict[str, tags.Tag]]:
    def query(db: Database) -> list[tuple[str, _Pages]]:
        found = queries.partitions(db) if partition is None else [queries.partition(db, partition)]
        return [(p.name, bulk.keys_and_tags(db, p.id)) for p in found if p and p.listed]

    if partition is not None:
        partition = names.check_name(partition, "partition")
    return {name: _matching(handle, pages, where) for name, pages in handle.read(query)}


def _matching(handle: Handle, pages: _Pages, where: Test | None) -> dict[str, tags.Tag]:
    found: dict[str, tags.Tag] = {}
    for keys, joined in pages:
        decoded = tagging.opened(tags.decode_joined(joined, len(keys)), handle.options)
        pairs = zip(keys, decoded, strict=True)
        found.update(pairs if where is None else ((key, tag) for key, tag in pairs if where(tag)))
    return found


def layouts_with(db: Database, part: int, paths: Sequence[FieldPath]) -> list[queries.Usage]:
    """The live samples that have all these fields, by layout."""
    return [
        u for u in queries.usage(db, part) if u.samples and not u.cleared and u.layout.has(paths)
    ]


def ready_keys(
    handle: Handle, partition: str, paths: list[FieldPath], where: Test | None, count: int
) -> list[str] | None:
    """The keys that have the fields and match, if there are at least `count`."""

    def query(db: Database) -> _Pages:
        found = queries.partition(db, partition)
        usage = layouts_with(db, found.id, paths) if found else []
        if not found or sum(used.samples for used in usage) < count:
            return []
        return bulk.keys_and_tags(db, found.id, [used.layout.id for used in usage])

    pages = handle.read(query)
    matches = (
        list(_matching(handle, pages, where))
        if where
        else [key for keys, _ in pages for key in keys]
    )
    return matches if len(matches) >= count else None
