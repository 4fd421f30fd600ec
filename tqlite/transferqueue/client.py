"""TransferQueue's client: samples by index, and task queues over them."""

import asyncio
import uuid
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from tensordict import TensorDict

from tqlite.asynchronous import twin
from tqlite.catalog import reads, tasks
from tqlite.catalog.changes import Changes, Terms
from tqlite.engine import clearing
from tqlite.engine.engine import Handle
from tqlite.engine.put import Put
from tqlite.errors import FieldNotFoundError, InvalidInputError, InvalidTypeError, brief, listed
from tqlite.queues import consumers
from tqlite.store import Parser, Store, prepared_put
from tqlite.tensors import encode, getting, parser, tagging
from tqlite.transferqueue import dispatch, field_schemas, indexes, status
from tqlite.transferqueue.batch_meta import BatchMeta, positions_by_partition
from tqlite.transferqueue.current import current_store
from tqlite.transferqueue.fetching import Fetch, field_names
from tqlite.values import names, tags as tag_codec

Mode = Literal["fetch", "force_fetch", "insert"]


def get_client() -> "TransferQueueClient":
    """A client of the store that `init` opened."""
    return TransferQueueClient(store=current_store())


class TransferQueueClient:
    """Usable from any thread, and picklable. Each method has an `async_` twin."""

    def __init__(
        self, client_id: str = "", controller_info: object = None, *, store: Store | None = None
    ) -> None:
        self.client_id, self.store = client_id, current_store() if store is None else store

    @property
    def _handle(self) -> Handle:
        return self.store._handle

    def close(self) -> None:
        """A client holds nothing of its own: `tqlite.close` closes the store."""

    def get_meta(
        self,
        data_fields: Sequence[str],
        batch_size: int,
        partition_id: str,
        mode: Mode = "fetch",
        task_name: str | None = None,
        sampling_config: Mapping[str, Any] | None = None,
        *,
        timeout: float | None = None,
    ) -> BatchMeta:
        """The next samples that have `data_fields` and that `task_name` has not had yet.

        The caller finishes them by asking for that task's next batch, clearing them, or exiting
        cleanly. If it dies or raises first, they are offered again.

        With too few, it returns an empty meta in polling mode. Otherwise it waits, and raises
        `WaitTimeoutError` after `timeout` seconds (5 by default, as in TransferQueue). Mode
        "force_fetch" lists the whole partition and consumes nothing; "insert" makes `batch_size`
        empty samples to put into.
        """
        if mode == "fetch":
            asked = data_fields, batch_size, partition_id, task_name, sampling_config
            return Fetch(self._handle, *asked, timeout, consumers.watched()).wait()
        partition, fields = names.check_name(partition_id, "partition"), field_names(data_fields)
        if mode == "insert":
            batch = self._handle.put(Put.checked(_new_keys(batch_size), partition))
            meta = indexes.meta_of(self._handle, batch, [], ready=False)
            meta.field_schema = {name: field_schemas.entry() for name in fields}
            return meta
        if mode != "force_fetch":
            raise InvalidInputError(
                f"mode must be 'fetch', 'force_fetch' or 'insert', not {brief(mode)}"
            )
        batch = self._handle.read(indexes.whole_partition, partition)
        known = {path[0] for path in batch.all_paths()}
        ready = [bool(fields) and schema.names.issuperset(fields) for schema in batch.schemas]
        present = [name for name in fields if name in known]
        return indexes.meta_of(self._handle, batch, present, ready=ready)

    async def async_get_meta(
        self,
        data_fields: Sequence[str],
        batch_size: int,
        partition_id: str,
        mode: Mode = "fetch",
        task_name: str | None = None,
        sampling_config: Mapping[str, Any] | None = None,
        *,
        timeout: float | None = None,
    ) -> BatchMeta:
        """As `get_meta`. While it waits it holds no thread. Cancelled, it consumes nothing."""
        if mode != "fetch":
            get_meta = twin(self.get_meta, writes=True)
            return await get_meta(data_fields, batch_size, partition_id, mode)
        asked = data_fields, batch_size, partition_id, task_name, sampling_config
        fetch = await asyncio.to_thread(Fetch, self._handle, *asked, timeout, consumers.watched())
        return await fetch.wait_async()

    def put(
        self,
        data: TensorDict,
        metadata: BatchMeta | None = None,
        partition_id: str | None = None,
        data_parser: Parser = None,
    ) -> BatchMeta:
        """Add fields to the samples of `metadata`, or without it put new samples under made-up
        keys. Returns the meta, with the fields added."""
        if metadata is None:
            if partition_id is None:
                raise InvalidInputError("partition_id must be provided if metadata is not given")
            if not getattr(data, "batch_size", None):
                raise InvalidTypeError(
                    f"data must be a TensorDict with a batch dimension, not {brief(data)}"
                )
            keys = _new_keys(data.batch_size[0])
            put = prepared_put(self._handle, keys, partition_id, data, None, data_parser)
            batch = self._handle.put(put)
            return indexes.meta_of(self._handle, batch, batch.common_names(), ready=True)
        if not metadata:
            raise InvalidInputError("metadata cannot be empty")
        columns = encode.batch_columns(data, metadata.size)
        if data_parser is not None:
            columns = parser.parse(columns, metadata.size, data_parser)
        self._update(metadata, columns)
        metadata.field_schema |= field_schemas.of_columns(columns, metadata.size)
        metadata.production_status[:] = 1
        return metadata

    def set_custom_meta(self, metadata: BatchMeta) -> None:
        """Store the meta's `custom_meta` as its samples' tags.

        Names that others have added since the meta was read stay, unless `clear_custom_meta` was
        called on it.
        """
        if metadata:
            self._update(metadata, {})

    def _update(self, meta: BatchMeta, columns: encode.Columns) -> None:
        puts = [
            self._put_at(meta, partition, positions, columns)
            for partition, positions in positions_by_partition(meta).items()
        ]
        if len(puts) == 1:
            self._handle.put(puts[0])
        else:
            self._handle.put_stream(puts)
        written = {
            (put.partition, id): text
            for put in puts
            for id, text in zip(put.terms.ids or (), tag_codec.encode(put.tags or []), strict=True)
        }
        samples = zip(meta.partition_ids, meta.global_indexes, strict=True)
        meta._tags_read = [written[sample] for sample in samples]

    def _put_at(
        self, meta: BatchMeta, partition: str, positions: list[int], columns: encode.Columns
    ) -> Put:
        """The put for those of a meta's rows. Of rows that repeat an index, the last counts."""
        last = {meta.global_indexes[at]: at for at in positions}
        ids, positions = list(last), list(last.values())
        options = self._handle.options
        keys = self.kv_retrieve_keys(ids, partition)
        tags = [meta.custom_meta[at] for at in positions]
        terms = Terms(ids, [meta._tags_read[at] for at in positions])
        if len(ids) < meta.size:
            columns = parser.some_rows(columns, positions)
        blocks = encode.blocks(columns, options.pickling)
        return Put.checked(keys, partition, tags, tagging.encoder(options), blocks, terms)

    def get_data(self, metadata: BatchMeta) -> TensorDict:
        """The meta's fields of its samples. An error if any was cleared."""
        if not metadata or not metadata.field_schema:
            return TensorDict({}, batch_size=0)
        wanted = metadata.field_names
        handle, paths = self._handle, names.field_paths(wanted)
        data = getting.get(handle, indexes.of_meta, [handle, metadata], paths)
        if missing := sorted(set(wanted).difference(data.keys())):
            raise FieldNotFoundError(
                f"fields {listed(missing)} were not found in all samples of this meta"
            )
        return data

    def clear_samples(self, metadata: BatchMeta) -> None:
        """Remove the meta's samples. Those that are gone already are fine."""
        ids = {
            partition: sorted({metadata.global_indexes[at] for at in positions})
            for partition, positions in positions_by_partition(metadata).items()
        }
        clearing.clear_by_ids(self._handle, ids)

    def clear_partition(self, partition_id: str) -> None:
        """Remove a partition, with what its tasks and the sampler remember of it."""
        dispatch.clear_partition(self._handle, names.check_name(partition_id, "partition"))

    def get_partition_list(self) -> list[str]:
        """The names of the partitions, oldest first."""
        return [each.name for each in self._handle.read(reads.partitions) if each.listed]

    def kv_list(self, partition_id: str | None = None) -> dict[str, dict[str, Any]]:
        """`{partition: {key: tag}}`, for one partition or all."""
        return self.store.kv_list(partition_id)

    def kv_retrieve_meta(
        self, keys: str | Sequence[str], partition_id: str, create: bool = False
    ) -> BatchMeta:
        """The meta of keys. It is empty if none of them exists, and an error if only some do."""
        partition, keys = names.check_name(partition_id, "partition"), names.check_keys(keys)
        batch = self._handle.read(reads.any_by_keys, partition, keys)
        if len(batch) < len(keys) and create:
            batch = self._handle.put(Put.checked(keys, partition))
        if not batch:
            return BatchMeta()
        if len(batch) < len(keys):
            raise batch.lacks(keys)
        fields = batch.common_names()
        return indexes.meta_of(self._handle, batch, fields, ready=bool(fields))

    def kv_retrieve_keys(self, global_indexes: int | Sequence[int], partition_id: str) -> list[str]:
        """The key of each index. An error if any of those samples was cleared."""
        ids = list(global_indexes) if isinstance(global_indexes, Iterable) else [global_indexes]
        if not ids or not all(isinstance(id, int | np.integer) for id in ids):
            raise InvalidTypeError(
                "global_indexes must be an int or a non-empty list of them, not "
                f"{brief(global_indexes)}"
            )
        return list(self._handle.read(indexes.existing, partition_id, list(map(int, ids))).keys)

    def get_production_status(self, data_fields: Sequence[str], partition_id: str) -> status.Status:
        """The partition's indexes, and a 1 for each field that each has. None for an
        unknown field."""
        return self._handle.read(status.production, partition_id, field_names(data_fields))

    def check_production_status(self, data_fields: Sequence[str], partition_id: str) -> bool:
        """Whether these fields were ever put into the partition, and all its samples have them."""
        return self._handle.read(status.all_produced, partition_id, field_names(data_fields))

    def get_consumption_status(self, task_name: str, partition_id: str) -> status.Status:
        """The partition's indexes, and for each a 1 if the task holds it or is done with it."""
        return self._handle.read(status.consumption, self._handle.path, partition_id, task_name)

    def check_consumption_status(self, task_name: str, partition_id: str) -> bool:
        """Whether the partition has samples, and the task holds or is done with them all."""
        return self._handle.read(status.all_consumed, self._handle.path, partition_id, task_name)

    def reset_consumption(self, partition_id: str, task_name: str | None = None) -> bool:
        """Let one task, or every task, have the partition's samples again. A rank that asks for a
        `batch_index` that it had before gets the same batch."""

        def change(changes: Changes) -> None:
            tasks.reset(changes, reads.partition(changes.db, partition_id).id, task_name)

        self._handle.writer().locks.tasks.run(lambda: self._handle.write(change))
        return True

    async_put = twin(put, writes=True)
    async_set_custom_meta = twin(set_custom_meta, writes=True)
    async_get_data = twin(get_data)
    async_clear_samples = twin(clear_samples, writes=True)
    async_clear_partition = twin(clear_partition, writes=True)
    async_get_partition_list = twin(get_partition_list)
    async_kv_list = twin(kv_list)
    async_kv_retrieve_meta = twin(kv_retrieve_meta, writes=True)
    async_kv_retrieve_keys = twin(kv_retrieve_keys)
    async_get_production_status = twin(get_production_status)
    async_check_production_status = twin(check_production_status)
    async_get_consumption_status = twin(get_consumption_status)
    async_check_consumption_status = twin(check_consumption_status)
    async_reset_consumption = twin(reset_consumption, writes=True)


def _new_keys(count: int) -> list[str]:
    prefix = uuid.uuid4().hex[:16]
    return [f"{prefix}-{n}" for n in range(count)]
