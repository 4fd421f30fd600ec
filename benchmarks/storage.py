"""Compression, checksums, compaction, checkpoints and shared disks, against plain use."""

import functools
import itertools
import os
import pydoc_data.topics
import random
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import torch

import tqlite

from .harness import DISK, OURS, PlainWriter, Result, against_best, installed, race, scratch
from .loading import consume
from .workloads import checksum, new_keys

PLAIN = "plain"


def _tokens() -> tuple[str, torch.Tensor]:
    """Rows of 512 GPT-2 ids of real text: the prose of Python's own help. Each is
    compressed alone."""
    if not installed("tokenizers"):
        return "random ids", torch.randint(0, 50257, (4096, 512))
    from tokenizers import Tokenizer

    text = " ".join(" ".join(pydoc_data.topics.topics.values()).split())
    ids = torch.tensor(Tokenizer.from_pretrained("openai-community/gpt2").encode(text).ids)
    rows = ids[: len(ids) // 512 * 512].view(-1, 512)
    return "GPT-2 ids of real text", rows.repeat(4096 // len(rows) + 1, 1)[:4096]


def _reads(
    name: str, stores: dict[str, tqlite.Store], keys: list[str], tokens: torch.Tensor
) -> Iterator[Result]:
    rows = random.Random(0).sample(range(len(keys)), 256)
    asked = [keys[row] for row in rows]
    calls = {
        contender: lambda s=store: checksum(s.kv_batch_get(asked, "p"))
        for contender, store in stores.items()
    }
    yield against_best(
        f"{name}: gather 256 rows", race(calls, 9, repeat=5, expected=checksum(tokens[rows])), None
    )
    calls = {
        contender: functools.partial(
            consume, store.dataset("p", keys=keys, batch_size=256, shuffle=True)
        )
        for contender, store in stores.items()
    }
    yield against_best(
        f"{name}: an epoch of 4,096 rows", race(calls, 9, expected=checksum(tokens)), None
    )


def run() -> Iterator[Result]:
    (kind, tokens), keys = _tokens(), new_keys(4096)
    with (
        scratch() as folder,
        tqlite.open(f"{folder}/plain") as plain,
        tqlite.open(f"{folder}/zstd", compression="zstd") as packed,
    ):
        stores = {OURS: packed, PLAIN: plain}
        calls = {
            contender: lambda s=store: s.kv_batch_put(keys, "p", {"ids": tokens})
            for contender, store in stores.items()
        }
        yield against_best("compressed: put 4,096 rows", race(calls, 7), None)
        yield Result(
            f"compressed: size of {kind}",
            packed.info()["live_bytes"] / 1e6,
            PLAIN,
            plain.info()["live_bytes"] / 1e6,
            3,
            unit="MB",
        )
        yield from _reads("compressed", stores, keys, tokens)
        with tqlite.open(plain.path, verify=True) as checking:
            yield from _reads("verify=True", {OURS: checking, PLAIN: plain}, keys, tokens)

        # The same protocol as on a network filesystem, without the network, unless
        # TQLITE_TEST_MOUNTS names two mounts of one.
        mounts = os.environ.get("TQLITE_TEST_MOUNTS")
        here, there = (
            f"{mount}/{os.path.basename(folder)}"
            for mount in (mounts.split(":") if mounts else [folder] * 2)
        )
        with mock.patch.dict(os.environ, {} if mounts else {"TQLITE_DISK": "shared"}):
            with tqlite.open(here) as writer:
                writer.kv_batch_put(keys, "p", {"ids": tokens})
            with tqlite.open(there, readonly=True) as reader:
                yield from _reads(
                    "another host" if mounts else "shared-disk mode",
                    {OURS: reader, PLAIN: plain},
                    keys,
                    tokens,
                )

        def refill(_: str = OURS) -> list[str]:
            plain.clear_partition("p")
            return [
                key
                for _ in range(30)
                for key in plain.kv_batch_put(new_keys(4096), "p", {"ids": tokens}).keys
            ]

        refill()
        calls = {
            OURS: plain.verify,
            "reading the files": lambda: [
                file for file in Path(plain.path).rglob("*.seg") if not file.read_bytes()
            ],
        }
        yield against_best("verify 500 MB", race(calls, 3, expected=[]), None)
        names = itertools.count()
        yield Result(
            "a checkpoint of 500 MB",
            race({OURS: lambda: plain.save_checkpoint(f"{folder}/saved-{next(names)}")}, 3)[OURS],
        )
        disk = PlainWriter(folder, 20 * tokens.nbytes)
        times = race(
            {OURS: plain.compact, DISK: disk},
            2,
            warm_up=False,
            before=lambda contender: (
                disk.rewind() if contender == DISK else plain.kv_clear(refill()[::3], "p")
            ),
        )
        yield against_best("compact 500 MB, a third dead", times, None)
