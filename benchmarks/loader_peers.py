"""Other ways to feed a shuffled epoch. Each reads a (tokens, labels) batch by its indexes."""

import functools
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDict
from torch.utils.data import DataLoader

from .harness import installed
from .workloads import as_jagged

warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # Arrow's are not.

BATCH = 256

Take = Callable[[Any], Any]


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

    def shuffled(self, size: int = BATCH, seed: int | None = None) -> list[Any]:
        order = np.random.default_rng(seed).permutation(len(self))
        return [order[at : at + size] for at in range(0, len(order), size)]

    def batch(self, values: Any, lengths: Any, labels: Any) -> list[torch.Tensor]:
        """In the types that tqlite delivers: dense, or jagged."""
        tokens = torch.from_numpy(values)
        if self.width:
            return [tokens.view(-1, self.width), torch.from_numpy(labels)]
        return [as_jagged(tokens, lengths), torch.from_numpy(labels)]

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


def in_memory(corpus: Corpus) -> Take:
    if corpus.width:
        table = corpus.values.reshape(-1, corpus.width)
        return lambda rows: corpus.batch(table.take(rows, 0), None, corpus.labels[rows])
    each, lengths = list(corpus.rows()), np.diff(corpus.offsets)
    return lambda rows: corpus.batch(
        np.concatenate([each[row] for row in rows.tolist()]), lengths[rows], corpus.labels[rows]
    )


def _write_lmdb(corpus: Corpus, path: str) -> None:
    import lmdb

    with lmdb.open(path, map_size=1 << 34, lock=False) as db, db.begin(write=True) as transaction:
        for at, (label, row) in enumerate(zip(corpus.labels, corpus.rows(), strict=True)):
            transaction.put(at.to_bytes(8, "big"), label.tobytes() + row.tobytes(), append=True)


def _open_lmdb(corpus: Corpus, path: str) -> Take:
    import lmdb

    transaction = lmdb.open(path, readonly=True, lock=False).begin(buffers=True)

    def take(rows: Any) -> Any:
        records = list(map(transaction.get, rows.astype(">u8").view("V8").tolist()))
        values = np.frombuffer(bytearray().join([record[8:] for record in records]), np.int32)
        labels = np.frombuffer(bytearray().join([record[:8] for record in records]), np.int64)
        lengths = None if corpus.width else np.array(list(map(len, records))) // 4 - 2
        return corpus.batch(values, lengths, labels)

    return take


def _write_hf(corpus: Corpus, path: str) -> None:
    import datasets

    datasets.disable_progress_bars()
    datasets.Dataset(corpus.table(), fingerprint="0").save_to_disk(path)


def _open_hf(corpus: Corpus, path: str) -> Take:
    import datasets

    stored = datasets.load_from_disk(path).with_format("arrow")
    return lambda rows: corpus.from_arrow(stored[rows])


def _write_lance(corpus: Corpus, path: str) -> None:
    import lance

    lance.write_dataset(corpus.table(), path)


def _open_lance(corpus: Corpus, path: str) -> Take:
    import lance

    stored = lance.dataset(path)
    return lambda rows: corpus.from_arrow(stored.take(rows))


def _write_litdata(corpus: Corpus, path: str) -> None:
    from litdata.streaming import Cache

    cache = Cache(path, chunk_bytes="64MB")
    for at, (row, label) in enumerate(zip(corpus.rows(), corpus.labels.tolist(), strict=True)):
        cache[at] = (row, label)
    cache.done()
    cache.merge()


def _open_litdata(corpus: Corpus, path: str) -> Take:
    """It shuffles by itself, so it gives as many rows as are asked for, but others."""
    from litdata import StreamingDataset

    epochs = (sample for _ in itertools.count() for sample in StreamingDataset(path, shuffle=True))

    def take(asked: Any) -> Any:
        rows, labels = zip(*itertools.islice(epochs, len(asked)), strict=True)
        return corpus.batch(np.concatenate(rows), list(map(len, rows)), np.array(labels))

    return take


def _write_tensordict(corpus: Corpus, path: str) -> None:
    tokens, labels = corpus.batch(corpus.values, None, corpus.labels)
    TensorDict({"tokens": tokens, "label": labels}, [len(corpus)]).memmap(path)


def _open_tensordict(_: Corpus, path: str) -> Take:
    stored = TensorDict.load_memmap(path)
    return lambda rows: list(stored[torch.from_numpy(rows)].values())


class Peer(NamedTuple):
    module: str
    write: Callable[[Corpus, str], None]
    open: Callable[[Corpus, str], Take]
    takes_ragged_rows: bool = True


PEERS = {
    "LMDB": Peer("lmdb", _write_lmdb, _open_lmdb),
    "HF datasets": Peer("datasets", _write_hf, _open_hf),
    "Lance": Peer("lance", _write_lance, _open_lance),
    "litdata": Peer("litdata", _write_litdata, _open_litdata),
    "TensorDict memmap": Peer("tensordict", _write_tensordict, _open_tensordict, False),
}
BARE = "TensorDict memmap"  # It has no keys to load, and no checks to make.
FASTEST = ("LMDB", "HF datasets", BARE)


def written(
    corpus: Corpus, names: Iterable[str], folder: str, seen_as: str | None = None
) -> dict[str, Callable[[], Take]]:
    """What opens each of the peers that can hold the corpus, perhaps through another mount."""
    openers = {}
    described = Corpus(None, None, None, corpus.width)  # Each worker would be sent the values.
    for name in names:
        peer = PEERS[name]
        if installed(peer.module) and (corpus.width or peer.takes_ragged_rows):
            peer.write(corpus, f"{folder}/{peer.module}")
            path = f"{seen_as or folder}/{peer.module}"
            openers[name] = functools.partial(peer.open, described, path)
    return openers


class ByIndex(torch.utils.data.Dataset[Any]):
    """Whole batches, from a peer that each worker opens for itself."""

    def __init__(self, opener: Callable[[], Take]) -> None:
        self._opener = opener

    @functools.cached_property
    def _take(self) -> Take:
        return self._opener()

    def __getitem__(self, rows: Any) -> Any:
        return self._take(rows)


def through_loader(opener: Callable[[], Take], batches: list[Any], workers: int) -> Iterable[Any]:
    return DataLoader(ByIndex(opener), None, sampler=batches, num_workers=workers)
