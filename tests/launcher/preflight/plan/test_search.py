from hypothesis import given
from hypothesis import strategies as st

from isotrain.preflight.plan.fitting import largest_fitting


def search(limit, most, guess):
    tried = []

    def fits(size):
        tried.append(size)
        return size <= limit

    return largest_fitting(fits, most, guess), tried


@given(st.integers(0, 300), st.integers(1, 200), st.integers(0, 300))
def test_it_finds_the_largest_size_from_any_guess(limit, most, guess):
    found, tried = search(limit, most, guess)
    assert found == min(limit, most)
    assert all(1 <= size <= most for size in tried)
    assert len(tried) == len(set(tried)) <= 2 * most.bit_length() + 1
    assert max(tried) <= max(guess, 2 * limit + 1)


def test_a_right_guess_costs_two_tries():
    assert search(37, 100, 37) == (37, [37, 38])
    assert search(500, 100, 100) == (100, [100])
