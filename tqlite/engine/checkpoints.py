"""Saving a store's state as another store, and loading one back.

Sealed segments never change, so both sides share them by hard links where the filesystem can.
"""

import contextlib
import functools
import glob
import json
import os
import shutil
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from tqlite import crashpoints
from tqlite.catalog import claims, connection, copying, reads, restoring, sharing, tasks
from tqlite.catalog.changes import Changes
from tqlite.catalog.claims import End
from tqlite.catalog.copying import Scratch
from tqlite.catalog.reads import SegmentUsage
from tqlite.disk import calls, files
from tqlite.disk.files import segment_path
from tqlite.disk.locks import MARKER, Pin
from tqlite.engine import buffer_files, directory, holders
from tqlite.engine.engine import Engine, Handle, Options
from tqlite.engine.moving import Mover
from tqlite.errors import (
    AlreadyExistsError,
    DamagedError,
    InvalidInputError,
    InvalidTypeError,
    brief,
)
from tqlite.values.extents import Bytes

KIND = "checkpoint"
METADATA = "metadata.json"  # Where TransferQueue's checkpoints have it.


class Contents(NamedTuple):
    metadata: dict[str, Any]
    with_kept: bool
    callers_tasks: Collection[str]  # Their batches of `get_meta` are part of what the caller saves.


def save(
    handle: Handle, target: Any, metadata: Any, *, with_kept: bool, callers_tasks: Collection[str]
) -> None:
    contents = Contents(_as_json(metadata), with_kept, callers_tasks)
    _save_in_turn(handle, directory.real_path(target), contents)


@calls.shielded
def _save_in_turn(handle: Handle, target: str, contents: Contents) -> None:
    with handle.engine.saving:
        _save(handle, target, contents)


def _save(handle: Handle, target: str, contents: Contents) -> None:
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
        _write(handle.engine, draft, contents)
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


def _copy_catalog(engine: Engine, *, with_kept: bool, done_by: Collection[str] = ()) -> Scratch:
    """In the current format, and with no claims. What is held is offered again, but for the batches
    of `get_meta` of the tasks that it is `done_by`."""
    # First, so that a holder that is seen to have finished has put all its work.
    ended = holders.ended(engine.path, engine.read(claims.every))
    copy = engine.read(Scratch.copy_of if with_kept else Scratch.without_kept)

    def settle(changes: Changes) -> None:
        db = changes.db
        if any(used.kept for used in reads.usage(db)) and not with_kept:
            for partition in reads.partitions(db):
                changes.drop_if_unused(partition)
            changes.recount()
        claims.end_all(changes, ended)
        for claim in claims.every(db):
            is_done = claim.until_next and tasks.by_id(db, claim.task).name in done_by
            claims.end(changes, [claim.id], End.FINISHED if is_done else End.INTERRUPTED)

    copy.change(settle)
    return copy


def _write(engine: Engine, draft: str, contents: Contents) -> None:
    engine.appender.seal()
    with Pin(engine.path):
        copy = _copy_catalog(engine, with_kept=contents.with_kept, done_by=contents.callers_tasks)
        segments = copy.run(reads.segments, "live > 0")
        sparse = [] if contents.with_kept else [s.id for s in segments if 2 * s.occupied < s.size]
        if sparse:
            copy.change(functools.partial(_copy_out_of, sparse, engine, draft))
        still_used = {segment.id for segment in copy.run(reads.segments, "live > 0")}
        for segment in segments:
            if segment.id in still_used:
                _share(engine, segment, segment_path(draft, segment.id))
    buffers = _copy_buffers(engine, copy, draft)

    def make_checkpoint(changes: Changes) -> None:
        for partition, buffer in buffers.items():
            changes.set_note(buffer_files.KIND, partition, buffer)
        origin = {"store": changes.state.store, "next_sample": changes.next_sample}
        changes.set_note(KIND, "", {**origin, "metadata": contents.metadata})
        copying.make_independent(changes)

    files.allocate(f"{draft}/{MARKER}", 0)
    with open(f"{draft}/{METADATA}", "w") as file:
        json.dump({"storage_saved": True, "user_metadata": contents.metadata}, file, indent=2)
    for name in (METADATA, "segments"):
        files.sync_path(f"{draft}/{name}")
    copy.change(make_checkpoint)
    copy.run(lambda db: connection.create(directory.catalog_path(draft, 0), db.backup))


def _copy_out_of(sparse: list[int], engine: Engine, draft: str, changes: Changes) -> None:
    """A link to a segment that is mostly history would keep all of that on the disk."""
    sizes: dict[int, int] = {}

    def append(buffers: Sequence[Bytes], size: int) -> sharing.Place:
        if not sizes or sizes[max(sizes)] >= engine.segment_limit:
            sizes[changes.new_segment()] = 0
        number = max(sizes)
        file = files.Descriptor(segment_path(draft, number), os.O_WRONLY | os.O_CREAT)
        files.write(file.fd, buffers, sizes[number])
        sizes[number] += size
        changes.ledger.appended(number, sizes[number], synced=True)
        return number, sizes[number] - size

    shared = sharing.in_segments(changes.db, sparse)
    mover = Mover(engine.reader, append, sparse, shared, piece=engine.segment_limit // 4)
    for table, page in reads.all_pages(reads.within(changes.db), parts=reads.UNCHECKED):
        old, new = mover.moved(page)
        if old:
            changes.ledger.share(changes.db, mover.copies.values())
            changes.move(table, old, new.packed_rows)
    for number in sizes:
        files.sync_path(segment_path(draft, number))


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
        source = _copy_catalog(other, with_kept=True)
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
        shift = 0 if same_ids else changes.next_sample
        source.run(
            functools.partial(restoring.restore, exact=as_checkpoint), changes, segments, shift
        )
        for partition in {*buffer_files.records(changes.db), *buffers}:
            changes.set_note(buffer_files.KIND, partition, buffers.get(partition))
        if as_checkpoint:
            changes.next_sample = saved.next_sample
            changes.set_attempt(saved.attempt)
            changes.set_note(KIND, "", note)
            changes.configure(saved.compression, bool(saved.keep_cleared))

    return change
