"""`controller.polling_mode` and `controller.sampler`, kept in the store for the processes
that"""

import base64
import functools
import importlib
import os
import sys
from collections.abc import Mapping
from typing import Any

from tqlite.catalog import queries
from tqlite.catalog.connection import Database
from tqlite.engine.handle import Handle
from tqlite.errors import InvalidInputError, PickleNotAllowedError, brief, listed
from tqlite.queues.samplers import BUILT_IN, BaseSampler, SequentialSampler
from tqlite.values import objects

KIND = "controller"

# A name in a store is never imported on the store's word alone; a parent process vouches for it.
MODULE_VARIABLE = "TQLITE_SAMPLER_MODULE"

_given: dict[str, BaseSampler] = {}  # The samplers that `init` got in this process, by description.


def pack(handle: Handle, value: Any) -> str:
    from tqlite.columns import encode

    encoder = encode.object_encoder(handle.options.pickling)
    return base64.b64encode(encoder.encode(value)).decode()


def unpack(handle: Handle, text: str) -> Any:
    from tqlite.columns import decode

    opened = functools.partial(decode.opened, allow_pickle=handle.options.allow_pickle)
    return objects.decode([memoryview(base64.b64decode(text))], opened)[0]


def from_conf(conf: Mapping[str, Any] | None) -> dict[str, Any]:
    """The settings that `conf` gives, with the sampler as an instance."""
    controller = (conf.get("controller") if conf else None) or {}
    if not isinstance(controller, Mapping):
        raise InvalidInputError(f"conf['controller'] must be a mapping, not {brief(controller)}")
    wanted = {
        name: controller[name]
        for name in ("polling_mode", "sampler")
        if controller.get(name) is not None
    }
    if "sampler" in wanted:
        sampler = (
            BUILT_IN.get(wanted["sampler"])
            if isinstance(wanted["sampler"], str)
            else wanted["sampler"]
        )
        sampler = (
            sampler() if isinstance(sampler, type) and issubclass(sampler, BaseSampler) else sampler
        )
        if not isinstance(sampler, BaseSampler):
            raise InvalidInputError(
                f"could not find sampler {brief(wanted['sampler'])}; give a BaseSampler, its "
                f"class, or one of {listed(list(BUILT_IN))}"
            )
        wanted["sampler"] = sampler
    return wanted


def apply(handle: Handle, wanted: dict[str, Any], *, reset: bool) -> None:
    """Store the settings. A program that starts (`reset`) does not inherit those of the
    last one."""
    if handle.options.readonly:
        return
    stored = handle.read(_stored)
    new = {} if reset else dict(stored)
    if "polling_mode" in wanted:
        new["polling_mode"] = bool(wanted["polling_mode"])
    if "sampler" in wanted:
        new["sampler"] = _described(handle, wanted["sampler"])
    if new != stored:
        handle.write(lambda changes: changes.set_note(KIND, "", new or None))


def _stored(db: Database) -> dict[str, Any]:
    return queries.note(db, KIND, "") or {}


def _described(handle: Handle, sampler: BaseSampler) -> list[str | None]:
    kind = type(sampler)
    try:
        attributes = pack(handle, vars(sampler))
    except PickleNotAllowedError:
        attributes = None  # It still serves this process and its forks.
    description = [
        kind.__module__.replace("__mp_main__", "__main__"),
        kind.__qualname__,
        attributes,
    ]
    _given[repr(description)] = sampler
    if kind not in BUILT_IN.values():
        os.environ[MODULE_VARIABLE] = kind.__module__
    return description


def current(handle: Handle) -> tuple[bool, BaseSampler]:
    """The polling mode and the sampler."""
    stored = handle.read(_stored)
    polling, description = stored.get("polling_mode", False), stored.get("sampler")
    if description is None:
        return polling, SequentialSampler()
    if repr(description) not in _given:
        _given[repr(description)] = _rebuilt(handle, *description)
    return polling, _given[repr(description)]


def _rebuilt(handle: Handle, module: str, name: str, attributes: str | None) -> BaseSampler:
    if module not in sys.modules and (
        module == os.environ.get(MODULE_VARIABLE) or handle.options.allow_pickle
    ):
        importlib.import_module(module)
    kinds: list[Any] = [BaseSampler]
    for kind in kinds:
        kinds += kind.__subclasses__()
    matches = [
        k
        for k in kinds
        if (k.__module__.replace("__mp_main__", "__main__"), k.__qualname__) == (module, name)
    ]
    if not matches:
        raise InvalidInputError(
            f"this store's sampler is {brief(f'{module}.{name}')}; import it in this process first"
        )
    if attributes is None:
        raise PickleNotAllowedError(
            f"sampler {brief(name)} has attributes that only pickle can pass between processes; "
            "give it to init in this process too, or use allow_pickle=True"
        )
    sampler = object.__new__(matches[-1])
    vars(sampler).update(unpack(handle, attributes))
    return sampler
