"""A get: from a batch of the catalog to a TensorDict."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from tqlite.catalog import shapes as seen_shapes
from tqlite.engine.engine import Handle
from tqlite.engine.reading import ValueReader
from tqlite.errors import FieldNotFoundError, SegmentMissingError, brief, listed
from tqlite.private import tensordicts
from tqlite.tensors.assemble import (
    LAYOUTS,
    PadValue,
    SharedOffsets,
    check_may_be_mixed,
    choose_form,
    values,
)
from tqlite.values import dtypes, lists
from tqlite.values.batch import Batch, Column
from tqlite.values.extents import Data, Ints
from tqlite.values.names import FieldPath, check_choice, nest, shown
from tqlite.values.schema import Field, Seen, selected


def get(
    handle: Handle,
    find: Callable[..., Batch],
    arguments: Sequence[Any],
    asked: list[FieldPath] | None,
    layout: str | None = None,
    pad_value: PadValue = 0,
) -> TensorDict:
    """Read the fields that all samples of `find(db, *arguments)` have."""
    if layout is not None:
        check_choice("layout", layout, LAYOUTS)
    engine, options, failed = handle.engine, handle.options, None
    engine.upkeep.start()
    while True:
        batch = handle.read(find, *arguments)
        reader = ValueReader.of(engine.reader, batch, unmapped=options.verify)
        assembler = _Assembler(handle, batch, reader, layout, pad_value)
        try:
            columns = {path: assembler.read(path) for path in _paths_to_get(batch, asked)}
            return tensordicts.batch(nest(columns), len(batch))
        except SegmentMissingError:  # Compaction may have moved the values since.
            if batch.packed == failed:
                raise
            failed = batch.packed


def _paths_to_get(batch: Batch, asked: list[FieldPath] | None) -> list[FieldPath]:
    common = batch.common_paths()
    if paths := common if asked is None else selected(common, asked):
        return paths
    lacking = "no field was found"
    if asked is not None:
        lacking = f"fields {listed(list(map(shown, asked)))} were not found"
    raise FieldNotFoundError(
        f"{lacking} in all of keys {listed(batch.keys, 3)} of partition "
        f"{brief(batch.partition.name)}; the fields that they all have are: "
        f"{listed(list(map(shown, common)), 30)}"
    )


class _Assembler:
    """The fields of one get. With no `layout`, tensors are jagged and nothing else becomes one."""

    def __init__(
        self,
        handle: Handle,
        batch: Batch,
        reader: ValueReader,
        layout: str | None,
        pad_value: PadValue,
    ) -> None:
        self._handle, self._batch, self._reader = handle, batch, reader
        self._seen: Seen | None = None
        self._layout, self._pad_value = layout, pad_value
        self._offsets: SharedOffsets = {}

    def read(self, path: FieldPath) -> Any:
        columns = self._batch.columns(path)
        if len(columns) == 1 and dtypes.is_tensor(columns[0].field.dtype):
            return self._reader.read(columns[0], self._from_column)
        make = functools.partial(values, allow_pickle=self._handle.options.allow_pickle)
        rows = self._reader.by_row(columns, len(self._batch), make)
        if self._layout is not None:
            survey = lists.Survey()
            numeric = survey.add(rows) and not survey.all_empty
            if numeric and (field := survey.field(path)):
                data = lists.joined(map(np.asarray, rows), np.dtype(field.dtype))
                return self._tensor(field, np.array(survey.shapes), data)
            if numeric or all(column.field.is_tensor for column in columns):
                check_may_be_mixed(path, self._layout)
        return tensordicts.object_stack(rows)

    def _from_column(self, column: Column, data: Data) -> torch.Tensor:
        return self._tensor(column.field, column.extents.shapes, data)

    def _tensor(self, field: Field, shapes: Ints, data: Data) -> torch.Tensor:
        layout = self._layout or "jagged"
        if self._seen is None and field.ndim > 1 and layout == "jagged":  # Only that needs it.
            batch = self._batch
            self._seen = seen_shapes.seen(self._handle.read, batch.partition, batch.common_paths())
        form = choose_form(field, shapes, layout, self._pad_value, self._seen or {})
        return form.build(shapes, data, self._offsets)
