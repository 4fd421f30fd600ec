"""A store's directory: telling one from any other, and creating one."""

import contextlib
import os
import re

from tqlite.catalog import connection
from tqlite.disk import files, reserve
from tqlite.disk.files import segment_files
from tqlite.disk.locks import MARKER, Locks
from tqlite.errors import (
    AlreadyExistsError,
    DamagedError,
    InvalidTypeError,
    StoreNotFoundError,
    UsageError,
    brief,
)

SUBDIRECTORIES = ("segments", "buffers")
FINDER_FILE = ".DS_Store"  # macOS leaves one in any folder that was looked at.

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:/")  # `pathlib` drops the second slash.
_NOT_CONTENT = {"lost+found", FINDER_FILE}


def real_path(path: object) -> str:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise InvalidTypeError(f"a store's path must be a non-empty str or path, not {brief(path)}")
    text = os.fsdecode(path)
    if _URL.match(text):
        raise UsageError(
            f"{text!r} is a URL, and tqlite reads and writes files; mount or download it, and give "
            "that path"
        )
    return os.path.realpath(os.path.expanduser(text))


def is_store(path: str) -> bool:
    return os.path.isfile(os.path.join(path, MARKER))


def is_empty(path: str) -> bool:
    return os.path.isdir(path) and _NOT_CONTENT.issuperset(os.listdir(path))


def catalog_path(directory: str, generation: int) -> str:
    return f"{directory}/catalog-{generation}.db"


def newest_catalog(directory: str) -> str | None:
    matches = (re.fullmatch(r"catalog-(\d+)\.db", name) for name in os.listdir(directory))
    generation = max((int(match[1]) for match in matches if match), default=None)
    return None if generation is None else catalog_path(directory, generation)


def claim(path: str, *, create: bool) -> None:
    """See that `path` has a store's marker. Racing creators make it first, so all succeed."""
    if is_store(path):
        return
    if not create:
        if os.path.isdir(path):
            os.listdir(path)  # Raises if the cause is a lack of permission.
        raise StoreNotFoundError(f"there is no tqlite store at {path!r}")
    make_directories(path)
    if not is_empty(path) and not is_store(path):
        raise AlreadyExistsError(
            f"{path!r} is not a tqlite store, and is not empty; choose a new or empty directory"
        )
    with contextlib.suppress(FileExistsError):  # Closing it can drop this process's locks.
        files.Descriptor(os.path.join(path, MARKER), os.O_WRONLY | os.O_CREAT | os.O_EXCL)


def make_directories(path: str) -> None:
    if not os.path.exists(path):
        make_directories(os.path.dirname(path))
        os.makedirs(path, exist_ok=True)
        files.sync_path(os.path.dirname(path))


def furnish(directory: str, locks: Locks, *, create: bool) -> None:
    """See that a marked directory has a catalog."""
    if newest_catalog(directory):
        return
    if os.path.isdir(f"{directory}/segments") and segment_files(directory):
        if newest_catalog(directory):
            return
        raise DamagedError(f"the store at {directory!r} has segments, but its catalog is missing")
    if not create:
        raise StoreNotFoundError(f"the tqlite store at {directory!r} is not fully created yet")

    def fill() -> None:
        if not newest_catalog(directory):
            for name in SUBDIRECTORIES:
                os.makedirs(os.path.join(directory, name), exist_ok=True)
            connection.create(catalog_path(directory, 0))
            reserve.keep(directory)

    locks.commit.run(fill)
