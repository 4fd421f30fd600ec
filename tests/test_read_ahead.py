"""What is fetched from a cold disk. Most tests call every file cold, and record the reads."""

import itertools
import logging
import os
import random
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from support import descriptors, eventually, files_of, in_child, memory, segments
from torch.utils.data import DataLoader

import tqlite
from tqlite.data import ahead, sweeps
from tqlite.disk import cache, guarded, prefetch
from tqlite.disk.prefetch import PIECE, Ranges

ROWS, ROW = 24_000, 2048


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    path = str(tmp_path_factory.mktemp("ahead") / "store")
    with tqlite.open(path) as store:
        for numbers in torch.arange(ROWS).split(4000):
            fields = {"x": numbers.int()[:, None].repeat(1, ROW // 4), "n": numbers}
            store.kv_batch_put(map(str, numbers.tolist()), "p", fields)
    return path


@pytest.fixture
def make(filled):
    def make(**options):
        with tqlite.open(filled, readonly=True) as store:
            return store.dataset("p", **{"batch_size": 100} | options)

    return make


class Reads(list):
    """The file, offset and size of each read that the prefetcher's threads made."""

    def size(self):
        return sum(size for _, _, size in self)


@pytest.fixture
def reads(monkeypatch):
    made, preadv = Reads(), os.preadv

    def recorded(fd, buffers, offset):
        if threading.get_ident() != threading.main_thread().ident:
            made.append((os.readlink(f"/proc/self/fd/{fd}"), offset, len(buffers[0])))
        return preadv(fd, buffers, offset)

    monkeypatch.setattr(os, "preadv", recorded)
    monkeypatch.setattr(prefetch, "are_cold", lambda *_: True)
    monkeypatch.setattr(sweeps, "_MANY", 10 * ROWS)
    return made


@pytest.fixture
def little_room(monkeypatch):
    monkeypatch.setattr(cache, "room", lambda: ROWS * ROW // 2)


def numbers(batches):
    taken = []
    for batch in batches:
        assert (batch["x"] == batch["n"][:, None]).all()
        taken += batch["n"].tolist()
    return taken


@pytest.mark.parametrize("slack", [0, 0.1, 8])
def test_pieces_cover_the_pages_asked_for_and_little_else(slack):
    def pages(ranges):
        spans = [(file, at // 4096, -(-(at + size) // 4096)) for file, at, size in ranges if size]
        return [(file, page) for file, start, end in spans for page in range(start, end)]

    rng = random.Random(0)
    for _ in range(50):
        sizes = rng.choices([0, 1, 2048, 70_000, 3 * PIECE], [2, 9, 9, 3, 1], k=rng.randrange(40))
        asked = [(rng.randrange(1, 4), rng.randrange(4 * PIECE), size) for size in sizes]
        pieces = Ranges(*np.array(asked, np.int64).reshape(-1, 3).T).in_pieces(slack).each()
        needed, read = set(pages(asked)), pages(pieces)
        assert read == sorted(set(read))
        assert needed <= set(read)
        assert len(read) <= (1 + slack) * len(needed)
        assert all(0 < size <= PIECE for _, _, size in pieces)


def test_files_that_left_the_cache_are_found_cold_and_swept(filled, make):
    def read_from_disk():
        return int(Path("/proc/self/io").read_text().split("read_bytes:")[1].split()[0])

    def evict():
        for file in files_of(filled):
            with open(file) as opened:
                os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    evict()
    before, pieces = read_from_disk(), Ranges(*np.array([[1], [0], [32 * PIECE]])).in_pieces(0)
    cold = prefetch.are_cold(prefetch.Segments(filled), pieces)
    if read_from_disk() == before:
        pytest.skip("this disk is memory")
    assert cold
    evict()
    assert sorted(numbers(make(shuffle=True))) == list(range(ROWS))
    assert read_from_disk() - before < 1.3 * ROWS * ROW


@pytest.mark.parametrize("shuffle", [False, True, "blocks"])
@pytest.mark.parametrize("disk", ["local", "shared"])
def test_reading_ahead_changes_no_stream(make, request, monkeypatch, shuffle, disk):
    cached = numbers(make(shuffle=shuffle))
    monkeypatch.setenv("TQLITE_DISK", disk)
    reads = request.getfixturevalue("reads")
    assert numbers(make(shuffle=shuffle)) == cached
    assert reads.size() >= ROWS * ROW
    request.getfixturevalue("little_room")
    assert numbers(make(shuffle=shuffle)) == cached
    assert numbers(DataLoader(make(shuffle=shuffle), None, num_workers=2)) == cached
    assert numbers(DataLoader(make(shuffle=shuffle, batch_size=None), 7)) == cached
    assert numbers(tqlite.Loader(make(shuffle=shuffle), threads=3)) == cached


def test_data_that_fits_is_swept_in_large_pieces_before_the_first_batch(make, reads):
    next(iter(make(shuffle=True)))
    assert ROWS * ROW <= reads.size() < 1.1 * ROWS * ROW
    assert len(reads) < 60


def test_a_sweep_has_a_head_start_only_if_the_whole_store_is_needed(make, reads, monkeypatch):
    started = []
    monkeypatch.setattr(sweeps, "_MANY", ROWS)
    monkeypatch.setattr(sweeps, "Sweep", lambda _, pieces: started.append(pieces.sizes.sum()))
    make(shuffle=False), make(shuffle="blocks"), make(shuffle=True, fields="n")
    make(shuffle=True, keys=["1"]), make(shuffle=True, rank=0, world_size=64)
    make(shuffle=True, fields={"x": ("x", slice(4)), "n": "n"})
    assert started == []
    make(shuffle=True, fields=["x", "n"])
    assert started == [pytest.approx(ROWS * ROW, rel=0.01)]


@pytest.mark.parametrize(("shuffle", "most"), [(True, 4), ("blocks", 1.3), (False, 1.3)])
def test_one_rank_of_eight_reads_little_more_than_its_share(
    make, reads, little_room, shuffle, most
):
    taken = numbers(make(shuffle=shuffle, rank=1, world_size=8))
    assert len(taken) * ROW <= reads.size() <= most * len(taken) * ROW


def test_a_host_that_needs_a_small_share_does_not_sweep(make, reads, monkeypatch):
    monkeypatch.setattr(ahead, "STRETCH_ROWS", 200)
    numbers(make(shuffle=True, rank=0, world_size=64))
    assert reads.size() < ROWS * ROW / 10
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    numbers(make(shuffle=True, rank=0, world_size=64))
    assert reads.size() > ROWS * ROW


def test_what_is_fetched_ahead_is_bounded_and_stops_with_its_reader(make, reads, little_room):
    before, batches = descriptors(), iter(make(shuffle=False))
    next(batches)
    time.sleep(0.2)
    assert reads.size() < ROWS * ROW / 2
    del batches
    eventually(lambda: descriptors() <= before)


def test_only_the_fields_and_rows_in_use_are_fetched(make, reads):
    assert len(list(make(shuffle=True, fields="n"))) == ROWS // 100
    assert 0 < reads.size() < ROWS * ROW / 20
    reads.clear()
    assert make().indexed()[5]["n"] == 5
    assert reads.size() <= 4 * 4096


def test_an_indexed_dataset_fetches_each_batch_at_once(make, reads, little_room):
    loader = DataLoader(make().indexed(), 200, shuffle=True)
    taken = numbers(itertools.islice(loader, 20))
    assert len(taken) * ROW <= reads.size() <= 4 * len(taken) * ROW


def test_page_tables_do_not_grow_with_data_that_is_not_kept(make, reads, little_room, monkeypatch):
    def mapped_in_an_epoch():
        dataset = make(shuffle=False)
        before = memory("RssFile")
        assert numbers(dataset) == list(range(ROWS))
        return memory("RssFile") - before

    mapped_in_an_epoch()
    assert mapped_in_an_epoch() > 0.9 * ROWS * ROW
    monkeypatch.setattr(ahead, "_MOST_MAPPED", 4)
    assert mapped_in_an_epoch() < 0.5 * ROWS * ROW


@pytest.mark.parametrize("workers", [0, 2])
def test_waiting_for_a_full_shuffle_is_logged_once(
    make, reads, little_room, monkeypatch, caplog, workers
):
    preadv = os.preadv

    def slow(*arguments):
        time.sleep(0.002)
        return preadv(*arguments)

    monkeypatch.setattr(os, "preadv", slow)
    monkeypatch.setattr(ahead, "_LONG_WAIT", 0)
    with caplog.at_level(logging.WARNING, "tqlite"):
        for shuffle in (False, "blocks", True):
            assert not caplog.messages
            dataset = make(shuffle=shuffle, rank=0, world_size=4)
            forked = "fork" if workers else None  # So that they have the slow disk too.
            loader = DataLoader(dataset, None, num_workers=workers, multiprocessing_context=forked)
            numbers(loader), numbers(loader)
    [message] = caplog.messages
    assert 'shuffle="blocks"' in message


def test_the_room_is_that_of_the_tightest_container(tmp_path, monkeypatch):
    def group(path, **files):
        (tmp_path / path).mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (tmp_path / path / f"memory.{name}").write_text(f"{text}\n")

    monkeypatch.setattr(cache, "_GROUPS", str(tmp_path))
    monkeypatch.setattr(cache, "_MEMBERSHIP", str(tmp_path / "membership"))
    assert cache.room() > 1 << 20
    (tmp_path / "membership").write_text("0::/pod/job\n")
    cached = "active_file 100\ninactive_file 200"
    group("pod/job", max="max", high="max", current=500, stat=cached)
    group("pod", max=1000, high="max", current=500, stat=cached)
    assert cache.room() == 600
    (tmp_path / "membership").write_text("3:cpu:/other\n4:memory:/unseen/from/inside\n")
    cached = "total_active_file 0\ntotal_inactive_file 100"
    group("memory", limit_in_bytes=1000, usage_in_bytes=700, stat=cached)
    assert cache.room() == 300


@pytest.fixture
def shared(path, monkeypatch):
    monkeypatch.setenv("TQLITE_DISK", "shared")
    with tqlite.open(path) as store:
        numbers = torch.arange(30_000)
        fields = {"x": numbers.int()[:, None].repeat(1, 64), "n": numbers}
        store.kv_batch_put(map(str, numbers.tolist()), "p", fields)
    with tqlite.open(path, readonly=True) as store:
        yield store


def test_gets_and_scans_of_a_shared_disk_read_in_few_pieces(shared, reads):
    def of(part):
        return [size for file, _, size in reads if part in file]

    shared.kv_batch_get("7", "p")
    assert not reads
    keys = [str(n * 101) for n in range(256)]
    assert numbers([shared.kv_batch_get(keys, "p", layout="dense")]) == list(map(int, keys))
    catalog = max(Path(shared.path, "hosts").glob("published-*"))
    assert sum(of("published")) >= catalog.stat().st_size
    assert 0 < len(of("segments")) < 20
    reads.clear()
    assert sum(map(len, shared.scan("p").batches())) == 30_000
    assert sum(of("published")) >= catalog.stat().st_size
    assert sum(of("segments")) >= 30_000 * 256
    assert len(reads) < 60


@pytest.mark.skipif(not guarded.is_possible(), reason="such disks are not mapped here")
def test_a_shared_file_that_shrinks_under_its_mapping_is_an_error(shared):
    def read():
        batches = iter(shared.dataset("p", batch_size=100, shuffle=True))
        next(batches)
        assert f"{shared.path}/segments" in Path("/proc/self/maps").read_text()
        os.truncate(segments(shared.path)[0], 4096)
        with pytest.raises(tqlite.DamagedError, match="truncated"):
            next(batches)

    in_child(read)
