"""The parts of `verify` that need no process."""

import dataclasses
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from isotrain import IGNORE, Row, Task
from isotrain.compose.compose import compose
from isotrain.config.checks import check_combinations
from isotrain.tools.verify.blame import Suspect, find_culprits, suspects_in, without
from isotrain.tools.verify.comparison import FP32, Comparison, WeightGap
from isotrain.tools.verify.sample import shortened
from isotrain.tools.verify.sizes import Ranks, fewer_ranks, smaller_batch

DEGREES = st.sampled_from([1, 2, 3, 4, 6, 8])


@given(DEGREES, DEGREES, DEGREES, st.booleans(), st.integers(1, 8))
def test_a_shrunken_cluster_keeps_each_kind_of_split(data, tensor, pipeline, spread, most):
    real = Ranks(data * pipeline if spread else 1, data, tensor, pipeline)
    small = fewer_ranks(real, most)
    for kind in ("hosts", "data", "tensor", "pipeline"):
        assert (getattr(small, kind) > 1) == (getattr(real, kind) > 1)
    assert real.tensor % small.tensor == 0 and small.count % small.hosts == 0
    assert small.count <= max(most, min(data, 2) * small.tensor * min(pipeline, 2))


@given(DEGREES, st.integers(1, 600), st.integers(1, 16))
def test_a_shrunken_batch_keeps_accumulation_and_padding(data, rows, micro_batch):
    real = Ranks(1, data, 1, 1)
    small = fewer_ranks(real, 4)
    few_rows, few_micro = smaller_batch(rows, micro_batch, real, small)
    share, few_share = math.ceil(rows / real.data), math.ceil(few_rows / small.data)
    assert 1 <= few_rows <= 16
    assert (few_share > few_micro) == (share > micro_batch)
    assert (min(few_share, few_micro) > 1) == (min(share, micro_batch) > 1)


@given(st.lists(st.tuples(st.integers(1, 90), st.integers(1, 90)), min_size=1, max_size=4))
def test_a_shortened_row_keeps_its_examples_and_a_label_in_each(examples):
    lengths = tuple(prompt + reply for prompt, reply in examples)
    ids = np.arange(sum(lengths))
    trained = np.concatenate([np.arange(p + r) >= p for p, r in examples])
    row = shortened(Row(ids, np.where(trained, ids, IGNORE), lengths), 0.1, Task())
    assert len(row.segments) == len(lengths) and sum(row.segments) == len(row.input_ids)
    assert len(row.input_ids) <= 0.1 * len(ids) + 4 * len(lengths)
    for labels in np.split(row.labels, np.cumsum(row.segments)[:-1]):
        assert labels[0] == IGNORE and (labels != IGNORE).any()
    kept = row.labels != IGNORE
    assert (row.labels[kept] == row.input_ids[kept]).all() and trained[row.labels[kept]].all()


@given(st.sets(st.integers(0, 5), min_size=1), st.sets(st.integers(0, 5)))
def test_the_search_finds_exactly_the_faulty_suspects(faulty, needed):
    suspects = [Suspect(str(number), {}) for number in range(6)]

    def agrees_without(off):
        gone = {int(suspect.name) for suspect in off}
        return None if gone & needed else faulty <= gone

    blame = find_culprits(suspects, agrees_without)
    culprits = {int(suspect.name) for suspect in blame.culprits}
    assert culprits == (set() if faulty & needed else faulty)
    assert faulty & needed <= {int(suspect.name) for suspect in blame.needed}


@pytest.mark.parametrize(
    "layout",
    [
        "cluster.devices=4 cluster.hosts=2 parallel.tensor=2 parallel.pipeline=2 "
        "parallel.sequence=true parallel.zero=1",
        "cluster.devices=3 parallel.zero=3 parallel.offload=all train.compile=true "
        "model.attention=eager deepspeed.zero_optimization.overlap_comm=true train.micro_batch=2",
    ],
)
def test_any_suspect_can_go_alone_and_without_all_one_plain_rank_is_left(layout):
    config = compose(layout.split())
    suspects = suspects_in(config, ["host_split"])
    for suspect in suspects:
        assert check_combinations(without(config, [suspect]), set()) == [], suspect.name
    plain = without(config, suspects)
    assert plain.parallel == type(plain.parallel)() and plain.cluster.world_size == 1
    assert not (plain.deepspeed or plain.train.compile or plain.plugins.host_split.enabled)


STEP = {"step": 1, "tokens": 9, "loss": 4.0, "grad_norm": 2.0}
GAP = WeightGap(moved=1e-3, largest=0.0, share=0.0, worst="w", norms=(1.0, 1.0), unpaired=())


@pytest.mark.parametrize(
    ("step", "gap", "agrees"),
    [
        ({"loss": 4.00009, "grad_norm": 2.0019}, {"largest": 4e-4, "share": 9e-3}, True),
        ({"loss": 4.00011}, {}, False),
        ({"loss": None}, {}, False),
        ({"grad_norm": 2.0021}, {}, False),
        ({"tokens": 10}, {}, False),
        ({}, {"largest": 6e-4}, False),
        ({}, {"share": math.nan}, False),
        ({}, {"moved": 0.0}, False),
    ],
)
def test_the_limits(step, gap, agrees):
    comparison = Comparison([STEP | step], [STEP], dataclasses.replace(GAP, **gap), FP32)
    assert (not comparison.problems) == agrees
    assert ("MISMATCH" in comparison.table()) == (not agrees and "moved" not in gap)
