"""The part of the step that works element by element, and so on ZeRO's flat shards."""

from typing import Any

import torch

# A checkpoint needs the same state keys for every parameter, so a matrix keeps its direction
# under the key of Adam's second moment.
DIRECTION = "exp_avg_sq"


class MomentumAndAdamW(torch.optim.AdamW):
    """For the groups marked `orthogonal`, it only decays the weights and finds the direction."""

    def __init__(
        self, groups: Any, lr: float, betas: tuple[float, float], eps: float, momentum: float
    ) -> None:
        super().__init__(groups, lr, betas, eps, fused=True)
        self.momentum = momentum

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        groups = self.param_groups
        self.param_groups = [group for group in groups if not group.get("orthogonal")]
        try:
            super().step()
        finally:
            self.param_groups = groups
        for group in groups:
            if not group.get("orthogonal"):
                continue
            for master in group["params"]:
                if master.grad is not None:
                    self._find_direction(master)
                    master.mul_(1 - group["lr"] * group["weight_decay"])

    def _find_direction(self, master: Any) -> None:
        if not (state := self.state[master]):
            state["step"] = master.new_zeros(())
            state |= {key: torch.zeros_like(master) for key in ("exp_avg", DIRECTION)}
        state["step"] += 1
        state["exp_avg"].lerp_(master.grad, 1 - self.momentum)
        torch.lerp(master.grad, state["exp_avg"], self.momentum, out=state[DIRECTION])
