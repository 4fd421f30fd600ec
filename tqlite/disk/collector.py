"""Keeping the cycle collector out of threads that hold our locks.

It runs finalizers in whichever thread happens to allocate, and one that used the store would wait
for that very thread. Python cannot turn it off for one thread, so it rests while any is inside. If
that lasts, a helper that holds no lock collects.
"""

import gc
import threading

from tqlite.disk import forks, threads

_OVERDUE = 50_000  # New objects.
_COLLECTIONS_A_FULL_ONE = 32

_guard = threading.RLock()
_inside: set[int] = set()
_threshold = 0  # The program's own. Programs save and restore `gc.isenabled()`, and seldom this.
_collecting: threads.Job[int] | None = None


def pause() -> None:
    global _threshold
    with _guard:
        if not _inside:
            _threshold = gc.get_threshold()[0]
            gc.set_threshold(0)
        _inside.add(threading.get_ident())


def resume() -> None:
    with _guard:
        _inside.discard(threading.get_ident())
        if _inside:
            catch_up()
        else:
            _restore()


def _restore() -> None:
    if not gc.get_threshold()[0]:
        gc.set_threshold(_threshold)


def catch_up() -> None:
    global _collecting
    young, _, collections = gc.get_count()
    if young > _OVERDUE and _threshold and gc.isenabled():
        if _collecting is None or _collecting.finished:
            generation = 2 if collections >= _COLLECTIONS_A_FULL_ONE else 1
            _collecting = threads.Job(lambda: gc.collect(generation)).start()


def _forget_in_child() -> None:
    global _guard, _collecting
    _guard, _collecting = threading.RLock(), None
    if _inside:
        _inside.clear()
        _restore()


forks.in_child[forks.Stage.COLLECTOR] = _forget_in_child
