import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from isotrain.data.batches.order import RowOrder
from isotrain.support.randomness import permuted, raw, seed_of, uniform


def test_golden_values():
    """Stored runs depend on these. They never change."""
    assert seed_of("step", 0, 1, 0, 0) == 3796535605821761639
    assert raw(2, "key", 7).tolist() == [10648718839470677519, 7981220889529001359]
    order = RowOrder(10, 4, seed=0, shuffle=True)
    assert order.epoch_rows(1).tolist() == [5, 8, 1, 4, 9, 3, 6, 2, 0, 7]
    assert permuted([0, 2**40], 2**41, "far").tolist() == [496255374156, 863207728944]


@given(st.integers(1, 300), st.integers(0, 5))
def test_a_permutation_has_every_value_once(size, seed):
    assert sorted(permuted(np.arange(size), size, seed)) == list(range(size))


def test_every_row_is_as_likely_to_come_first():
    firsts = np.bincount([permuted([0], 5, seed)[0] for seed in range(1000)])
    assert firsts.tolist() == pytest.approx([200] * 5, abs=45)


def test_a_stream_can_be_read_from_anywhere():
    whole = uniform(10_000, "key")
    assert uniform(5, "key", start=700).tolist() == whole[700:705].tolist()
    assert 0 < whole.min() < whole.max() < 1
    assert whole.mean() == pytest.approx(0.5, abs=0.01)
