"""Loads the rows that a rollout made, so that a pass computes a prompt once for all its rows."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np
import torch

from isotrain.data.batches.collate import MicroBatch
from isotrain.data.batches.listed_rows import ListedRows
from isotrain.data.rows import IGNORE, Row
from isotrain.runtime.batch_sampling import is_proven_for
from isotrain.runtime.loader import GlobalBatch, loader_for, third_party_sees_batches
from isotrain.runtime.run import Run

# Sharing takes a call of attention for each row, so it must save this much to be faster.
_LEAST_SHARE, _LEAST_TOKENS_PER_ROW = 0.3, 16


def load_made_rows(run: Run, listed: ListedRows) -> GlobalBatch:
    rows, indices, grid = listed.rows, np.arange(len(listed)), run.grid.by_rows
    if not (rows and _may_share(run, rows)):
        return loader_for(run, listed).load_now(indices)
    groups = [list(same) for _, same in groupby(range(len(rows)), lambda n: _prefix(rows[n]))]
    saved = sum((len(group) - 1) * len(_prefix(rows[group[0]])) for group in groups)
    tokens = int(listed.lengths(indices).sum())
    if saved <= max(_LEAST_SHARE * tokens, _LEAST_TOKENS_PER_ROW * len(rows)):
        return loader_for(run, listed).load_now(indices)
    filled = list(_filled(run, rows, groups))
    filled += [[] for _ in range(-len(filled) % grid.data_ranks)]  # These keep the ranks in step.
    positions = filled[grid.data_rank :: grid.data_ranks]
    micro_batches = [_collated(run, [rows[number] for number in own]) for own in positions]
    targets = int(listed.targets(indices).sum())
    return GlobalBatch(listed, indices, targets, tokens, micro_batches, positions)


def _may_share(run: Run, rows: Sequence[Row]) -> bool:
    """The sampler's trial has shown that only attention and the positions link a model's tokens."""
    hooked = third_party_sees_batches(run)
    needs_each_row = hooked or run.dropout or (run.micro_batch == 1 and not run.micro_tokens)
    if needs_each_row or not run.task.takes_tokens or run.attention not in ("by_example", "varlen"):
        return False
    return is_proven_for(run, max(len(row.input_ids) for row in rows))


def _prefix(row: Row) -> list[int]:
    """The prompt without its last token, from which each row predicts its own first label."""
    return list(row.input_ids[: max(0, np.argmax(row.labels != IGNORE) - 1)].tolist())


def _filled(run: Run, rows: Sequence[Row], groups: list[list[int]]) -> Iterator[list[int]]:
    """Each micro-batch's rows. A group is split only if it does not fit one by itself."""
    most_rows = math.inf if run.micro_tokens else run.micro_batch
    most_tokens = run.micro_tokens or math.inf
    held: list[int] = []
    tokens = 0
    for group in groups:
        shared = len(_prefix(rows[group[0]]))
        own = [len(rows[number].input_ids) - shared for number in group]
        if held and (
            len(held) + len(group) > most_rows or tokens + shared + sum(own) > most_tokens
        ):
            yield held
            held, tokens = [], 0
        tokens += shared
        for number, length in zip(group, own, strict=True):
            if held and (len(held) == most_rows or tokens + length > most_tokens):
                yield held
                held, tokens = [], shared
            held.append(number)
            tokens += length
    yield held


def _collated(run: Run, rows: Sequence[Row]) -> MicroBatch:
    """One line: a group's first row whole, and then what each of its other rows adds."""
    if len(rows) < 2:
        return run.collator(rows)
    prefixes: list[tuple[int, int]] = []
    for prefix, same in groupby(rows, _prefix):
        first = len(prefixes)
        prefixes += [(first, 0), *[(first, len(prefix))] * (len(list(same)) - 1)]
    kept = [
        np.arange(skip, len(row.input_ids)) for row, (_, skip) in zip(rows, prefixes, strict=True)
    ]
    pairs = list(zip(rows, kept, strict=True))
    ids = np.concatenate([row.input_ids[places] for row, places in pairs])
    labels = np.concatenate([np.append(IGNORE, row.labels[places[1:]]) for row, places in pairs])
    batch = run.collator.lines([Row(ids, labels, tuple(map(len, kept)))])
    return replace(
        batch,
        inputs=batch.inputs | {"position_ids": torch.from_numpy(np.concatenate(kept))[None]},
        values=tuple(value for row in rows for value in row.values),
        token_values=tuple(row.token_values for row in rows if row.token_values is not None),
        prefixes=tuple(prefixes),
    )
