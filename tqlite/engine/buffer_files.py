"""The files and catalog records of preallocated buffers.

A buffer is a folder with one file a field, and a counter that is raised whenever its record
changes, so that handles in every process notice with one read of memory.
"""

import contextlib
import math
import mmap
import os
import re
import shutil
import uuid
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tqlite import crashpoints
from tqlite.catalog import reads
from tqlite.catalog.connection import Database
from tqlite.disk import calls, files
from tqlite.disk.memory import map_file
from tqlite.errors import DamagedError
from tqlite.values.names import FieldPath, shown

if TYPE_CHECKING:
    from tqlite.engine.engine import Engine

KIND = "buffer"


class BufferField(NamedTuple):
    path: FieldPath
    dtype: str
    itemsize: int
    shape: tuple[int, ...]  # Of one element, after the batch dimensions.


class Record(NamedTuple):
    id: str
    batch_size: tuple[int, ...]
    fixed: bool  # It was given a schema, so no field is added.
    fields: tuple[BufferField, ...]

    def size(self, field: BufferField) -> int:
        return math.prod(self.batch_size + field.shape) * field.itemsize

    def folder(self, directory: str) -> str:
        return f"{directory}/buffers/{self.id}"

    def file(self, directory: str, index: int) -> str:
        return f"{self.folder(directory)}/{index}.bin"


def _parsed(body: Any) -> Record:
    try:
        id, batch_size, fixed, fields = body
        if re.fullmatch("[0-9a-f]{32}", id):  # It becomes a path.
            parsed = (BufferField(tuple(f[0]), f[1], int(f[2]), tuple(f[3])) for f in fields)
            return Record(id, tuple(batch_size), fixed, tuple(parsed))
    except (ValueError, TypeError, LookupError):
        pass
    raise DamagedError("the catalog is damaged: a buffer's record cannot be read")


def record(db: Database, partition: str) -> Record | None:
    body = reads.note(db, KIND, partition)
    return None if body is None else _parsed(body)


def records(db: Database) -> dict[str, Record]:
    return {partition: _parsed(body) for partition, body in reads.notes(db, KIND).items()}


def problems(directory: str, buffer: Record) -> Iterator[tuple[BufferField, str]]:
    for index, field in enumerate(buffer.fields):
        path = buffer.file(directory, index)
        if not os.path.exists(path) or os.path.getsize(path) < buffer.size(field):
            name = shown(field.path)
            yield field, f"the file {path} of buffer field {name!r} is missing or truncated"


def counter(directory: str, buffer: Record, *, writable: bool = False) -> memoryview:
    path = f"{buffer.folder(directory)}/counter"
    if os.path.getsize(path) < 8:
        raise DamagedError(f"the buffer's file {path} is truncated")
    return map_file(path, 8, mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ).data.cast("q")


def _announce(directory: str, buffer: Record) -> None:
    with contextlib.suppress(OSError):  # Its files are damaged; it can still be deleted.
        counter(directory, buffer, writable=True)[0] += 1


@contextlib.contextmanager
def new_folder(directory: str, like: Record) -> Iterator[Record]:
    """A record with a new id and a folder, which is removed again if the block fails."""
    made = like._replace(id=uuid.uuid4().hex)
    try:
        os.makedirs(made.folder(directory))
        files.allocate(path := f"{made.folder(directory)}/counter", 8)
        files.sync_path(path)
        yield made
    except BaseException:
        shutil.rmtree(made.folder(directory), ignore_errors=True)
        raise


def _sync_folder(directory: str, buffer: Record) -> None:
    files.sync_path(buffer.folder(directory))
    files.sync_path(f"{directory}/buffers")


def add_fields(
    engine: "Engine", partition: str, old: Record, fields: Sequence[BufferField]
) -> Record:
    """Reserve the fields' files and record them. Needs the buffers lock."""
    new = old._replace(fields=(*old.fields, *fields))
    paths = [new.file(engine.path, index) for index in range(len(old.fields), len(new.fields))]
    disk, needed = os.statvfs(engine.path), sum(map(new.size, fields))
    if disk.f_blocks and needed > disk.f_bavail * disk.f_frsize:  # Trying would fill the disk.
        raise files.no_space(f"buffer {partition!r} needs {needed:,} bytes", engine.path)
    try:
        for path, field in zip(paths, fields, strict=True):
            files.remove(path)  # What an allocation that was killed left.
            files.allocate(path, new.size(field))
            files.sync_path(path)
        _sync_folder(engine.path, new)
        crashpoints.reached("buffer:allocated")
        calls.commit_point()
        engine.commit(lambda changes: changes.set_note(KIND, partition, new))
    except (OSError, calls.Cancelled):
        for path in paths:
            files.remove(path)
        raise
    _announce(engine.path, new)
    return new


def sync(directory: str, buffer: Record) -> None:
    for index in range(len(buffer.fields)):
        files.sync_path(buffer.file(directory, index))


def sync_all(engine: "Engine") -> None:
    for buffer in engine.read(records).values():
        with contextlib.suppress(FileNotFoundError):  # It is being deleted.
            sync(engine.path, buffer)


def copy(source: str, buffer: Record, target: str) -> Record:
    """Copy a buffer's files from one store to another, under a new id."""
    with new_folder(target, buffer) as made:
        for index in range(len(buffer.fields)):
            files.copy(buffer.file(source, index), made.file(target, index))
        _sync_folder(target, made)
    return made


def remove_unrecorded(engine: "Engine") -> None:
    """Remove the folders of deleted buffers, and what crashes left. Needs the buffers lock."""
    known = {buffer.id for buffer in engine.read(records).values()}
    with contextlib.suppress(FileNotFoundError):
        for name in set(os.listdir(f"{engine.path}/buffers")) - known:
            gone = Record(name, (), True, ())
            _announce(engine.path, gone)
            shutil.rmtree(gone.folder(engine.path), ignore_errors=True)
