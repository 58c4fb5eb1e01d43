"""Turns a padded micro-batch into one packed row."""

from dataclasses import replace

import torch

from isotrain import IGNORE, MicroBatch


def joined(batch: MicroBatch) -> MicroBatch:
    lengths = torch.tensor([sum(row) for row in batch.segments])
    real = torch.arange(batch.labels.shape[1]) < lengths[:, None]
    segments = tuple(length for row in batch.segments for length in row)
    positions = torch.cat([torch.arange(length) for length in segments])
    # A row's first label was never a target, and must not become one of the row before it.
    labels = batch.labels[real].masked_fill(positions == 0, IGNORE)
    inputs = {"input_ids": batch.inputs["input_ids"][real][None], "position_ids": positions[None]}
    return replace(batch, inputs=inputs, labels=labels[None], rows=1, segments=(segments,))
