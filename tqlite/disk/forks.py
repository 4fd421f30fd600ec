"""The one fork hook. Its steps run in a fixed order, and each runs whatever the others raise."""

import enum
import logging
import os
from collections.abc import Callable

log = logging.getLogger("tqlite")


class Stage(enum.IntEnum):
    """After a fork the steps run in this order, and before one in the reverse."""

    LOCKS = enum.auto()
    MEMORY = enum.auto()
    THREADS = enum.auto()
    ENGINES = enum.auto()
    CURRENT_STORE = enum.auto()
    DATASETS = enum.auto()


before: dict[Stage, Callable[[], object]] = {}
in_parent: dict[Stage, Callable[[], object]] = {}
in_child: dict[Stage, Callable[[], object]] = {}


def _run(steps: dict[Stage, Callable[[], object]], *, reverse: bool = False) -> None:
    for stage in sorted(steps, reverse=reverse):
        try:
            steps[stage]()
        except Exception:
            log.exception("tqlite: the step %s of a fork failed", stage.name)


os.register_at_fork(
    before=lambda: _run(before, reverse=True),
    after_in_parent=lambda: _run(in_parent),
    after_in_child=lambda: _run(in_child),
)
