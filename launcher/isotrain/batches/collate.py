"""Pads rows into the tensors of one forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from isotrain.data.rows import IGNORE, Ints, Row

_FILLER_LENGTH = 2  # the shortest row that has a position to predict


@dataclass(frozen=True)
class MicroBatch:
    inputs: dict[str, torch.Tensor]  # the model's keyword arguments, without labels
    labels: torch.Tensor  # as transformers takes them: not shifted, -100 where not trained
    rows: int  # real rows; 0 in a filler, which only keeps the ranks in step
    targets: int  # tokens that the cross-entropy counts
    segments: tuple[tuple[int, ...], ...]  # for each real row, the lengths of its examples

    def to(self, device: torch.device) -> "MicroBatch":
        if device.type == "cpu":
            return self
        inputs = {key: value.to(device, non_blocking=True) for key, value in self.inputs.items()}
        return replace(self, inputs=inputs, labels=self.labels.to(device, non_blocking=True))


@dataclass(frozen=True)
class Collator:
    pad_id: int
    encoder_decoder: bool = False
    # Padding on the right cannot reach a decoder's real tokens, and attention is faster with no
    # mask. Experts' balance losses still need one, to leave the padding out.
    mask_padding: bool = False
    multiple: int = 1  # of the padded length

    def __call__(self, rows: Sequence[Row]) -> MicroBatch:
        real = len(rows)
        segments = tuple(row.segments or (len(row.input_ids),) for row in rows)
        if not rows:
            rows = [Row(np.full(_FILLER_LENGTH, self.pad_id), np.full(_FILLER_LENGTH, IGNORE))]
        inputs = {"input_ids": self._padded([row.input_ids for row in rows], self.pad_id)}
        labels = self._padded([row.labels for row in rows], IGNORE)
        width = inputs["input_ids"].shape[1]
        if any(len(lengths) > 1 for lengths in segments):
            # Restarting positions keeps examples apart, but only if no mask is given.
            positions = [_positions(lengths, width) for lengths in segments]
            inputs["position_ids"] = torch.from_numpy(np.stack(positions))
        elif self.encoder_decoder or self.mask_padding:
            inputs["attention_mask"] = self._padded([np.ones_like(r.input_ids) for r in rows], 0)
        counted = labels if self.encoder_decoder else labels[:, 1:]
        targets = int(np.count_nonzero(counted.numpy() != IGNORE))
        return MicroBatch(inputs, labels, real, targets, segments)

    def _padded(self, sequences: Sequence[Ints], fill: int) -> torch.Tensor:
        width = max(_FILLER_LENGTH, *map(len, sequences))
        padded = np.full((len(sequences), width + -width % self.multiple), fill, dtype=np.int64)
        for target, sequence in zip(padded, sequences, strict=True):
            target[: len(sequence)] = sequence
        return torch.from_numpy(padded)


def _positions(lengths: Sequence[int], width: int) -> Ints:
    """Padding counts as one more example, so that no position passes the model's limit."""
    return np.concatenate([np.arange(length) for length in (*lengths, width - sum(lengths))])
