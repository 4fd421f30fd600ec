"""When a sample was put, written and cleared, and in which attempt."""

import time
from typing import NamedTuple


class Stamps(NamedTuple):
    """Times are microseconds since 1970, and 0 where there is none."""

    attempt: int = 0  # Of the last put.
    put_at: int = 0
    written_at: int = 0  # Of the last put, if that was not the first.
    cleared_at: int = 0


UNKNOWN = Stamps()


def now() -> int:
    return time.time_ns() // 1000


def in_seconds(stamp: int) -> float:
    return stamp / 1e6
