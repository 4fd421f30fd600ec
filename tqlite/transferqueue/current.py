"""The store behind the module-level functions, and how child processes find it."""

import json
import logging
import multiprocessing
import os
import sys
import tempfile
import threading
import time
from collections.abc import Mapping
from typing import Any, TypedDict, Unpack

from tqlite import store as stores
from tqlite.disk import calls, forks
from tqlite.engine.directory import real_path
from tqlite.engine.engine import Compression, Options, compression_setting
from tqlite.errors import ClosedError, InvalidInputError, InvalidTypeError, brief, listed
from tqlite.private import python
from tqlite.queues import consumers
from tqlite.store import Store, StorePath
from tqlite.transferqueue import config, settings
from tqlite.transferqueue.switching import Switch

log = logging.getLogger("tqlite")

PATH_VARIABLE, OPTIONS_VARIABLE = "TQLITE_PATH", "TQLITE_OPTIONS"
RUNS = "tqlite-runs"

_REMEMBERED = ("compression", "keep_cleared")  # By the store, so children need not be told.

_store: Store | None = None
_switch: Switch | None = None  # Of the last store that this process, or else a parent, has chosen.
_replaced: dict[str, str | None] = {}  # What the environment held before `init`.
_lock = threading.RLock()


class OpenOptions(TypedDict, total=False):
    readonly: bool
    sync: bool
    compression: Compression
    keep_cleared: bool | None
    allow_pickle: bool
    sign_pickles: bool
    verify: bool


def environment(path: str, options: Options) -> dict[str, str]:
    """The variables by which descendants attach."""
    return {PATH_VARIABLE: path, OPTIONS_VARIABLE: json.dumps({"path": path, **vars(options)})}


def _inherited() -> tuple[str | None, dict[str, Any]]:
    """The path that this process was given, and the options if a parent has it open."""
    path = os.environ.get(PATH_VARIABLE) or None
    try:
        options = dict(json.loads(os.environ.get(OPTIONS_VARIABLE, "{}")))
    except (ValueError, TypeError):
        raise InvalidInputError(f"{OPTIONS_VARIABLE} is not a JSON object; unset it") from None
    return path, options if path and options.pop("path", None) == path else {}


def init(
    conf: Mapping[str, Any] | None = None,
    *,
    path: StorePath | None = None,
    **options: Unpack[OpenOptions],
) -> config.Config:
    """Open the store behind the module-level functions.

    The path is `path`, else `conf["path"]`, else `$TQLITE_PATH`, else a new directory under
    `./tqlite-runs/`. `options` are those of `tqlite.open`. Child processes attach to the same
    store. `conf["controller"]` may give `polling_mode` and `sampler`, which stand for as long as
    the job that first set them lives. Returns `conf` merged over TransferQueue's defaults.
    """
    if conf is not None and not isinstance(conf, Mapping):
        raise InvalidTypeError(
            f"conf must be a mapping, not {brief(conf)}; to give a path, use init(path=...)"
        )
    if unknown := sorted(options.keys() - OpenOptions.__annotations__.keys()):
        raise InvalidTypeError(f"init got unknown options: {listed(unknown)}")
    wanted = settings.from_conf(conf)
    if path is None and conf is not None:
        path = conf.get("path")
    handle = _open_or_keep(path, dict(options))._handle
    standing = settings.start_or_join(handle, wanted, reset=not _is_worker())
    return config.merged(conf or {}, {"controller": standing})


@calls.shielded
def _open_or_keep(path: StorePath | None, options: dict[str, Any]) -> Store:
    with _lock:
        if path is None:
            _check_parent_has_not_switched()
        python.hand_down(_Heritage())
        if _store is None or _store.closed:
            _open(path, options, create=True)
        else:
            _keep(path, options)
        assert _store is not None
        if path is not None or _switch is None or not _switch.is_inherited:
            _choose(_store.path)
        return _store


def _choose(path: str) -> None:
    """Note that this process has chosen its store, and tell its children if that is news."""
    global _switch
    if _switch and not _switch.is_inherited:
        if _switch.path == path:
            return
        _switch.announce()
    _switch = Switch(path)


def _check_parent_has_not_switched() -> None:
    """A child cannot know whether its work is for its parent's old store, or for the new one."""
    if _switch and _switch.is_inherited and _switch.was_announced():
        raise ClosedError(
            f"this process was started with the store at {_switch.path!r}, and its parent has "
            "since opened another; start new processes after each init, or name the store in this "
            "one, with tqlite.close() and tqlite.init(path=...)"
        )


def _keep(path: StorePath | None, options: dict[str, Any]) -> None:
    assert _store is not None
    if path is not None and real_path(path) != _store.path:
        raise InvalidInputError(
            f"the store at {_store.path!r} is already open, so init cannot open "
            f"{os.fspath(path)!r}; call tqlite.close() first, or use tqlite.open for a second "
            "store"
        )
    handle = _store._handle
    standing = vars(handle.options)
    if changed := [name for name in standing.keys() & options if options[name] != standing[name]]:
        raise InvalidInputError(
            f"the store at {_store.path!r} is already open with another value of "
            f"{listed(changed)}; call tqlite.close() first"
        )
    handle.configure(compression_setting(options.get("compression")), options.get("keep_cleared"))


def _open(path: StorePath | None, options: dict[str, Any], *, create: bool) -> None:
    global _store
    inherited, parents = _inherited()
    compression, keep_cleared = (options.pop(name, None) for name in _REMEMBERED)
    joining = bool(parents) and (path is None or real_path(path) == inherited)
    # A program under `tqlite run` may put any object, into whichever store it names.
    handed_down = parents if joining else {"sign_pickles": parents.get("sign_pickles", False)}
    chosen = Options(**(handed_down | options))
    if path is None:
        path = inherited or _new_directory()
    create = create and not joining
    # TransferQueue's programs expect to start empty, so they are told if they do not.
    level = logging.WARNING if create else logging.DEBUG
    _store = stores.opened(path, chosen, compression, keep_cleared, create=create, level=level)
    handle = _store._handle
    for name, value in environment(handle.path, chosen).items():
        _replaced.setdefault(name, os.environ.get(name))
        os.environ[name] = value


def _set_environment(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _variables() -> dict[str, str | None]:
    return {name: os.environ.get(name) for name in (PATH_VARIABLE, OPTIONS_VARIABLE)}


class _Heritage:
    """It is pickled as `multiprocessing` starts a child, and so names the store of that moment."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherit, (_variables(), _switch)


def _inherit(variables: dict[str, str | None], switch: Switch | None) -> _Heritage:
    """In a child, before its target runs. It or its fork server has imported the main module by
    then, and an `init` there may have opened a store that is not the parent's."""
    global _switch
    if _variables() != variables:
        _close()
        _set_environment(variables)
    _switch = switch
    return _Heritage()


def _is_ray_worker() -> bool:
    if (ray := sys.modules.get("ray")) is None or not ray.is_initialized():
        return False
    return ray.get_runtime_context().worker.mode == ray.WORKER_MODE


def _is_worker() -> str | None:
    if _is_ray_worker():
        return "Ray worker"
    if "TORCHELASTIC_RUN_ID" in os.environ or ("RANK" in os.environ and "WORLD_SIZE" in os.environ):
        return "torchrun rank"
    return "child process" if multiprocessing.parent_process() else None


def _new_directory() -> str:
    if role := _is_worker():
        raise InvalidInputError(
            f"this {role} was given no store, and one of its own would split the program's "
            f"samples; pass init(path=...), set {PATH_VARIABLE} before it starts, or use `tqlite "
            "run`"
        )
    os.makedirs(RUNS, exist_ok=True)
    path = tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=RUNS)
    os.chmod(path, os.stat(RUNS).st_mode)
    log.warning("tqlite: no path was given, so samples go to %s", os.path.abspath(path))
    return path


def close() -> None:
    """Close the store behind the module-level functions. Nothing is deleted."""
    try:
        if store := _store:
            consumers.before_closing(store._handle)  # Only this thread knows if it is raising.
    finally:
        _close()


@calls.shielded
def _close() -> None:
    global _store
    with _lock:
        store, _store = _store, None
        if not (_switch and _switch.is_inherited):  # A child may attach to its parent's again.
            _set_environment(_replaced)
        _replaced.clear()
        if store is not None and not store.closed:
            store._handle.engine.locks.leave_job()
            store._handle.close()


def if_open() -> Store | None:
    _check_parent_has_not_switched()
    return _store


def current_store() -> Store:
    """The store that `init` opened, here or in a parent process."""
    return if_open() or _inherited_store()


@calls.shielded
def _inherited_store() -> Store:
    with _lock:
        if _store is None:
            if _inherited()[0] is None:
                raise ClosedError(
                    f"no store is open; call tqlite.init() first, or set {PATH_VARIABLE}"
                )
            _open(None, {}, create=False)
        assert _store is not None
        return _store


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()


forks.in_child[forks.Stage.CURRENT_STORE] = _after_fork
