"""tqlite under TransferQueue's name. Only `tqlite run` makes it importable by that name."""

import logging
import os
import sys
import types
from typing import Any

import tqlite
from tqlite.alias import controller

__version__ = "0.1.11"  # The release that tqlite follows; verl needs 0.1.9 for checkpoints.
__all__ = [*dir(tqlite), "StorageKeyNotFoundError"]
__all__.remove("open")

_SUBMODULES = (
    *("interface", "client", "metadata", "storage"),
    *("dataloader", "dataloader.streaming_dataset", "dataloader.streaming_dataloader"),
    *("sampler", "sampler.base", "sampler.sequential_sampler", "sampler.grpo_group_n_sampler"),
    *("sampler.rank_aware_sampler", "sampler.seqlen_balanced_sampler"),
    *("utils", "utils.logging_utils"),
)
_RENAMED = {
    "StorageKeyNotFoundError": "KeyNotFoundError",
    "AsyncTransferQueueClient": "TransferQueueClient",
}


def get_logger(name: str | None, default_level: str = "WARNING") -> logging.Logger:
    """A logger at the level in `TQ_LOGGING_LEVEL`, which prints even if logging is not set up."""
    logger = logging.getLogger(name)
    logger.setLevel(os.environ.get("TQ_LOGGING_LEVEL", default_level))
    if not logger.hasHandlers():
        logger.addHandler(logging.StreamHandler())
    return logger


def _lacking(name: str) -> str:
    return (
        f"{name} is not supported by tqlite, which stands in for transfer_queue under `tqlite "
        "run`; dir(tqlite) lists what is"
    )


def __getattr__(name: str) -> Any:
    if name in ("default_fetch_batch_fn", "chunk_batch_fn"):
        from tqlite.transferqueue import streaming

        return getattr(streaming, name)
    if name in ("init", "close"):
        return getattr(controller, name)
    if _RENAMED.get(name, name) not in dir(tqlite):
        raise AttributeError(_lacking(f"transfer_queue.{name}"))
    return getattr(tqlite, _RENAMED.get(name, name))


class _Unsupported:
    """Python tries every name that a `from` import misses as a submodule, and so gets our
    message."""

    @staticmethod
    def find_spec(name: str, *_: object) -> None:
        if name.startswith(f"{__name__}."):
            raise ModuleNotFoundError(_lacking(name))


for _name in _SUBMODULES:
    _module = sys.modules[f"{__name__}.{_name}"] = types.ModuleType(f"{__name__}.{_name}")
    vars(_module).update(__getattr__=__getattr__, __path__=[])
    _parent, _, _child = _module.__name__.rpartition(".")
    setattr(sys.modules[_parent], _child, _module)
vars(sys.modules[f"{__name__}.utils.logging_utils"])["get_logger"] = get_logger
sys.meta_path.insert(0, _Unsupported)  # type: ignore[arg-type]
