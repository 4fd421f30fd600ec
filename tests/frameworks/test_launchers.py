"""Ranks under `mp.spawn`, and under torchrun on two nodes with a restart."""

import json
import sys

from support import numbered, on_loopback, on_two_ranks

ALL = list(range(40))

SPAWN = """
import json, torch, torch.distributed as dist, tqlite
from torch.utils.data import DataLoader

def work(rank, dataset):
    dist.init_process_group("gloo", f"file://{__file__}.group", rank=rank, world_size=2)
    passes = []
    for options in ({"num_workers": 2, "multiprocessing_context": "fork"}, {"num_workers": 1}, {}):
        loader = DataLoader(dataset, batch_size=8, **options)
        if rank == 1:
            next(iter(loader))
        dist.barrier()
        passes.append([n for batch in loader for n in batch["n"].tolist()])
    json.dump(passes, open(f"rank{rank}.json", "w"))
    dist.destroy_process_group()

if __name__ == "__main__":
    dataset = tqlite.open("store", readonly=True).dataset("p", shuffle=True)
    torch.multiprocessing.spawn(work, (dataset,), nprocs=2)
"""


def test_a_dataset_given_to_spawned_ranks_is_divided_and_a_peek_is_harmless(store, tmp_path):
    numbered(store, len(ALL))
    (tmp_path / "job.py").write_text(SPAWN)
    on_loopback([sys.executable, "job.py"], cwd=tmp_path)
    first, second = (json.loads((tmp_path / f"rank{n}.json").read_text()) for n in range(2))
    assert [sorted(a + b) for a, b in zip(first, second, strict=True)] == [ALL] * 3
    assert len(set(map(frozenset, first))) == 3


RESTART = """
import json, os, pathlib, time, torch, tqlite

rank, crashed = int(os.environ["RANK"]), pathlib.Path("crashed")
again = crashed.exists()
store = tqlite.open("store")
seen = [sample["n"].item() for sample in store.dataset("p", seed=int(again), shuffle=True)]
if again:
    json.dump([os.environ["TORCHELASTIC_RESTART_COUNT"], seen], open(f"rank{rank}.json", "w"))
elif rank == 1:
    time.sleep(1)
    store.kv_batch_put(["a", "b"], "p", {"n": torch.tensor([40, 41])})
    crashed.touch()
    raise SystemExit(1)
else:
    time.sleep(200)
"""


def test_a_restart_on_two_nodes_agrees_afresh(store, tmp_path):
    numbered(store, len(ALL))
    (tmp_path / "job.py").write_text(RESTART)
    node = (
        '"$0" -m torch.distributed.run --nnodes=2 --nproc-per-node=1 --max-restarts=2 '
        "--rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:29400 --rdzv-id=job "
        "--local-addr=127.0.0.1 job.py"
    )
    both = f"{node} & first=$!; {node} && wait $first"
    on_loopback(["sh", "-c", both, sys.executable], cwd=tmp_path, env={"TQLITE_RANK_TIMEOUT": "60"})
    results = [json.loads((tmp_path / f"rank{n}.json").read_text()) for n in range(2)]
    assert sorted(count for count, _ in results) == ["0", "1"]
    assert sorted(n for _, seen in results for n in seen) == list(range(42))


ONE_RANK_ALONE = """
import logging, os, time, torch.distributed as dist
from tqlite.data import board

dist.init_process_group("gloo")
rank, result = dist.get_rank(), {"said": []}
logging.getLogger("tqlite").addFilter(lambda record: result["said"].append(record.getMessage()))

looked = store.dataset("p", batch_size=4, shuffle=True)
if rank == 0:
    list(itertools.islice(looked, 3))
    list(looked)
dist.barrier()
result["looked"] = error_of(lambda: list(looked)) if rank == 1 else None
dist.barrier()

board.QUIET_WAIT, os.environ["TQLITE_RANK_TIMEOUT"] = 0.5, "2"
if rank == 0:
    result["alone"] = error_of(lambda: list(store.dataset("p")))
"""


def test_what_one_rank_does_alone_is_an_error_that_names_the_fix(store, tmp_path):
    numbered(store, len(ALL))
    first, second = on_two_ranks(tmp_path, "import itertools" + ONE_RANK_ALONE)
    assert "set_epoch" in second["looked"]
    assert "rank=0, world_size=1" in first["alone"]
    assert "waiting for rank 1 to make this dataset" in first["said"][0]
