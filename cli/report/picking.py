"""The order in which groups are added to a page that may not hold them all."""

import numpy as np

from .curves import Axis
from .survey import Floats, Groups, Ints

_WITH_FAULTS, _FALLEN = 10, 5


def in_order(groups: Groups, axis: Axis, top: int) -> list[int]:
    """First come the extremes. Then each step gets one group in turn.

    Every step prefers the same prompts, so that those can be followed from one to the next.
    """
    is_on_page = axis.places[groups.cell] >= 0

    def lowest(values: Floats, count: int) -> Ints:
        known = np.flatnonzero(is_on_page & ~np.isnan(values))
        return known[np.argsort(values[known], kind="stable")[:count]]

    random = np.random.default_rng(0)
    preference = random.permutation(len(groups))[groups.prompt]
    fallen = lowest(np.where(groups.change < 0, groups.change, np.nan), _FALLEN)
    preference[np.isin(groups.prompt, groups.prompt[fallen])] = -1
    by_cell = np.lexsort((preference, groups.cell))
    turn = np.empty(len(groups), np.int64)
    turn[by_cell] = np.arange(len(groups)) - groups.cell[by_cell].searchsorted(groups.cell[by_cell])
    in_turns = np.lexsort((random.permutation(len(axis.places))[groups.cell], turn))
    with_faults = lowest(np.where(groups.faults > 0, 0, np.nan), _WITH_FAULTS)
    extremes = [lowest(-groups.best, top), lowest(groups.worst, top), with_faults, fallen]
    return list(dict.fromkeys(np.concatenate([*extremes, in_turns[is_on_page[in_turns]]]).tolist()))
