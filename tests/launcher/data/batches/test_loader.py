import numpy as np
import pytest

from isotrain import PluginError, Row
from isotrain.data.batches.collate import Collator
from isotrain.runtime.grid import Grid
from isotrain.runtime.loader import Loader


class CountedRows:
    def __init__(self):
        self.read = []

    def lengths(self, indices):
        return indices + 2

    def targets(self, indices):
        return indices + 1

    def row(self, index, epoch=0):
        self.read.append(index)
        return Row(np.full(index + 2, index), np.full(index + 2, index))


def load(share, rank=1):
    rows = CountedRows()
    loader = Loader(rows, Grid(rank, data_ranks=2), 1, Collator(pad_id=0), lambda lengths: share)
    return rows.read, loader.load(0, np.array([4, 5, 6]))


def test_a_rank_reads_only_its_share_and_fills_up_with_fillers():
    read, batch = load(share=[2])
    assert read == [6]
    assert [micro_batch.rows for micro_batch in batch.micro_batches] == [1, 0]
    assert (batch.targets, batch.input_tokens) == (18, 21)


def test_without_a_split_a_rank_reads_everything_and_keeps_its_rows():
    read, batch = load(share=None)
    assert read == [4, 5, 6]
    assert batch.micro_batches[0].labels[0, 0] == 5


def test_a_share_that_would_unbalance_the_ranks_is_an_error():
    with pytest.raises(PluginError, match="the most is 2"):
        load(share=[0, 1, 2])
