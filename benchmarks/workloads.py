"""The batches that are timed, and reading every byte of a result."""

import uuid
from typing import Any

import numpy as np
import torch
from tensordict import NonTensorStack, TensorDict

from tqlite.private import nested

_WORDS = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}


def new_keys(count: int) -> list[str]:
    """As verl makes them: a random prefix, and a number."""
    prefix = uuid.uuid4().hex[:16]
    return [f"{prefix}_{n}" for n in range(count)]


def jagged(lengths: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    return torch.nested.nested_tensor_from_jagged(
        torch.randint(0, 50000, (int(offsets[-1]),)).to(dtype), offsets
    )


def as_jagged(values: torch.Tensor, lengths: Any) -> torch.Tensor:
    """For a peer. It gets tqlite's shortcut, which is several times faster than torch's own way."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.add.accumulate(lengths, out=offsets[1:])
    extremes = int(np.min(lengths)), int(np.max(lengths))
    return nested.jagged(values, torch.from_numpy(offsets), 0, *extremes)


def dense(rows: int, fields: int, length: int, dtype: torch.dtype = torch.int64) -> TensorDict:
    return TensorDict(
        {f"f{n}": torch.randint(0, 50000, (rows, length), dtype=dtype) for n in range(fields)},
        [rows],
    )


def rollouts(rows: int) -> TensorDict:
    prompt, response = torch.randint(16, 512, (rows,)), torch.randint(16, 1536, (rows,))
    fields = {
        "prompts": jagged(prompt, torch.int64),
        "responses": jagged(response, torch.int64),
        "input_ids": jagged(prompt + response, torch.int64),
        "position_ids": jagged(prompt + response, torch.int64),
        "response_mask": jagged(response, torch.int64),
        "log_probs": jagged(response, torch.float32),
        "reward": torch.rand(rows),
        "uid": NonTensorStack(*(uuid.uuid4().hex for _ in range(rows))),
    }
    return TensorDict(fields, [rows])


def tags(rows: int) -> list[dict[str, Any]]:
    return [{"status": "success", "step": n // 64, "seq_len": 100 + n % 900} for n in range(rows)]


def _leaves(value: Any, leaves: list[Any]) -> list[Any]:
    if nested.is_jagged(value):
        leaves.append(nested.values_of(value).numpy())
    elif isinstance(value, torch.Tensor):
        leaves.append((value.values() if value.is_nested else value).numpy())
    elif isinstance(value, str):
        leaves.append(np.frombuffer(value.encode(), np.uint8))
    elif isinstance(value, np.ndarray):
        leaves.append(value)
    else:
        items = value.tolist() if type(value) is NonTensorStack else value
        items = items if type(items) is list else [inner for _, inner in items.items()]
        for item in ["".join(items)] if isinstance(items[0], str) else items:
            _leaves(item, leaves)
    return leaves


def size_of(batch: Any) -> int:
    return sum(leaf.nbytes for leaf in _leaves(batch, []))


def checksum(batch: Any) -> int:
    """Reads every byte. It is the same for the same rows, in any order or layout."""
    total = 0
    for leaf in _leaves(batch, []):
        words = leaf.view(_WORDS[leaf.itemsize])
        total += int(np.add.reduce(words, None, words.dtype if leaf.itemsize > 2 else np.uint32))
    return total % (1 << 32)
