import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from isotrain.distributed.splits.pipeline_partition import balanced, stage_ranges
from support.splits import skeleton


@given(st.lists(st.integers(0, 50), min_size=1, max_size=8), st.data())
def test_no_other_cut_has_a_faster_slowest_stage(costs, data):
    parts = data.draw(st.integers(1, len(costs)))
    ranges = balanced(costs, parts)
    assert len(ranges) == parts and all(ranges)
    assert [index for part in ranges for index in part] == list(range(len(costs)))
    best = min(
        max(sum(costs[a:b]) for a, b in itertools.pairwise((0, *inner, len(costs))))
        for inner in itertools.combinations(range(1, len(costs)), parts - 1)
    )
    assert max(sum(costs[index] for index in part) for part in ranges) == best


def test_the_spare_layers_go_to_late_stages():
    assert [len(part) for part in balanced([1] * 8, 3)] == [2, 3, 3]


@pytest.mark.parametrize(("vocabulary", "lengths"), [(8, [4, 4]), (1248, [6, 2]), (10**5, [7, 1])])
def test_the_output_layer_counts_against_the_last_stage(vocabulary, lengths):
    # A layer multiplies by 9,984 weights, and the output layer by 32 for each token.
    model, _ = skeleton("llama", num_hidden_layers=8, vocab_size=vocabulary)
    assert [len(part) for part in stage_ranges(model, 2)] == lengths


def test_only_the_experts_that_a_token_visits_count():
    sizes = {"num_hidden_layers": 8, "vocab_size": 2200, "num_experts_per_tok": 2}
    model, _ = skeleton("mixtral", num_local_experts=16, **sizes)
    assert [len(part) for part in stage_ranges(model, 2)] == [6, 2]
