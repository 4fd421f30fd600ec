"""Whether the program uses an accelerator, found out without starting one or importing torch."""

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


def with_streams() -> "torch.device | None":
    """The kind of accelerator that this process has begun to use, if that kind has streams."""
    torch = sys.modules.get("torch")
    if torch is None or (kind := torch.accelerator.current_accelerator()) is None:
        return None
    # MPS has one device and one stream, and nothing to initialise.
    return kind if kind.type != "mps" and torch.get_device_module(kind).is_initialized() else None


def own_streams() -> "list[torch.Stream]":
    """This thread's current streams, but not the default ones, which all threads share."""
    if with_streams() is None:
        return []
    import torch

    streams = map(torch.accelerator.current_stream, range(torch.accelerator.device_count()))
    return [stream for stream in streams if stream.stream_id]
