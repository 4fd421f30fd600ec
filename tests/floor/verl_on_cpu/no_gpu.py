"""Lets verl run without a GPU. verl imports this in each of its processes."""

import contextlib
import functools
import importlib

import torch
import torch.distributed as dist
from verl.plugin.platform import platform_cuda, platform_manager

GIBIBYTE = 1 << 30


def nothing(*_, **__):
    return 0


class CpuAsCuda:
    """What verl asks of `torch.cuda`, answered by `torch.cpu` or with zero."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(torch.cpu, name, nothing)

    def is_available(self):
        return False

    def get_device_name(self, *_):
        return "CPU"

    def mem_get_info(self, *_):
        return GIBIBYTE, 2 * GIBIBYTE

    def get_rng_state(self):
        return torch.get_rng_state()


@platform_manager.PlatformRegistry.register(platform="cpu")
class CpuPlatform(platform_cuda.PlatformCUDA):
    device_name = "cpu"
    device_module = CpuAsCuda()
    set_device = synchronize = empty_cache = set_allocator_settings = nothing

    def is_available(self, *_, **__):
        return True

    def device_count(self):
        return 1

    def current_device(self):
        return "cpu"

    def communication_backend_name(self):
        return "gloo"

    def nvtx_range(self, _):
        return contextlib.nullcontext()


class NoRollout:
    def __init__(self, **_):
        pass


def start_with_gloo(start, backend=None, **options):
    return start("gloo", **options)


platform_manager.set_platform(CpuPlatform())
dist.init_process_group = functools.partial(start_with_gloo, dist.init_process_group)
rollouts = importlib.import_module("verl.workers.rollout.base")  # It needs the platform.
rollouts._ROLLOUT_REGISTRY["vllm", "async"] = f"{__name__}.NoRollout"
