"""`tqlite run`."""

import os
import signal
import subprocess
import sys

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
    assert "--resume" in launch(path, status=1)
    assert "--keep-cleared" not in launch(path, "--resume", "--keep-cleared")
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
