"""From files to packed batches: import, export, `map` and `pack`."""

import functools
import itertools
import pydoc_data.topics
import shutil
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

import tqlite

from .harness import OURS, Result, against_best, installed, race, scratch
from .loading import consume
from .workloads import checksum

HF = "HF datasets"
ROWS, BLOCK, BATCH = 100_000, 2048, 8


def _tables() -> dict[str, Any]:
    import pyarrow as pa

    random = np.random.default_rng(0)
    offsets = np.cumsum([0, *random.integers(20, 200, ROWS)], dtype=np.int32)
    ids = pa.ListArray.from_arrays(offsets, random.integers(0, 50000, offsets[-1], np.int32))
    chats = [[{"role": "user", "content": f"What is {n} + 1?"}] for n in range(ROWS)]
    return {
        "tokens": pa.table({"ids": ids, "reward": random.random(ROWS)}),
        "chats": pa.table({"prompt": chats, "info": [{"index": n} for n in range(ROWS)]}),
    }


def _files(folder: str, name: str, table: Any) -> Iterator[Result]:
    import datasets
    import pyarrow.parquet

    source, target, numbers = f"{folder}/{name}.parquet", f"{folder}/out.parquet", itertools.count()
    pyarrow.parquet.write_table(table, source)

    def ours() -> int:
        with tqlite.open(f"{folder}/{name}{next(numbers)}") as store:
            return store.import_from(source, "p")

    def theirs() -> Any:
        return datasets.Dataset.from_parquet(source, cache_dir=f"{folder}/{name}{next(numbers)}")

    def check_export(contender: str) -> None:
        exported = pyarrow.parquet.read_table(target, columns=table.column_names)
        if not exported.cast(table.schema).equals(table):
            raise RuntimeError(f"{contender} exported other rows than it imported")

    times = race({OURS: ours, HF: lambda: len(theirs())}, 3, expected=ROWS)
    yield against_best(f"import 100,000 rows of {name}", times, None)
    with tqlite.open(f"{folder}/{name}0") as store:
        dataset = theirs()
        calls = {
            OURS: lambda: store.export_to(target, replace=True),
            HF: lambda: dataset.to_parquet(target),
        }
        times = race(calls, 3, after_turn=check_export)
        yield against_best(f"export 100,000 rows of {name}", times, None)


def _tokenised(tokenizer: Any, batch: Any) -> Any:
    return {"ids": [each.ids for each in tokenizer.encode_batch_fast(batch["text"])]}


def _mapping(folder: str) -> Result:
    import datasets
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_pretrained("openai-community/gpt2")
    prose = " ".join(" ".join(pydoc_data.topics.topics.values()).split())
    starts = np.random.default_rng(0).integers(0, len(prose) - 1000, 20_000).tolist()
    texts = [prose[start : start + 100 + start % 900] for start in starts]
    datasets.Dataset.from_dict({"text": texts}).save_to_disk(f"{folder}/hf")

    tokenise = functools.partial(_tokenised, tokenizer)  # The peer cannot send a closure.

    def fresh_store(_: str) -> None:
        shutil.rmtree(f"{folder}/texts", ignore_errors=True)
        with tqlite.open(f"{folder}/texts") as store:
            store.kv_batch_put(list(map(str, range(len(texts)))), "p", {"text": texts})

    def ours() -> int:
        with tqlite.open(f"{folder}/texts") as store:
            return store.map("p", tokenise, outputs="ids", processes=2, progress=lambda *_: None)

    def theirs() -> int:
        dataset = datasets.load_from_disk(f"{folder}/hf")
        return len(dataset.map(tokenise, batched=True, num_proc=2, load_from_cache_file=False))

    times = race({OURS: ours, HF: theirs}, 5, before=fresh_store, expected=len(texts))
    return against_best("tokenise 20,000 texts in two processes", times, 1)


def _packing(folder: str) -> Result:
    """Each is timed from before it opens its files. litdata leaves out the tokens that do not fill
    a chunk's last block, so its sum cannot be checked."""
    from litdata import StreamingDataLoader, StreamingDataset, TokensLoader
    from litdata.streaming import Cache

    warnings.filterwarnings("ignore", module="litdata")
    lengths = np.random.default_rng(0).integers(50, 1500, ROWS).tolist()
    documents = torch.randint(0, 50000, (sum(lengths),), dtype=torch.int32).split(lengths)
    with tqlite.open(f"{folder}/packed") as store:
        store.kv_batch_put(list(map(str, range(ROWS))), "p", {"ids": documents})
    cache = Cache(f"{folder}/litdata", chunk_bytes="64MB", item_loader=TokensLoader())
    for number, document in enumerate(documents):
        cache[number] = document
    cache.done()
    cache.merge()

    expected = checksum(list(documents))

    def ours() -> None:
        total = 0
        with tqlite.open(f"{folder}/packed", readonly=True) as store:
            for batch in store.dataset("p", pack=BLOCK, batch_size=BATCH, shuffle=True):
                total += checksum(batch["ids"])
                checksum(batch["position_ids"])
        if total % (1 << 32) != expected:
            raise RuntimeError("the packed rows hold other tokens than the documents")

    def theirs() -> int:
        blocks = StreamingDataset(
            f"{folder}/litdata", item_loader=TokensLoader(BLOCK), shuffle=True
        )
        return consume(StreamingDataLoader(blocks, batch_size=BATCH))

    work = "a shuffled epoch of 100,000 documents, packed in batches of 8 x 2,048"
    return against_best(work, race({OURS: ours, "litdata's TokensLoader": theirs}, 5), 2)


def run() -> Iterator[Result]:
    with scratch() as folder:
        if installed("datasets"):
            import datasets

            datasets.disable_progress_bars()
            yield _mapping(folder)
            for name, table in _tables().items():
                yield from _files(folder, name, table)
        if installed("litdata"):
            yield _packing(folder)
