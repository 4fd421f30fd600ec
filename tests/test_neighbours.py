"""What else happens to a store: copies, links, other mounts, other users, and limits."""

import asyncio
import contextlib
import errno
import fcntl
import logging
import os
import pickle
import re
import resource
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import textwrap
import threading
import time
from pathlib import Path

import pytest
import torch
from support import (
    FORK,
    ROOT,
    Child,
    cli,
    column,
    eventually,
    files_of,
    fingerprint,
    in_child,
    memory,
    mounted,
    numbered,
    python,
    run,
    stopped_in_a_commit,
)

import tqlite
from tqlite.catalog import reads, shapes
from tqlite.disk import files, mutex
from tqlite.engine import upkeep


def numbers(dataset):
    return [int(sample["n"]) for sample in dataset]


@contextlib.contextmanager
def through_fuse(folder, point):
    point.mkdir()
    if not shutil.which("bindfs") or subprocess.run(["bindfs", folder, point]).returncode:
        pytest.skip("this needs bindfs and FUSE")
    try:
        yield point
    finally:
        subprocess.run(["umount", "--lazy", point], check=True)


def taken_over_through(point, folder, name):
    """A reader, and the keys that were acknowledged as one mount took over from the other. None
    if it could not: the first writer may keep the store, or tear the copy of its catalog."""
    tqlite.open(folder / name).close()
    reader, started = tqlite.open(folder / name, readonly=True), FORK.Event()

    def write_directly():
        store, acknowledged = tqlite.open(folder / name), []
        with pytest.raises(tqlite.WriterConflictError):
            while True:
                acknowledged += store.kv_put(str(len(acknowledged)), "p", {"x": 1}).keys
                started.set()
        return acknowledged

    first = Child(write_directly)
    try:
        assert started.wait(30)
        assert reader.kv_list()
        with tqlite.open(point / name) as second:
            second.kv_put("second", "p", {"x": 1})
            return reader, [*first.result(60), "second"]
    except (tqlite.WriterConflictError, tqlite.DamagedError):
        return None
    finally:
        first.kill()


def test_no_put_is_acknowledged_into_a_catalog_that_another_mount_has_replaced(tmp_path):
    (folder := tmp_path / "direct").mkdir()
    with through_fuse(folder, tmp_path / "fuse") as point:
        attempts = (taken_over_through(point, folder, str(number)) for number in range(10))
        reader, expected = next(filter(None, attempts))
    assert column(reader, expected, "p", "x") == [1] * len(expected)
    with tqlite.open(reader.path) as store:
        store.kv_put("last", "p", {"x": 1})
        assert store.verify() == []


def deduplicate(folders, cache, link):
    """Make equal files one file."""
    cache.mkdir()
    for name, (digest, _) in [each for folder in folders for each in fingerprint(folder).items()]:
        if (blob := cache / digest.hex()).exists():
            os.unlink(name)
        else:
            os.replace(name, blob)
        link(blob, name)


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_stores_that_a_cache_has_deduplicated_stay_apart(tmp_path, link):
    names = ["train", "val"]
    for name in names:
        with tqlite.open(tmp_path / name) as store:
            store.kv_put(name, "p", {"x": name})
            store.from_schema("b", {"y": ([], torch.int64)}, batch_size=[2])
    deduplicate([tmp_path / name for name in names], tmp_path / "cache", link)
    cached = fingerprint(tmp_path / "cache")
    for readonly in (True, False):
        stores = {name: tqlite.open(tmp_path / name, readonly=readonly) for name in names}
        for name, store in stores.items():
            if not readonly:
                store.kv_put(name, "p", {"z": name})
                store.buffer("b")[0] = {"y": len(name)}
        for name, store in stores.items():
            assert store.kv_list() == {"p": {name: {}}}
            assert column(store, name, "p", "x" if readonly else "z") == [name]
            assert store.buffer("b")[0]["y"] == (0 if readonly else len(name))
            store.close()
    assert fingerprint(tmp_path / "cache") == cached


def test_a_linked_copy_of_an_open_store_is_written_apart_or_not_at_all(store, tmp_path):
    store.kv_put("a", "p", {"x": 1})
    for name in ("free", "held"):
        shutil.copytree(store.path, tmp_path / name, copy_function=os.link)
    with tqlite.open(tmp_path / "free") as copy:
        copy.kv_put("b", "p", {"x": 2})
        store.kv_put("c", "p", {"x": 3})
        assert [list(each.kv_list()["p"]) for each in (store, copy)] == [["a", "c"], ["a", "b"]]
    refused = pytest.raises(tqlite.WriterConflictError, match="by links")
    with tqlite.open(tmp_path / "held", readonly=True), refused:
        tqlite.open(tmp_path / "held")


def test_a_reader_follows_its_store_and_not_a_backup_of_links(store, tmp_path):
    store.kv_put("a", "p", {"x": 1})
    ours, theirs = FORK.Pipe()

    def read():
        with tqlite.open(store.path, readonly=True) as reader:
            theirs.send(reader.kv_list())
            theirs.recv()
            return list(reader.kv_list()["p"])

    child = Child(read)
    ours.recv()
    store.close()
    shutil.copytree(store.path, tmp_path / "backup", copy_function=os.link)
    with tqlite.open(store.path) as again:
        again.kv_put("b", "p", {"x": 2})
    ours.send(None)
    assert child.result() == ["a", "b"]


def test_copying_a_store_from_its_own_process_drops_no_lock(store, tmp_path):
    numbered(store, 5)
    store.compact()
    dataset = store.dataset("p")

    def other():
        with tqlite.open(store.path, readonly=True) as reader:
            assert reader.info()["writer"]["active"]
        with open(f"{store.path}/catalog-0.db-shm", "r+b") as index, pytest.raises(BlockingIOError):
            fcntl.lockf(index, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, 128)  # To build the index anew.
        with tqlite.open(store.path) as writer:
            writer.clear_partition("p")
            writer.clear_partition("q")
            writer.compact()

    go = FORK.Event()  # It starts first, since a fork closes our connection.
    child = Child(lambda: go.wait() and other())
    store.kv_put("mine", "q", {"x": 2})
    shutil.copytree(store.path, tmp_path / "again")
    go.set()
    child.result()
    store.kv_put("mine", "q", {"x": 3})
    assert (numbers(dataset), column(store, "mine", "q", "x")) == ([0, 1, 2, 3, 4], [3])


def test_a_read_whose_locks_were_dropped_under_it_is_made_again(store):
    store.kv_put("a", "p", {"x": 1})
    attempts = []

    def query(db):
        attempts.append(reads.version(db))
        if len(attempts) == 1:
            Path(store.path, "catalog-0.db-shm").read_bytes()

    store._handle.read(query)
    assert len(attempts) == 2


def test_a_killed_parents_locks_end_though_its_child_lives(path):
    alive = FORK.Event()

    def parent():
        tqlite.open(path, sync=False).kv_put("a", "p", {"x": 1})
        store = tqlite.open(path)
        if os.fork() == 0:
            alive.set()
            time.sleep(3)
        os._exit(int(store.closed))

    Child(parent)
    assert alive.wait(30)
    with tqlite.open(path, readonly=True) as store:
        eventually(lambda: not store.info()["writer"]["active"], 2)


def test_a_stopped_writer_holds_up_only_writes_and_is_named(store, monkeypatch, caplog):
    monkeypatch.setattr(mutex, "QUIET_WAIT", 0.2)
    numbered(store, 2)
    store.close()
    with stopped_in_a_commit(tqlite.open(store.path, readonly=True)) as pid:
        tqlite.init(path=store.path)
        client, second = tqlite.get_client(), tqlite.current_store()
        assert numbers(second.dataset("p")) == [0, 1]
        with pytest.raises(TimeoutError, match=f"process {pid}"):
            client.get_meta(["n"], 1, "p", task_name="t", timeout=0.1)
        with pytest.raises(TimeoutError, match=f"process {pid}"):
            asyncio.run(client.async_get_meta(["n"], 1, "p", task_name="t", timeout=0.1))
        with pytest.raises(TimeoutError):
            second.wait("p", count=3, timeout=0.1)
        caplog.clear()
        (writing := threading.Thread(target=second.kv_clear, args=("1", "p"))).start()
        eventually(lambda: f"commit lock of {store.path}, which process {pid}" in caplog.text)
    writing.join()
    assert client.get_meta(["n"], 1, "p", task_name="t").global_indexes == [0]
    assert list(second.kv_list("p")["p"]) == ["0"]


def test_closing_does_not_wait_for_a_stopped_writer(path):
    store = tqlite.open(path)
    store.kv_put("a", "p", {"x": 1})
    with stopped_in_a_commit(store):
        store.close()
        assert "a" in cli("ls", path, "p").stdout


@pytest.mark.skipif(os.geteuid() != 0, reason="changing the user needs root")
@pytest.mark.parametrize("disk", ["local", "shared"])
def test_two_users_of_one_group_share_a_store(monkeypatch, disk):
    monkeypatch.setenv("TQLITE_DISK", disk)

    def use(folder, user):
        if user:
            os.setgroups([])
            os.setgid(5000)
            os.setuid(user)
        os.umask(0o002)
        with tqlite.open(f"{folder}/store") as store:
            store.kv_put(str(user), "p", {"x": user})
            buffer = (
                store.buffer("b")
                if store.info()["buffers"]
                else store.from_schema("b", batch_size=[1])
            )
            buffer[0] = {"y": user}
            store.compact()
            store.save_checkpoint(f"{folder}/saved")
            return column(store, list(store.kv_list()["p"]), "p", "x")

    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as warm:
        umask = os.umask(0o022)
        use(warm, 0)  # Imports what it needs, from files that only we may be able to read.
        os.umask(umask)
        os.chown(folder, 0, 5000)
        os.chmod(folder, 0o2775)
        assert [in_child(use, folder, user) for user in (5001, 5002)] == [[5001], [5001, 5002]]
        assert [file for file in files_of(folder) if not file.stat().st_mode & 0o020] == []


def test_a_reader_on_overlayfs_sees_later_puts(tmp_path):
    for name in ("lower", "upper", "work"):
        (tmp_path / name).mkdir()
    with tqlite.open(tmp_path / "lower/store") as store:
        store.kv_put("old", "p", {"x": 0})
    layers = f"lowerdir={tmp_path}/lower,upperdir={tmp_path}/upper,workdir={tmp_path}/work"
    with mounted(tmp_path / "merged", "-t", "overlay", "-o", layers, "overlay") as point:
        ours, theirs = FORK.Pipe()

        def write():
            theirs.recv()
            with tqlite.open(f"{point}/store") as store:
                for n in (1, 2, 3):
                    theirs.send(store.kv_put("new", "p", {"x": n}).size)
                    theirs.recv()

        writer = Child(write)
        with tqlite.open(f"{point}/store", readonly=True) as reader:
            assert column(reader, "old", "p", "x") == [0]
            ours.send(None)
            for n in (1, 2, 3):
                ours.recv()
                assert column(reader, "new", "p", "x") == [n]
                ours.send(None)
        writer.result()


@pytest.mark.parametrize("url", ["s3://bucket/run", Path("gs://bucket/run"), "hf://datasets/a/b"])
def test_a_url_is_no_path(store, tmp_path, monkeypatch, url):
    (folder := tmp_path / "here").mkdir()
    monkeypatch.chdir(folder)
    for call in (tqlite.open, store.save_checkpoint, store.export_to, store.import_from):
        with pytest.raises(tqlite.UsageError, match="is a URL"):
            call(url)
    assert os.listdir() == []


def test_finders_file_is_not_content(tmp_path):
    for name in ("store", "saved"):
        (tmp_path / name).mkdir()
        (tmp_path / name / ".DS_Store").write_bytes(b"\0")
    with tqlite.open(tmp_path / "store") as store:
        numbered(store, 1)
        Path(store.path, "buffers/.DS_Store").write_bytes(b"\0")
        store.compact()
        store.save_checkpoint(tmp_path / "saved")
        assert store.load_checkpoint(tmp_path / "saved") == {}


def test_macos_syncs_as_well_as_the_filesystem_can(tmp_path, monkeypatch):
    synced, failure = [], OSError(errno.ENOTSUP, "")

    def refuse(*_):
        raise failure

    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        patch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
        patch.setattr(fcntl, "fcntl", refuse)
        patch.setattr(os, "fsync", synced.append)
        files.sync(7)
        failure = OSError(errno.EIO, "")
        with pytest.raises(OSError):
            files.sync(8)
    assert synced == [7]


_NO_LOCKS = """
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>
#include <stdarg.h>
int fcntl64(int fd, int command, ...) {
    va_list rest;
    va_start(rest, command);
    long argument = va_arg(rest, long);
    int locking = (command >= F_GETLK && command <= F_SETLKW)
        || (command >= F_OFD_GETLK && command <= F_OFD_SETLKW);
    if (locking) { errno = CODE; return -1; }
    return syscall(SYS_fcntl, fd, command, argument);
}
__asm__(".globl fcntl; .set fcntl, fcntl64");  /* Its name in older builds of Python. */
"""


@pytest.mark.parametrize("code", ["ENOSYS", "ENOLCK"])
def test_reading_needs_no_locks(store, tmp_path, code):
    if not shutil.which("cc"):
        pytest.skip("taking locks from SQLite too needs a C compiler")
    build = ["cc", "-shared", "-fPIC", f"-DCODE={code}", "-xc", "-", "-o", tmp_path / "none.so"]
    subprocess.run(build, input=_NO_LOCKS, text=True, check=True)
    numbered(store, 3)
    program = """
        import sys, tempfile, tqlite
        for readonly in (True, False):
            store = tqlite.open(sys.argv[1], readonly=readonly)
            print([int(each.fields["n"]) for each in store.scan()], store.verify())
        store.save_checkpoint(tempfile.mkdtemp(dir=sys.argv[2]))
        try:
            store.kv_put("a", "p", tag={})
        except tqlite.ReadOnlyError as error:
            print("no locks" in str(error))
    """
    for _ in ("with its log", "closed"):
        printed = python(
            program, store.path, tmp_path, env={"LD_PRELOAD": str(tmp_path / "none.so")}
        )
        assert printed == "[0, 1, 2] []\n" * 2 + "True\n"
        store.close()


def test_datasets_need_no_locks(store, monkeypatch):
    numbered(store, 3)
    store.close()

    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    def read():
        fcntl.fcntl = refuse
        dataset = tqlite.open(store.path, readonly=True).dataset("p")
        return numbers(dataset), numbers(pickle.loads(pickle.dumps(dataset)))

    assert in_child(read) == ([0, 1, 2],) * 2


def test_a_store_larger_than_the_address_space_allowed_is_read(store):
    keys = [store.kv_put(str(n), "p", {"x": torch.full((1 << 19,), n)}).keys[0] for n in range(48)]
    store.close()

    def read():
        resource.setrlimit(resource.RLIMIT_AS, (memory("VmSize") + (160 << 20),) * 2)
        with tqlite.open(store.path, readonly=True) as limited:
            windows = limited.dataset("p", fields={"x": ("x", -1)})
            return [
                [int(column(limited, key, "p", "x")[0][-1]) for key in keys],
                [int(batch["x"][0, -1]) for batch in limited.dataset("p", batch_size=1)],
                [int(sample["x"]) for sample in windows],
                [int(sample.fields["x"][-1]) for sample in limited.scan()],
            ]

    assert in_child(read) == [list(range(48))] * 4


def test_reading_needs_no_room_in_dev_shm(store):
    numbered(store, 3)
    program = """
        import sys, torch, tqlite  # Some builds of torch need room there to be imported.
        assert open("/dev/shm/full", "wb", buffering=0).write(bytes(2 << 20)) <= 1 << 20
        store = tqlite.open(sys.argv[1], readonly=True)
        dataset = store.dataset("p", batch_size=3)
        dataset.set_epoch(1)
        print([batch["n"].tolist() for batch in tqlite.Loader(dataset)], dataset.indexed()[1])
    """
    mount = 'mount -t tmpfs -o size=1m tmpfs /dev/shm && exec "$@"'
    if os.geteuid() or subprocess.run(["unshare", "--mount", "true"]).returncode:
        pytest.skip("a /dev/shm of its own needs root")
    command = ["unshare", "--mount", "sh", "-c", mount, "-", sys.executable, "-c"]
    done = run([*command, textwrap.dedent(program), store.path])
    assert done.stdout == "[[0, 1, 2]] {'n': tensor(1)}\n"


def test_a_dataset_pickled_on_another_host_reads_this_hosts_files(store, tmp_path, monkeypatch):
    numbered(store, 3)
    pickled = pickle.dumps(store.dataset("p"))
    store.close()
    os.rename(store.path, tmp_path / "elsewhere")
    with pytest.raises(tqlite.StoreNotFoundError, match=store.path):
        list(pickle.loads(pickled))
    shutil.copytree(tmp_path / "elsewhere", store.path)
    assert numbers(pickle.loads(pickled)) == [0, 1, 2]
    monkeypatch.setenv("TQLITE_DISK", "shared")
    samples = iter(pickle.loads(pickled))
    os.truncate(next(Path(store.path, "segments").glob("*.seg")), 0)
    with pytest.raises(tqlite.DamagedError, match="truncated"):  # On a local disk, a bus error.
        next(samples)
    shutil.copytree(tmp_path / "elsewhere", store.path, dirs_exist_ok=True)


@pytest.mark.parametrize("sync", [True, False])
def test_the_catalog_forgets_fields_that_no_sample_has(path, monkeypatch, sync):
    monkeypatch.setattr(shapes, "SPARE", 20)
    with tqlite.open(path, sync=sync) as store:
        store.kv_put("stays", "p", {"grid": torch.ones(2, 3)})
        store.kv_put("varied", "p", {"grid": torch.ones(2, 4)})
        for n in range(200):
            store.kv_put("k", "p", {f"field {n}": n})
            store.kv_clear("k", "p")
        with contextlib.closing(sqlite3.connect(f"{path}/catalog-0.db")) as db:
            counts = "SELECT (SELECT count(*) FROM layouts), (SELECT count(*) FROM shapes)"
            [(schemas, fields)] = db.execute(counts).fetchall()
        assert (schemas, fields < 25) == (1, True)
        assert store.kv_batch_get("stays", "p")["grid"].offsets().tolist() == [0, 3]


def test_upkeep_that_keeps_failing_says_so(store, monkeypatch, caplog):
    def fail(_):
        raise OSError(errno.EIO, "the disk is failing")

    monkeypatch.setattr(upkeep, "reclaim", fail)
    monkeypatch.setattr(upkeep, "TICK", 0.01)
    store.kv_put("a", "p", {"x": 1})
    eventually(lambda: caplog.records)
    assert caplog.records[0].levelno == logging.WARNING
    assert "3 times in a row, and is tried again: [Errno 5] the disk is failing" in caplog.text


def test_no_statement_numbers_its_variables():
    """Python 3.12.0 to 3.12.3 take `?1` for a name, and warn."""
    source = "".join(file.read_text() for file in (ROOT / "tqlite").rglob("*.py"))
    assert re.findall(r"\?\d", source) == []
