"""The stores that are timed side by side, behind TransferQueue's functions.

Ray has no build for our Python. So TransferQueue lives in a process of another environment, which
sets up each contender, takes its turns when told to, and times them itself.
"""

import contextlib
import logging
import multiprocessing
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

import tqlite

from .harness import OURS, Contender

PEER = "TransferQueue"

_ROOT = Path(__file__).parent.parent
_RAYS_PYTHON = _ROOT / ".venv-ray" / "bin" / "python"
_CONF = {"controller": {"polling_mode": True}}

# A context manager that is given a store, and yields its contender. It must be a module's function.
SetUp = Callable[..., contextlib.AbstractContextManager[Contender]]


class Remote:
    """TransferQueue's process, and the contender that it has set up last."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def _ask(self, *request: Any) -> Any:
        self._connection.send(request)
        return self._connection.recv()

    @contextlib.contextmanager
    def set_up(self, function: SetUp, *args: Any) -> Iterator["Remote"]:
        self._ask("set up", function, *args)
        yield self
        self._ask("tear down")

    def turn(self, repeat: int) -> list[float]:
        return self._ask("turn", repeat)


def _set_up(store: Any, function: SetUp, *args: Any) -> Any:
    if isinstance(store, Remote):
        return store.set_up(function, *args)
    torch.manual_seed(0)  # So that each process makes the same data.
    return function(store, *args)


@contextlib.contextmanager
def contenders(stores: Mapping[str, Any], function: SetUp, *args: Any) -> Iterator[dict[str, Any]]:
    """What `function(store, *args)` sets up for each store, in that store's process."""
    with contextlib.ExitStack() as stack:
        yield {
            name: stack.enter_context(_set_up(store, function, *args))
            for name, store in stores.items()
        }


@contextlib.contextmanager
def both(folder: str) -> Iterator[dict[str, Any]]:
    """By name: tqlite's module, initialised, and TransferQueue if its environment is there."""
    with contextlib.ExitStack() as stack:
        tqlite.init(_CONF, path=f"{folder}/store")
        stack.callback(tqlite.close)
        stores: dict[str, Any] = {OURS: tqlite}
        if _RAYS_PYTHON.exists():
            ours, theirs = multiprocessing.Pipe()
            command = ["tests/loopback", _RAYS_PYTHON, "-m", __name__, str(theirs.fileno())]
            with theirs:
                stack.enter_context(
                    subprocess.Popen(command, cwd=_ROOT, pass_fds=[theirs.fileno()])
                )
            stack.enter_context(ours).recv()  # It has started.
            stores[PEER] = Remote(ours)
        yield stores


@contextlib.contextmanager
def unsynced(stores: dict[str, Any], folder: str) -> Iterator[dict[str, Any]]:
    """The same, with a store that has `sync=False` in our place."""
    with tqlite.open(f"{folder}/unsynced", sync=False) as store:
        yield stores | {OURS: store}


@contextlib.contextmanager
def _transfer_queue() -> Iterator[Any]:
    os.environ["TQ_NUM_THREADS"] = str(os.cpu_count())  # Or it logs a warning in each call.
    import ray
    import transfer_queue
    from omegaconf import OmegaConf

    with ray.init(
        num_cpus=8,
        include_dashboard=False,
        log_to_driver=False,
        logging_level=logging.ERROR,
        object_store_memory=1 << 28,
    ):
        transfer_queue.init(OmegaConf.create(_CONF))
        with contextlib.closing(transfer_queue):
            yield transfer_queue


def _serve(connection: Connection) -> None:
    """Until the other end closes."""
    with _transfer_queue() as store, contextlib.ExitStack() as stack:
        connection.send(None)
        while True:
            try:
                request, *args = connection.recv()
            except EOFError:
                return
            if request == "set up":
                contender = stack.enter_context(_set_up(store, *args))
            elif request == "tear down":
                stack.close()
            connection.send(contender.turn(*args) if request == "turn" else None)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
