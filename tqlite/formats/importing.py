"""An import: a survey of all its inputs, and then one atomic put of them."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tqlite.engine.compaction import Progress
from tqlite.engine.engine import Handle
from tqlite.engine.put import Put
from tqlite.errors import InvalidInputError, brief
from tqlite.formats import exports, jsonl, stores, users
from tqlite.formats.inputs import Finder, Input
from tqlite.formats.records import ROW_ERRORS
from tqlite.formats.tables import Table
from tqlite.formats.users import Options, Plan, Survey
from tqlite.values.sample import Sample

log = logging.getLogger("tqlite")

SamplesOf = Callable[[str], Iterator[Sample]]  # Of the store at a path.

_NUMBERED = (
    "with no key column, rows are keyed by their number; name one with key= (--key in a shell), "
    "import all the files together, or use another partition"
)


class _Piece(NamedTuple):
    put: Put
    source: str
    place: Callable[[int], str]
    is_numbered: bool = False


class _Import:
    def __init__(
        self,
        handle: Handle,
        inputs: list[Input],
        options: Options,
        samples_of: SamplesOf,
        progress: Progress,
    ) -> None:
        self._handle, self._inputs, self._options = handle, inputs, options
        self._samples_of, self._progress = samples_of, progress
        self._total = 2 * sum(each.size for each in inputs)
        self._added, users_columns, first_source = Survey(), Survey(), None
        for table in self._tables(inputs, 0, surveying=True):
            if exports.is_export(table) or jsonl.is_export(table):
                options.check_unused(table.source)
                self._added.add(jsonl.added(table) if jsonl.is_export(table) else table)
            else:
                users_columns.add(table)
                first_source = first_source or table.source
        self._plan = None
        if first_source:
            stored = handle.read(users.stored_fields, options.partition or "")
            self._plan = Plan(options, users_columns, first_source, stored)

    def _tables(self, inputs: list[Input], done: int, *, surveying: bool) -> Iterator[Table]:
        for each in inputs:
            if each.read:  # A store has no tables.
                for table in each.tables(surveying=surveying):
                    yield table
                    self._progress(done + table.done, self._total)
            done += each.size

    def pieces(self) -> Iterator[_Piece]:
        done, number = self._total // 2, 0
        for each in self._inputs:
            if each.read is None:
                yield from self._of_store(each.name)
            for table in self._tables([each], done, surveying=False):
                yield from _naming_the_row(table, functools.partial(self._of_table, number))
                number += len(table)
            done += each.size

    def _of_store(self, path: str) -> Iterator[_Piece]:
        self._options.check_unused(path)
        for put in stores.puts(self._samples_of(path), self._options.partition):
            yield _Piece(put, path, lambda _: "a sample")

    def _of_table(self, first_number: int, table: Table) -> list[_Piece]:
        partition, kinds = self._options.partition, self._added.kinds
        if exports.is_export(table):
            puts = list(exports.puts(table, partition, kinds))
        elif jsonl.is_export(table):
            puts = list(jsonl.puts(table, partition, kinds))
        else:
            assert self._plan
            put = self._plan.put(table, first_number)
            return [_Piece(put, table.source, table.place, self._plan.key is None)]
        starts = np.cumsum([0, *(len(put.keys) for put in puts)]).tolist()
        return [
            _Piece(put, table.source, lambda row, start=start: table.place(start + row))  # type: ignore[misc]
            for put, start in zip(puts, starts, strict=False)
        ]

    def puts(self) -> Iterator[Put]:
        """A key that comes twice is refused, as the second would silently replace the first."""
        refusal, hashes = None if self._options.replace else stores.NO_REPLACING, [np.zeros(0, int)]
        for put, _, _, is_numbered in self.pieces():
            if is_numbered and refusal:
                stores.check_free(self._handle, put, _NUMBERED)
            hashes.append(_hashes(put))
            yield put._replace(
                terms=put.terms._replace(replacing_refused=refusal, counts_replaced=True)
            )
        everything = np.concatenate(hashes)
        everything.sort()
        if len(suspects := everything[1:][everything[1:] == everything[:-1]]):
            self._refuse_duplicates(suspects)

    def _refuse_duplicates(self, suspects: Any) -> None:
        seen: dict[tuple[str, str], tuple[str, str]] = {}
        for put, source, place, _ in self.pieces():
            for row in np.flatnonzero(np.isin(_hashes(put), suspects)).tolist():
                if first := seen.get((put.partition, put.keys[row])):
                    where = first[1] if first[0] == source else ", ".join(first)
                    raise InvalidInputError(
                        f"{source}, {place(row)}: key {brief(put.keys[row])} is a duplicate of "
                        f"{where}"
                    )
                seen[put.partition, put.keys[row]] = source, place(row)


def _hashes(put: Put) -> Any:
    """Kept samples may share a key."""
    keys = [] if put.terms.kept else put.keys
    return np.fromiter(map(hash, keys), np.int64, len(keys)) ^ hash(put.partition)


def _naming_the_row(table: Table, convert: Callable[[Table], Sequence[_Piece]]) -> Sequence[_Piece]:
    """If the table cannot be converted, its first bad row is found by halving."""
    try:
        return convert(table)
    except (*ROW_ERRORS, OSError) as error:
        if half := len(table) // 2:
            for rows in (slice(half), slice(half, None)):
                _naming_the_row(table.part(rows), convert)
        place = "" if half else f", {table.place(0)}"
        cause = f"{error} is missing" if type(error) is KeyError else error
        raise InvalidInputError(f"{table.source}{place}: {cause}") from None


def run(
    handle: Handle,
    source: Any,
    format: str | None,
    options: Options,
    samples_of: SamplesOf,
    progress: Progress,
) -> int:
    handle.writer()
    with contextlib.ExitStack() as stack:
        inputs = Finder(stack, format).inputs(source)
        count, replaced = handle.put_stream(
            _Import(handle, inputs, options, samples_of, progress).puts()
        )
    if options.replace:
        level = logging.WARNING if replaced else logging.INFO
        log.log(
            level, "tqlite: the import has replaced stored fields or tags of %d samples", replaced
        )
    return count
