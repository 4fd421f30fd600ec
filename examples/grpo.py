"""A few GRPO steps teach DistilGPT2 to say "the", whatever is killed meanwhile.

    tqlite run runs/grpo --keep-cleared -- python examples/grpo.py
    tqlite status runs/grpo
    tqlite stats runs/grpo train --cleared --by step --field reward
    tqlite get runs/grpo train --cleared --where "step == 5" --sort -reward --limit 1 \\
        --field tokens --field reward --tokenizer distilbert/distilgpt2

The rollout, reward and trainer processes meet only in the store, which also carries the weights.
One that dies is started again, and is offered the batch that it had. After the whole job has died,
the same command goes on from the trainer's own checkpoint, runs/grpo.trainer.pt.
"""

import multiprocessing
import multiprocessing.connection
import os
import sys
import time

import torch

import tqlite

MODEL = "distilbert/distilgpt2"
PROMPTS = ["The weather today is", "My favourite food is", "Last night we saw", "In the morning I"]
STEPS, GROUP, NEW_TOKENS = 6, 8, 10
BATCH = len(PROMPTS) * GROUP
RESTARTS = 5


def load():
    """The tokenizer, the model, and the weights that are trained: those of its last block."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(MODEL).eval().requires_grad_(False)
    weights = dict(model.transformer.h[-1].requires_grad_().named_parameters())
    return AutoTokenizer.from_pretrained(MODEL), model, weights


def rollout(store: tqlite.Store) -> None:
    tokenizer, model, weights = load()
    prompts = tokenizer(PROMPTS, return_tensors="pt").input_ids.repeat_interleave(GROUP, 0)
    while True:
        with store.claim("weights", "rollout", 1) as meta:
            step = meta.tags[0]["step"]
            latest = store.kv_batch_get_by_meta(meta, layout="dense")
            for name, weight in weights.items():
                weight.data.copy_(latest[name][0])
            torch.manual_seed(step)  # Work that is done twice then puts the same samples.
            tokens = model.generate(
                prompts,
                attention_mask=torch.ones_like(prompts),
                do_sample=True,
                top_k=0,
                pad_token_id=tokenizer.eos_token_id,
                min_new_tokens=NEW_TOKENS,
                max_new_tokens=NEW_TOKENS,
            )
            fields = {"tokens": tokens, "text": tokenizer.batch_decode(tokens[:, -NEW_TOKENS:])}
            tags = [{"step": step, "group": f"{step}-{n // GROUP}"} for n in range(BATCH)]
            store.kv_batch_put([f"{step}-{n}" for n in range(BATCH)], "train", fields, tags)


def reward(store: tqlite.Store) -> None:
    while True:
        with store.claim(
            "train", "reward", GROUP, fields="text", group_by="group", group_size=GROUP
        ) as meta:
            texts = store.kv_batch_get_by_meta(meta)["text"]
            time.sleep(0.1)  # A judge or a test suite would run here.
            rewards = torch.tensor([float(text.lower().split().count("the")) for text in texts])
            advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
            store.kv_batch_put(meta.keys, "train", {"reward": rewards, "advantage": advantages})


def train(store: tqlite.Store) -> None:
    _, model, weights = load()
    optimizer = torch.optim.Adam(weights.values(), lr=1e-3)
    checkpoint, first_step = f"{store.path}.trainer.pt", 0
    if os.path.exists(checkpoint):
        first_step, saved_weights, saved_optimizer = torch.load(checkpoint)
        model.transformer.h[-1].load_state_dict(saved_weights)
        optimizer.load_state_dict(saved_optimizer)
    for step in range(first_step, STEPS):
        store.kv_put(str(step), "weights", weights, {"step": step})
        fields = ["tokens", "reward", "advantage"]
        with store.claim("train", "train", BATCH, fields=fields, where={"step": step}) as meta:
            batch = store.kv_batch_get_by_meta(meta, layout="dense")
            tokens = batch["tokens"]
            logits = model(tokens[:, :-1], logits_to_keep=NEW_TOKENS).logits
            log_probs = logits.log_softmax(-1).gather(2, tokens[:, -NEW_TOKENS:, None])
            optimizer.zero_grad()
            # One update a batch, so the policy is the one that sampled, and needs no clipping.
            (-batch["advantage"] * log_probs.mean((1, 2))).mean().backward()
            optimizer.step()
            torch.save((step + 1, weights, optimizer.state_dict()), f"{checkpoint}.new")
            os.replace(f"{checkpoint}.new", checkpoint)
        store.kv_clear(meta.keys, "train")
        store.kv_clear(str(step), "weights")
        print(f"step {step}: mean reward {batch['reward'].mean():.2f}", flush=True)


def main() -> None:
    tqlite.init()
    spawn = multiprocessing.get_context("spawn")

    def start(role):
        worker = spawn.Process(target=role, args=[tqlite.current_store()], daemon=True)
        worker.start()
        return worker

    workers = {role: start(role) for role in (rollout, reward, train)}
    for _ in range(RESTARTS + 1):
        ended = multiprocessing.connection.wait([each.sentinel for each in workers.values()])
        role = next(role for role, worker in workers.items() if worker.sentinel in ended)
        workers[role].join()
        if role is train and workers[role].exitcode == 0:
            return
        print(f"{role.__name__} has died, and is started again", flush=True)
        workers[role] = start(role)
    sys.exit("the workers keep dying")


if __name__ == "__main__":
    main()
