"""The few rows that a check trains and evaluates on."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from isotrain.config.schema import Config
from isotrain.config.sections.task import Task
from isotrain.data.batches.listed_rows import ListedRows
from isotrain.data.batches.order import RowOrder
from isotrain.data.rows import IGNORE, Row, Rows
from isotrain.preflight.notes import stand_down_notes
from isotrain.preflight.prepare import prepare
from isotrain.runtime.job import Job

_EVALUATION_ROWS = 5  # A prime number gives the ranks unequal shares.
_SHORTEST = 4  # the fewest tokens that a shortened example keeps


def prepare_sample(config: Config, folder: Path, row_tokens: int | None) -> Job:
    """The job, with its data cut down to the run's first rows."""
    torch.set_num_threads(1)
    job = prepare(config, folder)
    data, train = job.data, job.config.train
    # The last step gets an odd number of rows, about half a batch.
    last = train.global_batch // 2 | 1
    wanted = (job.agreement.steps - 1) * train.global_batch + last
    _, first = RowOrder(len(data.train), wanted, train.seed, config.data.shuffle).step_rows(1)

    def listed(rows: Rows, indices: Sequence[int]) -> ListedRows:
        chosen = [rows.row(index) for index in indices]
        longest = max(max(len(row.input_ids), len(row.labels)) for row in chosen)
        if row_tokens and longest > row_tokens:
            share = row_tokens / longest
            chosen = [
                row if row.images else shortened(row, share, job.config.task) for row in chosen
            ]
        origins = tuple(map(rows.origin, indices))
        return ListedRows(tuple(chosen), origins, job.config.task)

    held_out: dict[str, Rows] = {
        name: listed(rows, range(min(len(rows), _EVALUATION_ROWS)))
        for name, rows in data.eval.items()
    }
    sample = listed(data.train, first.tolist())
    notes = []
    real = int(data.train.lengths(first).max())
    short = max(len(row.input_ids) for row in sample.rows)
    if real > short:
        notes.append(f"rows: shortened in proportion, the longest from {real:,} tokens to {short}")
    notes += [f"plugins: {note}" for note in stand_down_notes(job.agreement)]
    return replace(
        job,
        config=replace(job.config, data=replace(job.config.data, shuffle=False)),
        data=replace(data, train=sample, eval=held_out, stream=None),
        notes=tuple(notes),
        samples_folder=job.dir / "sampled",
    )


def shortened(row: Row, share: float, task: Task) -> Row:
    """Each example keeps this share of its tokens, around the place where its labels begin."""
    ids, labels = [], []
    for example in row.examples():
        length = len(example.input_ids)
        if task.aligned:
            kept = min(length, max(_SHORTEST, math.floor(length * share)))
            first_label = int(np.argmax(example.labels != IGNORE))
            begin = min(max(0, first_label - kept // 4), length - kept)
            ids.append(example.input_ids[begin : begin + kept])
            labels.append(np.concatenate([[IGNORE], example.labels[begin + 1 : begin + kept]]))
        else:
            for pieces, tokens in ((ids, example.input_ids), (labels, example.labels)):
                pieces.append(tokens[: max(_SHORTEST, math.ceil(len(tokens) * share))])
    segments = tuple(map(len, ids)) if row.segments else ()
    return Row(np.concatenate(ids), np.concatenate(labels), segments, row.values, record=row.record)
