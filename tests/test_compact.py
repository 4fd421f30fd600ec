"""Compact tables give back what they were made of."""

import numpy as np
from hypothesis import given, settings, strategies as st
from hypothesis.extra.numpy import arrays

from tqlite.values.compact import Compact


@st.composite
def parts_of_a_table(draw):
    dtype, width = draw(st.sampled_from([np.int32, np.int64])), draw(st.integers(0, 3))
    shapes = st.tuples(st.integers(1, 6), st.just(width))
    return draw(st.lists(arrays(dtype, shapes), min_size=1, max_size=4))


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(parts_of_a_table())
def test_any_numbers_come_back(parts):
    table, compact = np.concatenate(parts), Compact.joined(parts)
    backwards = np.arange(len(table))[::-1]
    assert np.concatenate(list(compact.runs())).tobytes() == table.tobytes()
    assert compact.at(backwards).tobytes() == table[backwards].tobytes()
    assert compact.alike == (table == table[0]).all()


def test_only_what_varies_takes_memory():
    table = np.stack([np.full(1000, 1 << 40), (1 << 50) + np.arange(1000) % 200], 1)
    assert sum(column.nbytes for column in Compact.of(table).excess.values()) == 1000
