"""Which catalog this host may use, and who writes to a store on a shared disk.

Two hosts never share a changing SQLite file, because each caches its pages. Every stretch of
writing by one host is a generation, with an owner file and a catalog of its own. Other hosts read
published copies, and touch a generation's own files only once nobody will change them again.
"""

import contextlib
import json
import os
import time
from typing import Any

from tqlite import crashpoints
from tqlite.catalog import connection, reads
from tqlite.catalog.connection import COPY, FROZEN, READ, SIDE_FILES, WRITE, CatalogFile, Database
from tqlite.disk import files
from tqlite.disk.locks import Locks
from tqlite.disk.mounts import mount_of
from tqlite.engine import links
from tqlite.engine.directory import catalog_path, newest_catalog
from tqlite.errors import DamagedError, WriterConflictError

HEARTBEAT_WATCH = 3.0  # Seconds: three beats, and longer than attributes stay cached.
_LOG_HEADER = 32


class Host:
    def __init__(self, directory: str, locks: Locks) -> None:
        self._directory, self._locks = directory, locks
        self._folder = os.path.join(directory, "hosts")
        self.mount = mount_of(directory, has_locks=locks.supported)
        # A store with owners may be a local disk here and a network disk elsewhere.
        self.shared = not self.mount.local or os.path.isdir(self._folder)
        self.writing: CatalogFile | None = None
        self._generation = 0
        self._reading: CatalogFile | None = None
        self._distrust_log = False  # Set when the log holds puts that a power cut damaged.

    def _listing(self) -> dict[str, list[tuple[int, ...]]]:
        """The numbers in the names of owner files, closing marks and publications, ascending.

        Always from a listing: a network filesystem may remember that a single name was missing.
        """
        listing: dict[str, list[tuple[int, ...]]] = {"owner": [], "closed": [], "published": []}
        with contextlib.suppress(FileNotFoundError):
            for name in os.listdir(self._folder):
                kind, *numbers = name.split("-")
                if kind in listing and all(map(str.isdecimal, numbers)):
                    listing[kind].append(tuple(map(int, numbers)))
        return {kind: sorted(numbers) for kind, numbers in listing.items()}

    def _file(self, kind: str, *numbers: int) -> str:
        return os.path.join(self._folder, "-".join([kind, *map(str, numbers)]))

    def owner(self) -> dict[str, Any] | None:
        """The last host to write, with its `generation` and whether it has `closed`."""
        listing = self._listing()
        if not listing["owner"]:
            return None
        [generation] = listing["owner"][-1]
        details = {"name": "an unknown host", "pid": None, "host": None, "locks_trusted": False}
        # It is empty for a moment after it is made, and deleted soon after it has a successor.
        with (
            contextlib.suppress(OSError, ValueError),
            open(self._file("owner", generation)) as file,
        ):
            details.update(json.load(file))
        published = listing["published"][-1] if listing["published"] else None
        closed = (generation,) in listing["closed"]
        return {**details, "generation": generation, "closed": closed, "published": published}

    def _may_be_alive(self, owner: dict[str, Any]) -> bool:
        trusted = owner["locks_trusted"] and self.mount.locks_trusted
        return not owner["closed"] and (not trusted or self._locks.writer_alive())

    def known_catalog(self) -> CatalogFile | None:
        """The one in use, if a glance shows that it still is the one. This changes nothing."""
        file = self.writing or self._reading
        if file is None or (not self.shared and os.access(self._folder, os.F_OK)):
            return None
        if isinstance(file.stamp, tuple) and file.stamp != _log_stamp(file.path)[: len(file.stamp)]:
            return None
        return file

    def catalog_to_read(self) -> CatalogFile:
        """For a process that does not write. The first case that fits decides:

        | the last writer is                    | what is read                          |
        | closed, or alive on another host      | its last publication                  |
        | elsewhere, and dead or unpublished    | its catalog: a copy, if it has a log  |
        | here, with a log SQLite cannot read   | a repaired copy of its catalog        |
        | here                                  | its catalog, in place                 |
        """
        if known := self.known_catalog():
            return known
        owner = self.owner() if self.shared else None
        if owner and owner["published"]:
            is_remote = owner["host"] != self.mount.host
            if owner["closed"] or (is_remote and self._may_be_alive(owner)):
                return CatalogFile(self._file("published", *owner["published"]), FROZEN)
        path = self._catalog()
        elsewhere = self.shared and self._written_elsewhere(owner, path)
        try:
            stamp = [(s.st_size, s.st_mtime_ns) for s in map(os.stat, (path, f"{path}-wal"))]
        except FileNotFoundError:
            return CatalogFile(path, COPY, os.stat(path).st_mtime_ns)
        log_size = stamp[1][0]
        if elsewhere or os.path.islink(path):  # SQLite would look for the log beside the target.
            return CatalogFile(path, COPY if log_size else FROZEN, stamp)
        if self._log_is_unreadable(path, log_size):
            return CatalogFile(path, COPY, stamp)
        # A first writer replaces linked files. On overlayfs it copies them, and the inode stays.
        log_stamp = _log_stamp(path)
        file = CatalogFile(path, READ, log_stamp[:1] if self._locks.writer_alive() else log_stamp)
        self._reading = None if self.shared else file
        return file

    def _written_elsewhere(self, owner: dict[str, Any] | None, path: str) -> bool:
        if owner:  # Until this host has carried the catalog over, it is still the last one's.
            carried = path == catalog_path(self._directory, owner["generation"])
            return owner["host"] != self.mount.host or not carried
        if self._locks.writer_alive() and self.owner() is None:
            raise WriterConflictError(
                f"another host writes to {self._directory!r} as to a local disk, and publishes "
                "nothing; start that writer with TQLITE_DISK=shared"
            )
        return True

    def _log_is_unreadable(self, path: str, size: int) -> bool:
        # Without write access, SQLite spins on a log that a kill left with only its header.
        suspect = self._distrust_log or size == _LOG_HEADER
        if suspect and self._locks.writer_alive():  # It has recovered the log.
            suspect = self._distrust_log = False
        return suspect or not os.path.exists(f"{path}-shm")

    def read_a_repaired_copy(self) -> None:
        self._distrust_log, self._reading = True, None

    def _catalog(self) -> str:
        path = newest_catalog(self._directory)
        if path is None:
            raise DamagedError(f"the catalog of the store at {self._directory!r} is missing")
        return path

    def publication_age(self) -> float | None:
        """Seconds since the publication that is read, while its writer may have gone further."""
        owner = self.owner() if self.shared and not self.writing else None
        if owner is None or owner["closed"]:
            return None
        file = self.catalog_to_read()
        is_publication = file.path.startswith(self._folder)
        return max(0.0, time.time() - os.stat(file.path).st_mtime) if is_publication else None

    def check_no_writer_elsewhere(self) -> None:
        """For what is changed in place, and so is never published."""
        owner = self.owner() if self.shared else None
        if owner and owner["host"] != self.mount.host and self._may_be_alive(owner):
            raise WriterConflictError(
                f"host {owner['name']!r} is the writer of {self._directory!r}, so its buffers "
                "would be stale here; read them once it has closed, or read what it commits"
            )

    def attach(self) -> bool:
        """Become a writer, and say whether no other is alive. Needs the commit lock."""
        links.check_marker(self._directory, self._locks)
        alone = not self._locks.writer_alive()
        path = self._catalog()
        if self.shared:
            owner = self.owner()
            ours = owner is not None and owner["host"] == self.mount.host
            if owner and ours and not alone and not owner["closed"]:
                self._generation = owner["generation"]
            elif not alone or (owner and not ours and not self._is_gone(owner)):
                raise self._refusal(owner)
            else:
                self._take_over(owner["generation"] + 1 if owner else 1)
            path = catalog_path(self._directory, self._generation)
        if alone:
            links.make_files_its_own(self._directory, path)
        self._locks.attach()
        self.writing = CatalogFile(path, WRITE)
        return alone

    def _is_gone(self, owner: dict[str, Any]) -> bool:
        if owner["closed"] or self._may_be_alive(owner):
            return bool(owner["closed"])
        # No lock is held. Its heartbeat shows if the mount only pretends that locks reach it.
        path = self._file("owner", owner["generation"])
        before = _modified(path)
        time.sleep(HEARTBEAT_WATCH)
        return _modified(path) == before

    def _refusal(self, owner: dict[str, Any] | None) -> WriterConflictError:
        holder = f"host {owner['name']!r} (process {owner['pid']})" if owner else "another host"
        advice = "Read it from here, or write to a store of this host's own and import it later"
        if owner and not (owner["locks_trusted"] and self.mount.locks_trusted):
            advice += "; if that host is dead, say so with `tqlite takeover` or store.take_over()"
        return WriterConflictError(
            f"{holder} is the writer of {self._directory!r}, and a shared disk has one writing "
            f"host at a time. {advice}"
        )

    def declare_dead(self) -> None:
        """Take the user's word that the last owner will not write again. Needs the commit lock."""
        owner = self.owner() if self.shared else None
        if owner and not owner["closed"] and owner["host"] != self.mount.host:
            if self._locks.writer_alive():
                raise self._refusal(owner)
            self._take_over(owner["generation"] + 1)

    def _take_over(self, generation: int) -> None:
        os.makedirs(self._folder, exist_ok=True)
        details = {"name": os.uname().nodename, "pid": os.getpid(), "host": self.mount.host}
        text = json.dumps({**details, "locks_trusted": self.mount.locks_trusted}).encode()
        path = self._file("owner", generation)
        try:
            file = files.Descriptor(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
        except FileExistsError:
            raise self._refusal(self.owner()) from None
        old, new = self._catalog(), catalog_path(self._directory, generation)
        try:
            files.write(file.fd, [text], 0)
            files.sync(file.fd)
            files.sync_path(self._folder)
            self._generation = generation
            self.check_still_owner()
            crashpoints.reached("takeover:claimed")
            _carry_over(old, new)
        except OSError:
            for leftover in (f"{new}.tmp", f"{new}-wal", f"{new}-shm", path):
                files.remove(leftover)
            raise
        crashpoints.reached("takeover:carried")
        current = [os.path.basename(new) + suffix for suffix in ("", *SIDE_FILES)]
        for name in os.listdir(self._directory):
            if name.startswith("catalog-") and name not in current:
                files.remove(os.path.join(self._directory, name))
        listing = self._listing()
        for kind in ("owner", "closed"):
            for numbers in listing[kind]:
                if numbers < (generation,):
                    files.remove(self._file(kind, *numbers))

    def notice_other_hosts(self) -> None:
        """A local directory is another host's shared disk once that takes it over, as by FUSE."""
        if not self.shared and os.access(self._folder, os.F_OK):
            self.shared, self._reading = True, None
            self.detach()

    def check_still_owner(self) -> None:
        """After a commit. A successor says so before it copies the catalog."""
        self.notice_other_hosts()
        if self.shared and self._listing()["owner"][-1:] != [(self._generation,)]:
            self.detach()
            raise self._refusal(self.owner())

    def beat(self) -> None:
        os.utime(self._file("owner", self._generation))

    def publish(self, db: Database) -> None:
        """Copy the catalog for other hosts, unless that state is published. Two copies are kept."""
        current = (self._generation, reads.version(db))
        published = self._listing()["published"]
        if not published or published[-1] < current:
            connection.create(self._file("published", *current), db.backup, side_files=False)
            for numbers in published[:-1]:
                files.remove(self._file("published", *numbers))

    def detach(self) -> None:
        self.writing = None
        self._locks.detach()

    def close_generation(self) -> None:
        """Detach, with all published, and if no writer is left, say so. Needs the commit lock."""
        self.detach()
        if not self._locks.writer_alive():
            files.allocate(self._file("closed", self._generation), 0)


def _log_stamp(catalog: str) -> tuple[int, ...]:
    try:
        status = os.stat(f"{catalog}-wal")
    except FileNotFoundError:
        return (0,)
    return status.st_ino, status.st_size, status.st_ctime_ns


def _carry_over(old: str, new: str) -> None:
    """A writer that is being fenced off may still empty its log once, between the two copies."""
    files.allocate(f"{new}-shm", 0)
    copied = None
    while copied != (modified := _modified(old)):
        files.copy(old, f"{new}.tmp")
        if os.path.exists(f"{old}-wal"):
            files.copy(f"{old}-wal", f"{new}-wal")
        copied = modified
    files.rename(f"{new}.tmp", new)


def _modified(path: str) -> int:
    with open(path, "rb") as file:  # Opening makes NFS ask the server.
        return os.fstat(file.fileno()).st_mtime_ns
