"""verl's own GRPO trainer on a tiny model, in the current folder. Arguments are Hydra overrides."""

import os
import sys
import time
from pathlib import Path

HERE = Path(__file__).parent
os.environ.update(
    PYTHONPATH=str(HERE),  # Replaced, as launchers do.
    VERL_USE_EXTERNAL_MODULES="no_gpu",
    VERL_ENGINE_DEVICE="cuda",
    HF_HUB_OFFLINE="1",
    TORCHDYNAMO_DISABLE="1",
    RAY_DEDUP_LOGS="0",
)

import hydra  # noqa: E402 (verl reads the environment as it is imported)
import ray  # noqa: E402
from verl.trainer import main_ppo  # noqa: E402

SETTINGS = {
    "algorithm": {"adv_estimator": "grpo"},
    "data": {
        "train_files": "prompts.parquet",
        "val_files": "prompts.parquet",
        "train_batch_size": 4,
        "max_prompt_length": 32,
        "max_response_length": 24,
        "dataloader_num_workers": 0,
    },
    "actor_rollout_ref.model": {
        "path": Path("model").absolute(),
        "use_remove_padding": False,
        "use_fused_kernels": False,
        "enable_gradient_checkpointing": False,
        "override_config.attn_implementation": "eager",
    },
    "actor_rollout_ref.actor": {
        "strategy": "fsdp2",
        "use_torch_compile": False,
        "ppo_mini_batch_size": 4,
        "ppo_micro_batch_size_per_gpu": 8,
    },
    "actor_rollout_ref.rollout": {
        "name": "vllm",
        "n": 4,
        "tensor_model_parallel_size": 1,
        "log_prob_micro_batch_size_per_gpu": 8,
        "agent.num_workers": 1,
    },
    "reward": {"num_workers": 1, "custom_reward_function.path": HERE / "scoring.py"},
    "trainer": {
        "device": "cpu",
        "n_gpus_per_node": 1,
        "logger": "[console]",
        "val_before_train": False,
        "total_epochs": 5,
        "save_freq": 2,
        "default_local_dir": Path("checkpoints").absolute(),
    },
    "ray_kwargs.ray_init": {
        "num_cpus": 8,
        "num_gpus": 1,
        "include_dashboard": False,
        "object_store_memory": 200_000_000,
    },
}


def stalling(sample):
    """In the step $STALL_AT, once its prompts are in the queue, it waits to be killed."""

    def sample_or_stall(self, global_steps, **asked):
        if os.environ.get("STALL_AT") == str(global_steps):
            time.sleep(2)
            print("stalled", flush=True)
            time.sleep(600)
        return sample(self, global_steps, **asked)

    return sample_or_stall


@ray.remote
class Runner:
    def run(self, config):
        import generation
        from verl.trainer import main_ppo
        from verl.trainer.ppo.v1 import replay_buffer, trainer_base

        trainer_base.LLMServerManager = generation.ServerManager
        trainer_base.CheckpointEngineManager = generation.WeightSender
        for kind in (replay_buffer.ReplayBuffer, replay_buffer.ReplayBufferAsync):
            kind.sample = stalling(kind.sample)
        main_ppo.TaskRunnerV1.__ray_actor_class__().run(config)


overrides = [
    f"++{group}.{name}={value}"
    for group, values in SETTINGS.items()
    for name, value in values.items()
]
with hydra.initialize_config_dir(str(Path(main_ppo.__file__).parent / "config"), version_base=None):
    config = hydra.compose("ppo_trainer", [*overrides, *sys.argv[1:]])
main_ppo.run_ppo(config, Runner)
