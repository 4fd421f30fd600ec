"""Looking at the call stack, for what a library tells us in no other way."""

import inspect
from collections.abc import Iterator
from types import FrameType
from typing import Any


def frames() -> Iterator[tuple[str, FrameType]]:
    """Each running function's module and frame, innermost first."""
    frame = inspect.currentframe()
    while frame is not None:
        yield frame.f_globals.get("__name__", ""), frame
        frame = frame.f_back


def owners(*modules: str) -> list[Any]:
    """The `self` of each running method of those modules, innermost first."""
    found = (frame.f_locals.get("self") for module, frame in frames() if module in modules)
    return [owner for owner in found if owner is not None]
