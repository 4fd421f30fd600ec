"""One call of `get_meta`: waiting for its batch, and giving that back if the caller has left."""

import asyncio
import contextlib
import math
import os
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from tqlite import asynchronous
from tqlite.disk.calls import Call
from tqlite.engine import waiting
from tqlite.engine.engine import Handle
from tqlite.errors import ClosedError, InvalidInputError, brief, listed
from tqlite.transferqueue import dispatch, indexes, settings
from tqlite.transferqueue.batch_meta import BatchMeta
from tqlite.values import names

_LEAST_PATIENCE = 0.5  # Seconds for a lock, so that no timeout is too short for a busy store.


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
        *,
        patient: bool = False,
    ) -> None:
        """A `patient` one waits for locks for good, so that no batch ever seems not to be ready."""
        partition = names.check_name(partition_id, "partition")
        self._handle, self._fields = handle, field_names(data_fields)
        if not isinstance(batch_size, int | np.integer) or batch_size < 1:
            raise InvalidInputError(
                f"batch_size must be a positive integer, not {brief(batch_size)}"
            )
        task = names.check_name(task_name, "task_name")
        self._polling, sampler = settings.current(handle)
        paths: list[names.FieldPath] = [(name,) for name in self._fields]
        self._request = dispatch.Request(
            handle, partition, task, paths, int(batch_size), sampler, dict(config or {})
        )
        self._timeout = _default_timeout() if timeout is None else timeout
        patient = patient or (self._polling and timeout is None)
        self._deadline = time.monotonic() + (math.inf if patient else self._timeout)
        self._awaited = (
            f"{batch_size} samples with fields {listed(self._fields)} for task {task!r} in "
            f"partition {partition!r}; to wait longer, pass timeout= (math.inf waits for good)"
        )

    def _call(self) -> Call:
        return Call(max(_LEAST_PATIENCE, self._deadline - time.monotonic()))

    def _attempt(self) -> BatchMeta | None:
        """None to go on waiting."""
        if batch := self._request.attempt():
            return indexes.meta_of(self._handle, batch, self._fields, ready=True)
        return BatchMeta() if self._polling else None

    def _give_back(self) -> None:
        with contextlib.suppress(ClosedError):
            Call(math.inf).run(self._request.give_back)

    def wait(self) -> BatchMeta:
        def look() -> BatchMeta | None:
            return self._call().run(self._attempt)

        try:
            meta = look()
            if meta is None:
                meta = waiting.until(self._handle, look, self._timeout, self._awaited)
            return meta
        except BaseException:
            self._give_back()
            raise

    async def wait_async(self) -> BatchMeta:
        async def look() -> BatchMeta | None:
            return await asynchronous.in_thread(self._attempt, self._call())

        try:
            return await waiting.until_async(self._handle, look, self._timeout, self._awaited)
        except (asyncio.CancelledError, Exception):
            if self._request.may_have_taken:
                loop = asyncio.get_running_loop()
                await asyncio.shield(loop.run_in_executor(None, self._give_back))
            raise


def _default_timeout() -> float:
    """TransferQueue gives up after one sleep of its check interval, and drain loops end on that."""
    interval = os.environ.get("TQ_CONTROLLER_GET_METADATA_CHECK_INTERVAL", 5)
    return float(os.environ.get("TQ_CONTROLLER_GET_METADATA_TIMEOUT") or interval)


def field_names(given: Any) -> list[str]:
    return names.check_names(() if given is None else given, "field name")
