"""`Scan`: samples as of one moment, chosen, ordered and read in bounded memory, without torch."""

import itertools
import os
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tqlite.catalog import reads
from tqlite.catalog.connection import Database
from tqlite.catalog.copying import Scratch
from tqlite.disk.locks import Pin
from tqlite.disk.reader import Reader
from tqlite.engine import clearing, waiting
from tqlite.engine.compaction import Progress
from tqlite.engine.engine import Handle
from tqlite.engine.reading import ValueReader, raw_values
from tqlite.errors import ClosedError, FieldNotFoundError, brief, listed
from tqlite.formats import tensor_files, transport
from tqlite.values import dtypes, tags
from tqlite.values.batch import ID_BITS, Batch, Partition
from tqlite.values.extents import slices
from tqlite.values.names import FieldPath
from tqlite.values.sample import FieldType, Sample, as_numpy
from tqlite.values.schema import Schema, selected
from tqlite.values.where import Test

if TYPE_CHECKING:
    import pandas
    import pyarrow

_BYTES_AT_ONCE = 8 << 20


class Wanted(NamedTuple):
    """The checked arguments of `Store.scan`."""

    partition: str | None = None
    keys: list[str] | None = None
    where: Test | None = None
    fields: list[FieldPath] | None = None
    sort: str | None = None
    limit: int | None = None
    kept: bool = False
    skip_missing: bool = False


class Scan:
    """Made by `Store.scan`. It yields the same `Sample`s each time that it is iterated over.

    Their values keep their disk space until it is closed, as by `with`, or collected. DuckDB,
    Polars and others read it as an Arrow stream.
    """

    def __init__(self, handle: Handle, wanted: Wanted) -> None:
        self._handle, self._reader, self._wanted = handle, handle.engine.reader, wanted
        self._read_pages: list[Batch] | None = None
        self._catalog: Scratch | None = None
        with Pin(handle.path):  # Nothing is unlinked between reading the catalog and pinning.
            schemas, segments = handle.read(self._take_moment)
            reads_values = wanted.fields != [] or wanted.sort
            self._pin = Pin(handle.path, segments if reads_values else ())
        self._known_paths = sorted({path for schema in schemas for path in schema.paths})
        absent = [".".join(name) for name in wanted.fields or () if not self._paths([name])]
        if absent:
            there = {name for path in self._known_paths for name in (path[0], ".".join(path))}
            raise FieldNotFoundError(
                f"fields {listed(absent)} were not found; there are: {listed(sorted(there), 30)}"
            )

    def _take_moment(self, db: Database) -> tuple[Iterable[Schema], list[int]]:
        """Few rows are read at once. For more, the catalog is copied, so that nobody waits."""
        wanted = self._wanted
        self._version = reads.version(db)
        self._partitions = reads.chosen_partitions(db, wanted.partition, kept=wanted.kept)
        usage = [used for each in self._partitions for used in reads.usage(db, each.id)]
        usage = [used for used in usage if used.samples and (wanted.kept or not used.kept)]
        schemas = [used.schema for used in usage]
        self._total = sum(used.samples for used in usage)
        if wanted.keys is not None:
            self._read_pages = [_by_keys(db, self._partitions[0], wanted.keys, wanted)]
            schemas = list(set(self._read_pages[0].schemas))
        elif self._total <= reads.LARGE_PAGE:
            self._read_pages = list(self._walk(reads.within(db)))
        elif wanted.limit in range(reads.LARGE_PAGE) and not (wanted.where or wanted.sort):
            self._read_pages = list(_limited(self._walk(reads.within(db)), wanted.limit))
        else:
            self._catalog = Scratch.copy_of(db)
        return schemas, [segment.id for segment in reads.segments(db, "live > 0")]

    def _walk(self, read: reads.Read) -> Iterator[Batch]:
        scope = reads.Scope(reads.tables_for(kept=self._wanted.kept))
        for partition in self._partitions:
            yield from reads.pages(read, partition, scope, reads.STAMPED)

    def _read_copy(self, query: Callable[..., Any], *args: Any) -> Any:
        if self._catalog is None:
            raise ClosedError("this scan is closed")
        return self._catalog.run(query, *args)

    def _paths(self, names: Sequence[FieldPath] | None) -> list[FieldPath]:
        """Those that the names select. "a.b" names a nested field too."""
        dotted = [tuple(name[0].split(".")) for name in names or () if len(name) == 1]
        return selected(self._known_paths, None if names is None else [*names, *dotted])

    def _pages(self) -> Iterator[Batch]:
        wanted = self._wanted
        pages = self._walk(self._read_copy) if self._read_pages is None else self._read_pages
        fresh = map(Batch.undecoded, pages)  # Each pass has tags of its own.
        matches = _matching(fresh, wanted.where)
        ordered = self._sorted(matches, wanted.sort) if wanted.sort else matches
        return _limited(ordered, wanted.limit)

    def _scores(self, page: Batch, name: str) -> list[float | str | None]:
        """Each sample's value of a tag, or else of a field, or its key."""
        fallbacks: Iterable[Any] = page.keys if name == "key" else [None] * len(page)
        if paths := self._paths([(name,)]):
            parts = (_values(self._reader, piece, paths) for piece in pieces(page, paths))
            fallbacks = (next(iter(row.values()), None) for part in parts for row in part)
        return [
            score(tag.get(name, other)) for tag, other in zip(page.tags, fallbacks, strict=True)
        ]

    def _sorted(self, pages: Iterable[Batch], sort: str) -> Iterator[Batch]:
        """Those without a value come last, in either direction."""
        descending, limit = sort[0] == "-", self._wanted.limit
        name = sort[1:] if sort[0] in "+-" else sort

        def sort_key(value: float | str | None) -> tuple[bool, bool, float | str]:
            lacking = value is None
            return lacking != descending, isinstance(value, str), 0 if value is None else value

        def best(keys: list[Any]) -> list[int]:
            return sorted(range(len(keys)), key=keys.__getitem__, reverse=descending)[:limit]

        held: list[Batch] = []
        keys: list[Any] = []
        for page in pages:
            keys += map(sort_key, self._scores(page, name))
            held.append(page.undecoded())
            if limit is not None and len(keys) > 2 * limit:
                order = best(keys)
                held, keys = [Batch.concatenated(held).take(order)], [keys[at] for at in order]
        order = best(keys)
        if order and keys[order[0]][0] != descending:
            raise FieldNotFoundError(f"no sample has a tag or a field {brief(name)} to order by")
        if order:
            yield from _pages_of(Batch.concatenated(held), order, self._partitions)

    def batches(self) -> Iterator[list[Sample]]:
        """The samples in lists of a few megabytes."""
        return self._as_samples(self._pieces())

    def _pieces(self) -> Iterator[Batch]:
        paths = self._paths(self._wanted.fields)
        for page in self._pages():
            yield from pieces(page, paths)

    def _as_samples(self, all_pieces: Iterable[Batch]) -> Iterator[list[Sample]]:
        paths = self._paths(self._wanted.fields)
        return (_samples(self._reader, piece, paths) for piece in all_pieces)

    def _write(self, file: IO[bytes], format: transport.Format, progress: Progress) -> int:
        """Export it to a file, and count the samples."""
        from tqlite.formats import jsonl  # Other commands start sooner without it.

        paths, passes = self._paths(self._wanted.fields), 1 if format == "jsonl" else 2
        counted = _Counted(self._pieces, passes * self._total, progress)
        if format == "jsonl":
            jsonl.write(file, self._as_samples(counted()))
        else:
            transport.needing_arrow("parquet").write(file, counted, self._reader, paths)
        return counted.count // passes

    def _with_progress(self, progress: Progress) -> Iterator[Sample]:
        counted = _Counted(self._pieces, self._total, progress)
        return itertools.chain.from_iterable(self._as_samples(counted()))

    def __iter__(self) -> Iterator[Sample]:
        return itertools.chain.from_iterable(self.batches())

    def count(self) -> int:
        """How many samples it yields. No value is read for that."""
        return sum(map(len, self._pages()))

    def clear(self) -> int:
        """Remove its live samples from the store, but for any put again since, and count them."""
        self._handle.writer()
        ids: dict[str, array[int]] = {}
        for page in self._pages():
            ids.setdefault(page.partition.name, array("q")).extend(dict.fromkeys(page.ids))
        return clearing.clear_by_ids(self._handle, ids, self._version)

    def save(self, path: str | os.PathLike[str], *, replace: bool = False) -> int:
        """Write `{key: {field: value}}` to a .pt file, or arrays named `key/field` to an .npz, and
        count the samples. A file that exists is an error, unless `replace`."""
        return tensor_files.save(os.fspath(path), self, replace=replace)

    def _arrow_reader(self) -> "pyarrow.RecordBatchReader":
        return transport.needing_arrow("parquet").arrow_reader(
            self._pieces, self._reader, self._paths(self._wanted.fields)
        )

    def to_arrow(self) -> "pyarrow.Table":
        """One table, with the columns of a Parquet export."""
        return self._arrow_reader().read_all()

    def to_pandas(self) -> "pandas.DataFrame":
        """One frame, with the columns of a Parquet export."""
        return self.to_arrow().to_pandas()

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self._arrow_reader().__arrow_c_stream__(requested_schema)

    def close(self) -> None:
        """Let go of the samples."""
        self._pin.release()
        self._read_pages = self._catalog = None

    def __enter__(self) -> "Scan":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _Counted:
    """Pieces that can be gone through again, with how many samples all passes have had."""

    def __init__(
        self, pieces: Callable[[], Iterator[Batch]], total: int, progress: Progress
    ) -> None:
        self._pieces, self._total, self._progress, self.count = pieces, total, progress, 0

    def __call__(self) -> Iterator[Batch]:
        for piece in self._pieces():
            yield piece
            self.count += len(piece)
            self._progress(self.count, self._total)


def follow(handle: Handle, name: str, wanted: Wanted) -> Iterator[list[Sample]]:
    matches = _matching(_changes(handle, name, wanted.kept), wanted.where)
    for page in _limited(matches, wanted.limit):
        yield _samples(handle.engine.reader, page, [])


def _changes(handle: Handle, name: str, kept: bool) -> Iterator[Batch]:
    seen = 0

    def newer() -> int | None:
        version = handle.read(reads.version)
        return None if version == seen else version

    while True:
        version = waiting.until(handle, newer, None, "a change")
        scope = reads.Scope(reads.tables_for(kept=kept), commits=(seen + 1, version))
        partition = handle.read(reads.partition, name)
        yield from reads.pages(handle.read, partition, scope, reads.STAMPED)
        seen = version


def _by_keys(db: Database, partition: Partition, keys: list[str], wanted: Wanted) -> Batch:
    batch = reads.as_asked(db, partition, keys, reads.tables_for(kept=wanted.kept), reads.STAMPED)
    if len(set(batch.keys)) < len(set(keys)) and not wanted.skip_missing:
        raise batch.lacks(keys)
    return batch


def _matching(pages: Iterable[Batch], where: Test | None) -> Iterator[Batch]:
    for page in pages:
        if matches := page.where(map(where, tags.opened(page.tags, as_numpy))) if where else page:
            yield matches


def _limited(pages: Iterable[Batch], limit: int | None) -> Iterator[Batch]:
    if limit == 0:
        return
    for page in pages:
        if limit is not None and len(page) >= limit:
            yield page.take(range(limit))
            return
        limit = limit and limit - len(page)
        yield page


def _pages_of(whole: Batch, order: list[int], partitions: list[Partition]) -> Iterator[Batch]:
    """Those rows of a batch that may span partitions, in pages that do not."""
    by_id = {partition.id: partition for partition in partitions}
    for id, run in itertools.groupby(order, lambda at: whole.numbers[at] >> ID_BITS):
        while positions := list(itertools.islice(run, reads.PAGE)):
            page = whole.take(positions)
            page.partition = by_id[id]
            yield page


def pieces(page: Batch, paths: Sequence[FieldPath]) -> list[Batch]:
    """A page cut so that the values of each piece fit in memory."""
    sizes = page.sum_by_sample(
        lambda column: column.extents.raw_sizes(column.field.itemsize), paths
    )
    counts = [part.stop - part.start for part in slices(sizes, _BYTES_AT_ONCE)]
    return [page] if len(counts) == 1 else page.split(counts)


def _values(reader: Reader, batch: Batch, paths: Sequence[FieldPath]) -> list[dict[FieldPath, Any]]:
    values: list[dict[FieldPath, Any]] = [{} for _ in range(len(batch))]
    value_reader = ValueReader.of(reader, batch, unmapped=True)
    for column in batch.all_columns(paths):
        read = value_reader.read(column, raw_values)
        for row, value in zip(column.positions.tolist(), read, strict=True):
            values[row][column.field.path] = value
    return values


def _samples(reader: Reader, batch: Batch, paths: Sequence[FieldPath]) -> list[Sample]:
    values = _values(reader, batch, paths)
    names = itertools.repeat(batch.partition.name)
    kept = map(batch.kept.__contains__, batch.numbers)
    types = _types(batch)
    return list(map(Sample, names, batch.keys, batch.tags, values, kept, types, batch.stamps))


def _types(batch: Batch) -> list[dict[FieldPath, FieldType]]:
    """Most samples have the shapes of another, and share its dict."""
    types: list[Any] = [None] * len(batch)
    for group in batch.groups:
        fields = group.schema.fields
        columns = list(map(group.column, range(len(fields))))
        shapes = [
            [None] * len(group.matrix) if field.is_object else map(tuple, extents.shapes.tolist())
            for field, _, extents in columns
        ]
        names = [dtypes.element(field.dtype) for field in fields]
        known: dict[tuple[Any, ...], dict[FieldPath, FieldType]] = {}
        rows = range(len(batch)) if group.rows is None else group.rows.tolist()
        for at, *each in zip(rows, *shapes, strict=True):
            if (key := tuple(each)) not in known:
                known[key] = dict(zip(group.schema.paths, map(FieldType, names, each), strict=True))
            types[at] = known[key]
    return types


def score(value: Any) -> float | str | None:
    """What a value is ordered by. A tensor counts as its sum, as token-level rewards do."""
    if isinstance(value, dtypes.RawTensor):
        numbers = dtypes.as_real(dtypes.to_array(value))
        with np.errstate(all="ignore"):
            value = (numbers.sum(dtype=np.float64) if numbers.ndim else numbers).item()
    return value if isinstance(value, str | int | float) and value == value else None
