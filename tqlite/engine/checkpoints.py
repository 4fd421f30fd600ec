"""Saving a store's state as another store, and loading one back.

Sealed segments never change, so both sides share them by hard links where the filesystem can.
"""

import contextlib
import glob
import json
import os
import shutil
from collections.abc import Callable, Mapping
from typing import Any

from tqlite import crashpoints
from tqlite.catalog import connection, copying, migration, reads
from tqlite.catalog.changes import Changes
from tqlite.catalog.connection import Database
from tqlite.catalog.copying import Scratch
from tqlite.catalog.reads import SegmentUsage
from tqlite.disk import calls, files
from tqlite.disk.files import segment_path
from tqlite.disk.locks import MARKER, Pin
from tqlite.engine import buffer_files, directory
from tqlite.engine.engine import Engine, Handle, Options
from tqlite.errors import (
    AlreadyExistsError,
    DamagedError,
    InvalidInputError,
    InvalidTypeError,
    brief,
)

KIND = "checkpoint"
METADATA = "metadata.json"  # Where TransferQueue's checkpoints have it.


def save(handle: Handle, target: Any, metadata: Any) -> None:
    _save_in_turn(handle, directory.real_path(target), _as_json(metadata))


@calls.shielded
def _save_in_turn(handle: Handle, target: str, metadata: dict[str, Any]) -> None:
    with handle.engine.saving:
        _save(handle, target, metadata)


def _save(handle: Handle, target: str, metadata: dict[str, Any]) -> None:
    if os.path.commonpath([target, handle.path]) in (target, handle.path):
        raise InvalidInputError(
            f"the checkpoint {target!r} must lie outside the store, and not around it"
        )
    replacing = os.path.exists(target) and not directory.is_empty(target)
    if replacing and not (directory.is_store(target) and os.path.exists(f"{target}/{METADATA}")):
        raise AlreadyExistsError(
            f"{target!r} exists and is no checkpoint; choose another directory"
        )
    draft = _new_draft(target)
    try:
        _write(handle.engine, draft, metadata)
        crashpoints.reached("checkpoint:written")
        calls.commit_point()
        if replacing:  # Two directories cannot be swapped atomically everywhere; a commit can.
            with contextlib.closing(Handle(target, Options())) as old:
                load(old, draft, as_checkpoint=True)
            files.rename(f"{draft}/{METADATA}", f"{target}/{METADATA}")
        else:
            files.remove(f"{target}/{directory.FINDER_FILE}")
            files.rename(draft, target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _as_json(metadata: Any) -> dict[str, Any]:
    """As JSON returns it: numbers that were keys are text, and tuples are lists."""

    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            return dict(value)
        if getattr(value, "ndim", None) == 0:
            return value.item()
        raise TypeError(f"it holds the {type(value).__name__} {brief(value)}")

    if metadata is not None and not isinstance(metadata, Mapping):
        raise InvalidTypeError(f"a checkpoint's metadata must be a dict, not {brief(metadata)}")
    try:
        return json.loads(json.dumps(metadata or {}, default=plain))
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidTypeError(f"a checkpoint's metadata must be JSON values: {error}") from None


def _new_draft(target: str) -> str:
    """A directory beside the target. Those that killed processes of this host left are removed."""
    parent = os.path.dirname(target)
    directory.make_directories(parent)
    prefix = os.path.join(parent, f".tqlite-draft.{os.uname().nodename}.")
    for left in glob.glob(glob.escape(prefix) + "[0-9]*.*"):
        try:
            os.kill(int(left.removeprefix(prefix).partition(".")[0]), 0)
        except ProcessLookupError:
            shutil.rmtree(left, ignore_errors=True)
        except (PermissionError, ValueError):
            continue
    draft = f"{prefix}{os.getpid()}.{os.urandom(4).hex()}"
    for name in directory.SUBDIRECTORIES:
        os.makedirs(os.path.join(draft, name))
    return draft


def _write(engine: Engine, draft: str, metadata: dict[str, Any]) -> None:
    engine.appender.seal()
    with Pin(engine.path):
        copy = engine.read(Scratch.copy_of)
        for segment in copy.run(reads.segments):
            if segment.live:
                _share(engine, segment, segment_path(draft, segment.id))
    buffers = _copy_buffers(engine, copy, draft)

    def make_checkpoint(db: Database) -> None:
        migration.upgrade(db)
        changes = Changes(db, durable=True)
        for partition, buffer in buffers.items():
            changes.set_note(buffer_files.KIND, partition, buffer)
        origin = {"store": changes.state.store, "next_sample": changes.next_sample}
        changes.set_note(KIND, "", {**origin, "metadata": metadata})
        copying.make_independent(changes)
        changes.finish()
        connection.create(directory.catalog_path(draft, 0), db.backup)

    files.allocate(f"{draft}/{MARKER}", 0)
    with open(f"{draft}/{METADATA}", "w") as file:
        json.dump({"storage_saved": True, "user_metadata": metadata}, file, indent=2)
    for name in (METADATA, "segments"):
        files.sync_path(f"{draft}/{name}")
    copy.run(make_checkpoint)


def _copy_buffers(
    engine: Engine, catalog: Scratch, target: str
) -> dict[str, buffer_files.Record | None]:
    """The record of each copy, or None for a buffer that was deleted meanwhile."""
    copies: dict[str, buffer_files.Record | None] = {}
    for partition, buffer in catalog.run(buffer_files.records).items():
        try:
            copies[partition] = buffer_files.copy(engine.path, buffer, target)
        except FileNotFoundError:
            if engine.read(buffer_files.record, partition) == buffer:
                raise
            copies[partition] = None
    return copies


def _share(engine: Engine, segment: SegmentUsage, target: str) -> None:
    calls.check()
    source = segment_path(engine.path, segment.id)
    if engine.reader.size(segment.id) < segment.size:
        raise DamagedError(
            f"segment {source} is truncated; run `tqlite verify` to see what it held"
        )
    linked = False
    if engine.host.mount.locks_trusted and not engine.locks.appending(segment.id):
        with contextlib.suppress(OSError):  # Another filesystem, or one without links.
            os.link(source, target)
            linked = True
    if not linked:
        shutil.copyfile(source, target)
    files.sync_path(target)


@calls.shielded
def load(handle: Handle, origin: Any, *, as_checkpoint: bool = False) -> dict[str, Any]:
    """Replace the store's state, and return the checkpoint's metadata."""
    engine = handle.writer()
    with contextlib.ExitStack() as stack:
        checkpoint = stack.enter_context(contextlib.closing(Handle(origin, Options(readonly=True))))
        other = checkpoint.engine
        if other is engine:
            raise InvalidInputError(f"{handle.path!r} cannot be loaded into itself")
        stack.callback(engine.upkeep.tidy)
        stack.enter_context(Pin(other.path))
        source = other.read(Scratch.copy_of)
        live = [segment for segment in source.run(reads.segments) if segment.live]
        numbers = engine.new_segments(len(live))
        for number in numbers:
            stack.callback(engine.locks.stop_appending, number)
        for segment, number in zip(live, numbers, strict=True):
            files.remove(segment_path(engine.path, number))  # An orphan of a power cut.
            _share(other, segment, segment_path(engine.path, number))
        files.sync_path(f"{engine.path}/segments")
        note = source.run(reads.note, KIND, "") or {}
        renumbered = dict(zip((segment.id for segment in live), numbers, strict=True))

        def replace() -> None:
            try:
                buffers = _copy_buffers(other, source, engine.path)
                crashpoints.reached("checkpoint:linked")
                engine.commit(_replacement(source, renumbered, buffers, note, as_checkpoint))
                engine.publish()
            finally:
                buffer_files.remove_unrecorded(engine)

        engine.locks.buffers.run(replace)
    return note.get("metadata", {})  # type: ignore[no-any-return]


def _replacement(
    source: Scratch,
    segments: dict[int, int],
    buffers: dict[str, Any],
    note: dict[str, Any],
    as_checkpoint: bool,
) -> Callable[[Changes], None]:
    def change(changes: Changes) -> None:
        calls.commit_point()
        # An id never comes to mean another sample: only a store's own samples keep theirs.
        saved = source.run(reads.state)
        origin = note.get("store"), note.get("next_sample")
        same_ids = as_checkpoint or origin == (changes.state.store, saved.next_sample)
        source.run(copying.replace_all, changes, segments, 0 if same_ids else changes.next_sample)
        for partition in {*buffer_files.records(changes.db), *buffers}:
            changes.set_note(buffer_files.KIND, partition, buffers.get(partition))
        if as_checkpoint:
            changes.next_sample = saved.next_sample
            changes.set_note(KIND, "", note)
            changes.configure(saved.compression, bool(saved.keep_cleared))

    return change
