"""Reading needs no write access, sees every commit, and changes no file."""

import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest
import torch
from support import Child, cli, column, fingerprint, in_child, mounted

import tqlite


@pytest.fixture(
    params=["closed", "killed", "killed unsynced", "no side files", "no index", "bare log"]
)
def written(request):
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        path = f"{folder}/store"

        def write():
            store = tqlite.open(path, sync=request.param != "killed unsynced")
            for n in range(5):
                store.kv_put(str(n), "p", {"x": torch.tensor(n)})
            header = Path(path, "catalog-0.db-wal").read_bytes()[:32]
            if request.param in ("closed", "no side files", "bare log"):
                store.close()
            if request.param == "bare log":  # As a kill at the start of a commit leaves it.
                Path(path, "catalog-0.db-wal").write_bytes(header)
            os.kill(os.getpid(), signal.SIGKILL)

        Child(write).process.join()
        for suffix in {"no side files": ("wal", "shm"), "no index": ("shm",)}.get(
            request.param, ()
        ):
            os.unlink(f"{path}/catalog-0.db-{suffix}")
        yield path


def read_everything(path):
    with tqlite.open(path, readonly=True) as store:
        assert column(store, list(store.kv_list()["p"]), "p", "x") == list(range(5))
        assert [int(sample["x"]) for sample in store.dataset("p")] == list(range(5))
        assert (store.verify(), store.info()["samples"]) == ([], 5)
    assert len(cli("ls", path, "p").stdout.splitlines()) == 6


def test_a_copy_reads_whole_and_unchanged(written):
    copy = shutil.copytree(written, written + "-copy")
    before = fingerprint(copy)
    read_everything(copy)
    assert fingerprint(copy) == before


def test_a_read_only_mount(written, tmp_path):
    with mounted(tmp_path / "mount", "-o", "bind,ro", written) as point:
        read_everything(point)
        with pytest.raises(PermissionError, match="readonly=True"):
            tqlite.open(point)


@pytest.mark.skipif(os.geteuid() != 0, reason="changing the user needs root")
def test_another_user(written):
    def as_nobody():
        os.setuid(65534)
        read_everything(written)
        with pytest.raises(PermissionError, match="readonly=True"):
            tqlite.open(written)

    read_everything(written)  # Imports what it needs, from files that only we may be able to read.
    in_child(as_nobody)


def test_a_reader_sees_a_writer_that_starts_later(written):
    with tqlite.open(written, readonly=True) as reader:
        for name in ("child", "child again"):
            in_child(lambda name=name: tqlite.open(written).kv_put(name, "p", {"x": 1}).keys)
            assert column(reader, name, "p", "x") == [1]
        with tqlite.open(written) as writer:
            writer.kv_put("here", "p", {"x": 2})
            assert column(reader, "here", "p", "x") == [2]
