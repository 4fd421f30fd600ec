"""The configuration that `init` returns: TransferQueue's defaults under what was given."""

import json
import sys
from collections.abc import Mapping
from importlib import resources
from typing import Any


class Config(dict[str, Any]):
    """A dict whose entries are also attributes, as in `conf.controller.polling_mode`."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the configuration has no {name!r}")
        return self[name]

    __setattr__ = dict.__setitem__  # type: ignore[assignment]


def _defaults() -> dict[str, Any]:
    """Programs load this file themselves, as YAML. It keeps to JSON, which needs no library."""
    file = resources.files("tqlite") / "alias" / "transfer_queue" / "config.yaml"
    return json.loads(file.read_text())


def merged(*layers: Mapping[str, Any]) -> Any:
    """A `DictConfig` for a program that uses OmegaConf, and otherwise a `Config`."""
    if omegaconf := sys.modules.get("omegaconf"):
        defaults = omegaconf.OmegaConf.create(_defaults(), flags={"allow_objects": True})
        return omegaconf.OmegaConf.merge(defaults, *layers)
    config = Config()
    for layer in (_defaults(), *layers):
        _lay_over(config, layer)
    return config


def _lay_over(config: Config, layer: Mapping[str, Any]) -> None:
    for name, value in layer.items():
        if not isinstance(value, Mapping):
            config[name] = value
            continue
        if not isinstance(config.get(name), Config):
            config[name] = Config()
        _lay_over(config[name], value)
