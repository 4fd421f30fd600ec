"""Damage from outside gives an error or the right value: no crash, no hang, no huge allocation."""

import collections
import contextlib
import itertools
import os
import random
import resource
import shutil
import sqlite3
import time
from pathlib import Path

import pytest
import torch
from support import (
    FORK,
    Child,
    cli,
    column,
    contents,
    in_child,
    memory,
    misdirect_index,
    same,
    segments,
    sql,
)
from test_values import OBJECTS

import tqlite
from tqlite.catalog import reads
from tqlite.tensors import assemble, encode
from tqlite.values import objects


@pytest.fixture
def closed(path):
    """A closed store with raw, compressed and object values in two segments, and what it holds."""
    for number, compression in enumerate([False, "zstd"]):
        with tqlite.open(path, compression=compression) as store:
            keys = [f"{number}-{n}" for n in range(12)]
            fields = {
                "x": [torch.arange(20 + n) for n in range(12)],
                "o": [{"t": torch.ones(n), "s": ("é" * 80, n)} for n in range(12)],
            }
            store.kv_batch_put(keys, "p", fields, [{"n": n} for n in range(12)])
            expected = contents(store)
    return expected


def flip(file, offset, mask=0x10):
    with open(file, "r+b") as opened:
        opened.seek(offset)
        byte = opened.read(1)[0]
        opened.seek(offset)
        opened.write(bytes([byte ^ mask]))


def with_little_memory(function):
    def limited():
        resource.setrlimit(resource.RLIMIT_AS, (memory("VmSize") + (1 << 30),) * 2)
        return function()

    return in_child(limited)


def test_verify_names_the_damaged_value_and_the_rest_stays_readable(closed, path):
    flip(segments(path)[0], 20 * 8 + 3)
    with tqlite.open(path) as store:
        for _ in range(2):  # Compaction moves damage along, and does not hide it.
            assert [problem[1:] for problem in store.verify()] == [("p", "0-1", "x")]
            for read in (
                lambda: store.kv_batch_get(list(store.kv_list()["p"]), "p"),
                lambda: list(store.dataset("p", batch_size=5)),
                lambda: list(store.dataset("p", keys=list(store.kv_list()["p"])[:12])),
                lambda: list(store.dataset("p", fields={"y": ("x", slice(3))})),
                lambda: store.dataset("p").indexed()[1],
                lambda: list(store.scan()),
                lambda: store.stats(),
                lambda: store.export_to(f"{path}.jsonl"),
            ):
                with pytest.raises(tqlite.DamagedError, match="'x' of key '0-1' in partition 'p'"):
                    read()
            assert same(
                column(store, ["0-0", "0-2"], "p", "x"), [torch.arange(20), torch.arange(22)]
            )
            store.compact()
            store.compact(compress=True)
    assert "'x' of key '0-1'" in cli("verify", path, status=1).stdout
    cli("clear", path, "p", "0-1")
    assert "ok" in cli("verify", path).stdout


@pytest.mark.parametrize("harm", ["truncated", "missing"])
def test_a_segment_that_is_cut_or_gone_is_an_error_even_once_mapped(closed, path, harm):
    with tqlite.open(path) as store:
        keys, dataset = list(store.kv_list()["p"]), store.dataset("p", batch_size=4)
        raw = store.dataset("p", keys=keys[:12], fields="x").indexed()
        store.kv_batch_get(keys, "p")
        raw[0]
        os.truncate(segments(path)[0], 0) if harm == "truncated" else segments(path)[0].unlink()
        reads = [
            lambda: store.kv_batch_get(keys, "p"),
            lambda: store.kv_batch_get(keys[0], "p"),
            lambda: list(dataset),
            lambda: raw[0],
            lambda: list(store.dataset("p")),
        ]
        for read in reads:
            with pytest.raises(tqlite.DamagedError, match=harm):
                read()
        store.compact()
        assert len(store.verify()) == 24
        assert same(column(store, "1-0", "p", "x"), [torch.arange(20)])


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda path: sql(path, "PRAGMA user_version = 99"), "format 99.*upgrade"),
        (
            lambda path: sql(
                path, "CREATE TRIGGER t AFTER INSERT ON samples BEGIN DELETE FROM samples; END"
            ),
            "damaged",
        ),
        (lambda path: Path(path, "catalog-0.db").write_bytes(b"junk" * 999), "damaged"),
        (lambda path: os.truncate(f"{path}/catalog-0.db", 0), "damaged"),
        (lambda path: os.truncate(f"{path}/catalog-0.db", 9000), "damaged"),
        (lambda path: os.unlink(f"{path}/catalog-0.db"), "catalog is missing"),
    ],
)
def test_a_damaged_or_newer_catalog_is_a_clear_error(closed, path, harm, message):
    harm(path)
    for readonly in (True, False):
        with pytest.raises(tqlite.TqliteError, match=message):
            tqlite.open(path, readonly=readonly)
    cli("ls", path, status=1)
    assert len(segments(path)) == 2


@pytest.mark.parametrize("key", ["0-0", "1-0", "1-11"])
@pytest.mark.parametrize("change", ["seal = seal + 1", "extents = x'00'"])
def test_a_dataset_names_a_damaged_row_of_any_page(closed, path, monkeypatch, change, key):
    monkeypatch.setattr(reads, "LARGE_PAGE", 5)
    sql(path, f"UPDATE samples SET {change} WHERE key = '{key}'")
    named = pytest.raises(tqlite.DamagedError, match=f"key '{key}' in partition 'p'")
    with tqlite.open(path, readonly=True) as store, named:
        store.dataset("p")


@pytest.mark.parametrize(
    ("change", "key"),
    [
        ("""tag = '{"n":2}'""", "0-1"),
        ("key = 'other'", "other"),
        ("extents = (SELECT extents FROM samples WHERE key = '0-2')", "0-1"),
        ("seal = NULL", "0-1"),
    ],
)
def test_a_changed_key_tag_or_extent_is_found_and_can_be_cleared(closed, path, change, key):
    sql(path, f"UPDATE samples SET {change} WHERE key = '0-1'")
    with tqlite.open(path) as store:
        for _ in range(2):  # Compaction does not make it look sound.
            assert [problem[1:3] for problem in store.verify()] == [("p", key)]
            for read in (
                lambda: list(store.scan()),
                lambda: list(store.dataset("p", tags="n")),
                lambda: store.kv_put(key, "p", tag={"more": 1}),
                store.kv_list if "tag" in change else lambda: store.kv_batch_get(key, "p"),
            ):
                with pytest.raises(tqlite.DamagedError, match=f"key '{key}' in partition 'p'"):
                    read()
            store.kv_clear("0-0", "p")
            store.compact()
        store.kv_clear(key, "p")
        store.compact()
        assert (len(contents(store)), store.verify()) == (22, [])


@pytest.mark.parametrize("keep", [False, True])
def test_clearing_a_row_that_overstates_its_size_frees_no_other_value(path, keep):
    with tqlite.open(path, keep_cleared=keep) as store:
        store.kv_batch_put(["a", "b", "c"], "p", {"x": torch.ones(3, 128, dtype=torch.int64)})
    as_if_three = "CAST(substr(extents, 1, 16) || x'000c' || substr(extents, 19) AS BLOB)"
    sql(path, f"UPDATE samples SET extents = {as_if_three} WHERE key = 'a'")
    with tqlite.open(path) as store:
        store.kv_clear("a", "p")
        store.compact(drop_cleared=True)
        assert (len(contents(store)), store.verify()) == (2, [])


def test_a_damaged_index_neither_gives_nor_clears_another_keys_sample(closed, path):
    misdirect_index(path, "0-1", "0-2")
    with tqlite.open(path) as store:
        for keys in (["0-1"], ["0-1", "0-2"], ["0-0", "0-2"]):
            with pytest.raises(tqlite.DamagedError, match="its entry in the catalog"):
                store.kv_batch_get(keys, "p")
        store.kv_clear("0-1", "p")
        assert "0-2" in store.kv_list()["p"]
        assert store.verify()


@pytest.mark.parametrize("verify", [False, True])
@pytest.mark.parametrize("window", [slice(9000, 9003), slice(-700, None), 20_000, slice(0, 0)])
def test_a_window_is_checked_by_its_own_pages(path, window, verify):
    rows = [torch.arange(30_000 + n, dtype=torch.int32) + n for n in range(9)]
    rows.append(torch.arange(20_001, dtype=torch.int32) * 0)
    with tqlite.open(path) as store:
        store.kv_batch_put(list(map(str, range(10))), "p", {"x": rows})
    [file], first = segments(path), rows[0][window].reshape(-1)[:1].tolist()
    with tqlite.open(path, readonly=True, verify=verify) as store:

        def windows():
            return store.dataset("p", fields={"x": ("x", window)})

        flip(file, 4 * 3000)  # Outside the window.
        used = windows()
        for _ in range(2):
            assert same([sample["x"] for sample in used], [row[window] for row in rows])
        for element in first:
            flip(file, 4 * element)
            for dataset in (used, windows()):
                with pytest.raises(tqlite.DamagedError, match="key '0'"):
                    list(dataset)


def test_verify_finds_damaged_page_sums(path):
    with tqlite.open(path) as store:
        store.kv_put("a", "p", {"x": torch.arange(10_000)})
        flip(segments(path)[0], 80_000 + 9)
        assert [problem.key for problem in store.verify()] == ["a"]


def test_a_copy_of_a_live_store_gives_an_error_or_the_right_values(store, tmp_path):
    def write():
        for n in itertools.count():
            store.kv_put(str(n), "p", {"x": torch.full((100,), n + 1)})
            started.set()

    started, errors = FORK.Event(), 0
    writer = Child(write)
    assert started.wait(30)
    for n in range(12):
        copy = tmp_path / f"copy-{n}"
        for name in ("segments", "."):  # The values first, so that the catalog is ahead of them.
            os.makedirs(copy / name, exist_ok=True)
            for file in filter(Path.is_file, Path(store.path, name).iterdir()):
                shutil.copy(file, copy / name)
            time.sleep(0.003)
        try:
            with tqlite.open(copy, readonly=True) as copied:
                batch = next(iter(copied.dataset("p", batch_size=1 << 20, with_keys=True)))
            assert (torch.tensor(list(map(int, batch["_key"]))) + 1 == batch["x"].T).all()
        except tqlite.DamagedError:
            errors += 1
    writer.kill()
    assert errors


def test_verify_finds_totals_that_do_not_match(closed, path):
    sql(path, "UPDATE segments SET live = live + 1")
    assert "totals" in cli("verify", path, status=1).stdout


def test_flipped_bytes_in_segments_give_an_error_or_the_right_value(closed, path, full):
    def fuzz():
        rng, noticed = random.Random(0), 0
        with (
            tqlite.open(path, readonly=True) as mapping,
            tqlite.open(path, readonly=True, verify=True) as reading,
        ):
            assert mapping.info()["dead_bytes"] == 0  # So every byte is one of a value.
            for _ in range(3000 if full else 150):
                file = rng.choice(segments(path))
                place = (file, rng.randrange(file.stat().st_size), rng.randrange(1, 256))
                flip(*place)
                store = rng.choice([mapping, reading])
                if problems := store.verify():
                    noticed += 1
                    for read in (contents, lambda store: list(store.dataset("p", batch_size=9))):
                        with pytest.raises(tqlite.DamagedError, match=problems[0].key):
                            read(store)
                else:  # A compressed frame has bits that do not matter.
                    assert same(contents(store), closed)
                flip(*place)
        assert noticed > 100

    with_little_memory(fuzz)


def test_damaged_extents_give_an_error_or_the_right_value(closed, path, tmp_path, full):
    def fuzz():
        rng, errors, keys = random.Random(0), 0, [key for _, key in closed]
        for _ in range(2000 if full else 120):
            copy = shutil.copytree(path, tmp_path / "copy")
            with contextlib.closing(sqlite3.connect(copy / "catalog-0.db")) as db, db:
                row, extents = rng.choice(db.execute("SELECT row, extents FROM samples").fetchall())
                db.execute(
                    "UPDATE samples SET extents = ? WHERE row = ?", (mutated(extents, rng), row)
                )
            with tqlite.open(copy, readonly=True) as store:
                for read in (
                    lambda: store.kv_batch_get(keys, "p"),
                    lambda: contents(store),
                    lambda: list(store.dataset("p", batch_size=9)),
                ):
                    try:
                        read()
                    except tqlite.DamagedError:
                        errors += 1
                        assert store.verify()
                    else:
                        assert same(contents(store), closed)
            shutil.rmtree(copy)
        return errors

    assert with_little_memory(fuzz) > 100


def mutated(data, rng, alphabet=range(256)):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at, kind = rng.randrange(len(data) + 1), rng.random()
        data[at : at + (kind < 0.9)] = [rng.choice(alphabet)] * (
            1 if kind < 0.8 else rng.choice([0, 9])
        )
    return bytes(data)


def test_the_object_decoder_refuses_malformed_bytes(full):
    from PIL import Image

    encoder = objects.Encoder(other=encode.raw_tensor)
    seeds = [encoder.encode(value) for value in [*OBJECTS, Image.new("P", (3, 2))]]

    def fuzz():
        rng, refused = random.Random(0), 0
        for _ in range(1_000_000 if full else 30_000):
            data = mutated(rng.choice(seeds), rng, rng.choice([range(256), b'0123456789-,[]{}".e']))
            try:
                objects.decode(
                    [memoryview(data)], lambda raw: assemble.opened(raw, allow_pickle=False)
                )
            except tqlite.DamagedError:
                refused += 1
        return refused

    assert with_little_memory(fuzz) > 10_000


def test_malformed_expressions_are_refused(store, full):
    store.kv_put("k", "p", {"v": torch.ones(2), "o": {"n": [1]}}, {"a": {"b": [1]}, "s": "x"})
    seeds = [
        b"not a.b[0] > -1.5 and (s in ('x', 2) or tag['k'] is None)",
        b"sum(v) * len(o.n) / v[-1] - 1 > field['o'].n[0] or key.startswith(s)",
    ]
    rng, outcomes = random.Random(0), collections.Counter()
    for _ in range(200_000 if full else 5000):
        text = mutated(rng.choice(seeds), rng, b" ()[]{}'\".,-<>=!av1*/:").decode()
        try:
            outcomes[len(store.kv_list("p", where=text)["p"])] += 1
        except tqlite.InvalidInputError:
            outcomes["refused"] += 1
    assert outcomes["refused"] > 1000 and outcomes[0] and outcomes[1]
