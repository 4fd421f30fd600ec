"""Turning a buffer's rows into samples, through the store's one put path."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tqlite.buffers.fields import Fields
from tqlite.catalog.changes import Terms
from tqlite.disk import calls
from tqlite.disk.memory import map_file
from tqlite.engine.engine import Options
from tqlite.engine.put import BLOCK_BYTES, Block, Put
from tqlite.errors import InvalidInputError
from tqlite.meta import KVBatchMeta, of_batch
from tqlite.tensors import tagging
from tqlite.values import names
from tqlite.values.batch import Batch
from tqlite.values.extents import Ints
from tqlite.values.schema import Field

_ROWS_A_PUT = 1 << 14
_DEFAULT_KEYS = "rows are keyed by their number, so to commit them again, pass keys="


def commit(
    fields: Fields, rows: Ints, keys: Any, tags: Any, done: Callable[[], None]
) -> KVBatchMeta:
    """`done` is called if and only if the rows are committed, whatever interrupts the caller."""
    record = fields.refresh()
    if not record.fields:
        raise InvalidInputError(
            "there is nothing to commit: no field of this buffer has been written"
        )
    if keys is None:
        if (np.diff(rows) <= 0).any() and len(np.unique(rows)) < len(rows):
            raise InvalidInputError(
                "rows holds duplicates, which would make duplicate keys; give keys="
            )
    else:
        keys = names.check_names(keys, "key")
        names.check_distinct(keys, "key")
    for what, given in (("keys", keys), ("tags", tags)):
        if given is not None and (not isinstance(given, Sequence) or len(given) != len(rows)):
            raise InvalidInputError(
                f"{what} must be a list whose length matches the {len(rows)} rows to commit"
            )

    any_object = tagging.encoder(fields.handle.options)

    terms = Terms(replacing_refused=_DEFAULT_KEYS if keys is None else None)

    def put(start: int) -> Put:
        part = slice(start, start + _ROWS_A_PUT)
        some_keys = list(map(str, rows[part].tolist())) if keys is None else keys[part]
        some_tags = None if tags is None else tags[part]
        blocks = _blocks(fields, rows[part])
        return Put.checked(some_keys, fields.partition, some_tags, any_object, blocks, terms)

    @calls.shielded
    def then_done[T](work: Callable[[], T]) -> T:
        result = work()
        done()
        return result

    handle = fields.handle
    if len(rows) <= _ROWS_A_PUT:
        return of_batch(then_done(functools.partial(handle.put, put(0))), handle.options)
    meta = _LargeMeta.of(fields.partition, rows, keys, handle.options)
    puts = map(put, range(0, len(rows), _ROWS_A_PUT))
    then_done(functools.partial(handle.put_stream, puts, meta._add))
    return meta


def _blocks(fields: Fields, rows: Ints) -> Iterator[Block]:
    record = fields.record
    for index, field in enumerate(record.fields):
        total, shape = record.size(field), record.batch_size[1:] + field.shape
        size = total // record.batch_size[0]
        step = max(1, BLOCK_BYTES // max(1, size))
        for start in range(0, len(rows), step):
            part = rows[start : start + step]
            # Mapped anew for each block, so that pages do not pile up in this process's memory.
            path = record.file(fields.handle.path, index)
            whole = map_file(path, total) if size else np.zeros(0, np.uint8)
            table = whole.reshape(record.batch_size[0], size)
            in_a_row = (np.diff(part) == 1).all()
            data = table[part[0] : part[-1] + 1] if in_a_row else table.take(part, 0)
            stored = Field(field.path, field.dtype, field.itemsize, len(shape))
            yield Block.of_equal_rows(stored, range(start, start + len(part)), shape, data.ravel())


class _LargeMeta(KVBatchMeta):
    """A str and a dict for each row take more memory than a commit does, so they are made when
    first asked for, from the rows' numbers and the text of the tags as they were committed."""

    _given: tuple[Ints, list[str] | None, Options]
    _tag_batches: list[Batch]

    @classmethod
    def of(
        cls, partition: str, rows: Ints, keys: list[str] | None, options: Options
    ) -> "_LargeMeta":
        meta = object.__new__(cls)
        meta.partition_id, meta.fields, meta.extra_info = partition, None, {}
        meta._given, meta._tag_batches = (rows.copy(), keys, options), []
        return meta

    def _add(self, batch: Batch) -> None:
        common = batch.common_names()
        self.fields = common if self.fields is None else sorted({*common} & {*self.fields})
        self._tag_batches.append(batch.only_tags())

    @functools.cached_property
    def keys(self) -> list[str]:  # type: ignore[override]
        rows, keys, _ = self._given
        return keys or list(map(str, rows.tolist()))

    @functools.cached_property
    def tags(self) -> list[dict[str, Any]]:  # type: ignore[override]
        stored = [tag for batch in self._tag_batches for tag in batch.tags]
        return tagging.opened_where_possible(stored, self._given[2])

    def __reduce__(self) -> tuple[Any, ...]:
        return KVBatchMeta, (self.keys, self.tags, self.partition_id, self.fields, self.extra_info)
