"""8-bit AdamW under `model.rules=1`, which stored runs go on with."""

from collections.abc import Iterator
from typing import Any

import bitsandbytes
import torch
import torch.nn.functional as F

_BLOCK = 256
_MOMENTS = {"exp_avg": "1", "exp_avg_sq": "2"}
_MOST_IN_A_STEP = 2**30  # elements; bitsandbytes counts them in 32 bits
_MOST_CONVERTED = 2**22  # elements at once, which keeps the device's scratch near 100 MB


class AdamW8bit(bitsandbytes.optim.AdamW8bit):
    """Its blocks follow the shards, so checkpoints hold the moments in floating point.

    Those take four times the room of its own state, and so exist only in host memory.
    """

    def to_gpu(self) -> None:
        """State is made on its master's device, and must stay there when that is offloaded."""

    def update_step(self, group: dict[str, Any], master: Any, *places: int) -> None:
        state = self.state[master]
        if master.numel() <= _MOST_IN_A_STEP or state["state1"].dtype != torch.uint8:
            super().update_step(group, master, *places)
            return
        for elements, blocks in _pieces(master.numel(), _MOST_IN_A_STEP):
            piece = master.detach().view(-1)[elements]
            piece.grad = master.grad.view(-1)[elements]
            self.state[piece] = state | {
                **{f"state{n}": state[f"state{n}"].view(-1)[elements] for n in "12"},
                **{f"absmax{n}": state[f"absmax{n}"][blocks] for n in "12"},
            }
            super().update_step(group, piece, *places)
            del self.state[piece]
        state["step"] += 1

    def portable_state(self, master: torch.Tensor) -> dict[str, Any]:
        state = self.state.get(master)
        if not state:
            return {}
        portable = {"step": state["step"]}
        for key, number in _MOMENTS.items():
            held = state[f"state{number}"].view(-1)
            portable[key] = moment = torch.empty(len(held), dtype=torch.float32, device="cpu")
            for elements, blocks in _pieces(len(held), _MOST_CONVERTED):
                values = held[elements]
                if values.dtype == torch.uint8:
                    scales = state[f"absmax{number}"][blocks].repeat_interleave(_BLOCK)
                    values = state[f"qmap{number}"][values.int()] * scales[: len(values)]
                moment[elements] = values
        return portable

    def load_portable_state(self, master: torch.Tensor, portable: dict[str, Any]) -> None:
        # bitsandbytes looks the master up in its group, which ZeRO-3 empties between steps.
        group = self.param_groups[0]
        params, group["params"] = group["params"], [master]
        self.init_state(group, master, 0, 0)
        group["params"] = params
        state = self.state[master]
        state["step"] = portable["step"]
        for key, number in _MOMENTS.items():
            held = state[f"state{number}"].view(-1)
            for elements, blocks in _pieces(len(held), _MOST_CONVERTED):
                values = portable[key].view(-1)[elements].to(held.device)
                if held.dtype == torch.uint8:
                    values, scales = _quantised(values, state[f"qmap{number}"])
                    state[f"absmax{number}"][blocks] = scales
                held[elements] = values


def _pieces(elements: int, most: int) -> Iterator[tuple[slice, slice]]:
    """Runs of whole blocks, as their elements and as their blocks."""
    for start in range(0, elements, most):
        yield slice(start, start + most), slice(start // _BLOCK, (start + most) // _BLOCK)


def _quantised(values: torch.Tensor, levels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Codes and a scale per block, exact where the values came from the same blocks."""
    blocks = F.pad(values, (0, -len(values) % _BLOCK)).view(-1, _BLOCK)
    midpoints = (levels[1:] + levels[:-1]) / 2
    # The lowest level is short of -1, so a block's scale may be above its largest value, and
    # dividing finds it only to the last bit.
    largest = blocks.abs().amax(1)
    below = (blocks.amin(1) / levels[0]).abs() if levels[0] < 0 else largest
    candidates = (largest, below, below.nextafter(below * 2), below.nextafter(below / 2))
    codes = torch.zeros_like(blocks, dtype=torch.uint8)
    scales, errors = torch.zeros_like(largest), torch.full_like(largest, torch.inf)
    for scale in candidates:
        divisor = torch.where(scale > 0, scale, 1)[:, None]
        tried = torch.bucketize(blocks / divisor, midpoints, out_int32=True)
        error = (levels[tried] * scale[:, None] - blocks).abs().sum(1)
        better = error < errors
        codes[better] = tried[better].byte()
        scales[better] = scale[better]
        errors[better] = error[better]
    return codes.view(-1)[: len(values)], scales
