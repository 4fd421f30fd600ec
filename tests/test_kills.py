"""After a kill, every acknowledged write is there, and every other is whole or absent."""

import itertools
import os
import random
import re
import shutil
import signal
import time

import pytest
import workload
from support import FORK, ROOT, Child

import tqlite
from tqlite import crashpoints

SOURCE = "".join(path.read_text() for path in (ROOT / "tqlite").rglob("*.py"))
POINTS = sorted(
    set(re.findall(r'reached\("(.+?)"\)', SOURCE)) - {"takeover:claimed", "takeover:carried"}
)


def kill_and_check(folder, seed, *, point=None):
    rng, acknowledged, path = random.Random(seed), FORK.RawValue("i"), f"{folder}/{seed}/store"
    tqlite.open(path).close()

    def victim():
        visits, fatal = itertools.count(1), rng.randint(1, 4)
        crashpoints.hook = lambda name: (
            name == point and next(visits) == fatal and os.kill(os.getpid(), signal.SIGKILL)
        )
        workload.work(path, seed, acknowledged, sync=seed % 3 != 0, keep_cleared=seed % 2 == 0)

    child = Child(victim)
    if point is None:
        wanted = rng.randrange(40)
        while acknowledged.value < wanted and child.process.is_alive():
            time.sleep(0.0005)
        time.sleep(rng.random() * 0.01)
    else:
        child.process.join(60)
    alive = child.process.is_alive()
    child.kill()
    assert (child.process.exitcode, alive) == (-signal.SIGKILL, point is None)
    assert workload.recovered(path) in workload.states(seed, acknowledged.value + 1)[-2:], seed
    shutil.rmtree(f"{folder}/{seed}")


@pytest.mark.slow
def test_kills_at_random_moments(tmp_path, small_segments, full):
    for seed in range(600 if full else 40):
        kill_and_check(tmp_path, seed)


@pytest.mark.parametrize("point", POINTS)
def test_kills_at_named_points(tmp_path, small_segments, full, point):
    for seed in range(45 if full else 3):
        kill_and_check(tmp_path, 1000 * POINTS.index(point) + seed, point=point)
