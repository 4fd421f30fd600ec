"""TransferQueue's module-level functions: `Store` methods on the current store."""

import asyncio
import functools
import inspect
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, Concatenate

from tqlite.store import Store, StorePath
from tqlite.transferqueue.current import current_store, if_open


def _presented[F: Callable[..., Any]](function: F, method: Callable[..., Any]) -> F:
    functools.update_wrapper(function, method)
    function.__module__, function.__qualname__ = __name__, method.__name__
    signature = inspect.signature(method)
    function.__signature__ = signature.replace(parameters=list(signature.parameters.values())[1:])  # type: ignore[attr-defined]
    return function


def _sync[**P, T](method: Callable[Concatenate[Store, P], T]) -> Callable[P, T]:
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return method(current_store(), *args, **kwargs)

    return _presented(call, method)


def _async[**P, T](
    method: Callable[Concatenate[Store, P], Coroutine[Any, Any, T]],
) -> Callable[P, Coroutine[Any, Any, T]]:
    async def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return await method(if_open() or await asyncio.to_thread(current_store), *args, **kwargs)

    return _presented(call, method)


kv_put = _sync(Store.kv_put)
kv_batch_put = _sync(Store.kv_batch_put)
kv_batch_get = _sync(Store.kv_batch_get)
kv_batch_get_by_meta = _sync(Store.kv_batch_get_by_meta)
kv_list = _sync(Store.kv_list)
kv_clear = _sync(Store.kv_clear)
load_checkpoint = _sync(Store.load_checkpoint)

async_kv_put = _async(Store.async_kv_put)
async_kv_batch_put = _async(Store.async_kv_batch_put)
async_kv_batch_get = _async(Store.async_kv_batch_get)
async_kv_batch_get_by_meta = _async(Store.async_kv_batch_get_by_meta)
async_kv_list = _async(Store.async_kv_list)
async_kv_clear = _async(Store.async_kv_clear)


def save_checkpoint(
    checkpoint_dir: StorePath,
    metadata: Mapping[str, Any] | None = None,
    *,
    include_storage: bool = True,
) -> None:
    """As `Store.save_checkpoint`, without the kept samples, so that a trainer's checkpoints do not
    grow with its history. Values are saved whatever `include_storage` says."""
    current_store().save_checkpoint(checkpoint_dir, metadata, cleared=False)


def get_metrics_endpoint() -> None:
    """There is no server, and so no endpoint."""
