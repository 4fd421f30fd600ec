"""Ragged sensor curves, split by a tag and cut to a fixed window, train a small regression."""

import tempfile

import torch

import tqlite

WINDOW = 64


def record(store: tqlite.Store, count: int = 1000) -> None:
    """Each curve is the force on a spring that is pressed for a while: stiffness times travel."""
    stiffness = torch.rand(count) * 2
    lengths = torch.randint(WINDOW, 4 * WINDOW, (count,)).tolist()
    force = [
        k * torch.arange(n) / WINDOW + 0.05 * torch.randn(n)
        for k, n in zip(stiffness, lengths, strict=True)
    ]
    splits = [{"split": ["val", "test"][n % 10] if n % 10 < 2 else "train"} for n in range(count)]
    keys = [f"press-{n}" for n in range(count)]
    store.kv_batch_put(keys, "presses", {"force": force, "stiffness": stiffness}, splits)


def error(model: torch.nn.Module, batch: dict) -> torch.Tensor:
    return torch.nn.functional.mse_loss(model(batch["x"]).squeeze(1), batch["y"])


def main() -> None:
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder, tqlite.open(folder) as store:
        record(store)
        store.add_view("start", "presses", fields={"x": ("force", slice(WINDOW)), "y": "stiffness"})
        train = store.dataset(view="start", where={"split": "train"}, batch_size=32, shuffle=True)
        [val] = store.dataset(view="start", where={"split": "val"}, batch_size=1000)
        [test] = store.dataset(view="start", where={"split": "test"}, batch_size=1000)

        model, loader = torch.nn.Linear(WINDOW, 1), tqlite.Loader(train)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for epoch in range(5):
            train.set_epoch(epoch)
            for batch in loader:
                optimizer.zero_grad()
                error(model, batch).backward()
                optimizer.step()
            print(f"epoch {epoch}: validation error {error(model, val).item():.4f}")
        print(loader.stats)
        print(f"test error {error(model, test).item():.4f}")


if __name__ == "__main__":
    main()
