"""What kind of filesystem holds a store, and which host this is to it."""

import os
import subprocess
import sys
from typing import NamedTuple

from tqlite.errors import InvalidInputError

_LOCAL = {
    *("ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "bcachefs", "jfs", "reiserfs"),
    *("tmpfs", "ramfs", "rootfs", "overlay", "fuse.fuse-overlayfs", "squashfs", "erofs"),
    *("vfat", "exfat", "ntfs", "ntfs3", "fuseblk", "iso9660", "udf", "ecryptfs"),
}
_LOCKS_REACH_ALL_HOSTS = {"nfs", "nfs4", "gpfs", "ceph", "fuse.glusterfs", "cifs", "smb3"}
_LOCKS_STAY_ON_HOST = {"nolock", "local_lock=all", "local_lock=posix", "localflock", "nobrl"}
KINDS = ("local", "shared", "shared-nolock")


class Mount(NamedTuple):
    kind: str
    host: str  # A boot and a mount: two mounts of one filesystem are two caches.

    @property
    def local(self) -> bool:
        return self.kind == "local"

    @property
    def locks_trusted(self) -> bool:
        return self.kind != "shared-nolock"


def classify(filesystem: str, options: set[str]) -> str:
    """Anything not known to be local is shared, and its locks count only if known to be sound."""
    if filesystem in _LOCAL:
        return "local"
    sound = filesystem in _LOCKS_REACH_ALL_HOSTS or (filesystem == "lustre" and "flock" in options)
    return "shared" if sound and not options & _LOCKS_STAY_ON_HOST else "shared-nolock"


def mount_of(directory: str, *, has_locks: bool = True) -> Mount:
    """Describe the mount that holds a directory, given by its real path."""
    kind = os.environ.get("TQLITE_DISK") or _detect(directory)
    if kind not in KINDS:
        raise InvalidInputError(f"TQLITE_DISK is {kind!r}; use one of {', '.join(KINDS)}")
    return Mount(kind if has_locks else "shared-nolock", f"{_boot()}/{os.stat(directory).st_dev}")


def _boot() -> str:
    if sys.platform != "linux":
        return os.uname().nodename
    with open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()


def _detect(directory: str) -> str:
    if sys.platform != "linux":
        listing = subprocess.run(["df", "-l", directory], capture_output=True, check=False).stdout
        return "local" if len(listing.splitlines()) > 1 else "shared-nolock"
    path, longest, kind = os.fsencode(directory) + b"/", -1, "shared-nolock"
    with open("/proc/self/mounts", "rb") as table:
        for line in table:
            _, escaped, filesystem, options, *_ = line.rstrip().split(b" ")
            point = escaped.decode("unicode_escape").encode("latin-1").rstrip(b"/") + b"/"
            if path.startswith(point) and len(point) >= longest:  # A later mount hides an earlier.
                longest = len(point)
                kind = classify(os.fsdecode(filesystem), set(os.fsdecode(options).split(",")))
    return kind
