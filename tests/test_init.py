"""The module-level functions, and one program on one store."""

import asyncio
import os
import pickle

import pytest
from support import in_child, python, rows

import tqlite as tq


def test_the_path_is_the_argument_then_conf_then_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("TQLITE_PATH", str(tmp_path / "env"))
    conf = {"path": str(tmp_path / "conf"), "backend": {"SimpleStorage": {"total_storage_size": 1}}}
    for arguments, name in (
        ({"conf": conf, "path": tmp_path / "arg"}, "arg"),
        ({"conf": conf}, "conf"),
        ({}, "env"),
    ):
        tq.init(**arguments)
        assert tq.current_store().path == str(tmp_path / name)
        tq.close()


def test_with_no_path_each_run_starts_empty(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        tq.init()
        tq.init()
        assert tq.kv_list() == {}
        tq.kv_put("a", "p", {"x": 1})
        tq.close()
    assert len(os.listdir("tqlite-runs")) == caplog.text.count("tqlite-runs") == 2


def test_reopening_says_how_many_samples_there_are(path, caplog):
    for _ in range(2):
        tq.init(path=path)
        meta = asyncio.run(tq.async_kv_batch_put(["a", "b"], "p", {"x": [1, 2]}))
        assert rows(pickle.loads(pickle.dumps(tq.kv_batch_get_by_meta))(meta).get("x")) == [1, 2]
        tq.close()
    assert caplog.text.count("holds 2 samples") == 1


def test_one_program_never_splits_across_stores(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(RuntimeError, match="init"):
        tq.kv_list()
    with pytest.raises(AssertionError, match="child process was given no store"):
        in_child(tq.init)
    with monkeypatch.context() as patch:
        patch.setenv("TQLITE_PATH", "typo")
        with pytest.raises(FileNotFoundError):
            tq.kv_list()
    with monkeypatch.context() as patch:
        patch.setenv("TORCHELASTIC_RUN_ID", "job")
        with pytest.raises(ValueError, match="torchrun"):
            tq.init()
    tq.init(path="first")
    with pytest.raises(ValueError, match="already open"):
        tq.init(path="second")
    assert os.listdir() == ["first"]


def test_a_subprocess_attaches_by_a_bare_init(path):
    tq.init(path=path, sync=False)
    python("import tqlite as tq; tq.init(); tq.kv_put('a', 'p', tag={'n': 1})")
    assert tq.kv_list() == {"p": {"a": {"n": 1}}}


def test_an_exit_handler_can_still_put(path):
    code = """
        import atexit, sys, tqlite as tq
        atexit.register(lambda: tq.kv_put("last", "p", {"x": bytes(1 << 21)}))
        tq.init(path=sys.argv[1])
        tq.kv_put("first", "p", {"x": 1})
    """
    python(code, path)
    with tq.open(path) as store:
        assert (list(store.kv_list()["p"]), store.verify()) == (["first", "last"], [])


def test_init_returns_the_defaults_with_conf_over_them(path):
    code = """
        import sys, tqlite as tq
        conf = tq.init({"backend": {"SimpleStorage": {"total_storage_size": 9}}}, path=sys.argv[1])
        storage = conf.backend[conf.backend.storage_backend]
        print(conf.controller.polling_mode, storage.total_storage_size, storage["zmq_info"])
    """
    assert python(code, path) == "False 9 None\n"


def test_a_jobs_settings_stand_while_it_lives(path, caplog):
    def polls(conf=None):
        return tq.init(conf, path=path)["controller"]["polling_mode"]

    blocking = {"controller": {"polling_mode": False, "sampler": "RankAwareSampler"}}
    outsider = f"import sys, tqlite; tqlite.init({blocking}, path=sys.argv[1])"
    assert polls({"controller": {"polling_mode": True}})
    python(outsider, path, env={"TQLITE_PATH": "", "TQLITE_OPTIONS": "{}"})
    assert in_child(polls, blocking)
    assert polls(blocking)
    assert "the polling_mode and sampler given to init is ignored" in caplog.text
    assert tq.get_client().get_meta(["x"], 1, "p", task_name="t").size == 0
    with tq.open(path):  # It is open here, but the job is over.
        tq.close()
        assert not polls()
