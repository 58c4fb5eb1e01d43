"""Leaves a parameter alone in a step that gives it no gradient, as plain PyTorch does.

ZeRO hands the optimizer flat buffers, in which such a parameter has a gradient of zero. Weight
decay and momentum would move it, and Adam would count a step that the parameter did not take.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from isotrain.distributed.deepspeed.state import EngineState
from isotrain.model.parameter_shard import LocalParameter, Shard
from isotrain.model.towers import in_tower
from isotrain.runtime.grid import Grid


class UnusedParameters:
    def __init__(
        self, model: nn.Module, params: Sequence[LocalParameter], state: EngineState, grid: Grid
    ) -> None:
        self.names: set[str] = set()  # without a gradient on any rank, in this step
        self.missed_steps: Counter[str] = Counter()  # before this step
        # A blank image only keeps collectives matched, so it does not count as using a tower.
        self.blank_image = False
        self._state, self._grid = state, grid
        self._parameters = {p.name: p.parameter for p in params if p.parameter.requires_grad}
        self._used: set[str] = set()
        self._corrections: list[tuple[Shard, Tensor, dict[str, Tensor]]] = []
        self._depth = 0  # `_step_one` runs the optimizer's hooks again, and they must do nothing.
        in_towers = {p for part in model.modules() if in_tower(part) for p in part.parameters()}
        for name, parameter in self._parameters.items():
            hook = self._mark_in_tower if parameter in in_towers else self.mark_used
            parameter.register_post_accumulate_grad_hook(partial(hook, name))

    def mark_used(self, name: str, parameter: Tensor | None = None) -> None:
        self._used.add(name)

    def _mark_in_tower(self, name: str, parameter: Tensor) -> None:
        if not self.blank_image:
            self._used.add(name)

    def agree(self) -> None:
        """Find the parameters that no rank used. All ranks call it between passes and update."""
        idle = {name: p.grad for name, p in self._parameters.items() if name not in self._used}
        # A plugin may have written a gradient itself.
        unused = {name for name, gradient in idle.items() if gradient is None or not gradient.any()}
        self._used, self.names = set(), set()
        if self._grid.any(bool(unused))[0]:
            by_rank = self._grid.gather_objects((unused, self._parameters.keys() - unused))
            unused_by_rank, used_by_rank = zip(*by_rank, strict=True)
            self.names = set().union(*unused_by_rank).difference(*used_by_rank)

    def guard(self, optimizer: torch.optim.Optimizer) -> None:
        """Correct each step of an optimizer that keeps its state by flat buffer."""
        optimizer.register_step_pre_hook(self._compute_corrections)
        optimizer.register_step_post_hook(self._apply_corrections)

    @torch.no_grad()
    def _compute_corrections(self, optimizer: Any, *_: Any) -> None:
        """Work out the right values for the shards that the flat buffer's step would get wrong."""
        self._depth += 1
        if self._depth > 1 or not (self.names or self.missed_steps):
            return
        groups = {master: group for group in optimizer.param_groups for master in group["params"]}
        for shard in self._state.shards:
            name, master = shard.local.name, shard.master
            state = optimizer.state.get(master, {})
            is_behind = self.missed_steps[name] > 0 and "step" in state
            if master not in groups or master.grad is None or not (name in self.names or is_behind):
                continue
            weight = shard.view_in(master).clone()
            moments = {key: shard.view_in(flat).clone() for key, flat in _moments(state, master)}
            if name not in self.names:
                weight.grad = shard.view_in(master.grad).clone()
                shard_state = state | moments | {"step": state["step"] - self.missed_steps[name]}
                self._step_one(optimizer, groups[master], weight, shard_state)
                moments, weight.grad = {key: shard_state[key] for key in moments}, None
            self._corrections.append((shard, weight, moments))

    def _step_one(self, optimizer: Any, group: Any, weight: Tensor, state: dict[str, Any]) -> None:
        before = optimizer.param_groups, optimizer.state
        optimizer.param_groups = [group | {"params": [weight]}]
        optimizer.state = defaultdict(dict, {weight: state})
        optimizer.step()
        optimizer.param_groups, optimizer.state = before

    @torch.no_grad()
    def _apply_corrections(self, optimizer: Any, *_: Any) -> None:
        self._depth -= 1
        while self._corrections and not self._depth:
            shard, weight, moments = self._corrections.pop()
            shard.view_in(shard.master).copy_(weight)
            for key, tensor in _moments(optimizer.state.get(shard.master, {}), shard.master):
                shard.view_in(tensor)[:] = moments.get(key, 0)


def _moments(state: dict[str, Any], master: Tensor) -> list[tuple[str, Tensor]]:
    tensors = ((key, value) for key, value in state.items() if isinstance(value, Tensor))
    return [(key, value) for key, value in tensors if key != "step" and value.shape == master.shape]
