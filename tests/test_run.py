"""`tqlite run`."""

import os
import signal
import subprocess
import sys

import pytest
from support import TQLITE, cli_json, python, run

PROGRAM = """
import subprocess, sys
import transfer_queue as tq
from transfer_queue import KVBatchMeta
from transfer_queue.sampler.base import BaseSampler

tq.init({"backend": {"storage_backend": "SimpleStorage"}})
tq.kv_put("parent", "p", tag={"version": tq.__version__, "endpoint": tq.get_metrics_endpoint()})
child = "import transfer_queue as tq; tq.kv_batch_put(['child', 'used'], 'p', tags=[{}, {}])"
subprocess.run([sys.executable, "-c", child], cwd="/", check=True)
tq.kv_clear("used", "p")
tq.close()
sys.exit(3)
"""


def launch(path, *options, code=PROGRAM, status=3):
    return run(
        [*TQLITE, "run", path, *options, "--", sys.executable, "-c", code], status=status
    ).stderr


def test_an_unchanged_program_and_its_children_leave_a_store(path):
    said = launch(path)
    assert "holds 2 samples" in said
    assert "--keep-cleared" in said
    assert {row["key"]: row["tag"] for row in cli_json("ls", path, "p")} == {
        "parent": {"version": "0.1.11", "endpoint": None},
        "child": {},
    }
    assert "pass --keep-queue" in launch(path, "--resume", status=2)
    assert "--keep-cleared" not in launch(path, "--keep-queue", "--keep-cleared")
    assert [row["key"] for row in cli_json("ls", path, "p", "--cleared") if row["cleared"]] == [
        "used"
    ]
    assert "holds 0 samples" in launch(path, "--fresh", code="", status=0)
    assert len(cli_json("ls", path + ".old-1", "p")) == 2


def test_a_name_that_we_lack_says_so(path):
    for code in (
        "from transfer_queue import Nope",
        "import transfer_queue as tq; tq.Nope",
        "import transfer_queue.utils.zmq_utils",
    ):
        assert "not supported by tqlite" in launch(path, code=code, status=1)


def test_signals_and_the_exit_status_are_passed_on(path):
    code = (
        "import signal, sys, time; signal.signal(15, lambda *_: sys.exit(7)); print(flush=True); "
        "[time.sleep(0.01) for _ in range(9999)]"
    )
    with subprocess.Popen(
        [*TQLITE, "run", path, "--", sys.executable, "-c", code], stdout=subprocess.PIPE
    ) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 7
    launch(path, code="import os; os.kill(os.getpid(), 9)", status=137)
    assert "cannot run" in run([*TQLITE, "run", path, "--", "no-such-program"], status=127).stderr


def test_installing_shadows_nothing(tmp_path):
    found = python(
        "import importlib.util, tqlite; print(importlib.util.find_spec('transfer_queue'))",
        cwd=tmp_path,
    )
    assert os.path.join("tqlite", "alias") not in found


@pytest.mark.parametrize("launcher", ["PYTHONPATH=real", "PYTHONPATH=real:$PYTHONPATH", "cd real;"])
def test_a_launcher_that_sets_variables_still_gets_tqlite(path, tmp_path, launcher):
    (tmp_path / "real" / "transfer_queue").mkdir(parents=True)
    (tmp_path / "real" / "transfer_queue" / "__init__.py").touch()
    program = "import transfer_queue as tq; tq.kv_put('a', 'p', tag={})"
    command = ["sh", "-c", f'{launcher} "$0" -c "$1"', sys.executable, program]
    assert "holds 1 sample" in run([*TQLITE, "run", path, "--", *command], cwd=tmp_path).stderr


def test_a_run_that_never_reached_the_store_says_so(path):
    assert "wrote nothing" in launch(path, code="", status=0)
    assert "wrote nothing" not in launch(path)


@pytest.mark.slow
def test_the_names_that_recipes_use_are_there(path):
    code = """
import json, transfer_queue as tq
from importlib import resources
from transfer_queue.utils.logging_utils import get_logger
conf = json.loads((resources.files("transfer_queue") / "config.yaml").read_text())
get_logger("recipe").warning("sampler %s", tq.init(conf).controller.sampler)
"""
    assert "sampler SequentialSampler" in launch(path, code=code, status=0)


ANY_OBJECT = """
import dataclasses, enum, transfer_queue as tq

class Verdict(str, enum.Enum):
    RIGHT = "right"

def made_here():
    return dataclasses.make_dataclass("Detail", ["verdict"])(Verdict.RIGHT)

value = {"details": [made_here()], "range": range(3), 1: 2j, "pair": (1, 2)}
tq.kv_put("a", "p", {"x": value}, value)
assert tq.kv_batch_get("a", "p").get("x").tolist() == [value]
assert tq.kv_list() == {"p": {"a": value}}
"""


@pytest.mark.parametrize("key_file", ["keys/key", "/proc/no/key"])
@pytest.mark.slow
def test_any_value_and_tag_is_taken_with_no_flag(path, tmp_path, monkeypatch, key_file):
    monkeypatch.setenv("TQLITE_KEY_FILE", str(tmp_path / key_file))
    said = launch(path, code=ANY_OBJECT, status=0)
    assert ("will need allow_pickle" in said) == key_file.startswith("/proc")
    monkeypatch.setenv("TQLITE_KEY_FILE", str(tmp_path / "another-users-key"))
    reader = "import transfer_queue as tq; tq.kv_batch_get('a', 'p')"
    assert "not signed with your key" in launch(path, "--keep-queue", code=reader, status=1)


@pytest.mark.slow
def test_a_wrapped_list_of_the_batchs_length_is_read_by_row_as_transfer_queue_does(path):
    code = """
import transfer_queue as tq
from tensordict import NonTensorData, TensorDict
rows, whole = (NonTensorData(data, batch_size=[2]) for data in ([1, 2], [1, 2, 3]))
tq.kv_batch_put(["a", "b"], "p", TensorDict({"rows": rows, "whole": whole}, [2]))
"""
    launch(path, code=code, status=0)
    assert cli_json("get", path, "p", "b")[0]["fields"] == {"rows": 2, "whole": [1, 2, 3]}
