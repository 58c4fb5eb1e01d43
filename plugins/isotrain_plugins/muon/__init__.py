"""Muon (Jordan et al., 2024), scaled as in Liu et al., 2025. Loading it imports no torch."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from isotrain import Optimizer, option

if TYPE_CHECKING:
    import torch

    from isotrain import RankCost, Run


@dataclass(frozen=True)
class Muon(Optimizer):
    """Muon for the layers' matrices, and AdamW for the rest."""

    momentum: float = option(0.95, "Muon's Nesterov momentum.", minimum=0, below=1)
    betas: tuple[float, float] = option((0.9, 0.999), "Adam's decay rates.", minimum=0, below=1)
    eps: float = option(1e-8, "Adam's epsilon.", above=0)

    def regroup(self, groups: list[dict[str, Any]], run: Run) -> list[dict[str, Any]]:
        from isotrain_plugins.muon.matrices import hidden_matrices

        matrices = hidden_matrices(run.model)
        scales = run.state("muon")["scales"] = {}
        divided = []
        for group in groups:
            for_adamw = [parameter for parameter in group["params"] if parameter not in matrices]
            for_muon = [parameter for parameter in group["params"] if parameter in matrices]
            scale = group.get("lr", self.lr) / (self.lr or 1)
            scales |= {matrices[parameter]: scale for parameter in for_muon}
            if for_adamw:
                divided.append(group | {"params": for_adamw, "orthogonal": False})
            if for_muon:
                divided.append(group | {"params": for_muon, "orthogonal": True})
        return divided or groups

    def build(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        from isotrain_plugins.muon.step import MomentumAndAdamW

        return MomentumAndAdamW(groups, self.lr, self.betas, self.eps, self.momentum)

    def after_update(self, rate: float, run: Run) -> None:
        from isotrain_plugins.muon.matrices import orthogonal_step
        from isotrain_plugins.muon.step import DIRECTION

        # A GPU's fp32 products are slow, and a run in bf16 agrees only to its rounding anyway.
        in_bf16 = run.device_type == "cuda" and run.config.train.precision == "bf16"
        step = partial(orthogonal_step, rate=rate, in_bf16=in_bf16)
        scales = run.state("muon").get("scales", {})
        run.trained.add_whole(scales, DIRECTION, step, scales)

    def estimate(self, cost: RankCost, run: Run) -> None:
        from isotrain_plugins.muon.cost import add_cost

        add_cost(cost, run)
