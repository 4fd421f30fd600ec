"""Making a report, and reading the data in its page."""

import base64
import json
import re
import zlib
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from support import cli
from tokenizers import Tokenizer, decoders, models, pre_tokenizers


class Report:
    def __init__(self, file):
        self.file, self.html = file, file.read_text()
        self.index = self._unpacked(self._lines("index")[0])
        self.sections, self.pictures = self.index["sections"], self._lines("pictures")

    def _lines(self, id):
        return re.search(f'id="{id}">([^<]*)<', self.html)[1].split()

    def _unpacked(self, text):
        return json.loads(zlib.decompress(base64.b64decode(text)))

    def groups(self, section=0):
        """Those whose rollouts are in the page, with their figures."""
        columns, chunks = self.sections[section]["groups"], self._lines("chunks")
        rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        return [
            row | self._unpacked(chunks[row["chunk"]]) for row in rows if row["chunk"] is not None
        ]

    def curve(self, title, section=0):
        return next(each for each in self.sections[section]["curves"] if each["title"] == title)


def report(path, *options):
    file = Path(f"{path}.html")
    cli("report", path, *options, "--output", file, "--force")
    return Report(file)


def byte_tokenizer(folder):
    """Each byte is a token, so that most characters of most scripts are several."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({text: id for id, text in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(Path(folder, "tokenizer.json")))
    return tokenizer


def put_step(store, tokenizer, step, right_by_prompt):
    """Four rollouts of each prompt, of which so many are right, in verl's fields."""
    for index, right in enumerate(right_by_prompt):
        uid, scores = f"{step}-{index}", [float(n < right) for n in range(4)]
        texts = [
            f"{'yes' if score else 'no'} {uid} سلام 👩‍💻" + "!" * n
            for n, score in enumerate(scores)
        ]
        responses = [torch.tensor(tokenizer.encode(text).ids) for text in texts]
        image = Image.fromarray(np.full((20, 30, 3), 10 * index % 256, np.uint8))
        parts = [{"type": "image", "image": image}, {"type": "text", "text": f"question {index}"}]
        fields = {
            "uid": [uid] * 4,
            "index": torch.tensor([index] * 4),
            "data_source": ["even" if index % 2 == 0 else "odd"] * 4,
            "raw_prompt": [
                [{"role": "system", "content": "be brief"}, {"role": "user", "content": parts}]
            ]
            * 4,
            "responses": responses,
            "response_mask": list(map(torch.ones_like, responses)),
            "log_probs": [-torch.arange(len(ids)) / 3 for ids in responses],
            "rm_scores": [
                torch.eye(len(ids))[-1] * score
                for ids, score in zip(responses, scores, strict=True)
            ],
            "tools_kwargs": [{}] * 4,
        }
        store.kv_put(uid, "train", tag={"global_steps": step, "is_prompt": True})
        store.kv_batch_put(
            [f"{uid}_{n}" for n in range(4)], "train", fields, [{"global_steps": step}] * 4
        )
