"""How much this process can expect the page cache to hold."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_GROUPS, _MEMBERSHIP = "/sys/fs/cgroup", "/proc/self/cgroup"

# By controller, so version 2 and then 1: the files of limits and use, and the prefix of figures.
_FILES = {
    "": (["memory.max", "memory.high"], "memory.current", ""),
    "memory": (["memory.limit_in_bytes"], "memory.usage_in_bytes", "total_"),
}


def room() -> int:
    """Most of the bytes that programs leave free, on the host and in any container around this."""
    if sys.platform != "linux":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    available = _figures(Path("/proc/meminfo"))["MemAvailable:"] << 10
    return max(0, min([available, *_room_in_groups()]) * 3 // 4)


def _room_in_groups() -> Iterator[int]:
    with contextlib.suppress(FileNotFoundError):
        for line in Path(_MEMBERSHIP).read_text().splitlines():
            _, controller, path = line.split(":", 2)
            if controller in _FILES:
                # A container may see its own group as the root, so every level is tried.
                group = PurePosixPath(path.lstrip("/"))
                for level in (group, *group.parents):
                    yield from _room_in(Path(_GROUPS, controller, level), *_FILES[controller])


def _room_in(group: Path, limits: list[str], use: str, prefix: str) -> Iterator[int]:
    for name in limits:
        with contextlib.suppress(OSError, ValueError, KeyError):  # No such group, or "max".
            figures = _figures(group / "memory.stat")
            cached = figures[f"{prefix}active_file"] + figures[f"{prefix}inactive_file"]
            yield int((group / name).read_text()) - int((group / use).read_text()) + cached


def _figures(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, path.read_text().splitlines())}
