"""Named moments between the steps of a write, at which the fault tests kill the process."""

from collections.abc import Callable

hook: Callable[[str], None] | None = None


def reached(name: str) -> None:
    if hook is not None:
        hook(name)
