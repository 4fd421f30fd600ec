"""Fine-tune DistilBERT from stored text, on two ranks:

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/finetune.py STORE
"""

import functools
import itertools
import sys

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import tqlite

MODEL = "distilbert/distilbert-base-uncased"
THINGS = ["film", "meal", "hotel", "album", "book", "service", "game", "concert"]
OPINIONS = [
    ["dull", "awful", "a waste of money", "poor"],
    ["superb", "lovely", "a real joy", "great"],
]


def store_reviews(store: tqlite.Store) -> None:
    for label, thing in itertools.product((0, 1), THINGS):
        texts = [f"The {thing} was {opinion}." for opinion in OPINIONS[label]]
        tags = [{"split": "val" if thing == THINGS[-1] else "train"}] * len(texts)
        store.kv_batch_put(texts, "reviews", {"text": texts, "label": [label] * len(texts)}, tags)


def tokenize(tokenizer, batch: dict) -> dict:
    return {
        **tokenizer(batch["text"], padding=True, return_token_type_ids=False, return_tensors="pt"),
        "labels": batch["label"],
    }


def main(path: str) -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    with tqlite.open(path) as store:
        if dist.get_rank() == 0:
            store_reviews(store)
        dist.barrier()
        transform = functools.partial(tokenize, AutoTokenizer.from_pretrained(MODEL))
        reviews = functools.partial(store.dataset, "reviews", transform=transform)
        train = reviews(where={"split": "train"}, batch_size=8, shuffle=True)
        [val] = reviews(where={"split": "val"}, batch_size=64, rank=0, world_size=1)

    classifier = AutoModelForSequenceClassification.from_pretrained(MODEL).train()
    model = torch.nn.parallel.DistributedDataParallel(classifier)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    loader = DataLoader(train, batch_size=None, num_workers=1, persistent_workers=True)
    for epoch in range(3):
        train.set_epoch(epoch)
        for batch in loader:
            optimizer.zero_grad()
            model(**batch).loss.backward()
            optimizer.step()
    if dist.get_rank() == 0:
        with torch.no_grad():
            right = classifier.eval()(**val).logits.argmax(1) == val["labels"]
        print(f"validation accuracy {right.float().mean():.2f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
