"""A dataset that takes a task's batches from the queue as producers finish them."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from tensordict import TensorDict
from torch.utils import data

from tqlite.engine import waiting
from tqlite.errors import InvalidInputError, WaitTimeoutError
from tqlite.private.nested import is_jagged
from tqlite.queues import consumers
from tqlite.tensors import jagged
from tqlite.transferqueue.batch_meta import BatchMeta
from tqlite.transferqueue.client import TransferQueueClient, get_client
from tqlite.transferqueue.fetching import Fetch
from tqlite.values.names import check_count

Fetched = tuple[TensorDict, BatchMeta]


def default_fetch_batch_fn(
    tq_client: TransferQueueClient,
    data_fields: list[str],
    batch_size: int,
    partition_id: str,
    task_name: str,
    sampling_config: dict[str, Any],
    batch_index: int,
) -> tuple[TensorDict | None, BatchMeta]:
    """The task's next batch, or None in place of the data if it is not ready."""
    config = {**sampling_config, "batch_index": batch_index, "partition_id": partition_id}
    meta = BatchMeta()
    with contextlib.suppress(WaitTimeoutError):
        asked = data_fields, batch_size, partition_id, task_name, config
        meta = Fetch(tq_client._handle, *asked, 0, consumers.watched(), patient=True).wait()
    return tq_client.get_data(meta) if meta else None, meta


def chunk_batch_fn(
    td: TensorDict, batch_meta: BatchMeta, micro_batch_size: int = 1
) -> list[Fetched]:
    """Cut a batch and its meta into micro-batches."""
    count, size = td.batch_size[0], check_count("micro_batch_size", micro_batch_size, 1)
    if size >= count:
        return [(td, batch_meta)]
    parts = [slice(start, min(count, start + size)) for start in range(0, count, size)]
    return list(zip(_cut(td, parts), [batch_meta[part] for part in parts], strict=True))


def _cut(value: Any, parts: list[slice]) -> list[Any]:
    if type(value) is TensorDict:
        columns = {name: _cut(column, parts) for name, column in value.items()}
        return [
            TensorDict({name: cut[at] for name, cut in columns.items()}, [part.stop - part.start])
            for at, part in enumerate(parts)
        ]
    if is_jagged(value):
        return jagged.cut(value, parts)
    if isinstance(value, torch.Tensor) and value.is_nested:
        return [torch.nested.nested_tensor(list(value.unbind()[part])) for part in parts]
    return [value[part].clone() for part in parts]


class StreamingDataset(data.IterableDataset[Fetched]):
    """Yields (data, meta) micro-batches. It reads `init`'s store, whatever `config` is.

    It waits for more for ever, or with `should_check_consumption_status` until the task has had
    every sample. Batches stay in `buffer` for `reset` to replay, until `step`.
    """

    def __init__(
        self,
        config: object,
        batch_size: int,
        micro_batch_size: int,
        data_fields: list[str],
        partition_id: str,
        task_name: str,
        dp_rank: int,
        should_check_consumption_status: bool = False,
        fetch_batch_fn: Callable[..., tuple[TensorDict | None, BatchMeta]] | None = None,
        process_batch_fn: Callable[..., Iterable[Any]] | None = None,
    ) -> None:
        if not data_fields:
            raise InvalidInputError("data_fields must name at least one field")
        self.config, self.data_fields, self.task_name = config, data_fields, task_name
        self.batch_size = check_count("batch_size", batch_size, 1)
        self.micro_batch_size = check_count("micro_batch_size", micro_batch_size, 1)
        self.dp_rank = check_count("dp_rank", dp_rank, 0)
        self.should_check_consumption_status = should_check_consumption_status
        self.fetch_batch_fn = fetch_batch_fn or default_fetch_batch_fn
        self.process_batch_fn = process_batch_fn or chunk_batch_fn
        self.sampling_config = {"dp_rank": dp_rank, "task_name": task_name}
        self.step(partition_id)

    def __iter__(self) -> Iterator[Fetched]:
        client = get_client()
        fetch = functools.partial(self._fetch, client)
        while True:
            if self.batch_index == len(self.buffer):
                fetched = waiting.until(client._handle, fetch, None, "a batch")
                if not fetched:
                    return
                self.buffer += fetched
            batch, meta = self.buffer[self.batch_index]
            self.batch_index += 1
            yield from self.process_batch_fn(batch, meta, micro_batch_size=self.micro_batch_size)

    def _fetch(self, client: TransferQueueClient) -> list[Fetched] | None:
        """One batch; none at the end; or None to wait."""
        # Asked first, and acted on last: a rank's batch may be waiting though another process
        # consumed it.
        done = self.should_check_consumption_status and client.check_consumption_status(
            self.task_name, self.partition_id
        )
        number = self.batch_index
        if worker := data.get_worker_info():  # Each has numbers of its own, so none comes twice.
            number = number * worker.num_workers + worker.id
        batch, meta = self.fetch_batch_fn(
            tq_client=client,
            data_fields=self.data_fields,
            batch_size=self.batch_size,
            partition_id=self.partition_id,
            task_name=self.task_name,
            sampling_config=self.sampling_config,
            batch_index=number,
        )
        if batch is not None:
            return [(batch, meta)]
        return [] if done else None

    def reset(self) -> None:
        """Replay the buffered batches."""
        self.batch_index = 0

    def step(self, partition_id: str) -> None:
        """Go on to another partition."""
        self.buffer: list[Fetched] = []
        self.partition_id, self.batch_index = partition_id, 0


def _unchanged(batch: Any) -> Any:
    return batch


class StreamingDataLoader(data.DataLoader[Fetched]):
    """A `DataLoader` that passes a `StreamingDataset`'s micro-batches on as they are."""

    dataset: StreamingDataset

    def __init__(
        self,
        dataset: StreamingDataset,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(
            dataset,
            batch_size=None,
            num_workers=num_workers,
            collate_fn=collate_fn or _unchanged,
            pin_memory=pin_memory,
            **options,
        )

    def reset(self) -> None:
        """Replay the buffered batches."""
        self.dataset.reset()

    def step(self, partition_id: str) -> None:
        """Go on to another partition."""
        self.dataset.step(partition_id)

    def get_buffer(self) -> list[Fetched]:
        """The batches that were fetched since the last `step`."""
        return self.dataset.buffer
