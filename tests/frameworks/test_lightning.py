"""Lightning on two real ranks, with datasets that are made before it starts them."""

import pytest
from support import numbered, on_two_ranks, two_corpora

COUNT = 43
ALL = list(range(COUNT))

MODULE = """
import os, lightning

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), {}

    def training_step(self, batch):
        self.seen.setdefault(self.current_epoch, []).extend(batch["n"].tolist())
        return self.weight.sum()

    def predict_step(self, batch):
        return batch["n"].tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

def trainer(**more):
    return lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", logger=False, **more)

def fit(loader, epochs, resume=None, **more):
    model, own = Model(), trainer(max_epochs=epochs, **more)
    own.fit(model, loader, ckpt_path=resume)
    own.save_checkpoint("saved.ckpt")
    return list(model.seen.values())
"""

PROGRAM = """
def dataset(**more):
    return store.dataset("p", shuffle=True, **more)

if "LOCAL_RANK" in os.environ:  # The second rank starts later, and sees a sample more.
    with tqlite.open("store") as writer:
        writer.kv_put("late", "p", {"n": torch.tensor(-1)})
loaders = [DataLoader(dataset(), batch_size=4, num_workers=workers) for workers in (0, 2)]
limited = DataLoader(dataset(), batch_size=4, num_workers=2, persistent_workers=True)
own = tqlite.Loader(dataset(batch_size=4))
resumed = DataLoader(dataset(), batch_size=4, num_workers=2)
unshuffled = DataLoader(store.dataset("p"), batch_size=3, num_workers=2)

result = {"runs": [fit(loader, 3) for loader in loaders]}
result["runs"].append(fit(own, 2) + fit(resumed, 3, "saved.ckpt"))
result["limited"] = fit(limited, 3, limit_train_batches=2)
result["predicted"] = trainer().predict(Model(), unshuffled)
"""


@pytest.mark.timeout(400)
def test_each_epoch_is_whole_and_new_and_predict_repeats_nothing(store, tmp_path):
    numbered(store, COUNT)
    first, second = on_two_ranks(tmp_path, MODULE + PROGRAM, launcher=False)
    for own, others in zip(first["runs"], second["runs"], strict=True):
        assert [sorted(a + b) for a, b in zip(own, others, strict=True)] == [ALL] * 3
        assert len({frozenset(epoch) for epoch in own}) == 3
    assert first["limited"] == [epoch[:8] for epoch in first["runs"][0]]
    for rank, result in enumerate((first, second)):
        assert [n for batch in result["predicted"] for n in batch] == ALL[rank::2]


PACKED = """
def loader(workers):
    options = {"fields": {"n": "ids"}, "pack": 4, "batch_size": 2, "shuffle": True}
    mixed = tqlite.mix([store.dataset(name, **options) for name in "ab"])
    return DataLoader(mixed, batch_size=None, num_workers=workers)

loaders = [loader(0), loader(2)]
result = [fit(each, 2) for each in loaders]
"""


def test_a_packed_mix_gives_every_token_once_in_equal_steps(store, tmp_path):
    two_corpora(store)
    (first, with_workers), (second, _) = on_two_ranks(tmp_path, MODULE + PACKED, launcher=False)
    assert first == with_workers
    assert first[0] != first[1]
    for own, others in zip(first, second, strict=True):
        assert len(own) == len(others)
        assert sorted(token for row in own + others for token in row) == list(range(80))
