"""Stores and transforms in children of `multiprocessing`, however those are started."""

import functools
import multiprocessing
import threading

import pytest
import torch
from support import START_METHODS, numbered, recipe, rows, script
from torch.utils.data import DataLoader

import tqlite as tq

each_method = pytest.mark.parametrize("method", START_METHODS)


def put(key):
    tq.kv_put(key, "p", {"x": range(3)})  # Needs the parent's allow_pickle.


def put_into(path, key):
    tq.close()
    tq.init(path=path, allow_pickle=True)
    put(key)


def close_and_put(key):
    tq.close()
    tq.init()
    put(key)


def keys_in(path):
    with tq.open(path, readonly=True) as store:
        return list(store.kv_list().get("p", ()))


@each_method
def test_a_pool_has_the_store_of_its_start_or_an_error(tmp_path, method):
    tq.init(path=tmp_path / "first", allow_pickle=True)
    with multiprocessing.get_context(method).Pool(1) as pool:
        pool.apply(put, ["a"])
        assert rows(tq.kv_batch_get("a", "p").get("x")) == [range(3)]
        tq.close()
        pool.apply(close_and_put, ["b"])
        tq.init(path=tmp_path / "first", allow_pickle=True)
        pool.apply(put, ["c"])
        tq.close()
        tq.init(path=tmp_path / "second")
        for work in (put, close_and_put):
            with pytest.raises(tq.ClosedError, match="parent has since opened another"):
                pool.apply(work, ["lost"])
        pool.apply(put_into, [tmp_path / "second", "d"])
    assert (keys_in(tmp_path / "first"), keys_in(tmp_path / "second")) == (["a", "b", "c"], ["d"])


# The children import this again, and its `init` and `open` then name stores of their own.
OPENS_AS_IT_IS_IMPORTED = """
    import multiprocessing, os, subprocess, sys, time, tqlite as tq

    tq.init(path=f"runs/{time.time_ns()}")
    own = tq.open(f"own/{time.time_ns()}")

    def work(key):
        tq.kv_put(key, "p", tag={})
        again = f"import tqlite as tq; tq.kv_put('under {key}', 'p', tag={{}})"
        subprocess.run([sys.executable, "-c", again], check=True)

    def work_on_own(key):
        own.kv_put(key, "p", tag={})

    def succeeds(target, key):
        child = multiprocessing.get_context(sys.argv[1]).Process(target=target, args=[key])
        child.start()
        child.join()
        return child.exitcode == 0

    if __name__ == "__main__":
        print(succeeds(work, "a"), *tq.kv_list()["p"])
        tq.close()
        print(succeeds(work, "closed"))
        tq.init(path="second")
        print(succeeds(work, "b"), *tq.kv_list()["p"])
        print(succeeds(work_on_own, "c"), *own.kv_list().get("p", ()))
"""


@each_method
def test_children_reach_the_parents_current_store_or_fail(tmp_path, method):
    done = script(tmp_path, OPENS_AS_IT_IS_IMPORTED, method)
    *lines, own = done.stdout.splitlines()
    assert lines == ["True a under a", "False", "True b under b"]
    assert "no store is open" in done.stderr
    assert own == ("True c" if method == "fork" else "False")
    assert method == "fork" or "is not its parent's; open stores under" in done.stderr


class Owner:
    """It holds its dataset, whose transform holds it."""

    def __init__(self, store, counter):
        self.scale, self.counter = 2, counter
        self.dataset = store.dataset("p", batch_size=4, transform=lambda batch: self.scaled(batch))

    def scaled(self, batch):
        self.counter.value += 1
        return self.scale * batch["n"]


@each_method
def test_a_closure_reaches_workers_and_shares_what_is_shared(store, method):
    numbered(store, 4)
    context = multiprocessing.get_context(method)
    owner = Owner(store, context.Value("i"))
    owner.scale = torch.tensor(2).share_memory_()
    options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": context}
    loader = DataLoader(owner.dataset, None, **options)
    assert [batch.tolist() for batch in loader] == [[0, 2, 4, 6]]
    owner.scale += 1
    assert [batch.tolist() for batch in loader] == [[0, 3, 6, 9]]
    assert owner.counter.value == 2


def test_other_callables_reach_workers_or_name_what_is_in_the_way(store):
    class Local:
        def __call__(self, sample):
            return int(sample["n"]) + 1

    def read(dataset):
        return list(DataLoader(dataset, None, num_workers=1, multiprocessing_context="forkserver"))

    numbered(store, 2)
    partial = functools.partial(lambda more, sample: int(sample["n"]) + more, 1)
    for transform in (Local(), partial):
        dataset = store.dataset("p", transform=transform, where=lambda tag: True)
        assert read(dataset) == read(dataset.indexed()) == [1, 2]
    lock = threading.Lock()
    with pytest.raises(tq.InvalidTypeError, match="lock"), pytest.warns(match="pickle error"):
        read(store.dataset("p", transform=lambda sample: lock and sample))


FUNCTIONS_OF_A_SCRIPT = """
    import sys, torch, tqlite
    from torch.utils.data import DataLoader

    seed = None

    def start(worker):
        global seed
        seed = 7

    def seeded(sample):
        return seed

    def read(transform):
        options = {"worker_init_fn": start, "multiprocessing_context": "forkserver"}
        print(*DataLoader(store.dataset("p", transform=transform), None, num_workers=1, **options))

    if __name__ == "__main__":
        store, more = tqlite.open(sys.argv[1]), 10

        def guarded(sample):
            return int(sample["n"]) + more

        read(seeded)
        read(guarded)
        list(tqlite.Loader(DataLoader(store.dataset("p"), 2)))
        print("tensordict" in sys.modules, "torch._dynamo" in sys.modules)
"""


@pytest.mark.slow
def test_a_scripts_functions_reach_workers_wherever_they_are_defined(store, tmp_path):
    """The last line keeps workers quick to start: each would take seconds to import those."""
    store.kv_batch_put(["a", "b"], "p", {"n": torch.arange(2), "r": [torch.ones(1), torch.ones(2)]})
    done = script(tmp_path, FUNCTIONS_OF_A_SCRIPT, store.path)
    assert done.stdout == "7 7\n10 11\nFalse False\n"


@pytest.mark.slow
def test_the_recipe_of_the_docs_runs(tmp_path):
    assert script(tmp_path, recipe("kv.md", "with_children.py")).stdout == "['a', 'b']\n"
