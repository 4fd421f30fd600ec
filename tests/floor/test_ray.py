"""Ray and OmegaConf: `init` as NeMo-RL and TransferQueue's tutorials call it, and Ray Data."""

import sys

from support import TQLITE, code_blocks, on_loopback, python, recipe, run

PROGRAM = """
from importlib import resources
from omegaconf import OmegaConf
import transfer_queue as tq

defaults = OmegaConf.load(str(resources.files("transfer_queue") / "config.yaml"))
own = {"controller": {"polling_mode": True, "sampler": tq.GRPOGroupNSampler(2)}}
conf = tq.init(conf=OmegaConf.create(own, flags={"allow_objects": True}))
assert defaults.backend == conf.backend
print(type(conf).__name__, conf.controller.sampler.n_samples_per_prompt)
print(OmegaConf.to_container(tq.init(defaults).controller))
"""


def test_init_merges_a_dictconfig_and_a_second_one_gets_the_jobs_settings(path):
    assert run([*TQLITE, "run", path, "--", sys.executable, "-c", PROGRAM]).stdout.splitlines() == [
        "DictConfig 2",
        str({"sampler": "GRPOGroupNSampler", "polling_mode": True, "zmq_info": None}),
    ]


WITH_RAY = """
import dataclasses, ray, transfer_queue as tq

@dataclasses.dataclass
class Detail:
    n: int

class Newest(tq.BaseSampler):
    def sample(self, ready_indexes, batch_size, *args, **kwargs):
        return ready_indexes[-batch_size:], ready_indexes[-batch_size:]

@ray.remote
def work():
    controller = ray.get_actor("TransferQueueController", namespace="transfer_queue")
    tq.init({"controller": {"polling_mode": False}})
    meta = tq.get_client().get_meta(["x"], 1, "p", task_name="t")
    newest = tq.get_client().get_data(meta).get("x").tolist()
    tq.kv_put("c", "p", tag={"detail": Detail(3)})
    return ray.get(controller.get_config.remote()).controller.polling_mode, newest == [Detail(2)]

ray.init(num_cpus=2, include_dashboard=False, object_store_memory=10**8, log_to_driver=False)
tq.init({"controller": {"polling_mode": True, "sampler": Newest}})
tq.kv_batch_put(["a", "b"], "p", {"x": [Detail(1), Detail(2)]})
print(*ray.get(work.remote()), tq.kv_list()["p"]["c"] == {"detail": Detail(3)})
tq.close()
"""


def test_a_ray_worker_gets_the_configuration_and_the_main_scripts_classes(path):
    done = on_loopback([*TQLITE, "run", path, "--", sys.executable, "-c", WITH_RAY])
    assert done.stdout == "True True True\n"


WITHOUT_A_STORE = """
import ray, tqlite

@ray.remote
def work():
    try:
        tqlite.init()
    except tqlite.InvalidInputError as error:
        return str(error)

ray.init(num_cpus=1, include_dashboard=False, object_store_memory=10**8, log_to_driver=False)
tqlite.init()
print(ray.get(work.remote()))
"""


def test_a_driver_makes_a_store_and_a_worker_that_was_given_none_does_not(tmp_path):
    done = on_loopback([sys.executable, "-c", WITHOUT_A_STORE], cwd=tmp_path)
    assert "this Ray worker was given no store" in done.stdout
    assert len(list((tmp_path / "tqlite-runs").iterdir())) == 1


def test_ray_data_reads_shares_of_a_store(tmp_path):
    python(next(block for block in code_blocks("runs.md") if "runs/grpo" in block), cwd=tmp_path)
    (tmp_path / "with_ray.py").write_text(recipe("runs.md", "with_ray.py"))
    done = on_loopback([sys.executable, "with_ray.py"], cwd=tmp_path)
    assert "36 rollouts, mean score 0.5" in done.stdout
