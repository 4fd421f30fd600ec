"""`Scan`: samples as of one moment, chosen, ordered and read in bounded memory, without torch."""

import itertools
import os
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, TYPE_CHECKING, Any, NamedTuple

from tqlite.catalog import reads
from tqlite.catalog.connection import Database
from tqlite.catalog.copying import Scratch
from tqlite.disk.locks import Pin
from tqlite.engine import clearing, spelling
from tqlite.engine.compaction import Progress
from tqlite.engine.engine import Handle
from tqlite.engine.lookups import Lookups
from tqlite.errors import ClosedError, KeyNotFoundError, brief, listed
from tqlite.formats import tensor_files, transport
from tqlite.scans import notebook, samples
from tqlite.scans.ordering import Order
from tqlite.values.batch import Batch, Partition
from tqlite.values.expressions import UNKNOWN, WHOLE, Expression, compile_path, compile_value
from tqlite.values.names import FieldPath
from tqlite.values.sample import Sample
from tqlite.values.schema import Schema, selected

if TYPE_CHECKING:
    import pandas
    import pyarrow


class Wanted(NamedTuple):
    """The checked arguments of `Store.scan`."""

    partition: str | None = None
    keys: list[str] | None = None
    ids: list[int] | None = None
    where: Expression | None = None
    fields: list[FieldPath] | None = None
    sort: Order | None = None
    limit: int | None = None
    kept: bool = False
    skip_missing: bool = False

    @property
    def names_samples(self) -> bool:
        return self.keys is not None or self.ids is not None


class Scan:
    """Made by `Store.scan`. It yields the same `Sample`s each time that it is iterated over.

    Their values keep their disk space until it is closed, as by `with`, or collected. DuckDB,
    Polars and others read it as an Arrow stream.
    """

    def __init__(self, handle: Handle, wanted: Wanted) -> None:
        self._handle, self._reader, self._wanted = handle, handle.engine.reader, wanted
        self._read_pages: list[Batch] | None = None
        self._catalog: Scratch | None = None
        self._arrow_table: Any = None
        with Pin(handle.path):  # Nothing is unlinked between reading the catalog and pinning.
            schemas, segments = handle.read(self._take_moment)
            self._known_paths = sorted({path for schema in schemas for path in schema.paths})
            self._stored = self._paths(wanted.fields)
            self._computed = {
                ".".join(name): compile_path(name) if name[1:] else compile_value(name[0])
                for name in wanted.fields or ()
                if not self._paths([name])
            }
            values = [*self._computed.values(), *([wanted.sort.expression] if wanted.sort else [])]
            roots = {root for each in [*values, wanted.where] if each for root in each.roots}
            reads_values = self._stored or any(path[0] in roots for path in self._known_paths)
            self._pin = Pin(handle.path, segments if reads_values else ())
        self._check_names(values)

    def _check_names(self, expressions: list[Expression]) -> None:
        wanted = self._wanted
        if not wanted.names_samples:
            spelling.check_in_store(self._handle, wanted.partition, expressions, kept=wanted.kept)
        else:
            spelling.check(self._reader, self._read_pages or (), expressions)

    def _take_moment(self, db: Database) -> tuple[Iterable[Schema], list[int]]:
        """Few rows are read at once. For more, the catalog is copied, so that nobody waits."""
        wanted = self._wanted
        self._version = reads.version(db)
        self._partitions = reads.chosen_partitions(db, wanted.partition, kept=wanted.kept)
        usage = [used for each in self._partitions for used in reads.usage(db, each.id)]
        usage = [used for used in usage if used.samples and (wanted.kept or not used.kept)]
        schemas = [used.schema for used in usage]
        self._total = sum(used.samples for used in usage)
        if wanted.names_samples:
            self._read_pages = [_named(db, self._partitions[0], wanted)]
            schemas = list(set(self._read_pages[0].schemas))
        elif self._total <= reads.LARGE_PAGE:
            self._read_pages = list(self._walk(reads.within(db)))
        elif wanted.limit in range(reads.LARGE_PAGE) and not (wanted.where or wanted.sort):
            self._read_pages = list(samples.limited(self._walk(reads.within(db)), wanted.limit))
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
        matches = samples.matching(self._reader, fresh, wanted.where)
        if wanted.sort:
            matches = wanted.sort.sorted(self._reader, matches, wanted.limit)
        return samples.limited(matches, wanted.limit)

    def batches(self) -> Iterator[list[Sample]]:
        """The samples in lists of a few megabytes."""
        return map(self._as_samples, self._pieces())

    def _pieces(self) -> Iterator[Batch]:
        """They are also cut by the fields that an expression may give whole."""
        names = [name for each in self._computed.values() for name in each.names]
        roots = {name.steps[0] for name in names if name.function == WHOLE}
        paths = [path for path in self._known_paths if path in self._stored or path[0] in roots]
        for page in self._pages():
            yield from samples.pieces(page, paths)

    def _as_samples(self, piece: Batch) -> list[Sample]:
        made = samples.of_batch(self._reader, piece, self._stored)
        lookups = Lookups(self._reader, piece)
        for text, expression in self._computed.items():
            path = (text,)
            for sample, value in zip(made, lookups.compute(expression), strict=True):
                if value is not UNKNOWN:
                    sample._values[path] = value
        if sort := self._wanted.sort:
            for sample, value in zip(made, lookups.compute(sort.expression), strict=True):
                sample.sort_value = value if isinstance(value, str | int | float) else None
        return made

    def _write(self, file: IO[bytes], format: transport.Format, progress: Progress) -> int:
        """Export it to a file, and count the samples."""
        from tqlite.formats import jsonl  # Other commands start sooner without it.

        passes = 1 if format == "jsonl" else 2
        counted = _Counted(self._pieces, passes * self._total, progress)
        if format == "jsonl":
            jsonl.write(file, map(self._as_samples, counted()))
        else:
            self._table(counted()).write(file, counted())
        return counted.count // passes

    def _table(self, pieces: Iterable[Batch]) -> Any:
        parquet = transport.needing_arrow("parquet")
        return parquet.Table(pieces, self._reader, self._stored, self._computed)

    def _with_progress(self, progress: Progress) -> Iterator[Sample]:
        counted = _Counted(self._pieces, self._total, progress)
        return itertools.chain.from_iterable(map(self._as_samples, counted()))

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
        if self._arrow_table is None:  # DuckDB asks for the stream three times in one query.
            self._arrow_table = self._table(self._pieces())
        return self._arrow_table.reader(self._pieces())

    def to_arrow(self) -> "pyarrow.Table":
        """One table, with the columns of a Parquet export."""
        return self._arrow_reader().read_all()

    def to_pandas(self) -> "pandas.DataFrame":
        """One frame, with the columns of a Parquet export."""
        return self.to_arrow().to_pandas()

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self._arrow_reader().__arrow_c_stream__(requested_schema)

    def __repr__(self) -> str:
        return f"<tqlite.Scan of {listed([each.name for each in self._partitions])}>"

    def _repr_html_(self) -> str | None:
        if self._read_pages is None and self._catalog is None:
            return None
        first = samples.limited(self._pages(), notebook.ROWS + 1)
        made = itertools.chain.from_iterable(map(self._as_samples, first))
        return notebook.of_samples(repr(self), made)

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


def _named(db: Database, partition: Partition, wanted: Wanted) -> Batch:
    tables = reads.tables_for(kept=wanted.kept)
    if wanted.keys is not None:
        batch = reads.as_asked(db, partition, wanted.keys, tables, reads.STAMPED)
        if len(set(batch.keys)) < len(set(wanted.keys)) and not wanted.skip_missing:
            raise batch.lacks(wanted.keys)
        return batch
    batch = reads.ids_as_asked(db, partition, wanted.ids or [], tables, reads.STAMPED)
    if not wanted.skip_missing and (absent := sorted(set(wanted.ids or ()).difference(batch.ids))):
        raise KeyNotFoundError(
            f"ids {listed(absent)} were not found in partition {brief(partition.name)}"
        )
    return batch
