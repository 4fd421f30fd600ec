"""Reading Parquet and Arrow files, and streams of Arrow's batches."""

import contextlib
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tqlite.errors import InvalidInputError
from tqlite.formats import arrow_columns
from tqlite.formats.arrow_columns import BYTES_A_TABLE, ROWS_A_TABLE, Schema
from tqlite.formats.tables import Table

_OPTIONS = {"pre_buffer": False, "buffer_size": 1 << 20, "page_checksum_verification": True}


@contextlib.contextmanager
def _naming(name: str, kind: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        if isinstance(error, FileNotFoundError | PermissionError):
            raise
        raise InvalidInputError(f"{name} is not a sound {kind} file: {error}") from None


def parquet(path: str, name: str, *, surveying: bool) -> Iterator[Table]:
    """For a survey, the columns that cannot hold numbers are not read."""
    with _naming(name, "Parquet"), pa.OSFile(path) as source:
        file = pq.ParquetFile(source, **_OPTIONS)
        schema = file.schema_arrow
        unread = [
            each for each in schema if surveying and not arrow_columns.may_hold_numbers(each.type)
        ]
        yield from Schema(schema, name).tables(_row_groups(source, file, unread))


def _row_groups(source: Any, file: Any, unread: list[Any]) -> Iterator[tuple[Any, int]]:
    metadata, names = file.metadata, file.schema_arrow.names
    top_names = [path[0] for path in file.reader.column_paths]
    skipped = {field.name for field in unread}
    leaves = [at for at, name in enumerate(top_names) if name not in skipped]
    sampler, done = _Sampler(source, metadata), 0
    for number in range(metadata.num_row_groups):
        row_size = sum(sampler.most_per_row(number, leaf) for leaf in leaves)
        step = max(1, min(ROWS_A_TABLE, BYTES_A_TABLE // max(1, row_size)))
        for batch in file.reader.iter_batches(step, [number], leaves, use_threads=True):
            done += len(batch)
            columns = dict(zip(batch.schema.names, batch.columns, strict=True))
            columns |= {field.name: _stand_in(len(batch)) for field in unread}
            batch = pa.record_batch([columns[name] for name in names], names)
            yield batch, source.size() * done // metadata.num_rows


def _stand_in(count: int) -> Any:
    return pa.repeat("", count)


class _Sampler:
    """A few bytes of a file may stand for one large value many times over."""

    def __init__(self, source: Any, metadata: Any) -> None:
        self._metadata, leaves = metadata, range(metadata.num_columns)
        texts = [at for at in leaves if metadata.schema.column(at).physical_type == "BYTE_ARRAY"]
        self._file = pq.ParquetFile(source, metadata=metadata, read_dictionary=texts, **_OPTIONS)

    def most_per_row(self, number: int, leaf: int) -> int:
        """About the most bytes that a row of that column takes, decoded."""
        group = self._metadata.row_group(number)
        chunk, rows = group.column(leaf), max(1, group.num_rows)
        values, stored = -(-chunk.num_values // rows), chunk.total_uncompressed_size
        if chunk.physical_type != "BYTE_ARRAY":
            return values * max(8, self._metadata.schema.column(leaf).length)  # type: ignore[no-any-return]
        if "DELTA_BYTE_ARRAY" in chunk.encodings:  # Each value may repeat the last.
            return values * min(stored, 1 << 20) + stored // rows  # type: ignore[no-any-return]
        if not chunk.has_dictionary_page or chunk.num_values * stored <= BYTES_A_TABLE:
            return stored // rows  # type: ignore[no-any-return]
        longest = 0
        for batch in self._file.reader.iter_batches(1, [number], [leaf], use_threads=False):
            longest = arrow_columns.longest_in_dictionary(batch.column(0))
            if longest:  # Until the first value, the dictionary is empty.
                break
        return values * longest + stored // rows  # type: ignore[no-any-return]


def arrow(path: str, name: str, *, reads_paths: bool = False) -> Iterator[Table]:
    with _naming(name, "Arrow"), pa.OSFile(path) as source:
        is_file = source.read(6) == b"ARROW1"
        source.seek(0)
        reader = pa.ipc.open_file(source) if is_file else pa.ipc.open_stream(source)
        batches = map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader
        schema = Schema(reader.schema, name, reads_paths=reads_paths)
        yield from schema.tables((_validated(batch), source.tell()) for batch in batches)


def _validated(batch: Any) -> Any:
    batch.validate(full=True)
    return batch


def spool(stream: Any, path: str) -> None:
    """Write a stream or a Hugging Face dataset to a file, since it has to be read twice."""
    if hasattr(stream, "with_format"):
        parts = stream.with_format("arrow").iter(1000)
        batches = (batch for table in parts for batch in table.to_batches())
        metadata = stream.features.arrow_schema.metadata if stream.features else None
    else:
        batches = pa.RecordBatchReader.from_stream(stream)
        metadata = batches.schema.metadata
    with contextlib.ExitStack() as stack:
        writer = None
        for batch in batches:
            if writer is None:
                schema = batch.schema.with_metadata(metadata or {})
                writer = stack.enter_context(pa.ipc.new_stream(path, schema))
            writer.write_batch(batch if batch.schema.equals(schema) else batch.cast(schema))
        if writer is None:
            pa.ipc.new_stream(path, pa.schema([])).close()
