"""Writes stores.tar.gz. Run it with the `tqlite` of commit caa43d3 first on PYTHONPATH."""

import json
import os
import signal
import tarfile
import tempfile
from pathlib import Path

import torch

import tqlite

KEYS = [f"k{n}" for n in range(12)]


def fields(n):
    return {
        "ids": torch.arange(3 + 41 * n, dtype=torch.int32),
        "grid": torch.full((2, 1 + n % 3), float(n)),
        "long": torch.arange(9000) % 7 + n,
        "note": {"n": n, "text": "é" * n},
    }


def fill(store, keys):
    for key in keys:
        store.kv_put(key, "train", fields(KEYS.index(key)), {"step": KEYS.index(key)})


def write(path, ending, sync=True):
    with tqlite.open(path, keep_cleared=True, compression={"ids": "zstd"}) as store:
        fill(store, KEYS[:8])
        store.kv_put("gone", "old", {"x": 1}, {"why": "kept"})
        store.clear_partition("old")
        store.add_view("short", "train", fields={"x": ("long", slice(4000, 4003))})
        store.from_schema("sim", batch_size=[2])[1] = {"pos": torch.ones(3)}
        tqlite.TransferQueueClient(store=store).get_meta(["ids"], 3, "train", task_name="task")
        store.kv_put("k0", "train", {"ids": torch.zeros(2, dtype=torch.int32)})
    store = tqlite.open(path, sync=sync)
    fill(store, KEYS[:1] + KEYS[8:])
    if ending == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    if ending == "saved":
        store.save_checkpoint("checkpoint", {"step": 11})
        dataset = store.dataset("train", tags="step", batch_size=2, shuffle=True, with_keys=True)
        batches = iter(loader := tqlite.Loader(dataset))
        next(batches)
        state = loader.state_dict()
        rest = [batch["_key"] for batch in batches]
        Path("loader.json").write_text(json.dumps({"state": state, "rest": rest}))
    store.close()


def anonymous(entry):
    return entry.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


if __name__ == "__main__":
    from tqlite.disk import mounts

    archive = Path(__file__).resolve().with_name("stores.tar.gz")
    mounts._boot = lambda: "a-boot"
    os.uname = lambda: os.uname_result(["", "a-host", "", "", ""])
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for name, *how in [
            ("closed", "saved"),
            ("killed", "killed"),
            ("unsynced", "killed", False),
            ("shared", "closed"),
            ("shared-killed", "killed"),
        ]:
            if os.fork() == 0:
                os.environ["TQLITE_DISK"] = "shared" if "shared" in name else "local"
                write(name, *how)
                os._exit(0)
            os.wait()
        with tarfile.open(archive, "w:gz") as tar:
            for name in sorted(os.listdir()):
                tar.add(name, filter=anonymous)
