"""Writing and syncing files."""

import contextlib
import errno
import fcntl
import functools
import os
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence

from tqlite.disk import libc
from tqlite.errors import AlreadyExistsError, DiskError
from tqlite.values.extents import Bytes

_MAX_BUFFERS = 1024  # IOV_MAX
_START_WRITING = 2  # SYNC_FILE_RANGE_WRITE
PIECE = 2 << 20


def segment_path(directory: str, segment: int) -> str:
    return f"{directory}/segments/{segment:08d}.seg"


def segment_files(directory: str) -> list[int]:
    stems = (name.removesuffix(".seg") for name in os.listdir(f"{directory}/segments"))
    return [int(stem) for stem in stems if stem.isdecimal()]


class Descriptor:
    """An open file that closes with its last reference, so no thread can use a recycled number."""

    # The finalizer is a function in C, which Ctrl-C cannot cut short.
    __slots__ = ("__del__", "fd")

    def __init__(self, path: str, flags: int = os.O_RDONLY) -> None:
        # `closerange` ignores errors. What mattered was synced, and the sync reported any.
        self.__del__: Callable[[], object]
        self.__del__ = functools.partial(os.closerange, fd := os.open(path, flags, 0o666), fd + 1)
        self.fd = fd

    def close(self) -> None:
        """For a file that no other thread can be using."""
        close, self.__del__, self.fd = self.__del__, tuple, -1  # `tuple()` does nothing.
        close()


def sync(fd: int) -> None:
    """Make a file's bytes and length survive a power cut."""
    if sys.platform != "darwin":
        os.fdatasync(fd)
        return
    try:
        fcntl.fcntl(fd, fcntl.F_FULLFSYNC)
    except OSError as error:
        if error.errno not in (errno.ENOTSUP, errno.EINVAL, errno.ENOTTY):
            raise
        os.fsync(fd)  # All that a network or FUSE filesystem offers.


def sync_path(path: str) -> None:
    """Sync a file, or a directory's list of names. Never use it on an open catalog."""
    file = Descriptor(path)
    sync(file.fd)


def write(fd: int, buffers: Sequence[Bytes], offset: int) -> None:
    """Write all the buffers back to back, however short the single writes turn out."""
    _transfer(os.pwritev, fd, buffers, offset)


def write_for_sync(fd: int, buffers: Sequence[Bytes], offset: int) -> None:
    """As `write`. The disk starts on each piece while the next one is written."""
    _transfer(_write_piece if libc.sync_file_range else os.pwritev, fd, buffers, offset)


def _write_piece(fd: int, buffers: Sequence[Bytes], offset: int) -> int:
    """Linux can cache a piece that is aligned as one huge page, which is faster to read."""
    piece, room = [], PIECE - offset % PIECE
    for buffer in buffers:
        piece.append(memoryview(buffer)[:room])
        if not (room := room - len(piece[-1])):
            break
    done = os.pwritev(fd, piece, offset)
    libc.sync_file_range(fd, offset, done, _START_WRITING)  # It leaves any error for the sync.
    return done


def read(fd: int, buffers: Sequence[memoryview], offset: int) -> None:
    """Fill all the buffers, from a file that is known to be long enough."""
    _transfer(os.preadv, fd, buffers, offset)


def _transfer(call: Callable[..., int], fd: int, buffers: Sequence[Bytes], offset: int) -> None:
    for start in range(0, len(buffers), _MAX_BUFFERS):
        pending = list(buffers[start : start + _MAX_BUFFERS])
        left = sum(map(len, pending))
        while left:
            done = call(fd, pending, offset)
            if not done:
                raise EOFError(f"a file ends at {offset} bytes, which is {left} too soon")
            offset += done
            left -= done
            if left:
                while done >= len(pending[0]):
                    done -= len(pending.pop(0))
                pending[0] = memoryview(pending[0])[done:]


def allocate(path: str, size: int) -> None:
    """Create or grow a file whose blocks are really reserved, and read as zeros."""
    file = Descriptor(path, os.O_RDWR | os.O_CREAT)
    if sys.platform == "darwin":
        for offset in range(os.fstat(file.fd).st_size, size, 1 << 24):
            write(file.fd, [bytes(min(1 << 24, size - offset))], offset)
    elif size:
        os.posix_fallocate(file.fd, 0, size)


def copy(source: str, target: str) -> None:
    """Copy a file and sync the copy."""
    shutil.copyfile(source, target)
    sync_path(target)


def rename(source: str, target: str) -> None:
    """Give a finished file or directory its name, durably."""
    os.rename(source, target)
    sync_path(os.path.dirname(target))


def remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


@contextlib.contextmanager
def new_file(path: str, *, replace: bool) -> Iterator[str]:
    """A draft to write, which gets the name `path` only once it is whole."""
    if os.path.lexists(path) and not replace:
        raise AlreadyExistsError(
            f"{path!r} exists; choose another name, or pass replace=True (--force in a shell)"
        )
    path = os.path.realpath(path)
    if os.path.exists(path) and not os.path.isfile(path):
        raise AlreadyExistsError(f"{path!r} is not a regular file, so it is not replaced")
    if not os.path.isdir(os.path.dirname(path)):
        raise FileNotFoundError(f"there is no directory {os.path.dirname(path)!r} to write to")
    draft = os.path.join(os.path.dirname(path), f".tqlite-{os.urandom(4).hex()}.tmp")
    try:
        yield draft
        sync_path(draft)
        rename(draft, path)
    finally:
        remove(draft)


def no_space(what: str, path: str) -> DiskError:
    return DiskError(errno.ENOSPC, f"{os.strerror(errno.ENOSPC)}: {what}", path)
