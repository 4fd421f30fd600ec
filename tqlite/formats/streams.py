"""Opening a file's bytes, whether it is compressed or not."""

import contextlib
import gzip
import io
import zlib
from collections.abc import Iterator
from typing import IO, Any

import zstandard

from tqlite.errors import InvalidInputError

SUFFIXES = (".gz", ".zst", ".zstd")

_GZIP, _ZSTD = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"
_STEP = 4096  # Of compressed bytes, each of which may stand for 32 kB.


class _Unzstd(io.RawIOBase):
    """zstandard's own reader takes a file that was cut short for a whole one."""

    def __init__(self, file: IO[bytes]) -> None:
        self._chunks, self._left = self._decompressed(file), memoryview(b"")

    @staticmethod
    def _decompressed(file: IO[bytes]) -> Iterator[bytes]:
        data = file.read(_STEP)
        while data:
            frame = zstandard.ZstdDecompressor(max_window_size=1 << 31).decompressobj()
            while data and not frame.eof:
                yield frame.decompress(data)
                data = frame.unused_data or file.read(_STEP)
            if not frame.eof:
                raise EOFError("it ends in the middle of a frame")

    def readable(self) -> bool:
        return True

    def readinto(self, target: Any) -> int:
        self._left = self._left or memoryview(next(filter(None, self._chunks), b""))
        count = min(len(target), len(self._left))
        target[:count], self._left = self._left[:count], self._left[count:]
        return count


def opening(contents: IO[bytes]) -> bytes:
    """Its first bytes, after any byte-order mark and blank space."""
    return contents.read(1 << 16).removeprefix(b"\xef\xbb\xbf").lstrip()


@contextlib.contextmanager
def opened(path: str, name: str) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
    """Its contents, and the file itself, whose position tells how far they are read."""
    with open(path, "rb") as file:
        start, contents = file.peek(4), file
        if start.startswith(_GZIP):
            contents = gzip.GzipFile(fileobj=file)  # type: ignore[assignment]
        elif start.startswith(_ZSTD):
            contents = io.BufferedReader(_Unzstd(file), 1 << 20)  # type: ignore[assignment]
        try:
            yield contents, file
        except (EOFError, gzip.BadGzipFile, zlib.error, zstandard.ZstdError) as error:
            raise InvalidInputError(f"{name} cannot be decompressed: {error}") from None
