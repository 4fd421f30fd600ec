"""What the tests share: comparing values, child processes, and mounts."""

import contextlib
import enum
import hashlib
import json
import multiprocessing
import os
import re
import signal
import sqlite3
import subprocess
import sys
import textwrap
import time
import traceback
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner

import tqlite
from tqlite import crashpoints
from tqlite_cli.main import main

ROOT = Path(__file__).parent.parent
FORK = multiprocessing.get_context("fork")
# A spawned process takes seconds to import torch.
START_METHODS = ["fork", "forkserver", pytest.param("spawn", marks=pytest.mark.slow)]


def jagged(rows):
    return torch.nested.nested_tensor(list(rows), layout=torch.jagged)


def rows(column):
    return list(column.unbind()) if isinstance(column, torch.Tensor) else list(column.tolist())


def column(store, keys, partition, field):
    return rows(store.kv_batch_get(keys, partition, field).get(field))


def bits(tensor):
    flat = tensor.detach().resolve_conj().reshape(-1)
    return (
        flat.clone(memory_format=torch.contiguous_format).view(torch.uint8).tolist()
        if flat.numel()
        else []
    )


def same(a, b):
    """Equal in type, structure and every bit."""
    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
        return (a.dtype, a.shape, bits(a)) == (b.dtype, b.shape, bits(b))
    if type(a) is not type(b):
        return False
    if isinstance(a, np.ndarray | np.generic):
        content = same(a.tolist(), b.tolist()) if a.dtype == object else a.tobytes() == b.tobytes()
        return (a.dtype, a.shape) == (b.dtype, b.shape) and content
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(same(a[name], b[name]) for name in a)
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(same, a, b))
    return repr(a) == repr(b) if isinstance(a, float) else a == b


def contents(store):
    """{(partition, key): (tag, fields)}, read through the KV API."""
    found = {}
    for partition, tags in store.kv_list().items():
        for key, tag in tags.items():
            try:
                batch = store.kv_batch_get(key, partition)
            except tqlite.FieldNotFoundError:
                batch = {}
            found[partition, key] = tag, {name: _first(value) for name, value in batch.items()}
    return found


def _first(value):
    if type(value).__name__ == "TensorDict":
        return {name: _first(inner) for name, inner in value.items()}
    return rows(value)[0]


def files_of(directory):
    return [path for path in Path(directory).rglob("*") if path.is_file()]


def disk_use(directory):
    total = 0
    for path in files_of(directory):
        with contextlib.suppress(FileNotFoundError):
            total += path.stat().st_size
    return total


def segments(directory):
    return sorted(Path(directory, "segments").iterdir())


def fingerprint(directory):
    return {
        str(path): (hashlib.sha256(path.read_bytes()).digest(), path.stat().st_mtime_ns)
        for path in files_of(directory)
    }


def sql(path, statements):
    with contextlib.closing(sqlite3.connect(f"{path}/catalog-0.db")) as db:
        db.executescript(statements)


def misdirect_index(path, key, other):
    """Swap two samples' rows behind the back of the index of keys."""
    with contextlib.closing(sqlite3.connect(f"{path}/catalog-0.db")) as db:
        [index] = db.execute("SELECT * FROM sqlite_master WHERE name = 'sample_keys'")
        [(a,), (b,)] = db.execute("SELECT row FROM samples WHERE key IN (?, ?)", (key, other))
    editing = "PRAGMA writable_schema = ON;"
    sql(path, f"{editing} DELETE FROM sqlite_master WHERE name = 'sample_keys'")
    for old, new in [(a, 0), (b, a), (0, b)]:
        sql(path, f"UPDATE samples SET row = {new} WHERE row = {old}")
    sql(path, f"{editing} INSERT INTO sqlite_master VALUES {index!r}")


def descriptors():
    return len(os.listdir("/proc/self/fd"))


def open_files(directory):
    """Those under the directory that this process has open."""
    targets = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
    return [target for target in targets if target.startswith(f"{directory}/")]


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def memory(name="RssAnon"):
    status = Path("/proc/self/status").read_text()
    return int(status.split(f"{name}:")[1].split()[0]) << 10


class Verdict(enum.Enum):
    """Something that only pickle stores."""

    RIGHT = 1
    WRONG = 2


class Child:
    """A function that runs in a forked process."""

    def __init__(self, function, *args):
        self._results, sender = FORK.Pipe(duplex=False)

        def run():
            torch.set_num_threads(1)  # torch fails if two threads race to make its pool again.
            try:
                sender.send((True, function(*args)))
            except BaseException:
                sender.send((False, traceback.format_exc()))

        self.process = FORK.Process(target=run)
        self.process.start()
        sender.close()

    def result(self, timeout=240):
        try:
            if not self._results.poll(timeout):
                os.kill(self.process.pid, signal.SIGABRT)  # pytest's faulthandler shows its stacks.
                self.process.join(5)
                raise AssertionError("the child hangs")
            succeeded, value = self._results.recv()
            self.process.join(timeout)
        finally:
            self.kill()
        assert succeeded, value
        return value

    def kill(self):
        self.process.kill()
        self.process.join()


def in_child(function, *args):
    return Child(function, *args).result()


@contextlib.contextmanager
def stopped_in_a_commit(store):
    """Another process that writes to the store, stopped while it holds the commit lock."""
    holding = FORK.Event()

    def stop(point):
        if point == "commit:before" and not holding.is_set():
            holding.set()
            signal.raise_signal(signal.SIGSTOP)  # Sent to the process, it would come late.

    def write():
        with tqlite.open(store.path) as own:
            crashpoints.hook = stop
            own.kv_put("k", "stopped", tag={})

    child = Child(write)
    try:
        assert holding.wait(60)
        os.waitid(os.P_PID, child.process.pid, os.WSTOPPED)
        yield child.process.pid
        os.kill(child.process.pid, signal.SIGCONT)
        child.result()
    finally:
        child.kill()


def python(code, *args, env=None, cwd=None):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, args)]
    return run(command, env=env, cwd=cwd).stdout


def script(folder, code, *args, **options):
    """From a file, which children that are not forked import again."""
    Path(folder, "main.py").write_text(textwrap.dedent(code))
    return run([sys.executable, "main.py", *map(str, args)], cwd=folder, **options)


def run(command, *, env=None, cwd=None, status=0, timeout=280, **options):
    environment = os.environ | (env or {})
    done = subprocess.run(
        command,
        env=environment,
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=timeout,
        **options,
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


def torchrun(script, *args, cwd=None, env=None):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--nnodes=1"]
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*launcher, *local, str(script), *map(str, args)]
    return run(command, env={"GLOO_SOCKET_IFNAME": "lo"} | (env or {}), cwd=cwd)


def on_loopback(command, **options):
    """Run in a private network, or skip the test where this user may not make one."""
    wrapper = ROOT / "tests" / "loopback"
    if subprocess.run([wrapper, "true"], capture_output=True).returncode:
        pytest.skip("a private network needs root, unshare and ip")
    return run([wrapper, *command], **options)


_AROUND_A_RANK = """
import json, torch, tqlite
from torch.utils.data import DataLoader

def error_of(work):
    try:
        work()
    except tqlite.TqliteError as error:
        return str(error)

if __name__ == "__main__":
    store = tqlite.open("store", readonly=True)
{body}
    with open(f"rank{{torch.distributed.get_rank()}}.json", "w") as file:
        json.dump(result, file)
    torch.distributed.barrier()
"""

# gloo's threads abort a process that ends while they let go of the last collective's tensors.
LET_GLOO_FINISH = "import time; time.sleep(1)\n"


def on_two_ranks(folder, body, *, launcher=True):
    """Each rank's `result` of code that reads `store`. Without a `launcher`, it starts its own."""
    program = _AROUND_A_RANK.format(body=textwrap.indent(body, "    "))
    (folder / "job.py").write_text(program + LET_GLOO_FINISH)
    options = {"cwd": folder, "env": {"TQLITE_RANK_TIMEOUT": "60", "HF_HUB_OFFLINE": "1"}}
    if launcher:
        torchrun("job.py", **options)
    else:
        on_loopback([sys.executable, "job.py"], **options)
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(2)]


def code_blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def recipe(page, name):
    """A whole program of the docs, whose first line is its file's name."""
    return next(block for block in code_blocks(page) if block.startswith(f"# {name}"))


def figure(label, output):
    return float(re.findall(rf"{label} ([\d.]+)", output)[-1])


def numbered(store, count):
    store.kv_batch_put(list(map(str, range(count))), "p", {"n": torch.arange(count)})


TQLITE = [sys.executable, "-m", "tqlite"]


def two_corpora(store):
    """Partitions "a" and "b", whose documents have the "ids" 0 to 79."""
    documents = torch.arange(80).split([3, 7] * 8)
    for name, some in (("a", documents[:6]), ("b", documents[6:])):
        store.kv_batch_put(map(str, range(len(some))), name, {"ids": some})


def cli(*args, status=0, **options):
    result = CliRunner().invoke(main, list(map(str, args)), catch_exceptions=False, **options)
    assert result.exit_code == status, result.output
    return result


def cli_json(*args):
    return [json.loads(line) for line in cli(*args, "--json").stdout.splitlines()]


@contextlib.contextmanager
def mounted(point, *arguments):
    """A mount, or a skipped test where this user may not make one."""
    os.makedirs(point, exist_ok=True)
    if os.geteuid():
        pytest.skip("mounting needs root")
    done = subprocess.run(
        ["mount", *map(str, arguments), str(point)], capture_output=True, text=True
    )
    if done.returncode:
        pytest.skip(f"cannot mount here: {done.stderr.strip()}")
    try:
        yield str(point)
    finally:
        subprocess.run(["umount", "--lazy", str(point)], check=True)
