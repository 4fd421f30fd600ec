"""Stores that the release with format 1 wrote."""

import contextlib
import json
import os
import signal
import subprocess
import sys

import pytest
import torch
from format_1.write import KEYS, fields
from support import (
    ROOT,
    Child,
    cli,
    column,
    contents,
    fingerprint,
    misdirect_index,
    run,
    same,
    segments,
)

import tqlite
from tqlite import crashpoints
from tqlite.engine import hosts

RELEASE = "caa43d3"
STORES = ["closed", "checkpoint", "killed", "unsynced", "shared", "shared-killed"]


@pytest.fixture
def old(tmp_path, monkeypatch):
    monkeypatch.setattr(hosts, "HEARTBEAT_WATCH", 0.01)
    run(["tar", "xzf", ROOT / "tests/format_1/stores.tar.gz", "-C", tmp_path])
    return tmp_path


def assert_whole(store):
    train = {key: sample for (name, key), sample in contents(store).items() if name == "train"}
    assert same(train, {key: ({"step": n}, fields(n)) for n, key in enumerate(KEYS)})
    [kept] = store.scan("old", cleared=True)
    assert (kept.key, kept.tag, kept.fields) == ("gone", {"why": "kept"}, {"x": 1})
    windows = [sample["x"].tolist() for sample in store.dataset(view="short")]
    assert windows == [fields(n)["long"][4000:4003].tolist() for n in range(12)]
    assert store.kv_batch_get("k1", "train", "grid")["grid"].offsets().tolist() == [0, 2]
    assert store.kv_batch_get("k2", "train", "grid")["grid"].offsets().tolist() == [0, 3]
    assert store.buffer("sim")["pos"].tolist() == [[0] * 3, [1] * 3]
    _, consumed = tqlite.TransferQueueClient(store=store).get_consumption_status("task", "train")
    assert consumed.tolist() == [1] * 3 + [0] * 9
    assert store.verify() == []


def assert_resumes(store, old):
    saved = json.loads((old / "loader.json").read_text())
    dataset = store.dataset("train", tags="step", batch_size=2, shuffle=True, with_keys=True)
    dataset.load_state_dict(saved["state"])
    assert [batch["_key"] for batch in dataset] == saved["rest"]


@pytest.mark.parametrize("name", STORES)
def test_it_is_read_whole_and_unchanged(old, name):
    before = fingerprint(old / name)
    with tqlite.open(old / name, readonly=True) as store:
        assert store.info()["format"] == 1
        assert_whole(store)
        assert_resumes(store, old)
        store.save_checkpoint(old / "saved")
    assert "ok" in cli("verify", old / name).stdout
    assert fingerprint(old / name) == before
    with tqlite.open(old / "saved", readonly=True) as saved:
        assert saved.info()["format"] == 2
        assert_whole(saved)


@pytest.mark.parametrize("name", STORES)
def test_its_first_writer_migrates_it_and_leaves_the_values_alone(old, name):
    values = {file: each for file, each in fingerprint(old / name).items() if ".seg" in file}
    with tqlite.open(old / name, readonly=True) as reader, tqlite.open(old / name) as store:
        store.kv_put("new", "other", {"x": torch.ones(3)})
        assert store.info()["format"] == 2
        assert values.items() <= fingerprint(old / name).items()
        assert_whole(reader)
        store.kv_put("k3", "train", {"more": 1})
        assert column(store, "k3", "train", "more") == [1]
        store.drop_fields("train", "more")
        for compress in (False, True):
            store.compact(compress=compress)
            assert_whole(store)
            assert_resumes(store, old)


def test_its_tasks_show_and_go_on_and_its_samples_have_no_times(old):
    for readonly in (True, False):
        with tqlite.open(old / "closed", readonly=readonly) as store:
            [task] = store.tasks()
            assert (task["finished"], task["waiting"], task["oldest_wait"]) == (3, 9, None)
            assert {(each.put_at, each.attempt) for each in store.scan(cleared=True)} == {(None, 0)}
    with tqlite.open(old / "closed") as store, store.claim("train", "task", 2) as meta:
        assert meta.keys == ["k3", "k4"]


def test_its_checkpoint_is_loaded_and_replaced(old, store):
    before = fingerprint(old / "checkpoint")
    assert store.load_checkpoint(old / "checkpoint") == {"step": 11}
    assert fingerprint(old / "checkpoint") == before
    assert_whole(store)
    assert_resumes(store, old)
    store.save_checkpoint(old / "checkpoint", {"step": 12})
    assert store.load_checkpoint(old / "checkpoint") == {"step": 12}
    assert_whole(store)


def test_what_a_power_cut_took_from_it_is_undone(old):
    last = segments(old / "unsynced")[-1]
    last.write_bytes(bytes(last.stat().st_size))
    for readonly in (True, False):
        with tqlite.open(old / "unsynced", readonly=readonly) as store:
            assert list(store.kv_list()["train"]) == KEYS[:8]
            assert (column(store, "k0", "train", "ids")[0].tolist(), store.verify()) == ([0, 0], [])


def test_its_values_are_checked_too(old):
    file = segments(old / "closed")[0]
    file.write_bytes(file.read_bytes().replace(bytes([6, 0, 0, 0]), bytes([6, 1, 0, 0])))
    for readonly in (True, False):
        with tqlite.open(old / "closed", readonly=readonly) as store:
            for read in (lambda: contents(store), lambda: list(store.dataset(view="short"))):
                with pytest.raises(tqlite.DamagedError, match="key 'k1'"):
                    read()


@pytest.mark.parametrize("name", ["closed", "unsynced", "shared-killed"])
def test_a_kill_leaves_it_in_one_format_or_the_other(old, name):
    def killed_at(point):
        crashpoints.hook = lambda name: name == point and os.kill(os.getpid(), signal.SIGKILL)
        tqlite.open(old / name).kv_put("new", "other", {"x": 1})

    for point, format in [("commit:before", 1), ("commit:after", 2)]:
        (child := Child(killed_at, point)).process.join()
        assert child.process.exitcode == -signal.SIGKILL
        with tqlite.open(old / name, readonly=True) as store:
            assert store.info()["format"] == format
            assert_whole(store)
    with tqlite.open(old / name) as store:
        assert_whole(store)


def test_a_damaged_index_gives_no_other_keys_values(old):
    misdirect_index(old / "closed", "k1", "k2")
    with tqlite.open(old / "closed", readonly=True) as store:
        with pytest.raises(tqlite.KeyNotFoundError):
            store.kv_batch_get("k1", "train")
        assert store.verify()


@contextlib.contextmanager
def in_the_release(folder, code):
    """A process of the older tqlite, which has run `code` and waits."""
    archive = subprocess.run(["git", "archive", RELEASE, "tqlite"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("this needs the project's git history")
    subprocess.run(["tar", "x"], input=archive.stdout, cwd=folder, check=True)
    program = f"import sys, tqlite; {code}; print(flush=True); sys.stdin.read()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], cwd=folder, **pipes) as process:
        assert process.stdout.readline() == b"\n"
        yield process
    assert process.returncode == 0


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("closed", "store = tqlite.open('closed')"),
        ("closed", "store = tqlite.open('closed', readonly=True)"),
        ("closed", "pin = __import__('tqlite.disk.locks').disk.locks.Pin('closed')"),
        ("shared", "store = tqlite.open('shared'); store.take_over()"),
    ],
)
def test_it_is_not_migrated_while_the_older_release_has_it_open(old, name, code):
    with in_the_release(old, code):
        with pytest.raises(tqlite.FormatError, match=r"an older tqlite has it open.*readonly=True"):
            tqlite.open(old / name).kv_put("new", "other", {"x": 1})
        with tqlite.open(old / name, readonly=True) as store:
            assert store.info()["format"] == 1
            assert_whole(store)
    with tqlite.open(old / name) as store:
        store.kv_put("new", "other", {"x": 1})
    refusal = run(
        [sys.executable, "-c", f"import tqlite; tqlite.open('{name}')"], cwd=old, status=1
    )
    assert "has format 2, which is newer" in refusal.stderr


def test_a_reader_of_this_release_does_not_hold_up_the_migration(old):
    with tqlite.open(old / "closed", readonly=True) as reader:
        dataset = reader.dataset(view="short")
        code = "import sys, tqlite; tqlite.open(sys.argv[1]).kv_put('new', 'other', tag={})"
        run([sys.executable, "-c", code, old / "closed"])
        assert (reader.kv_list("other"), len(list(dataset))) == ({"other": {"new": {}}}, 12)
