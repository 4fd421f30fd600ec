"""Choosing samples for a command, and reading them in bounded memory."""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tqlite import kv
from tqlite.catalog import queries
from tqlite.catalog.connection import Database
from tqlite.catalog.queries import Rows
from tqlite.catalog.tables import KEPT
from tqlite.disk.segments import slices
from tqlite.engine import info, scans
from tqlite.engine.scans import Page, View
from tqlite.errors import FieldNotFoundError, brief, listed
from tqlite.values import tags
from tqlite.values.names import FieldPath
from tqlite.values.objects import RawTensor

from . import arrays
from .display import dotted


class Sample(NamedTuple):
    partition: str
    key: str
    tag: tags.Tag
    fields: dict[FieldPath, Any]  # Tensors, images and pickles are raw.
    cleared: bool = False


def partitions(handle: View, name: str | None, *, cleared: bool) -> dict[str, dict[str, Any]]:
    """The summary of the named partition, which must exist, or of all."""
    if name is not None:
        handle.read(lambda db: scans.find_partition(db, name, cleared=cleared))
    found = handle.read(lambda db: info.partitions(db, cleared=cleared))
    return {own: totals for own, totals in found.items() if name in (None, own)}


def by_keys(handle: View, partition: str, keys: Sequence[str], *, cleared: bool) -> Page:
    """In the order asked. A key that was cleared and used again gives each of its samples."""

    def query(db: Database) -> Page:
        part, distinct = (
            scans.find_partition(db, partition, cleared=cleared).id,
            list(dict.fromkeys(keys)),
        )
        kept = queries.by_keys(db, part, distinct, KEPT) if cleared else Rows()
        return scans.merged(queries.by_keys(db, part, distinct), kept)

    page = handle.read(query)
    positions: dict[str, list[int]] = {}
    for at, key in enumerate(page.rows.keys):
        positions.setdefault(key, []).append(at)
    if positions.keys() != set(keys):
        raise kv.keys_not_found(partition, keys, page.rows.keys)
    return page.take([at for key in keys for at in positions[key]])


def limited(pages: Iterable[Page], limit: int | None) -> Iterator[Page]:
    for page in pages if limit != 0 else ():
        if limit is not None and len(page.rows.keys) >= limit:
            yield page.take(range(limit))
            return
        limit = limit and limit - len(page.rows.keys)
        yield page


def wanted_paths(page: Page, fields: Sequence[str]) -> list[FieldPath]:
    every = {path for layout in set(page.rows.layouts) for path in layout.places}
    return sorted(
        path for path in every if not fields or path[0] in fields or dotted(path) in fields
    )


def pieces(page: Page, paths: Sequence[FieldPath]) -> Iterator[Page]:
    """A page cut so that the values of each piece fit in memory."""
    for part in slices(scans.value_bytes(page.rows, paths), 8 << 20):
        yield (
            page
            if part.stop - part.start == len(page.rows.keys)
            else page.take(range(part.start, part.stop))
        )


def read(
    handle: View, partition: str, pages: Iterable[Page], fields: Sequence[str] = ()
) -> Iterator[list[Sample]]:
    """The pages' samples, a few megabytes at a time. The caller holds a pin."""
    for page in pages:
        paths = wanted_paths(page, fields)
        for rows, kept in pieces(page, paths):
            each = zip(
                rows.keys,
                tags.decode(rows.tags),
                scans.raw_samples(handle, partition, rows, paths),
                rows.numbers,
                strict=True,
            )
            yield [
                Sample(partition, key, tag, values, number in kept)
                for key, tag, values, number in each
            ]


def paths_in(handle: View, partition: str | None, *, cleared: bool) -> set[FieldPath]:
    def query(db: Database) -> set[FieldPath]:
        part = (
            None if partition is None else scans.find_partition(db, partition, cleared=cleared).id
        )
        return {
            path
            for u in queries.usage(db, part)
            if u.samples and (cleared or not u.cleared)
            for path in u.layout.places
        }

    return handle.read(query)


def check_fields(asked: Sequence[str], paths: set[FieldPath]) -> None:
    there = {name for path in paths for name in (path[0], dotted(path))}
    if missing := [name for name in asked if name not in there]:
        raise FieldNotFoundError(
            f"fields {listed(missing)} were not found; there are: {listed(sorted(there), 30)}"
        )


def score(value: Any) -> float | str | None:
    """What a value is ordered by. A tensor counts as its sum, as token-level rewards do."""
    if isinstance(value, RawTensor):
        array = arrays.real_array(value)
        with np.errstate(all="ignore"):
            value = array.item() if not array.ndim else array.sum(dtype=np.float64).item()
    return value if isinstance(value, str | int | float) and value == value else None


def scores(
    handle: View, partition: str, pages: Iterable[Page], name: str
) -> Iterator[tuple[float | str | None, int]]:
    """Each sample's value of a tag, or else of a field, or its key; and its row number."""
    for page in pages:
        rows, decoded = page.rows, tags.decode(page.rows.tags)
        values = [
            tag.get(name, key if name == "key" else None)
            for key, tag in zip(rows.keys, decoded, strict=True)
        ]
        if wanted_paths(page, [name]):
            each = (sample for part in read(handle, partition, [page], [name]) for sample in part)
            values = [own.tag.get(name, next(iter(own.fields.values()), None)) for own in each]
        yield from zip(map(score, values), rows.numbers, strict=True)


def ordered(
    handle: View,
    partition: str,
    pages: Iterable[Page],
    sort: str,
    limit: int | None,
    *,
    cleared: bool,
) -> Iterator[Page]:
    """The pages' samples by `sort`. Those without a value come last, in either direction."""
    descending, name = sort.startswith("-"), sort[1:] if sort[0] in "+-" else sort
    entries = (
        (
            (value is None) != descending,
            isinstance(value, str),
            value or ("" if value == "" else 0),
            -number if descending else number,
        )
        for value, number in scores(handle, partition, pages, name)
    )
    best = (
        sorted(entries, reverse=descending)
        if limit is None
        else (heapq.nlargest if descending else heapq.nsmallest)(limit, entries)
    )
    if best and best[0][0] != descending:
        raise FieldNotFoundError(f"no sample has a tag or a field {brief(name)} to order by")
    for start in range(0, len(best), queries.PAGE):
        numbers = [abs(entry[-1]) for entry in best[start : start + queries.PAGE]]
        page = handle.read(scans.numbered, partition, numbers, cleared)
        position = {number: at for at, number in enumerate(page.rows.numbers)}
        yield page.take([position[number] for number in numbers if number in position])


def chosen(
    handle: View, partition: str, where: Any, sort: str | None, limit: int | None, *, cleared: bool
) -> Iterator[Page]:
    handle.read(lambda db: scans.find_partition(db, partition, cleared=cleared))
    if sort:
        return ordered(
            handle,
            partition,
            scans.pages(handle, partition, where, cleared=cleared),
            sort,
            limit,
            cleared=cleared,
        )
    return limited(
        scans.pages(handle, partition, where, cleared=cleared, first_page=limit or 256), limit
    )
