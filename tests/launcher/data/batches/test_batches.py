import math

import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st

from isotrain import Row
from isotrain.data.batches.collate import Collator
from isotrain.data.batches.micro import group_by_length
from isotrain.data.batches.order import RowOrder


@given(st.integers(1, 60), st.integers(1, 20), st.integers(0, 3), st.booleans())
@example(9001, 7, 1, True)  # rows are shuffled some thousands at a time
@example(11_000, 5000, 0, True)
def test_each_epoch_takes_every_row_once(rows, global_batch, epoch, shuffle):
    order = RowOrder(rows, global_batch, seed=1, shuffle=shuffle)
    first = epoch * order.steps_per_epoch + 1
    steps = [order.step_rows(step) for step in range(first, first + order.steps_per_epoch)]
    taken = [row for _, indices in steps for row in indices.tolist()]
    assert {number for number, _ in steps} == {epoch}
    assert taken == order.epoch_rows(epoch).tolist()
    assert (sorted(taken) if shuffle else taken) == list(range(rows))


def test_epochs_and_seeds_shuffle_differently():
    orders = [RowOrder(50, 5, seed, True).epoch_rows(epoch) for seed in (0, 1) for epoch in (0, 1)]
    assert len({tuple(order) for order in orders}) == 4


def test_a_fraction_of_an_epoch_rounds_up_to_whole_steps():
    order = RowOrder(300, 10, 0, True)
    assert [order.steps_for(epochs) for epochs in (0.001, 0.1, 0.11, 2)] == [1, 3, 4, 60]


@given(st.lists(st.integers(1, 99), max_size=30), st.integers(1, 8), st.integers(0, 9))
def test_micro_batches_hold_each_row_once_in_order_of_length(lengths, micro_batch, spare):
    count = math.ceil(max(1, len(lengths) + spare) / micro_batch)
    groups = group_by_length(lengths, count)
    positions = [position for group in groups for position in group]
    assert len(groups) == count and max(map(len, groups)) <= micro_batch
    assert sorted(positions) == list(range(len(lengths)))
    assert [lengths[position] for position in positions] == sorted(lengths, reverse=True)


def row(*ids, segments=()):
    return Row(np.array(ids), np.array(ids), segments)


def test_padding_is_never_a_target_even_when_it_is_the_end_token():
    batch = Collator(pad_id=2)([row(5, 6, 2), row(7, 2)])
    assert batch.inputs["input_ids"].tolist() == [[5, 6, 2], [7, 2, 2]]
    assert batch.labels.tolist() == [[5, 6, 2], [7, 2, -100]]
    assert (batch.rows, batch.targets) == (2, 3)


def test_packed_rows_restart_their_positions_and_carry_no_mask():
    collate = Collator(pad_id=0, mask_padding=True, multiple=3)
    batch = collate([row(5, 6, 7, 8, 9, segments=(2, 3)), row(5, 6, 7)])
    assert batch.inputs.keys() == {"input_ids", "position_ids"}
    assert batch.inputs["position_ids"].tolist() == [[0, 1, 0, 1, 2, 0], [0, 1, 2, 0, 1, 2]]


def test_a_filler_counts_for_nothing():
    batch = Collator(pad_id=0)([])
    assert (batch.rows, batch.targets, batch.segments) == (0, 0, ())
    assert batch.inputs["input_ids"].shape == (1, 2)
