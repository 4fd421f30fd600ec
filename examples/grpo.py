"""A few GRPO steps teach DistilGPT2 to say "the". It is written for TransferQueue:

    tqlite run runs/grpo --keep-cleared -- python examples/grpo.py
    tqlite stats runs/grpo train --cleared --by step --field reward
    tqlite get runs/grpo train --cleared --where "step == 5" --sort -reward --limit 1 \\
        --field tokens --field reward --tokenizer distilbert/distilgpt2

The rollout, reward and trainer processes meet only in the store, which also carries the weights.
"""

import multiprocessing
import multiprocessing.connection
import sys

import torch
import transfer_queue as tq
from tensordict import TensorDict

MODEL = "distilbert/distilgpt2"
PROMPTS = ["The weather today is", "My favourite food is", "Last night we saw", "In the morning I"]
STEPS, GROUP, NEW_TOKENS = 6, 8, 10
BATCH = len(PROMPTS) * GROUP


def load():
    """The tokenizer, the model, and the weights that are trained: those of its last block."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(MODEL).eval().requires_grad_(False)
    weights = dict(model.transformer.h[-1].requires_grad_().named_parameters())
    return AutoTokenizer.from_pretrained(MODEL), model, weights


def take(task: str, partition: str, fields: list[str], count: int):
    client = tq.get_client()
    meta = client.get_meta(fields, count, partition, task_name=task, timeout=600)
    return meta, client.get_data(meta)


def rollout() -> None:
    torch.manual_seed(0)
    tokenizer, model, weights = load()
    prompts = tokenizer(PROMPTS, return_tensors="pt").input_ids.repeat_interleave(GROUP, 0)
    for step in range(STEPS):
        meta, latest = take("rollout", "weights", list(weights), 1)
        for name, weight in weights.items():
            weight.data.copy_(latest[name][0])
        tq.get_client().clear_samples(meta)
        length = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        tokens = model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            do_sample=True,
            top_k=0,
            pad_token_id=tokenizer.eos_token_id,
            **length,
        )
        fields = TensorDict({"tokens": tokens}, [BATCH])
        fields["text"] = tokenizer.batch_decode(tokens[:, -NEW_TOKENS:])
        tq.kv_batch_put(
            [f"{step}-{n}" for n in range(BATCH)], "train", fields, [{"step": step}] * BATCH
        )


def reward() -> None:
    for _ in range(STEPS * len(PROMPTS)):
        meta, group = take("reward", "train", ["text"], GROUP)
        rewards = torch.tensor([float(text.lower().split().count("the")) for text in group["text"]])
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
        tq.get_client().put(TensorDict({"reward": rewards, "advantage": advantages}, [GROUP]), meta)


def train() -> None:
    _, model, weights = load()
    optimizer = torch.optim.Adam(weights.values(), lr=1e-3)
    for step in range(STEPS):
        tq.kv_put(str(step), "weights", weights)
        meta, batch = take("train", "train", ["tokens", "reward", "advantage"], BATCH)
        tokens = batch["tokens"].to_padded_tensor(0)
        logits = model(tokens[:, :-1], logits_to_keep=NEW_TOKENS).logits
        log_probs = logits.log_softmax(-1).gather(2, tokens[:, -NEW_TOKENS:, None])
        optimizer.zero_grad()
        # One update a batch, so the policy is the one that sampled, and no ratio needs clipping.
        (-batch["advantage"] * log_probs.mean((1, 2))).mean().backward()
        optimizer.step()
        tq.get_client().clear_samples(meta)
        print(f"step {step}: mean reward {batch['reward'].mean():.2f}", flush=True)


def attached(role) -> None:
    tq.init()
    role()


def main() -> None:
    tq.init()
    spawn = multiprocessing.get_context("spawn")
    workers = [
        spawn.Process(target=attached, args=(role,), daemon=True)
        for role in (rollout, reward, train)
    ]
    for worker in workers:
        worker.start()
    while running := [worker for worker in workers if worker.exitcode != 0]:
        if any(worker.exitcode for worker in running):
            sys.exit("a worker failed")
        multiprocessing.connection.wait([worker.sentinel for worker in running])
    tq.close()


if __name__ == "__main__":
    main()
