"""Two processes fill one preallocated buffer with a simulation. A model learns gravity from it."""

import multiprocessing
import tempfile

import torch

import tqlite

THROWS, STEPS, TICK, GRAVITY = 200, 20, 0.05, 9.81


def simulate(buffer: tqlite.Buffer, rows: range) -> None:
    torch.manual_seed(rows.start)
    for row in rows:
        position, velocity = torch.zeros(3), 5 * torch.randn(3)
        for step in range(STEPS):
            buffer[row, step] = {"pos": position, "vel": velocity}
            position = position + TICK * velocity
            velocity = velocity - TICK * torch.tensor([0, 0, GRAVITY]) + 0.01 * torch.randn(3)
    buffer.commit()  # The rows that this process assigned become samples.


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, tqlite.open(folder) as store:
        schema = {"pos": ([3], torch.float32), "vel": ([3], torch.float32)}
        buffer = store.from_schema("throws", schema, batch_size=[THROWS, STEPS])
        spawn = multiprocessing.get_context("spawn")
        workers = [
            spawn.Process(target=simulate, args=(buffer, range(n, THROWS, 2))) for n in (0, 1)
        ]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
        buffer.delete()

        pairs = {"before": ("vel", slice(-1)), "after": ("vel", slice(1, None))}
        dataset = store.dataset("throws", fields=pairs, batch_size=10, shuffle=True)
        acceleration = torch.zeros(3, requires_grad=True)
        optimizer = torch.optim.SGD([acceleration], lr=100)
        for epoch in range(3):
            dataset.set_epoch(epoch)
            for batch in dataset:
                optimizer.zero_grad()
                predicted = batch["before"] + TICK * acceleration
                torch.nn.functional.mse_loss(predicted, batch["after"]).backward()
                optimizer.step()
        print(f"learned gravity {-acceleration[2].item():.2f}")


if __name__ == "__main__":
    main()
