"""Producer processes write rollouts, a scorer adds a field, a reader fetches batches, and the
command line lists what is left. They share nothing but the store."""

import multiprocessing
import subprocess
import sys

import torch

import tqlite as tq

PRODUCERS, EACH = 2, 8


def produce(worker: int) -> None:
    torch.manual_seed(worker)
    for n in range(EACH):
        response = torch.randint(0, 1000, (int(torch.randint(4, 40, ())),))
        fields = {"prompt": f"question {n}", "response": response}
        tq.kv_put(f"worker{worker}-{n}", "rollouts", fields, tag={"worker": worker})


def score() -> None:
    keys = tq.current_store().wait(
        "rollouts", fields="response", count=PRODUCERS * EACH, timeout=120
    )
    responses = tq.kv_batch_get(keys, "rollouts", "response")["response"]
    rewards = torch.stack([(row % 2 == 0).float().mean() for row in responses.unbind()])
    tags = [{"good": reward > 0.5} for reward in rewards]
    tq.kv_batch_put(keys, "rollouts", {"reward": rewards}, tags)


def main() -> None:
    tq.init()  # A new store under ./tqlite-runs/, which child processes find by themselves.
    store, spawn = tq.current_store(), multiprocessing.get_context("spawn")
    workers = [spawn.Process(target=produce, args=(n,)) for n in range(PRODUCERS)]
    workers.append(spawn.Process(target=score))
    for worker in workers:
        worker.start()
    keys = store.wait("rollouts", fields="reward", count=PRODUCERS * EACH, timeout=120)
    for start in range(0, len(keys), 8):
        batch = tq.kv_batch_get(keys[start : start + 8], "rollouts", layout="padded")
        print(
            f"responses {list(batch['response'].shape)}, mean reward {batch['reward'].mean():.2f}"
        )
    for worker in workers:
        worker.join()
    tq.close()
    for rest in ([], ["rollouts", "--where", "good", "--sort", "-reward", "--limit", "5"]):
        print("\n$ tqlite ls", store.path, *rest, flush=True)
        subprocess.run([sys.executable, "-m", "tqlite", "ls", store.path, *rest], check=True)


if __name__ == "__main__":
    main()
