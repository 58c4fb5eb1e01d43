"""Pads rows into the tensors of one forward pass. A line is one sequence of such a tensor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import torch

from isotrain.config.sections.task import Task
from isotrain.data.images.image_file import ImageFile
from isotrain.data.images.vision import Vision
from isotrain.data.rows import IGNORE, Ints, Row

_FILLER_LENGTH = 2  # the shortest row that has a position to predict


@dataclass(frozen=True)
class ContextSlice:
    """This rank's slice of each sequence, under context parallelism. The slices are equal."""

    rank: int
    ranks: int
    lengths: tuple[int, ...]  # `example_lengths` of the unsliced sequences
    next_labels: torch.Tensor  # shifted by one, so the last label is from the next rank's slice


@dataclass(frozen=True)
class MicroBatch:
    inputs: dict[str, torch.Tensor]  # the model's keyword arguments, without labels
    labels: torch.Tensor  # as transformers takes them: not shifted, -100 where not trained
    rows: int  # real rows; 0 in a filler, which only keeps the ranks in step
    targets: int  # tokens that the cross-entropy counts
    segments: tuple[tuple[int, ...], ...]  # for each real row, the lengths of its examples
    values: tuple[float, ...] = ()  # the rows' values, concatenated
    token_values: tuple[Any, ...] = ()  # each row's, if the rows have any
    # For each example: an earlier one, and how many of that one's tokens come before its own.
    prefixes: tuple[tuple[int, int], ...] = ()
    prepared: Any = None  # what the objective has worked out for these rows before the passes
    criterion: Any = None  # what the chunked loss takes in place of the cross-entropy
    examples: tuple[tuple[int, int], ...] = ()  # each example's row in the step, and place in it
    part: ContextSlice | None = (
        None  # If set, `inputs`, `labels` and `targets` cover only that slice.
    )
    blank_image: bool = False  # whether its only image is a blank, which keeps the ranks in step

    @cached_property
    def example_lengths(self) -> tuple[int, ...] | None:
        """The examples' lengths, row after row, or None if only a mask can describe them.

        They come from the inputs, which a plugin may have changed without updating `segments`.
        """
        if (ids := self.inputs.get("input_ids")) is None or ids.shape != self.labels.shape:
            return None
        whole_rows = (ids.shape[1],) * len(ids)
        if (mask := self.inputs.get("attention_mask")) is not None:
            seen = mask.cpu().bool().numpy()
            padded_on_the_right = seen.shape == ids.shape and (seen[:, 1:] <= seen[:, :-1]).all()
            return whole_rows if padded_on_the_right else None
        if (positions := self.inputs.get("position_ids")) is None:
            return whole_rows
        if positions.dim() != 2:
            return None
        starts = np.ones(ids.shape, dtype=bool)
        starts[:, 1:] = np.diff(positions.cpu().numpy()) != 1
        return tuple(np.diff(np.flatnonzero(starts), append=starts.size).tolist())

    def to(self, device: torch.device) -> "MicroBatch":
        lengths = self.example_lengths  # read now, since reading a GPU's copy would wait for it
        if device.type == "cpu":
            return self
        inputs = {key: to_device(value, device) for key, value in self.inputs.items()}
        part = self.part
        if part:
            part = replace(part, next_labels=to_device(part.next_labels, device))
        moved = replace(self, inputs=inputs, labels=to_device(self.labels, device), part=part)
        vars(moved)["example_lengths"] = lengths
        return moved


# Takes the callable that runs the model (it may be an engine around it), and a micro-batch.
Loss = Callable[[Callable[..., Any], MicroBatch], torch.Tensor]


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Only a copy from pinned memory lets the host go on while a GPU is still busy."""
    if device.type == "cuda" and tensor.is_cpu:
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


@dataclass(frozen=True)
class Collator:
    pad_id: int
    task: Task = field(default_factory=Task)
    # Padding on the right cannot reach a decoder's real tokens, and attention is faster with no
    # mask. Experts' balance losses still need one, to leave the padding out.
    mask_padding: bool = False
    multiple: int = 1  # The padded length is a multiple of this.
    # Where the positions tell the model an example's length, padding must not continue them.
    restart_padding: bool = False
    vision: Vision | None = None
    pixel_type: torch.dtype = torch.float32
    # Where the ranks gather the vision tower's weights or reduce its gradients, all must run it.
    always_an_image: bool = False
    separator: int | None = None  # The tokens after the first separator get token type 1.

    def __call__(self, rows: Sequence[Row]) -> MicroBatch:
        values = tuple(value for row in rows for value in row.values)
        by_token = tuple(row.token_values for row in rows if row.token_values is not None)
        if self.task.examples_per_row > 1:
            rows = [example for row in rows for example in row.examples()]
        return replace(self.lines(rows), values=values, token_values=by_token)

    def lines(self, rows: Sequence[Row]) -> MicroBatch:
        """Collate one sequence for each row, even if the task would split a row into examples."""
        real = len(rows)
        segments = tuple(row.segments or (len(row.input_ids),) for row in rows)
        if not rows:
            rows = [Row(np.full(_FILLER_LENGTH, self.pad_id), np.full(_FILLER_LENGTH, IGNORE))]
        lengths = [len(row.input_ids) for row in rows]
        blank = self.always_an_image and not any(row.images for row in rows)
        if self.vision and blank:
            rows = _with_blank(rows, int(np.argmin(lengths)), self.vision)
        inputs = {"input_ids": self._padded([row.input_ids for row in rows], self.pad_id)}
        labels = self._padded([row.labels for row in rows], IGNORE)
        inputs |= self.image_inputs([list(chain(*row.images)) for row in rows], inputs["input_ids"])
        width = inputs["input_ids"].shape[1]
        packed = any(len(sizes) > 1 for sizes in segments)
        if packed or (self.restart_padding and any(sum(sizes) < width for sizes in segments)):
            # Restarting positions keeps examples apart, but only if no mask is given.
            positions = [_positions(sizes, width) for sizes in segments]
            inputs["position_ids"] = torch.from_numpy(np.stack(positions))
        if not packed and (self.mask_padding or not self.task.aligned):
            inputs["attention_mask"] = self._padded([np.ones(n, np.int64) for n in lengths], 0)
        if self.separator is not None and not self.task.aligned:
            marks = (inputs["input_ids"] == self.separator).long()
            inputs["token_type_ids"] = (marks.cumsum(1) > marks) * inputs["attention_mask"]
        targets = int(np.count_nonzero(self.task.targets(labels.numpy()) != IGNORE))
        return MicroBatch(inputs, labels, real, targets, segments, blank_image=blank)

    def image_inputs(self, lines: Sequence[Sequence[ImageFile]], ids: Any) -> dict[str, Any]:
        found = self.vision.inputs(lines, ids) if self.vision else {}
        return {k: v.to(self.pixel_type) if v.is_floating_point() else v for k, v in found.items()}

    def _padded(self, sequences: Sequence[Ints], fill: int) -> torch.Tensor:
        width = max(_FILLER_LENGTH, *map(len, sequences))
        padded = np.full((len(sequences), width + -width % self.multiple), fill, dtype=np.int64)
        for target, sequence in zip(padded, sequences, strict=True):
            target[: len(sequence)] = sequence
        return torch.from_numpy(padded)


def _with_blank(rows: Sequence[Row], line: int, vision: Vision) -> list[Row]:
    """Put a blank image into one line's padding, to which no real token attends."""
    (image, ids), rows = vision.blank, list(rows)
    labels = np.pad(rows[line].labels, (0, len(ids)), constant_values=IGNORE)
    rows[line] = Row(np.concatenate([rows[line].input_ids, ids]), labels, images=((image,),))
    return rows


def _positions(lengths: Sequence[int], width: int) -> Ints:
    """Padding counts as one more example, so that no position passes the model's limit."""
    return np.concatenate([np.arange(length) for length in (*lengths, width - sum(lengths))])
