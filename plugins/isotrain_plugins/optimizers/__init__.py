"""The built-in members of the `optimizer` group."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from isotrain import Config, Optimizer, option

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class AdamW(Optimizer):
    """Adam with decoupled weight decay."""

    betas: tuple[float, float] = option((0.9, 0.999), "Adam's decay rates.", minimum=0, below=1)
    eps: float = option(1e-8, "Adam's epsilon.", above=0)

    def build(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        import torch

        return torch.optim.AdamW(groups, self.lr, self.betas, self.eps, fused=True)

    def reference(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        import torch

        return torch.optim.AdamW(groups, self.lr, self.betas, self.eps)

    def update_exactly(
        self, weight: Any, gradient: Any, state: Any, step: int, rate: float, decay: float
    ) -> None:
        (beta1, beta2), mean, square = self.betas, state["exp_avg"], state["exp_avg_sq"]
        mean.mul_(beta1).add_(gradient * (1 - beta1))
        square.mul_(beta2).add_(gradient.mul_(gradient).mul_(1 - beta2))
        root = square.sqrt().mul_((1 - beta2**step) ** -0.5).add_(self.eps)
        if decay:
            weight.mul_(1 - rate * decay)
        weight.sub_((mean / root).mul_(rate / (1 - beta1**step)))


@dataclass(frozen=True)
class AdamW8bit(AdamW):
    """AdamW with 8-bit state, from bitsandbytes."""

    rounding = "8-bit Adam's rounding"
    reference_rounds = True

    def build(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        from isotrain_plugins.optimizers import adam8bit

        return adam8bit.BlockwiseAdamW(groups, self.lr, self.betas, self.eps)

    def reference(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        from bitsandbytes.optim import AdamW8bit

        return AdamW8bit(groups, self.lr, self.betas, self.eps)

    @property
    def state_bytes(self) -> float:
        return 2 * (1 + 4 / 256)  # a scale for each block of 256

    def unrounded(self) -> Optimizer:
        options: dict[str, Any] = vars(self) | {"name": "adamw"}
        return AdamW(**options)

    def notes(self, config: Config, device: str) -> list[str]:
        if device == "cpu" or not config.parallel.offloads_optimizer:
            return []
        return [
            "Warning: offloaded, adamw_8bit runs on the CPU, over ten times as slowly as adamw. "
            "Use optimizer=adamw unless the host's memory is short."
        ]


@dataclass(frozen=True)
class Sgd(Optimizer):
    """Stochastic gradient descent, with optional momentum."""

    momentum: float = option(0.0, "SGD's momentum.", minimum=0, below=1)

    verify_rates = (1e-2, float("inf"))

    def build(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        import torch

        return torch.optim.SGD(groups, lr=self.lr, momentum=self.momentum)

    def update_exactly(
        self, weight: Any, gradient: Any, state: Any, step: int, rate: float, decay: float
    ) -> None:
        if decay:
            gradient.add_(weight * decay)
        if self.momentum:
            gradient = state["momentum_buffer"].mul_(self.momentum).add_(gradient)
        weight.sub_(gradient * rate)

    @property
    def moments(self) -> int:
        return 1 if self.momentum else 0
