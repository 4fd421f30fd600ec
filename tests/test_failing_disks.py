"""A disk that is full or fails gives an `OSError`, loses nothing, and can still be cleared."""

import errno
import itertools
import os
import shutil
import sqlite3
import threading

import pytest
import torch
import workload
from support import column, files_of, in_child, mounted

import tqlite
from tqlite import crashpoints
from tqlite.disk import calls

pytestmark = pytest.mark.slow


@pytest.fixture
def small_disk(tmp_path):
    with mounted(tmp_path / "disk", "-t", "tmpfs", "-o", "size=24m", "tmpfs") as point:
        yield point


def put_until_full(store, length):
    keys = []
    with pytest.raises(OSError, match="No space") as caught:
        for n in itertools.count():
            keys += store.kv_put(
                f"{n:0200}", "p", {"x": torch.full((length,), n)} if length else None, {"n": n}
            ).keys
    assert caught.value.errno == errno.ENOSPC
    return keys


def use_up(disk):
    with (
        open(f"{disk}/filler", "ab", buffering=0) as file,
        pytest.raises(OSError, match="No space"),
    ):
        while True:
            file.write(bytes(4096))


@pytest.mark.parametrize("sync", [True, False])
@pytest.mark.parametrize("length", [0, 100, 20000])
def test_a_full_disk_loses_nothing_and_can_be_cleared_and_compacted(small_disk, length, sync):
    path = f"{small_disk}/store"
    with tqlite.open(path, sync=sync) as store:
        keys = put_until_full(store, length)
        use_up(small_disk)
    with tqlite.open(path, sync=sync) as store:
        assert list(store.kv_list()["p"]) == keys
        store.kv_clear(keys[::2], "p")  # No segment dies of this.
        store.compact()
        store.kv_put("more", "p", {"x": torch.ones(length * 20)})
        if length:
            assert shutil.disk_usage(small_disk).free > 2 << 20
            assert [int(row[-1]) for row in column(store, keys[1::2], "p", "x")] == list(
                range(1, len(keys), 2)
            )
        use_up(small_disk)
        store.clear_partition("p")
        assert (store.kv_list(), store.verify()) == ({}, [])


def test_a_put_too_large_for_the_disk_gives_its_space_back(small_disk):
    with tqlite.open(f"{small_disk}/store") as store:
        store.kv_put("0", "p", {"x": torch.ones(3)})
        with pytest.raises(OSError, match="No space"):
            store.kv_batch_put(list(map(str, range(40))), "p", {"x": torch.rand(40, 1 << 18)})
        store.kv_put("1", "p", {"x": torch.ones(3 << 20)})
        assert [len(row) for row in column(store, ["0", "1"], "p", "x")] == [3, 3 << 20]


def test_a_buffer_is_refused_up_front_and_never_ends_in_a_bus_error(small_disk):
    with tqlite.open(f"{small_disk}/store") as store:
        with pytest.raises(OSError, match="No space"):
            store.from_schema("big", {"x": ([1 << 20], torch.float32)}, batch_size=[10])
        assert files_of(f"{small_disk}/store/buffers") == []
        buffer = store.from_schema("fits", {"x": ([1 << 20], torch.float32)}, batch_size=[2])
        use_up(small_disk)
        in_child(buffer.__setitem__, slice(None), {"x": torch.ones(2, 1 << 20)})
        assert buffer["x"].all()
        with pytest.raises(OSError, match="No space"):
            buffer.commit(slice(None))
        buffer.delete()
        store.kv_put("a", "p", {"x": torch.ones(1 << 20)})


CALLS = (
    "open",
    "pwritev",
    "preadv",
    "fdatasync",
    "posix_fallocate",
    "unlink",
    "rename",
    "link",
    "mkdir",
    "sendfile",
)


class Failure:
    """Makes the nth I/O call of a call fail, SQLite's commits among them."""

    def __init__(self, patch, nth):
        self.left = nth
        for name in CALLS:
            patch.setattr(
                os, name, self._failing(getattr(os, name), OSError(errno.EIO, "injected"))
            )
        commit = self._failing(lambda: None, sqlite3.OperationalError("disk I/O error"))
        patch.setattr(crashpoints, "hook", lambda point: point == "commit:before" and commit())

    def _failing(self, call, error):
        def maybe(*args, **kwargs):
            if calls.current() and threading.current_thread().name != "tqlite-upkeep":
                self.left -= 1
                if self.left == 0:
                    raise error
            return call(*args, **kwargs)

        return maybe


@pytest.mark.parametrize(
    "kind", ["put", "clear", "commit", "compact", "compress", "save", "load", "drop", "flush"]
)
def test_a_failure_at_each_io_call_in_turn(tmp_path, small_segments, kind):
    seed = 3
    earlier = list(
        itertools.takewhile(
            lambda operation: operation[0] < 12 or operation[1] != kind, workload.operations(seed)
        )
    )
    [*_, operation] = itertools.islice(workload.operations(seed), len(earlier) + 1)
    before, after = workload.states(seed, len(earlier) + 1)[-2:]
    with tqlite.open(tmp_path / "start" / "store") as store:
        for each in earlier:
            workload.perform(store, each)
    for nth in itertools.count(1):
        folder = shutil.copytree(tmp_path / "start", tmp_path / "attempt")
        with tqlite.open(folder / "store", sync=kind != "flush") as store:
            store.kv_put("unsynced", "other", {"x": 1})
            with pytest.MonkeyPatch.context() as patch:
                failure = Failure(patch, nth)
                try:
                    workload.perform(store, operation)
                    allowed = [after]
                except OSError:
                    allowed = (
                        [before] if kind in ("put", "clear", "commit", "drop") else [before, after]
                    )
            store.kv_put("again", "other", {"x": 1})
            store.clear_partition("other")
        assert workload.recovered(str(folder / "store")) in allowed, nth
        shutil.rmtree(folder)
        if failure.left > 0:
            break
    assert nth > 1


def test_short_writes_are_continued(store, monkeypatch):
    pwrite = os.pwrite
    monkeypatch.setattr(
        os, "pwritev", lambda fd, buffers, offset: pwrite(fd, b"".join(buffers)[:999], offset)
    )
    values = [torch.arange(n % 300) for n in range(1500)]
    store.kv_batch_put(list(map(str, range(1500))), "p", {"x": values})
    assert torch.equal(
        store.kv_batch_get(map(str, range(1500)), "p")["x"].values(), torch.cat(values)
    )
