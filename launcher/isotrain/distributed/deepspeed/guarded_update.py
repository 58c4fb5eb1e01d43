"""The gradient norm and the guarded update, where DeepSpeed's own are missing or wrong."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.runtime.fp16.unfused_optimizer import FP16_UnfusedOptimizer
from torch import nn

from isotrain.distributed.update import Update
from isotrain.model.parameter_shard import LocalParameter
from isotrain.runtime.grid import Grid


class GuardedUpdate(Update):
    """Makes every engine's step report the true norm, and skip when it is not finite.

    In fp32 without ZeRO, DeepSpeed reports no norm, applies NaN gradients, and clips by a norm
    that leaves out later pipeline stages. In 16 bits without ZeRO, its norm leaves out all but the
    first tensor rank, and in fp16 its backward pass omits the loss scale.
    """

    def build_optimizer(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        run, options = self._run, self._run.config.optimizer
        from_plugin = run.hook.build_optimizer(groups=groups, run=run)
        return from_plugin or options.build(options.regroup(groups, run))

    def attach(self, engine: Any, local_parameters: Sequence[LocalParameter]) -> None:
        super().attach(engine, local_parameters)
        if engine.state.by_parameter:
            engine.state.optimizer.unused = self.unused
        else:
            self.unused.guard(engine.state.optimizer)
        self.norm = math.nan
        self._engine, self._grid = engine.deepspeed, self._run.grid
        self._trainable = [local for local in local_parameters if local.parameter.requires_grad]
        self._copies = {local.parameter for local in local_parameters if not local.primary}
        for local in self._trainable:
            _mark_for_norm(local.parameter, local.primary)
        self._patch_step(engine.deepspeed)

    def join_stages(self, shared: Sequence[nn.Parameter], tied_group: Any) -> None:
        for parameter in shared:
            dist.all_reduce(self._accumulated_gradient(parameter), group=tied_group)

    def finish(self, deepspeed_step: Callable[[], None]) -> tuple[float, bool]:
        deepspeed_step()
        return self.norm, False

    def _patch_step(self, engine: Any) -> None:
        self._take_step = engine._take_model_step
        if engine.optimizer is engine.basic_optimizer:
            engine.clip_fp32_gradients = lambda: None
            engine._take_model_step = self._clip_and_step
        else:
            engine._take_model_step = self._step
        if isinstance(engine.optimizer, FP16_UnfusedOptimizer):
            engine.optimizer.step = self._step_masters

    def loss_weight(self, denominator: float) -> float:
        """DeepSpeed averages gradients over the data-parallel ranks, and we need their sum."""
        return self._grid.data_ranks / denominator * self._manual_loss_scale

    def _accumulated_gradient(self, parameter: Any) -> torch.Tensor:
        """Where this parameter's gradient has been added up, before any reduction."""
        wrapper = self._engine.optimizer
        for number, group in enumerate(getattr(wrapper, "bf16_groups", ())):
            for index, member in enumerate(group):
                if member is parameter:
                    # Without this flag, clipping would leave the gradient out.
                    wrapper.fp32_groups_has_gradients[number][index] = True
                    return wrapper.fp32_groups_gradients[number][index]
        if getattr(wrapper, "use_grad_accum_attribute", False):
            _gradient(parameter)
            wrapper._fill_param_grad_accum_attribute(parameter)
            return parameter.grad_accum
        return _gradient(parameter)

    @property
    def _manual_loss_scale(self) -> float:
        """The loss scale in fp16 without ZeRO, where DeepSpeed does not apply it; otherwise 1."""
        engine = self._engine
        scaled = engine.fp16_enabled() and not engine.zero_optimization()
        return float(engine.optimizer.loss_scale_config.cur_scale) if scaled else 1.0

    def _step(self, *arguments: Any) -> None:
        engine, scale = self._engine, self._manual_loss_scale
        with self._within_limit(scale):
            self._take_step(*arguments)
        applied = engine.was_step_applied()
        self.norm = float(engine.get_global_grad_norm()) / scale if applied else math.nan

    @contextmanager
    def _within_limit(self, scale: float) -> Iterator[None]:
        """DeepSpeed's wrappers know the norm only just before they call the optimizer's step."""
        optimizer, wrapper = self._engine.basic_optimizer, self._engine.optimizer
        step = optimizer.step

        def limited_step() -> None:
            if float(wrapper._global_grad_norm) / scale <= self.limit:
                step()

        if self.limit < math.inf:
            optimizer.step = limited_step
        try:
            yield
        finally:
            if self.limit < math.inf:
                del optimizer.step

    def _clip_and_step(self, *arguments: Any) -> None:
        parameters = [local.parameter for local in self._trainable]
        self.norm = self._clip(parameters, list(map(_gradient, parameters)), 1.0)
        if math.isfinite(self.norm) and self.norm <= self.limit:
            self._take_step(*arguments)
        else:
            self._engine.zero_grad()

    @torch.no_grad()
    def _step_masters(self) -> None:
        """The 16-bit step without ZeRO. DeepSpeed's launches eight kernels for each parameter."""
        wrapper = self._engine.optimizer
        parameters = list(itertools.chain(*wrapper.fp16_groups))
        masters = list(itertools.chain(*wrapper.fp32_groups))
        gradients = [torch.empty_like(master) for master in masters]
        torch._foreach_copy_(gradients, list(map(_gradient, parameters)))
        wrapper._global_grad_norm = self._clip(parameters, gradients, self._manual_loss_scale)
        wrapper.overflow = not math.isfinite(wrapper._global_grad_norm)
        wrapper._update_scale(wrapper.overflow)
        if wrapper.overflow:
            return
        for master, gradient in zip(masters, gradients, strict=True):
            master.grad = gradient
        wrapper.optimizer.step()
        torch._foreach_copy_(parameters, masters)
        for master in masters:
            master.grad = None

    def _clip(self, parameters: list[Any], gradients: list[torch.Tensor], scale: float) -> float:
        """Clip and unscale fp32 gradients in place. Returns the norm that they had before."""
        pairs = zip(parameters, gradients, strict=True)
        counted = [gradient for parameter, gradient in pairs if parameter not in self._copies]
        square = _sum_of_squares(counted).to(self._engine.device)
        if self._grid.stages * self._grid.split_ranks > 1:
            dist.all_reduce(square, group=self._grid.model_group)
        norm, limit = math.sqrt(square.item()), self._engine.gradient_clipping() or math.inf
        factor = min(1.0, limit / (norm / scale + 1e-6)) / scale
        if math.isfinite(norm) and factor != 1 and gradients:
            torch._foreach_mul_(gradients, factor)
        return norm


def weighted(loss: torch.Tensor, weight: float) -> torch.Tensor:
    """The loss times the weight. A non-finite loss gives NaN gradients, so the step is skipped."""
    return loss * (loss.detach() * 0 + weight)


def pad_groups(
    optimizer: torch.optim.Optimizer, grid: Grid, dtype: torch.dtype, device: torch.device
) -> list[nn.Parameter]:
    """Give every stage the same number of parameter groups, by adding dummy parameters.

    DeepSpeed all-reduces the norm over the stages once per group, and needs at least one group.
    """
    groups = optimizer.param_groups
    filled = sum(bool(group["params"]) for group in groups)
    missing = int(max(grid.gather(filled))) - filled
    size = 2 * grid.data_ranks  # so that no rank's shard is empty
    padding = [nn.Parameter(torch.zeros(size, dtype=dtype, device=device)) for _ in range(missing)]
    for parameter in padding:
        optimizer.add_param_group({**groups[0], "params": [parameter]})
    return padding


def _mark_for_norm(tensor: Any, counted: bool) -> None:
    tensor.tensor_model_parallel = counted  # DeepSpeed would count only the first rank's.
    tensor.ds_pipe_replicated = not counted


def _gradient(parameter: torch.Tensor) -> torch.Tensor:
    if parameter.grad is None:
        # ZeRO cannot tell an unused parameter from one with a zero gradient.
        parameter.grad = torch.zeros_like(parameter)
    return parameter.grad


def _sum_of_squares(tensors: list[torch.Tensor]) -> torch.Tensor:
    if not tensors:
        return torch.zeros((), dtype=torch.float64)
    if tensors[0].is_cuda:
        return torch.stack(torch._foreach_norm(tensors)).double().square().sum()
    # On the CPU a dot product is faster than a norm, and loses less in a long sum.
    return torch.stack([torch.dot(t.reshape(-1), t.reshape(-1)) for t in tensors]).double().sum()
