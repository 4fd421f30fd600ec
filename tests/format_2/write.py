"""Writes store.tar.gz. Run it with tqlite 0.2.0, as `python -m format_2.write` in tests/."""

import collections
import contextlib
import datetime
import tarfile
import tempfile
import uuid
from pathlib import Path

import torch
from format_1.write import anonymous

import tqlite

ARCHIVE = Path(__file__).resolve().with_name("store.tar.gz")
KEYS = [f"k{n}" for n in range(6)]


def tag(n):
    return {"step": n, "day": datetime.date(2027, 1, 1 + n)} if n % 2 else {"step": n}


def fields(n):
    return {
        "narrow sum": torch.arange(1 + 7 * n, dtype=torch.int16),
        "crc": torch.ones(600, dtype=torch.float64),
        "paged and shared": torch.arange(9000) % 7 + n // 3,
        "compressed": torch.arange(900) % 3,
        "aligned": {"odd": b"x" * n, "pixels": torch.arange(9000.0) % 5},
        "everyday": [uuid.UUID(int=n), collections.deque([n], 3), datetime.timedelta(n)],
    }


def write(path):
    with tqlite.open(path, keep_cleared=True, compression={"compressed": "zstd"}) as store:
        for n, key in enumerate([*KEYS, "gone"]):
            store.kv_put(key, "train", fields(n), tag(n))
        store.kv_clear("gone", "train")
        with store.claim("train", "task", 2):
            pass
        for _ in range(3):
            with contextlib.suppress(ArithmeticError), store.claim("train", "task", 1):
                raise ArithmeticError


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        write(f"{folder}/store")
        with tarfile.open(ARCHIVE, "w:gz") as tar:
            tar.add(f"{folder}/store", "store", filter=anonymous)
