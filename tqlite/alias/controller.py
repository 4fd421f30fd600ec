"""The Ray actor from which TransferQueue's recipes fetch the configuration, by its name."""

import sys
from typing import Any

import tqlite

_NAME = {"name": "TransferQueueController", "namespace": "transfer_queue"}

_started: list[Any] = []


class _Controller:
    def __init__(self, config: Any) -> None:
        self._config = config

    def get_config(self) -> Any:
        return self._config


def _running_ray() -> Any:
    ray = sys.modules.get("ray")
    return ray if ray is not None and ray.is_initialized() else None


def init(*args: Any, **kwargs: Any) -> Any:
    """As `tqlite.init`. In a program that has started Ray, it also starts the actor."""
    config = tqlite.init(*args, **kwargs)
    if ray := _running_ray():
        try:
            ray.get_actor(**_NAME)
        except ValueError:
            actor = ray.remote(_Controller).options(**_NAME, num_cpus=0, get_if_exists=True)
            _started.append(actor.remote(config))
    return config


def close() -> None:
    """As `tqlite.close`. It also ends the actor, if this process started it."""
    tqlite.close()
    while _started:
        actor = _started.pop()
        if ray := _running_ray():
            ray.kill(actor)
