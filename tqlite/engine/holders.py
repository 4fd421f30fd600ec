"""Whether the process that holds a claim lives, and if not, how it ended.

A handle that takes claims locks a file of its own in `holders/`. The kernel frees that lock when
the process ends, so no clock is needed. The file then has the exit status, unless it was killed.
"""

import contextlib
import os
import weakref
from collections.abc import Iterable
from typing import NamedTuple

from tqlite.catalog import claims
from tqlite.catalog.claims import Claim, End, Ended
from tqlite.disk import byte_locks, exits, files, forks
from tqlite.engine.engine import Handle

_ENDS = {bytes([exits.CLEAN]): End.FINISHED, bytes([exits.INTERRUPTED]): End.INTERRUPTED}


class _Holder(NamedTuple):
    id: int
    file: files.Descriptor


_ours: "weakref.WeakKeyDictionary[Handle, _Holder]" = weakref.WeakKeyDictionary()


def random_id() -> int:
    return int.from_bytes(os.urandom(7), "little")


def _path(directory: str, holder: int) -> str:
    return f"{directory}/holders/{holder}"


def id_of(handle: Handle) -> int:
    """Needs the lock of the task queues, since a new file is not locked at once."""
    if handle not in _ours:
        exits.at_exit(_leave_at_exit)
        os.makedirs(f"{handle.path}/holders", exist_ok=True)
        _remove_unneeded(handle)
        id, flags = random_id(), os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_DSYNC
        holder = _ours[handle] = _Holder(id, files.Descriptor(_path(handle.path, id), flags))
        try:
            byte_locks.take(holder.file.fd, byte_locks.EXCLUSIVE, 0)
        except OSError:
            del _ours[handle]
            raise
    return _ours[handle].id


def _remove_unneeded(handle: Handle) -> None:
    there = {int(name) for name in os.listdir(f"{handle.path}/holders") if name.isdecimal()}
    for holder in there - {claim.holder for claim in handle.read(claims.every)}:
        if _end_of(handle.path, holder):
            files.remove(_path(handle.path, holder))


def leave(handle: Handle, status: int) -> None:
    """As if the process had exited with that status."""
    if holder := _ours.get(handle):
        try:
            _record(holder, status)
        finally:
            _ours.pop(handle, None)


def _record(holder: _Holder, status: int) -> None:
    os.pwrite(holder.file.fd, bytes([status]), 0)


def _leave_at_exit(status: int | None) -> None:
    for holder in list(_ours.values()):
        with contextlib.suppress(OSError):  # Its batches are then offered again.
            if status is None:
                exits.write_status_to(holder.file.fd)
            else:
                _record(holder, status)


def _end_of(directory: str, holder: int) -> tuple[End, int] | None:
    """How and when it ended, or None while it lives."""
    if any(ours.id == holder for ours in list(_ours.values())):
        return None
    try:
        file = files.Descriptor(_path(directory, holder))
    except FileNotFoundError:
        return End.FAILED, 0
    try:
        if byte_locks.held_by_others(file.fd, byte_locks.SHARED, 0):
            return None
    except OSError as error:
        if error.errno not in byte_locks.UNSUPPORTED:
            raise
    return _ENDS.get(os.pread(file.fd, 1, 0), End.FAILED), os.fstat(file.fd).st_mtime_ns // 1000


def ended(directory: str, held: Iterable[Claim]) -> list[Ended]:
    """Those of the claims whose holders are gone. Only leaving its block finishes a `claim`."""
    ends: dict[int, tuple[End, int] | None] = {}
    gone = []
    for claim in held:
        if claim.holder not in ends:
            ends[claim.holder] = _end_of(directory, claim.holder)
        if how := ends[claim.holder]:
            end, when = how
            is_cut_short = end is End.FINISHED and not claim.until_next
            gone.append(Ended(claim, End.INTERRUPTED if is_cut_short else end, when))
    return gone


def _forget_in_child() -> None:
    """It shares its parent's open files, and with them locks that must end with the parent."""
    for holder in list(_ours.values()):
        holder.file.close()
    _ours.clear()


forks.in_child[forks.Stage.HOLDERS] = _forget_in_child
