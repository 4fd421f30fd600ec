"""One call of `get_meta`."""

import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from tqlite.catalog.tasks import Needs
from tqlite.engine.engine import Handle
from tqlite.errors import InvalidInputError, brief, listed
from tqlite.queues import consumers
from tqlite.transferqueue import dispatch, indexes, settings
from tqlite.transferqueue.batch_meta import BatchMeta
from tqlite.values import names
from tqlite.values.batch import Batch


class Fetch:
    def __init__(
        self,
        handle: Handle,
        data_fields: Any,
        batch_size: int,
        partition_id: str,
        task_name: str | None,
        config: Mapping[str, Any] | None,
        timeout: float | None,
        consumer: consumers.Consumer,
        *,
        patient: bool = False,
    ) -> None:
        """A `patient` one waits for locks for good, so that no batch ever seems not to be ready."""
        partition = names.check_name(partition_id, "partition")
        self._handle, self._fields, self._consumer = handle, field_names(data_fields), consumer
        if not isinstance(batch_size, int | np.integer) or batch_size < 1:
            raise InvalidInputError(
                f"batch_size must be a positive integer, not {brief(batch_size)}"
            )
        task = names.check_name(task_name, "task_name")
        self._polling, sampler = settings.current(handle)
        self._timeout = _default_timeout() if timeout is None else timeout
        patient = patient or (self._polling and timeout is None)
        self._request = dispatch.SamplerRequest(
            handle,
            partition,
            task,
            Needs([(name,) for name in self._fields]),
            math.inf if patient else self._timeout,
            consumers.finished_by(consumer, handle, task),
            batch_size=int(batch_size),
            sampler=sampler,
            config=dict(config or {}),
        )
        self._awaited = (
            f"{batch_size} samples with fields {listed(self._fields)} for task {task!r} in "
            f"partition {partition!r}; to wait longer, pass timeout= (math.inf waits for good)"
        )

    def _meta(self, batch: Batch | None) -> BatchMeta | None:
        if batch is None:
            return BatchMeta() if self._polling else None
        consumers.remember(self._request.id, self._handle, self._request.task, self._consumer)
        indexes.just_taken[self._handle] = batch, self._request.version
        return indexes.meta_of(self._handle, batch, self._fields, ready=True)

    def wait(self) -> BatchMeta:
        return self._request.wait(self._meta, self._timeout, self._awaited)

    async def wait_async(self) -> BatchMeta:
        return await self._request.wait_async(self._meta, self._timeout, self._awaited)


def _default_timeout() -> float:
    """TransferQueue gives up after one sleep of its check interval, and drain loops end on that."""
    interval = os.environ.get("TQ_CONTROLLER_GET_METADATA_CHECK_INTERVAL", 5)
    return float(os.environ.get("TQ_CONTROLLER_GET_METADATA_TIMEOUT") or interval)


def field_names(given: Any) -> list[str]:
    return names.check_names(() if given is None else given, "field name")
