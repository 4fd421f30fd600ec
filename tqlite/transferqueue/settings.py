"""`controller.polling_mode` and `controller.sampler`, kept in the store for a job's processes.

A job is the processes that have called `init` or asked for a batch, and have not closed. The first
one's settings stand until all are gone.
"""

import base64
import contextlib
import functools
import logging
from collections.abc import Mapping
from typing import Any

from tqlite.catalog import reads
from tqlite.catalog.connection import Database
from tqlite.engine.engine import Handle
from tqlite.errors import InvalidInputError, PickleNotAllowedError, brief, listed
from tqlite.transferqueue.samplers import BUILT_IN, BaseSampler, SequentialSampler
from tqlite.values import objects, pickles

log = logging.getLogger("tqlite")

KIND = "controller"

_given: dict[str, BaseSampler] = {}  # The samplers that `init` got in this process, by description.


def pack(handle: Handle, value: Any) -> str:
    """A sampler is the user's own code, so what it holds is pickled without being asked."""
    from tqlite.tensors import encode

    pickling = "signed" if handle.options.pickling == "refused" else handle.options.pickling
    return base64.b64encode(encode.object_encoder(pickling).encode(value)).decode()


def unpack(handle: Handle, text: str) -> Any:
    from tqlite.tensors import assemble

    opened = functools.partial(assemble.opened, allow_pickle=handle.options.allow_pickle)
    return objects.decode([memoryview(base64.b64decode(text))], opened)[0]


def from_conf(conf: Mapping[str, Any] | None) -> dict[str, Any]:
    """The settings that `conf` gives, with the sampler as an instance."""
    controller = (conf.get("controller") if conf else None) or {}
    if not isinstance(controller, Mapping):
        raise InvalidInputError(f"conf['controller'] must be a mapping, not {brief(controller)}")
    given = {name: controller.get(name) for name in ("polling_mode", "sampler")}
    wanted: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    if "sampler" in wanted:
        sampler = wanted["sampler"]
        if isinstance(sampler, str):
            sampler = BUILT_IN.get(sampler)
        if isinstance(sampler, type) and issubclass(sampler, BaseSampler):
            sampler = sampler()
        if not isinstance(sampler, BaseSampler):
            raise InvalidInputError(
                f"could not find sampler {brief(wanted['sampler'])}; give a BaseSampler, its "
                f"class, or one of {listed(list(BUILT_IN))}"
            )
        wanted["sampler"] = sampler
    return wanted


def start_or_join(handle: Handle, wanted: dict[str, Any], *, reset: bool) -> dict[str, Any]:
    """Store the settings, unless a job is alive, and return those that hold in their place.

    A program that starts (`reset`) does not inherit the settings of the last one.
    """
    if handle.options.readonly or not handle.engine.locks.supported:
        return {}
    locks, described = handle.engine.locks, _described(handle, wanted)

    def decide() -> dict[str, Any]:
        if not locks.job_alive():
            stored = handle.read(_stored)
            new = described if reset else stored | described
            if new != stored:
                handle.write(lambda changes: changes.set_note(KIND, "", new or None))
        return join()

    def join() -> dict[str, Any]:
        locks.join_job()
        return handle.read(_stored)

    # A job's settings are stored before it is seen to be alive, so joining waits for nobody.
    stored = join() if locks.job_alive() else locks.tasks.run(decide)
    standing = _in_short(stored)
    asked = _in_short(described)
    if ignored := [name for name in wanted if asked[name] != standing[name]]:
        log.warning(
            "tqlite: a job is running on %s with %s, so the %s given to init is ignored",
            handle.path,
            standing,
            " and ".join(ignored),
        )
    return {name: standing[name] for name in standing if name in ignored or name not in wanted}


def _in_short(settings: dict[str, Any]) -> dict[str, Any]:
    sampler = settings["sampler"][1] if "sampler" in settings else SequentialSampler.__name__
    return {"polling_mode": settings.get("polling_mode", False), "sampler": sampler}


def _stored(db: Database) -> dict[str, Any]:
    return reads.note(db, KIND, "") or {}


def _described(handle: Handle, wanted: dict[str, Any]) -> dict[str, Any]:
    described: dict[str, Any] = {}
    if "polling_mode" in wanted:
        described["polling_mode"] = bool(wanted["polling_mode"])
    if "sampler" in wanted:
        described["sampler"] = _described_sampler(handle, wanted["sampler"])
        _given[repr(described["sampler"])] = wanted["sampler"]
    return described


def _class_name(kind: type) -> list[str]:
    return [kind.__module__.replace("__mp_main__", "__main__"), kind.__qualname__]


def _described_sampler(handle: Handle, sampler: BaseSampler) -> list[str | None]:
    """Its class's module and name, its attributes, and the class itself if it is not ours."""
    kind = type(sampler)
    attributes = pickled_class = None
    with contextlib.suppress(InvalidInputError, OSError):  # It still serves this process.
        attributes = pack(handle, vars(sampler))
        if kind not in BUILT_IN.values():
            whole = pickles.pickled(kind, kind.__qualname__, sign=True, by_value=True)
            pickled_class = pack(handle, whole)
    return [*_class_name(kind), attributes, pickled_class]


def current(handle: Handle) -> tuple[bool, BaseSampler]:
    """The polling mode and the sampler, which from now on stand while this process lives."""
    handle.engine.locks.join_job()
    stored = handle.read(_stored)
    polling, description = stored.get("polling_mode", False), stored.get("sampler")
    if description is None:
        return polling, SequentialSampler()
    if repr(description) not in _given:
        _given[repr(description)] = _rebuilt(handle, *description)
    return polling, _given[repr(description)]


def _rebuilt(
    handle: Handle, module: str, name: str, attributes: str | None, pickled_class: str | None = None
) -> BaseSampler:
    if attributes is None:
        raise InvalidInputError(
            f"sampler {brief(name)} has attributes that could not be pickled and signed for other "
            "processes; give it to init in this process too"
        )
    kinds: list[Any] = [BaseSampler]
    for kind in kinds:
        kinds += kind.__subclasses__()
    matches = [kind for kind in kinds if _class_name(kind) == [module, name]]
    if module.startswith("tqlite.") and name in BUILT_IN:  # Whichever module a release kept it in.
        matches = [BUILT_IN[name]]
    if not matches and pickled_class is not None:
        with contextlib.suppress(PickleNotAllowedError, ImportError, AttributeError):
            matches.append(unpack(handle, pickled_class))
    if not matches:
        raise InvalidInputError(
            f"this store's sampler is {brief(f'{module}.{name}')}; import it in this process first"
        )
    sampler = object.__new__(matches[-1])
    vars(sampler).update(unpack(handle, attributes))
    return sampler
