"""The gradient norm and the guarded update, where DeepSpeed's own are missing or wrong."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from isotrain.models.holding import Holding
from isotrain.parallel.grid import Grid


class GuardedUpdate:
    """Makes every engine's step report the true norm, and skip when it is not finite.

    In fp32 without ZeRO, DeepSpeed reports no norm, applies NaN gradients, and clips by a norm
    that leaves out later pipeline stages. In fp16 without ZeRO, its norm includes the loss scale.
    """

    def __init__(self, engine: Any, holdings: Sequence[Holding], grid: Grid) -> None:
        self.norm = math.nan
        self._engine, self._grid = engine, grid
        self._trainable = [holding for holding in holdings if holding.parameter.requires_grad]
        self._take_step = engine._take_model_step
        unwrapped = engine.optimizer is engine.basic_optimizer
        if unwrapped:
            engine.clip_fp32_gradients = lambda: None
        engine._take_model_step = self._clip_and_step if unwrapped else self._step

    def _step(self, *arguments: Any) -> None:
        engine = self._engine
        scaled = engine.fp16_enabled() and not engine.zero_optimization()
        scale = engine.optimizer.loss_scale_config.cur_scale if scaled else 1.0
        self._take_step(*arguments)
        applied = engine.was_step_applied()
        self.norm = float(engine.get_global_grad_norm()) / scale if applied else math.nan

    def _clip_and_step(self, *arguments: Any) -> None:
        gradients, counted = [], []
        for holding in self._trainable:
            parameter = holding.parameter
            if parameter.grad is None:
                # ZeRO cannot tell an unused parameter from one with a zero gradient.
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(parameter.grad)
            if holding.primary:
                counted.append(parameter.grad)
        square = _sum_of_squares(counted).to(self._engine.device)
        if self._grid.stages * self._grid.tensor_ranks > 1:
            dist.all_reduce(square, group=self._grid.model_group)
        self.norm = math.sqrt(square.item())
        if not math.isfinite(self.norm):
            self._engine.zero_grad()
            return
        limit = self._engine.gradient_clipping()
        if 0 < limit < self.norm + 1e-6 and gradients:
            torch._foreach_mul_(gradients, limit / (self.norm + 1e-6))
        self._take_step(*arguments)


def _sum_of_squares(tensors: list[torch.Tensor]) -> torch.Tensor:
    if not tensors:
        return torch.zeros((), dtype=torch.float64)
    if tensors[0].is_cuda:
        return torch.stack(torch._foreach_norm(tensors)).double().square().sum()
    # On the CPU a dot product is faster than a norm, and loses less in a long sum.
    return torch.stack([torch.dot(t.reshape(-1), t.reshape(-1)) for t in tensors]).double().sum()
