import gc
import multiprocessing
import os

import pytest
import torch

import tqlite
from tqlite.disk import appender

torch.set_num_threads(1)  # OpenMP's threads do not survive the forks that these tests make.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["PYTHONWARNINGS"] = "error::DeprecationWarning:/tqlite.*/"  # For programs that we start.

# As in a program that imports these in its main module. Each worker would take seconds otherwise.
multiprocessing.set_forkserver_preload(
    [
        "support",
        "tensordict",
        "torchdata.stateful_dataloader",
        "tqlite.data.mapping",
        "tqlite.store",
    ]
)


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run the fault tests at their full counts")


def pytest_collection_finish():
    gc.freeze()  # Or each collection, and each fork after one, would go through all of torch.


def pytest_sessionfinish():
    gc.unfreeze()  # Or torch's compiler reports its objects as leaked.


@pytest.fixture
def full(request):
    return request.config.getoption("--full")


@pytest.fixture
def path(tmp_path):
    return str(tmp_path / "store")


@pytest.fixture
def store(path):
    """An open store, which must be sound when the test is over."""
    with tqlite.open(path) as opened:
        yield opened
    with tqlite.open(path, readonly=True) as reopened:
        assert reopened.verify() == []


@pytest.fixture
def small_segments(monkeypatch):
    monkeypatch.setattr(appender, "_LARGEST_SEGMENT", 1 << 18)


@pytest.fixture(autouse=True)
def no_current_store(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("TQLITE_KEY_FILE", str(tmp_path_factory.getbasetemp() / "key"))
    for name in ("TQLITE_PATH", "TQLITE_OPTIONS", "TQLITE_DISK", "RANK", "WORLD_SIZE", "COLUMNS"):
        monkeypatch.delenv(name, raising=False)
    yield
    tqlite.close()
