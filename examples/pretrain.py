"""From folders of Parquet shards to a tiny language model, in three calls: import, map and mix.

    python examples/pretrain.py

It needs pyarrow, and writes its shards and its store in the current folder.
"""

import pydoc_data.topics
import random
from pathlib import Path

import pyarrow
import pyarrow.parquet
import torch

import tqlite

WIDTH, END_OF_TEXT = 128, 256


def write_shards() -> None:
    """Stand-ins for a download: the paragraphs of Python's own help, and sums."""
    pairs = [(random.randrange(100), random.randrange(100)) for _ in range(2000)]
    corpora = {
        "prose": "\n\n".join(pydoc_data.topics.topics.values()).split("\n\n"),
        "sums": [f"{a} + {b} = {a + b}" for a, b in pairs],
    }
    for name, texts in corpora.items():
        Path("shards", name).mkdir(parents=True, exist_ok=True)
        for shard in range(4):
            table = pyarrow.table({"text": texts[shard::4]})
            pyarrow.parquet.write_table(table, f"shards/{name}/part-{shard}.parquet")


def tokenize(batch: dict) -> dict:
    return {"input_ids": [[*text.encode(), END_OF_TEXT] for text in batch["text"]]}


def prepared(store: tqlite.Store) -> tqlite.Dataset:
    """Run again, it imports nothing twice, and tokenises only what is left."""
    sources = []
    for name in ("prose", "sums"):
        if name not in store.partitions():
            store.import_from(f"shards/{name}", name)
        store.map(name, tokenize, outputs="input_ids", processes=2)
        options = {"pack": WIDTH, "batch_size": 16, "shuffle": True, "with_masks": True}
        sources.append(store.dataset(name, fields="input_ids", **options))
    return tqlite.mix(sources, weights=[3, 1], samples=2000)


class Model(torch.nn.Module):
    def __init__(self, size: int = 64) -> None:
        super().__init__()
        self.tokens = torch.nn.Embedding(END_OF_TEXT + 1, size)
        self.positions = torch.nn.Embedding(WIDTH, size)
        self.layer = torch.nn.TransformerEncoderLayer(size, 1, 2 * size, 0, batch_first=True)
        self.head = torch.nn.Linear(size, END_OF_TEXT + 1)

    def forward(self, ids: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """A token sees only the earlier ones of its own text, whose positions count from 0."""
        back = torch.arange(WIDTH)[:, None] - torch.arange(WIDTH)
        hidden = (back < 0) | (back > positions[:, :, None])
        return self.head(self.layer(self.tokens(ids) + self.positions(positions), hidden))


def loss_of(model: Model, batch: dict) -> torch.Tensor:
    ids, positions = batch["input_ids"], batch["position_ids"]
    goes_on = ((positions > 0) & batch["_masks"]["input_ids"])[:, 1:]
    logits = model(ids, positions)[:, :-1]
    return torch.nn.functional.cross_entropy(logits[goes_on], ids[:, 1:][goes_on])


def main() -> None:
    write_shards()
    with tqlite.open("corpus") as store:
        dataset = prepared(store)
    model = Model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    losses = []
    for batch in dataset:
        loss = loss_of(model, batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    print(f"first loss {losses[0]:.2f}")
    print(f"last loss {sum(losses[-10:]) / 10:.2f}, after {len(losses)} steps")


if __name__ == "__main__":
    main()
