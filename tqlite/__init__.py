"""The SQLite of training samples: TransferQueue's KV API on disk, with no server.

Each name is imported when it is first used, so that `import tqlite` does not wait for torch.
"""

import importlib

__version__ = "0.1.0"

_MODULES = {
    "buffers.buffer": ("Buffer"),
    "transferqueue.current": ("close current_store init"),
    "data.dataset": ("Dataset"),
    "data.loader": ("Loader"),
    "data.selection": ("Snapshot"),
    "data.stats": ("LoaderStats"),
    "engine.verification": ("Problem"),
    "errors": (
        "AlreadyExistsError ClosedError DamagedError DiskError FieldNotFoundError "
        "FormatError InvalidInputError InvalidTypeError KeyNotFoundError "
        "PickleNotAllowedError ReadOnlyError SamplerError SnapshotError StoreNotFoundError "
        "TqliteError WaitTimeoutError WriterConflictError"
    ),
    "transferqueue.functions": (
        "async_kv_batch_get async_kv_batch_get_by_meta async_kv_batch_put "
        "async_kv_clear async_kv_list async_kv_put get_metrics_endpoint kv_batch_get "
        "kv_batch_get_by_meta kv_batch_put kv_clear kv_list kv_put load_checkpoint "
        "save_checkpoint"
    ),
    "meta": ("KVBatchMeta"),
    "transferqueue.batch_meta": ("BatchMeta"),
    "transferqueue.client": ("TransferQueueClient get_client"),
    "transferqueue.samplers": (
        "BaseSampler GRPOGroupNSampler RankAwareSampler SeqlenBalancedSampler SequentialSampler"
    ),
    "transferqueue.streaming": ("StreamingDataLoader StreamingDataset"),
    "store": ("Store open"),
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names.split()}

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(
            f"tqlite has no {name!r}; docs/transferqueue.md lists what it supports"
        )
    value = globals()[name] = getattr(importlib.import_module(f"tqlite.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
