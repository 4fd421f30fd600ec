"""Trainer and `accelerator.prepare`, on two real ranks."""

from support import numbered, on_two_ranks, two_corpora

COUNT = 43  # No multiple of the ranks, the batch size or the workers.
ALL = list(range(COUNT))

CASES = """
import itertools
cases = list(itertools.product([True, False], [0, 2]))  # Dispatching or not, and the workers.
"""

TRAINER = """
from transformers import Trainer, TrainingArguments

class Model(torch.nn.Linear):
    def forward(self, n):
        seen.append(n.tolist())
        return {"loss": super().forward(n.float()[:, None]).mean(), "n": n}

def trainer(dispatch, workers, **more):
    settings = TrainingArguments(
        "out", use_cpu=True, report_to=[], num_train_epochs=2, save_steps=8, disable_tqdm=True,
        per_device_train_batch_size=4, per_device_eval_batch_size=4, dataloader_num_workers=workers,
        accelerator_config={"dispatch_batches": dispatch},
    )
    return Trainer(Model(1, 1), settings, train_dataset=store.dataset("p", **more))

result = {"runs": []}
for case in cases:
    seen = []
    trainer(*case, shuffle=True).train()
    whole, seen = seen, []
    resumed = trainer(*case, shuffle=True)
    resumed.train("out/checkpoint-8")
    rest, seen = seen, []
    _, predicted = resumed.predict(store.dataset("p")).predictions
    result["runs"].append({"whole": whole, "rest": rest, "predicted": predicted.tolist()})
result["samples"] = resumed.num_examples(trainer(True, 0).get_train_dataloader())
result["twice"] = error_of(trainer(True, 0, batch_size=4).train)
"""


def flat(batches):
    return [n for batch in batches for n in batch]


def check_epoch(by_rank):
    """Accelerate fills its last step up with samples that came before."""
    in_order = flat(flat(zip(*by_rank, strict=True)))
    assert sorted(in_order[:COUNT]) == ALL
    assert len(in_order) <= 48
    return in_order


def test_trainer_trains_resumes_and_predicts_on_every_sample(store, tmp_path):
    numbered(store, COUNT)
    first, second = on_two_ranks(tmp_path, CASES + TRAINER)
    for runs in zip(first["runs"], second["runs"], strict=True):
        halves = (slice(0, 6), slice(6, 12))
        epochs = [check_epoch([run["whole"][half] for run in runs]) for half in halves]
        assert epochs[0] != epochs[1]
        for run in runs:
            assert (run["rest"], run["predicted"]) == (run["whole"][8:], ALL)
    assert first["samples"] == COUNT
    assert "without batch_size" in first["twice"]


PREPARE = """
from accelerate import Accelerator
from accelerate.utils import DataLoaderConfiguration

def accelerator(dispatch, **more):
    config = DataLoaderConfiguration(dispatch_batches=dispatch, **more)
    return Accelerator(cpu=True, dataloader_config=config)

def gathered(accelerator, loader):
    return [n for batch in loader for n in accelerator.gather_for_metrics(batch["n"]).tolist()]

def alone(epoch, taken=0):
    whole = store.dataset("p", shuffle=True, rank=0, world_size=1)
    whole.set_epoch(epoch)
    samples = iter(whole)
    list(itertools.islice(samples, taken))
    return whole.state_dict(), [sample["n"].item() for sample in samples]

with accelerator(True).main_process_first():
    early = store.dataset("p", batch_size=4)
    len(early), next(iter(early))

result = {"checks": [], "early": [n for batch in early for n in batch["n"].tolist()]}
spawned = {"multiprocessing_context": "forkserver", "persistent_workers": True}
for dispatch, workers, options in [(*case, {}) for case in cases] + [(True, 1, spawned)]:
    own, data = accelerator(dispatch), store.dataset("p", shuffle=True)
    loader = own.prepare(DataLoader(data, batch_size=4, num_workers=workers, **options))
    got = [len(loader), gathered(own, loader), gathered(own, loader)]
    data.load_state_dict(alone(5, taken=16)[0])
    got += [gathered(own, loader), gathered(own, loader)]
    expected = [6, alone(0)[1], alone(1)[1], alone(5, taken=16)[1], alone(6)[1]]
    result["checks"].append([got, expected])
result["state"] = error_of(data.state_dict)
result["afterwards"] = [sample["n"].item() for sample in data]

def resumed(dispatch):
    own = accelerator(dispatch, use_stateful_dataloader=True)
    first, second = (own.prepare(DataLoader(store.dataset("p", shuffle=True), 4)) for _ in "ab")
    batches = iter(first)
    next(batches), next(batches)
    second.load_state_dict(first.state_dict())
    return [[batch["n"].tolist() for batch in rest] for rest in (second, batches)]

result["checks"].append(resumed(False))
result["skipping"] = error_of(lambda: resumed(True))

own = accelerator(True)
batches = own.prepare(DataLoader(store.dataset("p", batch_size=4), batch_size=None))
result["checks"].append([gathered(own, batches), list(range(43))])

def refusal(dispatch, loader_size, **options):
    loader = DataLoader(store.dataset("p", **options), batch_size=loader_size)
    return error_of(lambda: list(accelerator(dispatch).prepare(loader)))

result["refusals"] = [refusal(False, None, batch_size=4), refusal(True, 4, rank=0, world_size=2)]
"""


def test_a_prepared_loader_gives_every_sample_once_and_keeps_a_state(store, tmp_path):
    numbered(store, COUNT)
    first, second = on_two_ranks(tmp_path, CASES + PREPARE)
    for result in (first, second):
        for got, expected in result["checks"]:
            assert got == expected
        assert "skip_first_batches" in result["state"]
        assert "dispatch_batches=False" in result["skipping"]
        assert "out of accelerator.prepare" in result["refusals"][0]
        assert "without rank and world_size" in result["refusals"][1]
    assert sorted(first["early"] + second["early"]) == ALL
    assert sorted({*first["afterwards"], *second["afterwards"]}) == ALL


PACKED = """
from transformers import Trainer, TrainingArguments

class Model(torch.nn.Linear):
    def forward(self, ids, position_ids):
        seen.append(ids.tolist())
        return {"loss": super().forward(position_ids.float()).mean()}

def train(workers, checkpoint=None):
    settings = TrainingArguments(
        "out", use_cpu=True, report_to=[], num_train_epochs=2, save_steps=7, disable_tqdm=True,
        per_device_train_batch_size=2, dataloader_num_workers=workers,
    )
    sources = [store.dataset(name, pack=4, shuffle=True) for name in "ab"]
    seen.clear()
    Trainer(Model(4, 1), settings, train_dataset=tqlite.mix(sources)).train(checkpoint)
    return list(seen)

seen = []
result = {"whole": train(0), "workers": train(2), "rest": train(0, "out/checkpoint-7")}
"""


def test_trainer_trains_and_resumes_on_a_packed_mix(store, tmp_path):
    two_corpora(store)
    ranks = on_two_ranks(tmp_path, PACKED)
    for epoch in (slice(0, 5), slice(5, 10)):
        assert sorted(flat(flat(flat(rank["whole"][epoch] for rank in ranks)))) == list(range(80))
    for rank in ranks:
        assert rank["workers"] == rank["whole"]
        assert rank["rest"] == rank["whole"][7:]
