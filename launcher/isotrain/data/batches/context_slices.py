"""Cuts a micro-batch into equal runs of positions, one for each rank of a context group."""

from dataclasses import replace
from itertools import accumulate

import torch
import torch.nn.functional as F

from isotrain.data.batches.collate import MicroBatch, Part
from isotrain.data.rows import IGNORE
from isotrain.support.errors import UserError


def own_part(batch: MicroBatch, rank: int, ranks: int, multiple: int = 1) -> MicroBatch:
    """Lines are padded so that every part has the same width, which is a `multiple`."""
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

    def own(whole: torch.Tensor, fill: int) -> torch.Tensor:
        return F.pad(whole, (0, missing), value=fill).chunk(ranks, 1)[rank].contiguous()

    positions = batch.inputs.get("position_ids", torch.arange(width).expand(lines, -1))
    inputs = {"input_ids": own(batch.inputs["input_ids"], 0), "position_ids": own(positions, 0)}
    following = own(F.pad(batch.labels[:, 1:], (0, 1), value=IGNORE), IGNORE)
    # The new padding joins each line's last example, whose tokens cannot see it.
    ends = zip(lengths, accumulate(lengths), strict=True)
    padded = tuple(length + missing * (end % width == 0) for length, end in ends)
    targets, part = int((following != IGNORE).sum()), Part(rank, ranks, padded, following)
    return replace(
        batch, inputs=inputs, labels=own(batch.labels, IGNORE), targets=targets, part=part
    )
