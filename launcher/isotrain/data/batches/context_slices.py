"""Cuts a micro-batch into equal slices of the sequence, one for each context-parallel rank."""

from dataclasses import replace
from itertools import accumulate

import torch
import torch.nn.functional as F

from isotrain.data.batches.collate import ContextSlice, MicroBatch
from isotrain.data.rows import IGNORE
from isotrain.support.errors import UserError


def context_slice(batch: MicroBatch, rank: int, ranks: int, multiple: int = 1) -> MicroBatch:
    """This rank's slice. Padding gives all slices the same width, a multiple of `multiple`."""
    if ranks == 1:
        return batch
    known = {"input_ids", "position_ids", "attention_mask"}
    if (lengths := batch.example_lengths) is None or batch.inputs.keys() - known:
        raise UserError(
            "parallel.context cannot cut a micro-batch to which a plugin has given a mask or "
            "inputs of its own. Use parallel.context=1."
        )
    lines, width = batch.labels.shape
    missing = -width % (ranks * multiple)

    def sliced(whole: torch.Tensor, fill: int) -> torch.Tensor:
        return F.pad(whole, (0, missing), value=fill).chunk(ranks, 1)[rank].contiguous()

    positions = batch.inputs.get("position_ids", torch.arange(width).expand(lines, -1))
    inputs = {
        "input_ids": sliced(batch.inputs["input_ids"], 0),
        "position_ids": sliced(positions, 0),
    }
    next_labels = sliced(F.pad(batch.labels[:, 1:], (0, 1), value=IGNORE), IGNORE)
    # The new padding joins each line's last example, whose tokens cannot attend to it.
    ends = zip(lengths, accumulate(lengths), strict=True)
    padded = tuple(length + missing if end % width == 0 else length for length, end in ends)
    targets, part = (
        int((next_labels != IGNORE).sum()),
        ContextSlice(rank, ranks, padded, next_labels),
    )
    return replace(
        batch, inputs=inputs, labels=sliced(batch.labels, IGNORE), targets=targets, part=part
    )
