"""bitsandbytes' 8-bit AdamW, with state that moves between layouts."""

from typing import Any

import bitsandbytes
import torch
import torch.nn.functional as F

_BLOCK = 256
_MOMENTS = {"exp_avg": "1", "exp_avg_sq": "2"}


class AdamW8bit(bitsandbytes.optim.AdamW8bit):
    """Its blocks follow the shards, so checkpoints hold the moments in floating point."""

    def to_gpu(self) -> None:
        """State is made on its master's device, and must stay there when that is offloaded."""

    def portable_state(self, master: torch.Tensor) -> dict[str, Any]:
        state = self.state.get(master)
        if not state:
            return {}
        portable = {"step": state["step"]}
        for key, number in _MOMENTS.items():
            moment = state[f"state{number}"].view(-1)
            if moment.dtype == torch.uint8:
                scales = state[f"absmax{number}"].repeat_interleave(_BLOCK)[: len(moment)]
                moment = state[f"qmap{number}"][moment.int()] * scales
            portable[key] = moment
        return portable

    def load_portable_state(self, master: torch.Tensor, portable: dict[str, Any]) -> None:
        # bitsandbytes looks the master up in its group, which ZeRO-3 empties between steps.
        group = self.param_groups[0]
        held, group["params"] = group["params"], [master]
        self.init_state(group, master, 0, 0)
        group["params"] = held
        state = self.state[master]
        state["step"] = portable["step"]
        for key, number in _MOMENTS.items():
            moment = portable[key].view(-1)
            if state[f"state{number}"].dtype == torch.uint8:
                moment, state[f"absmax{number}"] = _quantised(moment, state[f"qmap{number}"])
            state[f"state{number}"].view(-1).copy_(moment)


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
        codes[better], scales[better], errors[better] = (
            tried[better].byte(),
            scale[better],
            error[better],
        )
    return codes.view(-1)[: len(values)], scales
