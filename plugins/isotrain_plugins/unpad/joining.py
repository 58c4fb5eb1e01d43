"""Turns a padded micro-batch into one packed row."""

from dataclasses import replace

import numpy as np

from isotrain import IGNORE, MicroBatch, Row, Run


def joined(batch: MicroBatch, run: Run) -> MicroBatch:
    lengths = np.array([sum(row) for row in batch.segments])
    real = np.arange(batch.labels.shape[1]) < lengths[:, None]
    segments = tuple(length for row in batch.segments for length in row)
    ids, labels = batch.inputs["input_ids"].numpy()[real], batch.labels.numpy()[real]
    # A row's first token is never a target, and must not be predicted from the row before it.
    labels[lengths.cumsum() - lengths] = IGNORE
    packed = run.collator.lines([Row(ids, labels, segments)])
    return replace(
        packed, targets=batch.targets, values=batch.values, token_values=batch.token_values
    )
