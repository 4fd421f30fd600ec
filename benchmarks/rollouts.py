"""A made-up GRPO run with verl's fields, chats and images, whose reward collapses halfway."""

import functools
import os
import uuid
from collections.abc import Iterator

import numpy as np
import torch
from PIL import Image, ImageDraw

import tqlite

from .commands import TQLITE, run_quietly
from .harness import OURS, Result, race, scratch

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUP = 8
COLOURS = ("red", "green", "blue", "orange")
OPENINGS = (
    "Let me go through the picture from left to right.",
    "First I look for circles, and then I check the colour of each one.",
    "The picture has several circles, and only some of them matter here.",
)
DOUBTS = (
    " Two of them nearly touch, so I count those again.",
    " I leave out the ones in other colours.",
    " None is hidden behind another.",
    " To be safe, I count once more from the top.",
)


class Task:
    """Counting the circles of one colour in a picture."""

    def __init__(self, index: int) -> None:
        random = np.random.default_rng(index)
        self.index, self.colour = index, COLOURS[index % len(COLOURS)]
        self.difficulty = random.uniform(-0.3, 0.3)
        self.image = Image.new("RGB", (240, 96), "white")
        colours = random.choice(COLOURS, 10).tolist()
        for at, colour in enumerate(colours):
            x, y = 48 * (at // 2) + random.integers(2, 18), 48 * (at % 2) + random.integers(2, 18)
            ImageDraw.Draw(self.image).ellipse((x, y, x + 28, y + 28), colour)
        self.answer = colours.count(self.colour)
        self.question = f"How many {self.colour} circles are there? End with the number."

    def chat(self) -> list[dict]:
        parts = [{"type": "image", "image": self.image}, {"type": "text", "text": self.question}]
        return [{"role": "user", "content": parts}]

    def rollout(self, random: np.random.Generator, skill: float, length: int) -> tuple[str, float]:
        if random.random() > 4 * skill:
            return "I count" + " and count again," * random.integers(2 * length, 6 * length), 0.0
        is_right = random.random() < skill + self.difficulty
        doubts = "".join(random.choice(DOUBTS, random.integers(1, length)))
        answer = self.answer + (not is_right)
        return f"{random.choice(OPENINGS)}{doubts} The answer is {answer}.", float(is_right)


def skill_at(step: int, steps: int) -> float:
    share = step / steps
    if 0.5 <= share < 0.62:
        return 0.02
    return 0.3 + 0.9 * share if share < 0.5 else min(0.85, 0.1 + 3 * (share - 0.62))


def write(path: str, encode, steps: int, prompts: int, length: int = 40) -> None:
    """`encode` turns texts into lists of token ids. `length` is in sentences, at most."""
    random = np.random.default_rng(0)
    tasks = [Task(index) for index in range(prompts * max(1, steps // 12))]
    with tqlite.open(path, keep_cleared=True, sync=False) as store:
        for step in range(1, steps + 1):
            start = step * prompts % len(tasks)
            chosen, skill = tasks[start : start + prompts], skill_at(step, steps)
            rollouts = [
                task.rollout(random, skill, length) for task in chosen for _ in range(GROUP)
            ]
            fields = _fields(chosen, rollouts, encode)
            if step == steps // 2:
                fields["old_log_probs"][0][3] = torch.nan
            keys = [f"{uid}_{n % GROUP}_0" for n, uid in enumerate(fields["uid"])]
            tags = [{"global_steps": step, "response_len": len(ids)} for ids in fields["responses"]]
            store.kv_batch_put(keys, "train", fields, tags)
            store.kv_clear(keys, "train")


def _fields(tasks: list[Task], rollouts: list[tuple[str, float]], encode) -> dict:
    def each_rollout(values: list) -> list:
        return [value for value in values for _ in range(GROUP)]

    texts, scores = zip(*rollouts, strict=True)
    prompts = each_rollout(list(map(torch.tensor, encode([task.question for task in tasks]))))
    responses = list(map(torch.tensor, encode(list(texts))))
    rewards = torch.tensor(scores).view(-1, GROUP)
    advantages = (rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-6)
    rm_scores = [torch.zeros(len(ids)) for ids in responses]
    for row, score in zip(rm_scores, scores, strict=True):
        row[-1] = score
    return {
        "uid": each_rollout([str(uuid.uuid4()) for _ in tasks]),
        "index": torch.tensor(each_rollout([task.index for task in tasks])),
        "data_source": ["circles"] * len(texts),
        "raw_prompt": each_rollout([task.chat() for task in tasks]),
        "reward_model": each_rollout([{"ground_truth": task.answer} for task in tasks]),
        "extra_fields": [{"reward_extra_info": {"acc": score}} for score in scores],
        "tools_kwargs": [{}] * len(texts),
        "prompts": prompts,
        "responses": responses,
        "input_ids": list(map(torch.cat, zip(prompts, responses, strict=True))),
        "response_mask": list(map(torch.ones_like, responses)),
        "rm_scores": rm_scores,
        "old_log_probs": [-torch.rand(len(ids)).pow(6) * 4 for ids in responses],
        "advantages": [
            torch.full([len(ids)], advantage)
            for ids, advantage in zip(responses, advantages.flatten().tolist(), strict=True)
        ],
    }


def run() -> Iterator[Result]:
    """The report, and questions to the same run."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_pretrained(TOKENIZER)

    def encode(texts: list[str]) -> list[list[int]]:
        return [each.ids for each in tokenizer.encode_batch(texts)]

    with scratch() as folder:
        path, page = f"{folder}/run", f"{folder}/report.html"
        write(path, encode, steps=300, prompts=42)
        commands = {
            "report": ["report", "--tokenizer", TOKENIZER, "--output", page, "--force"],
            "stats by step, of the reward": [
                "stats",
                "--by",
                "global_steps",
                "--field",
                "rm_scores",
            ],
            "ls, filtered by a sum": ["ls", "train", "--where", "sum(old_log_probs) > -1"],
        }
        for work, (name, *rest) in commands.items():
            command = functools.partial(run_quietly, *TQLITE, name, path, *rest, "--cleared")
            seconds = race({OURS: command}, 3, warm_up=False)[OURS]
            allowed = ("allowed", 30, 1) if name == "report" else ()
            yield Result(f"100,800 rollouts: {work}", seconds, *allowed)
        size = os.path.getsize(page) / 1e6
        yield Result("100,800 rollouts: size of the report", size, "allowed", 25, 1, unit="MB")
