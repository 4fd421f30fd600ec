"""Other ways to feed a shuffled epoch. Each gives a function that yields (tokens, labels)
batches."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

BATCH = 256

Epoch = Callable[[], Iterator[Any]]


@dataclass
class Corpus:
    """Rows back to back in `values`, and a label each."""

    values: Any
    offsets: Any
    labels: Any
    width: int | None  # None if the rows are ragged.

    def __len__(self) -> int:
        return len(self.labels)

    def rows(self) -> Iterator[Any]:
        return (self.values[a:b] for a, b in itertools.pairwise(self.offsets.tolist()))

    def shuffled(self) -> list[Any]:
        order = np.random.permutation(len(self))
        return [order[at : at + BATCH] for at in range(0, len(order), BATCH)]

    def batch(self, values: Any, lengths: Any, labels: Any) -> list[torch.Tensor]:
        """In the types that tqlite delivers: dense, or jagged."""
        tokens = torch.from_numpy(values)
        if self.width:
            return [tokens.view(-1, self.width), torch.from_numpy(labels)]
        offsets = torch.from_numpy(np.concatenate([[0], np.cumsum(lengths)]))
        return [torch.nested.nested_tensor_from_jagged(tokens, offsets), torch.from_numpy(labels)]

    def table(self) -> Any:
        import pyarrow as pa

        fixed = self.width and pa.FixedSizeListArray.from_arrays(self.values, self.width)
        return pa.table(
            {
                "tokens": fixed
                or pa.ListArray.from_arrays(self.offsets.astype(np.int32), self.values),
                "label": self.labels,
            }
        )

    def from_arrow(self, table: Any) -> list[torch.Tensor]:
        tokens = table["tokens"].combine_chunks()
        lengths = None if self.width else np.diff(tokens.offsets.to_numpy())
        return self.batch(tokens.flatten().to_numpy(), lengths, table["label"].to_numpy())


def in_memory(corpus: Corpus, _: str) -> Epoch:
    if corpus.width:
        table = corpus.values.reshape(-1, corpus.width)
        return lambda: (
            corpus.batch(table.take(rows, 0), None, corpus.labels[rows])
            for rows in corpus.shuffled()
        )
    each, lengths = list(corpus.rows()), np.diff(corpus.offsets)
    return lambda: (
        corpus.batch(
            np.concatenate([each[row] for row in rows.tolist()]), lengths[rows], corpus.labels[rows]
        )
        for rows in corpus.shuffled()
    )


def lmdb_by_hand(corpus: Corpus, path: str) -> Epoch:
    import lmdb

    db, keys = (
        lmdb.open(path, map_size=1 << 34, readahead=False),
        [row.to_bytes(8, "big") for row in range(len(corpus))],
    )
    with db.begin(write=True) as transaction:
        for key, label, row in zip(keys, corpus.labels, corpus.rows(), strict=True):
            transaction.put(key, label.tobytes() + row.tobytes(), append=True)

    def epoch() -> Iterator[Any]:
        with db.begin(buffers=True) as transaction:
            for rows in corpus.shuffled():
                records = [transaction.get(keys[row]) for row in rows.tolist()]
                values = np.frombuffer(
                    bytearray().join([record[8:] for record in records]), np.int32
                )
                labels = np.frombuffer(
                    bytearray().join([record[:8] for record in records]), np.int64
                )
                yield corpus.batch(
                    values,
                    None if corpus.width else np.array(list(map(len, records))) // 4 - 2,
                    labels,
                )

    return epoch


def hf_datasets(corpus: Corpus, path: str) -> Epoch:
    import datasets

    datasets.disable_progress_bars()
    datasets.Dataset(corpus.table(), fingerprint="0").save_to_disk(path)
    stored = datasets.load_from_disk(path).with_format("arrow")
    return lambda: (corpus.from_arrow(stored[rows]) for rows in corpus.shuffled())


def lance_dataset(corpus: Corpus, path: str) -> Epoch:
    import lance

    stored = lance.write_dataset(corpus.table(), path)
    return lambda: (corpus.from_arrow(stored.take(rows)) for rows in corpus.shuffled())


def litdata_stream(corpus: Corpus, path: str) -> Epoch:
    from litdata import StreamingDataset
    from litdata.streaming import Cache

    cache = Cache(path, chunk_bytes="64MB")
    for at, (row, label) in enumerate(zip(corpus.rows(), corpus.labels.tolist(), strict=True)):
        cache[at] = (row, label)
    cache.done()
    cache.merge()

    def epoch() -> Iterator[Any]:
        samples = iter(StreamingDataset(path, shuffle=True))
        while batch := [
            sample for _, sample in zip(range(BATCH), iter(samples.__next__, None), strict=False)
        ]:
            rows, labels = zip(*batch, strict=True)
            yield corpus.batch(np.concatenate(rows), list(map(len, rows)), np.array(labels))
            if len(batch) < BATCH:
                return

    return epoch


def tensordict_memmap(corpus: Corpus, path: str) -> Epoch | None:
    from tensordict import TensorDict

    if not corpus.width:
        return None
    fields = {
        "tokens": torch.from_numpy(corpus.values).view(-1, corpus.width),
        "label": torch.from_numpy(corpus.labels),
    }
    stored = TensorDict(fields, [len(corpus)]).memmap(path)
    return lambda: (list(stored[torch.from_numpy(rows)].values()) for rows in corpus.shuffled())


# By name: the module that it needs, and how it is built.
PEERS = {
    "LMDB": ("lmdb", lmdb_by_hand),
    "HF datasets": ("datasets", hf_datasets),
    "Lance": ("lance", lance_dataset),
    "litdata": ("litdata", litdata_stream),
    "TensorDict memmap": ("tensordict", tensordict_memmap),
}
