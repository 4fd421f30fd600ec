"""Power cuts: the image of a mounted ext4 filesystem is copied, which drops what was not synced."""

import contextlib
import itertools
import os
import random
import shutil
import subprocess
import time

import pytest
import workload
from support import FORK, Child, fingerprint, in_child, mounted

import tqlite
from tqlite.disk import files


@contextlib.contextmanager
def after_a_power_cut(folder, act):
    """Yields the store's path on what the disk held when `act(path)` returned."""
    if not shutil.which("mkfs.ext4"):
        pytest.skip("needs mkfs.ext4")
    image, copy = folder / "disk.img", folder / "cut.img"
    image.unlink(missing_ok=True)
    subprocess.run(
        ["mkfs.ext4", "-q", "-E", "lazy_journal_init=1", image, "48M"],
        check=True,
        capture_output=True,
    )
    with mounted(folder / "before", "-o", "loop,commit=600,noinit_itable", image) as point:
        act(f"{point}/store")
        subprocess.run(["cp", "--sparse=always", image, copy], check=True)
    with mounted(folder / "after", "-o", "loop", copy) as point:
        yield f"{point}/store"


def interrupted(seed, acknowledged, **options):
    def act(path):
        rng = random.Random(seed)
        tqlite.open(path).close()
        child, wanted = (
            Child(lambda: (workload.work(path, seed, acknowledged, **options), time.sleep(60))),
            rng.randrange(5, 40),
        )
        while acknowledged.value < wanted and child.process.is_alive():
            time.sleep(0.0005)
        time.sleep(rng.random() * 0.005)
        child.kill()
        if not options.get("sync", True):
            # The worst order: the catalog reaches the disk, and the values do not.
            files.sync_path(f"{path}/catalog-0.db-wal")

    return act


def cut_and_check(folder, seed):
    acknowledged = FORK.RawValue("i")
    with after_a_power_cut(folder, interrupted(seed, acknowledged)) as path:
        assert workload.recovered(path) in workload.states(seed, acknowledged.value + 1)[-2:], seed


def test_acknowledged_writes_survive(tmp_path, full):
    for seed in range(100 if full else 6):
        cut_and_check(tmp_path, seed)


def test_that_test_fails_without_the_sync(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "sync", lambda fd: None)
    with pytest.raises((AssertionError, OSError)):
        for seed in range(6):
            cut_and_check(tmp_path, seed)


def is_but_for_clears(live, state, cleared):
    """Whether all keys are as of that one moment. Samples that were cleared since may stay so."""
    return live == {
        key: sample for key, sample in state.items() if key in live or key not in cleared
    }


def test_half_a_put_would_be_noticed():
    before, after = {"a": 1, "b": 1}, {"a": 2, "b": 2}
    assert not any(is_but_for_clears({"a": 2, "b": 1}, state, {"b"}) for state in (before, after))
    assert not is_but_for_clears({"a": 2}, after, set())


def test_without_sync_recent_puts_may_go_but_no_byte_is_wrong(tmp_path, full):
    rolled_back = 0
    for seed in range(100 if full else 8):
        acknowledged = FORK.RawValue("i")
        with after_a_power_cut(tmp_path, interrupted(seed, acknowledged, sync=False)) as path:
            before = fingerprint(path)
            tqlite.open(path, readonly=True).close()
            assert fingerprint(path) == before
            live, _ = workload.recovered(path)
        done = list(itertools.islice(workload.operations(seed), acknowledged.value))
        begun = list(itertools.islice(workload.operations(seed), acknowledged.value + 1))
        flushed = max((step for step, kind, _, _ in done if kind == "flush"), default=0)
        possible = [state for state, _ in workload.states(seed, len(done) + 1)[flushed:]]
        cleared = {
            key for step, kind, keys, _ in begun[flushed:] if kind == "clear" for key in keys
        }
        assert any(is_but_for_clears(live, state, cleared) for state in possible), seed
        rolled_back += live not in possible[-2:]
    assert rolled_back


def test_flushed_buffer_rows_survive(tmp_path):
    def act(path):
        def fill():
            buffer = tqlite.open(path).from_schema("sim", batch_size=[2000])
            buffer[1500] = {"x": [1, 2, 3]}
            buffer.flush()
            os._exit(0)

        Child(fill).process.join()

    with after_a_power_cut(tmp_path, act) as path:
        assert in_child(lambda: tqlite.open(path).buffer("sim")[1500]["x"].tolist()) == [1, 2, 3]
