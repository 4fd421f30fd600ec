"""The stores that are timed side by side, behind TransferQueue's functions."""

import contextlib
import logging
import os
from collections.abc import Iterator
from typing import Any

import tqlite

from .harness import OURS, installed

PEER = "TransferQueue"


@contextlib.contextmanager
def both(folder: str) -> Iterator[dict[str, Any]]:
    """The modules by name, initialised: tqlite, and TransferQueue if it is installed."""
    conf = {"controller": {"polling_mode": True}}
    with contextlib.ExitStack() as stack:
        tqlite.init(conf, path=f"{folder}/store")
        stack.callback(tqlite.close)
        modules: dict[str, Any] = {OURS: tqlite}
        if installed("transfer_queue"):
            os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
            os.environ["TQ_NUM_THREADS"] = str(os.cpu_count())  # Or it logs a warning in each call.
            import ray
            import transfer_queue
            from omegaconf import OmegaConf

            ray.init(
                num_cpus=8,
                include_dashboard=False,
                log_to_driver=False,
                logging_level=logging.ERROR,
                object_store_memory=1 << 28,
            )
            stack.callback(ray.shutdown)
            transfer_queue.init(OmegaConf.create(conf))
            stack.callback(transfer_queue.close)
            modules[PEER] = transfer_queue
        yield modules


@contextlib.contextmanager
def unsynced(modules: dict[str, Any], folder: str) -> Iterator[dict[str, Any]]:
    """The same, with a store that has `sync=False` in our place."""
    with tqlite.open(f"{folder}/unsynced", sync=False) as store:
        yield modules | {OURS: store}
