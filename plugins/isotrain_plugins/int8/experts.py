"""A mixture's stacked experts in 8 bits. They multiply as floats, so only memory is saved."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from isotrain import Run, expert_product, needed_experts
from isotrain_plugins.int8.selection import chosen_experts


class Int8Experts(nn.Module):
    """Each output has a scale. The codes have no values until `load`, or at all in a plan."""

    codes: Tensor
    scales: Tensor

    def __init__(self, shape: torch.Size, read: Callable[[], Tensor] | None) -> None:
        super().__init__()
        self._read, self._local_experts = read, slice(None)
        # The scales are held as integers, so that casting the model leaves them alone.
        sizes = {"codes": (shape, torch.int8), "scales": ((*shape[:2], 1), torch.int32)}
        for name, (size, dtype) in sizes.items():
            self.register_buffer(name, torch.empty(size, dtype=dtype, device="meta"), False)

    def take_experts(self, start: int, stop: int) -> None:
        self._local_experts = slice(start, stop)
        self.codes, self.scales = self.codes[start:stop].clone(), self.scales[start:stop].clone()

    def load(self) -> None:
        if self._read is not None and self.codes.is_meta:
            weight = self._read()[self._local_experts].contiguous()
            scales = (weight.abs().amax(-1, keepdim=True) / 127).clamp_min(1e-30)
            self.codes = (weight / scales).round_().to(torch.int8)
            self.scales = scales.view(torch.int32)

    def forward(self, rows: Tensor, ends: Tensor) -> Tensor:
        self.load()
        needed, ends = needed_experts(rows, ends)
        return expert_product(rows, ends, partial(self._decoded, needed, rows.dtype))

    def _decoded(self, needed: Tensor | slice, dtype: torch.dtype) -> Tensor:
        return self.codes[needed].to(dtype).mul_(self.scales[needed].view(torch.float32))


def convert_experts(model: nn.Module, run: Run) -> dict[str, Any]:
    """Returns the figures for the summary."""
    options, weights, held = run.config.plugins.int8, 0, 0
    chosen = chosen_experts(model, options)
    if chosen and options.mode == "train":
        if run.purpose == "train" and run.rank == 0:
            run.note("int8: the stacked experts stay in floating point, since they train.")
        return {}
    for projection in chosen.values():
        coded = Int8Experts(projection.by_output(projection.weight).shape, projection.reader(run))
        projection.replace(coded)
        weights += coded.codes.numel()
        held += coded.codes.nbytes + coded.scales.nbytes
    float_bytes = weights * run.dtype.itemsize
    figures = {"converted": len(chosen), "fp32_bytes": 4 * weights, "float_bytes": float_bytes}
    return figures | {"bytes": held, "bytes_saved": float_bytes - held}
