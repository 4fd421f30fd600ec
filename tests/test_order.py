"""Properties of the order of samples, over sizes, ranks and batch sizes."""

import numpy as np
from hypothesis import example, given, settings, strategies as st

from tqlite.data.order import Sharding, Shuffle, plan_epoch

quick = settings(max_examples=400, deadline=None, derandomize=True, database=None)
counts, worlds, sizes = st.integers(1, 200), st.integers(1, 8), st.none() | st.integers(1, 20)


def by_rank(plan):
    return [
        [plan.order[plan.bounds[j] : plan.bounds[j + 1]].tolist() for j in plan.batches(rank)]
        for rank in range(plan.world_size)
    ]


def flat(ranks):
    return [row for batches in ranks for batch in batches for row in batch]


@quick
@given(counts, worlds, sizes, st.sampled_from(["even", "drop", "exact"]))
@example(101, 2, 8, "even")
@example(3, 4, 2, "even")
def test_tails(count, world, size, tail):
    ranks = by_rank(plan_epoch(count, None, Shuffle(True, 1), 0, Sharding(world, size, None, tail)))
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
@given(st.lists(st.integers(0, 50), min_size=1, max_size=200), worlds, sizes, st.integers(50, 400))
def test_token_batches_fit_the_budget_with_equal_steps(lengths, world, size, budget):
    ranks = by_rank(
        plan_epoch(
            len(lengths),
            np.array(lengths),
            Shuffle(True, 1),
            0,
            Sharding(world, size, budget, "even"),
        )
    )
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
)
def test_resuming_under_other_shardings_yields_the_rest_once(count, stages):
    lengths, history, seen = np.arange(count) % 17, [], []
    for world, size, budget, steps in [*stages, (3, 4, None, 999)]:
        sharding = Sharding(world, size, budget, "exact")
        ranks = by_rank(plan_epoch(count, lengths, Shuffle(True, 5), 2, sharding, history))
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
