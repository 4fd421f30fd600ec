"""Properties of the order of samples, over sizes, ranks and batch sizes."""

import numpy as np
import pytest
from hypothesis import example, given, settings, strategies as st

from tqlite.data.order import Sharding, Shuffle, plan_epoch

quick = settings(max_examples=400, deadline=None, derandomize=True, database=None)
counts, worlds, sizes = st.integers(1, 200), st.integers(1, 8), st.none() | st.integers(1, 20)
shuffles = st.sampled_from([(True, 1), ("blocks", 1), ("blocks", 3), ("blocks", 50)])


def planned(count, lengths, shuffle, sharding, history=()):
    on, block_size = shuffle
    return by_rank(plan_epoch(count, lengths, Shuffle(on, 1), 2, sharding, history, block_size))


def by_rank(plan):
    return [
        [plan.order[plan.bounds[j] : plan.bounds[j + 1]].tolist() for j in plan.batches(rank)]
        for rank in range(plan.world_size)
    ]


def flat(ranks):
    return [row for batches in ranks for batch in batches for row in batch]


@quick
@given(counts, worlds, sizes, st.sampled_from(["even", "drop", "exact"]), shuffles)
@example(101, 2, 8, "even", (True, 1))
@example(3, 4, 2, "even", (True, 1))
@example(2000, 3, 7, "drop", ("blocks", 1))
def test_tails(count, world, size, tail, shuffle):
    ranks = planned(count, None, shuffle, Sharding(world, size, None, tail))
    seen, size = flat(ranks), size or 1
    steps = -(-count // (size * world))
    assert all(1 <= len(batch) <= size for batches in ranks for batch in batches)
    if tail == "even":
        assert {len(batches) for batches in ranks} == {steps}
        assert (set(seen), len(seen)) == (set(range(count)), max(count, steps * world))
    elif tail == "drop":
        assert {len(batches) for batches in ranks} == {count // (size * world)}
        assert len(set(seen)) == len(seen) == count - count % (size * world)
    else:
        assert sorted(seen) == list(range(count))


@quick
@given(
    st.lists(st.integers(0, 50), min_size=1, max_size=200),
    worlds,
    sizes,
    st.integers(50, 400),
    shuffles,
)
def test_token_batches_fit_the_budget_with_equal_steps(lengths, world, size, budget, shuffle):
    ranks = planned(len(lengths), np.array(lengths), shuffle, Sharding(world, size, budget, "even"))
    batches, seen = [batch for own in ranks for batch in own], flat(ranks)
    assert len({len(own) for own in ranks}) == 1
    assert all(
        0 < len(batch) <= (size or 999)
        and len(batch) * max(lengths[row] for row in batch) <= budget
        for batch in batches
    )
    assert set(seen) == set(range(len(lengths)))
    assert len(seen) == len(lengths) or all(len(batch) == 1 for batch in batches)


@quick
@given(
    counts,
    st.lists(
        st.tuples(worlds, sizes, st.none() | st.just(40), st.integers(0, 6)), min_size=1, max_size=3
    ),
    shuffles,
)
def test_resuming_under_other_shardings_yields_the_rest_once(count, stages, shuffle):
    lengths, history, seen = np.arange(count) % 17, [], []
    for world, size, budget, steps in [*stages, (3, 4, None, 999)]:
        sharding = Sharding(world, size, budget, "exact")
        ranks = planned(count, lengths, shuffle, sharding, history)
        seen += flat([batches[:steps] for batches in ranks])
        history.append((sharding, steps))
    assert sorted(seen) == list(range(count))


def test_the_shuffle_is_global_and_fixed_by_seed_and_epoch():
    orders = [
        Shuffle(True, seed).permutation(10000, epoch).tolist()
        for seed, epoch in ((0, 0), (0, 1), (1, 0))
    ]
    assert len(set(map(tuple, orders))) == 3
    assert len({row // 1000 for row in orders[0][:100]}) == 10
    assert Shuffle(True, 0).permutation(8, 0).tolist() == [
        5,
        3,
        1,
        4,
        6,
        0,
        7,
        2,
    ]  # Saved states depend on it.


@pytest.mark.parametrize("tail", ["even", "drop"])
@pytest.mark.parametrize(("size", "budget"), [(None, None), (64, None), (None, 4000), (8, 4000)])
def test_blocks_stay_with_one_rank_and_within_a_window(size, budget, tail):
    count, block = 100_003, 16
    lengths = np.arange(count) * 200 // count + 1  # Sorted, so that stretches differ.
    for batches in planned(count, lengths, ("blocks", block), Sharding(8, size, budget, tail)):
        blocks = np.concatenate(batches) // block
        assert len(set(blocks)) * block < 1.3 * len(blocks)
        assert 50 < len(set(blocks[5000:6000])) < 2 * 256 + 50


def test_blocks_mix_a_store_that_is_sorted_by_label():
    def labels_a_batch(shuffle):
        [batches] = planned(200_000, None, shuffle, Sharding(1, 256, None, "drop"))
        return np.mean([len({row // 2000 for row in batch}) for batch in batches])

    assert labels_a_batch(("blocks", 127)) > 0.8 * labels_a_batch((True, 1))


def test_the_order_of_blocks_is_fixed():
    ranks = planned(12, None, ("blocks", 3), Sharding(2, 3, None, "even"))
    assert ranks == [[[7, 6, 10], [9, 11, 8]], [[5, 0, 3], [1, 4, 2]]]  # Saved states depend on it.
