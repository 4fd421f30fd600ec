"""`Store.map`."""

import multiprocessing
import os
import signal
import time
import warnings

import numpy as np
import pytest
import torch
from support import Child, eventually, rows

import tqlite

KEYS = list(map(str, range(50)))
TEXTS = ["a" * (n % 5) for n in range(50)]


@pytest.fixture
def texts(store):
    store.kv_batch_put(KEYS, "p", {"text": TEXTS}, [{"n": n} for n in range(50)])
    return store


def tokenised(batch):
    return {"ids": [list(text.encode()) for text in batch["text"]]}


def check_tokens(store):
    ids = store.kv_batch_get(KEYS, "p", "ids")["ids"]
    assert ids.dtype == torch.int64
    assert [row.tolist() for row in rows(ids)] == [list(text.encode()) for text in TEXTS]


@pytest.mark.parametrize("processes", [1, 2])
def test_it_adds_tensors_to_the_samples_that_lack_them(texts, processes):
    options = {"outputs": ["ids", "pid"], "batch_size": 4, "processes": processes}

    def function(batch):
        return tokenised(batch) | {"pid": [os.getpid()] * len(batch["text"])}

    assert texts.map("p", function, where="n < 10", **options) == 10
    moves = []
    assert texts.map("p", function, progress=lambda *move: moves.append(move), **options) == 40
    assert moves == [(done, 40) for done in range(4, 41, 4)]
    assert texts.map("p", function, **options) == 0
    check_tokens(texts)
    assert len(set(texts.kv_batch_get(KEYS[10:], "p")["pid"].tolist())) == processes


def test_arrays_become_tensors_and_other_columns_stay_as_they_are(texts):
    def function(batch):
        sizes = list(map(len, batch["text"]))
        batch["ones"] = [np.ones(size, np.int16) for size in sizes]
        batch["maybe"] = [size or None for size in sizes]
        return batch

    assert texts.map("p", function, outputs=["ones", "maybe"]) == 50
    batch = texts.kv_batch_get(KEYS[:3], "p")
    assert (batch["ones"].dtype, list(batch["maybe"])) == (torch.int16, [None, 1, 2])
    assert sorted(batch.keys()) == ["maybe", "ones", "text"]


def test_a_sample_that_is_cleared_meanwhile_stays_cleared(texts):
    def function(batch):
        texts.kv_clear(batch["_key"][0], "p")
        return tokenised(batch)

    assert texts.map("p", function, outputs="ids", batch_size=10) == 45
    assert len(texts.kv_list("p")["p"]) == 45


@pytest.mark.parametrize(
    ("function", "cause", "processes"),
    [
        (lambda batch: None, "must return a dict", 1),
        (lambda batch: {"other": batch["text"]}, "not returned the outputs 'ids'", 1),
        (lambda batch: {"ids": [1]}, "does not match the length", 1),
        (lambda batch: {"ids": [1]}, "does not match the length", 2),
    ],
)
def test_a_wrong_result_is_an_error(texts, function, cause, processes):
    others = set(multiprocessing.active_children())
    with pytest.raises(tqlite.TqliteError, match=cause) as raised:
        texts.map("p", function, outputs="ids", processes=processes)
    assert set(multiprocessing.active_children()) <= others, raised
    assert list(texts.kv_batch_get(KEYS, "p").keys()) == ["text"]


@pytest.mark.slow
def test_it_goes_on_after_a_kill(texts, path):
    def slow(batch):
        time.sleep(0.01 if int(batch["_key"][0]) < 20 else 60)
        return tokenised(batch)

    def doomed():
        os.setpgid(0, 0)
        with tqlite.open(path) as store:
            store.map("p", slow, outputs="ids", batch_size=5, processes=2)

    child = Child(doomed)
    eventually(lambda: sum("ids" in each.fields for each in texts.scan("p")) == 20)
    os.killpg(child.process.pid, signal.SIGKILL)
    child.kill()
    assert texts.map("p", tokenised, outputs="ids") == 30
    check_tokens(texts)


def test_its_processes_are_no_forks_of_one_with_threads(texts, recwarn):
    warnings.simplefilter("always")
    assert texts.map("p", tokenised, outputs="ids", processes=2) == 50
    assert [str(each.message) for each in recwarn if "multi-threaded" in str(each.message)] == []
