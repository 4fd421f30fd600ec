"""Where each pass over a dataset starts, and how far the current one has come.

A pass *counts* once its consumer asks for more than a peek takes. Only then does it use up a loaded
state and move the epoch on, so a peek on one rank leaves the ranks in step.
"""

import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tqlite.data.order import Sharding, Shuffle
from tqlite.data.selection import Snapshot
from tqlite.errors import InvalidInputError
from tqlite.values.extents import Ints

Taken = tuple[tuple[Sharding, int], ...]  # The steps of an epoch, under each sharding in turn.


class Turns(NamedTuple):
    """A worker takes `run` consecutive steps, and then leaves as many to each of the others."""

    workers: int = 1
    run: int = 1


class Start(NamedTuple):
    """Where a pass begins: at the start of an epoch, or where a state was saved."""

    epoch: int
    taken: Taken = ()
    finished: bool = False  # Nothing is left of the epoch.
    turns: Turns = Turns()  # Of the worker whose state it is.
    into_run: int = 0
    restored: bool = False  # By torchdata, which does that as a pass begins.


@dataclass
class Cursor:
    """One reader's place in one pass."""

    epoch: int
    history: Taken  # What was taken before a resume under another sharding.
    sharding: Sharding
    rank: int
    serial: int  # Of the start that it came from; see `Passes`.
    first: int = 0  # The step at which its first run begins.
    turns: Turns = Turns()  # noqa: RUF009 (a tuple)
    done: int = 0  # Items since `first`.
    read_ahead_by: str | None = None  # What holds items that its consumer has yet to see.

    def steps(self, items: Ints) -> Ints:
        """The steps of those of its items, which count from `first`."""
        workers, run = self.turns
        runs, within = np.divmod(items, run)
        return self.first + runs * (workers * run) + within

    def saved(self) -> Start:
        workers, run = self.turns
        runs, into_run = divmod(self.done, run)
        taken = (*self.history, (self.sharding, self.first + runs * workers * run))
        return Start(self.epoch, taken, False, self.turns, into_run)


class Passes:
    def __init__(self) -> None:
        self.next = Start(0)
        self.serial = 0  # Counts changes of `next`, so that a pass cannot undo a later one.
        self.chosen = False  # The program calls `set_epoch`.
        self.current: Cursor | None = None
        self._followed = False  # Accelerate calls it.
        self._offset: int | None = 0  # From Accelerate's number to ours, once that is known.

    def move(self, start: Start) -> None:
        self.next = start
        self.serial += 1

    def upcoming(self, first_epoch: int = 0) -> Start:
        """A finished epoch gives way to the next, unless the program or torchdata sees to that.

        Lightning may resume, or make a dataset anew, in a later `first_epoch`.
        """
        if not self.serial and not self.chosen:
            return Start(first_epoch)
        if self.next.finished and not (self.chosen or self.next.restored):
            return Start(self.next.epoch + 1)
        return self.next

    def count(self, cursor: Cursor) -> None:
        if cursor.serial == self.serial:
            advances = not (self.chosen or self._followed)
            self.move(Start(cursor.epoch + advances))

    def _go_to(self, epoch: int) -> None:
        if epoch != self.next.epoch:
            self.move(Start(epoch))
        if self.current and self.current.epoch != epoch:
            self.current = None

    def choose(self, epoch: int) -> None:
        self.chosen, self._offset = True, None
        self._go_to(epoch)

    def follow(self, number: int) -> None:
        """Accelerate numbers its passes from 0, whatever epoch the program has chosen or loaded."""
        if self._offset is None:
            self._offset = self.upcoming().epoch - number
        self._followed = True
        self._go_to(max(0, number + self._offset))

    def load(self, start: Start) -> None:
        if start.restored and self._offset is not None:  # Accelerate has numbered this pass.
            self._offset += start.epoch - self.next.epoch
        else:
            self._offset = None
        self.move(start)
        self.current = None


def as_state(
    snapshot: Snapshot, shuffle: Shuffle, recipe: dict[str, Any], start: Start
) -> dict[str, Any]:
    return {
        "snapshot": list(snapshot),
        "shuffle": [shuffle.on, shuffle.seed],
        "epoch": start.epoch,
        "taken": [[*vars(sharding).values(), steps] for sharding, steps in start.taken],
        "workers": start.turns.workers,
        "run": [start.turns.run, start.into_run],
        "recipe": recipe,
    }


def from_state(state: Mapping[str, Any]) -> tuple[Snapshot, Shuffle, dict[str, Any], Start]:
    try:
        snapshot, shuffle = Snapshot(*state["snapshot"]), Shuffle(*state["shuffle"])
        taken = [(Sharding(*entry[:-1]), operator.index(entry[-1])) for entry in state["taken"]]
        run, into_run = map(operator.index, state.get("run", (1, 0)))
        turns = Turns(operator.index(state["workers"]), run)
        recipe = dict(state.get("recipe", {}))
        if not taken or min(turns) < 1:
            raise ValueError("it has no position")
        start = Start(operator.index(state["epoch"]), tuple(taken), False, turns, into_run)
    except (KeyError, TypeError, ValueError) as error:
        raise InvalidInputError(f"this is not the state of a tqlite dataset ({error!r})") from None
    return snapshot, shuffle, recipe, start
