"""Stands in for vLLM and for sending it weights. Responses are random tokens."""

import asyncio
import random

import ray
from verl.workers.rollout.replica import TokenOutput

END = 1
WORDS = range(4, 60)


@ray.remote(num_cpus=0)
class WeightVersion:
    def __init__(self):
        self._step = 0

    def update(self, step):
        self._step = step

    def step(self):
        return self._step


class Generator:
    def __init__(self, version):
        self._version = version

    async def generate(self, request_id, **_):
        step = await self._version.step.remote()
        tokens = [*random.choices(WORDS, k=random.randint(3, 15)), END]
        await asyncio.sleep(random.uniform(0, 0.2))
        versions = {"global_steps": step, "min_global_steps": step, "max_global_steps": step}
        return TokenOutput(
            token_ids=tokens,
            log_probs=[-4.0] * len(tokens),
            stop_reason="completed",
            extra_fields=versions,
        )


class Agreeable:
    """Takes any call and does nothing."""

    def __init__(self, **_):
        pass

    def __getattr__(self, _):
        return lambda *_, **__: None


class ServerManager(Agreeable):
    version = None

    @classmethod
    def create(cls, **_):
        cls.version = WeightVersion.remote()
        return cls()

    def get_replicas(self):
        return []

    def get_client(self, **_):
        return Generator(self.version)


class WeightSender(Agreeable):
    def update_weights(self, step):
        ray.get(ServerManager.version.update.remote(step))
