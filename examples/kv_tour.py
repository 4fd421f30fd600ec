"""A tour of the KV API."""

import tempfile

import numpy as np
import torch
from PIL import Image
from tensordict import TensorDict

import tqlite as tq

folder = tempfile.TemporaryDirectory()
tq.init(path=folder.name)

# One sample: its tensors have no batch dimension. A tag is a few JSON values to find it by.
tq.kv_put("first", "train", {"ids": torch.tensor([1, 2, 3])}, tag={"status": "new"})

# A batch: each field is a column with one row a key.
batch = TensorDict({"ids": torch.arange(8).reshape(2, 4), "label": torch.tensor([0, 1])}, [2])
meta = tq.kv_batch_put(["a", "b"], "train", batch, tags=[{"status": "new"}] * 2)
print("put", meta.keys, "with", meta.fields)

# A later put adds fields and merges tags. A get reads only the fields that it names.
tq.kv_batch_put(["a", "b"], "train", {"reward": torch.tensor([0.25, 1.0])})
tq.kv_put("b", "train", tag={"status": "scored", "score": 1.0})
print("rewards", tq.kv_batch_get(["b", "a"], "train", "reward")["reward"].tolist())
print("scored", tq.kv_list("train", where="score > 0.5"))

# Rows of different lengths come back as a jagged tensor, or padded.
print("lengths", tq.kv_batch_get(["first", "a"], "train")["ids"].offsets().diff().tolist())
padded = tq.kv_batch_get(["first", "a"], "train", layout="padded", pad_value=-1)
print("padded", padded["ids"].tolist())

# Images of varying size, as tensors and as PIL images, in a partition of their own.
sizes = [(4, 6), (8, 5)]
pixels = [torch.zeros(3, *size, dtype=torch.uint8) for size in sizes]
photos = [Image.new("RGB", size) for size in sizes]
tq.kv_batch_put(["cat", "dog"], "images", {"pixels": pixels, "photo": photos})
images = tq.kv_batch_get(["cat", "dog"], "images")
print("shapes", [list(image.shape) for image in images["pixels"].unbind()])
print("photos", [photo.size for photo in images["photo"]])

# Objects keep their types, and need no pickle.
chat = [{"role": "user", "content": "Hello", "span": (0, 5), "scores": np.ones(2)}]
tq.kv_put("a", "train", {"chat": chat})
print("chat", tq.kv_batch_get("a", "train", "chat")["chat"][0])


# A data_parser turns references into data on the way in.
def load(columns: dict) -> dict:
    return {"audio": [torch.zeros(int(16000 * seconds)) for seconds in columns["audio"]]}


tq.kv_batch_put(["x", "y"], "clips", {"audio": [0.5, 1.0]}, data_parser=load)
print("audio", tq.kv_batch_get(["x", "y"], "clips")["audio"].offsets().diff().tolist())

tq.kv_clear(["a", "b"], "train")
print("left", {partition: list(keys) for partition, keys in tq.kv_list().items()})
tq.close()
folder.cleanup()
