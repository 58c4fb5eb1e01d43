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
        self, model: nn.Module, own: Sequence[LocalParameter], state: EngineState, grid: Grid
    ) -> None:
        self.names: set[str] = set()  # without a gradient on any rank, in this step
        self.missed_steps: Counter[str] = Counter()  # before this step
        self.blank_image = False  # Such an image only keeps the ranks in step, so it is no use.
        self._state, self._grid = state, grid
        self._parameters = {one.name: one.parameter for one in own if one.parameter.requires_grad}
        self._used: set[str] = set()
        self._results: list[tuple[Shard, Tensor, dict[str, Tensor]]] = []
        self._depth = 0  # A step within a step runs the hooks again, and they must do nothing then.
        of_towers = {p for part in model.modules() if in_tower(part) for p in part.parameters()}
        for name, parameter in self._parameters.items():
            hook = self._mark_in_tower if parameter in of_towers else self.mark_used
            parameter.register_post_accumulate_grad_hook(partial(hook, name))

    def mark_used(self, name: str, parameter: Tensor | None = None) -> None:
        self._used.add(name)

    def _mark_in_tower(self, name: str, parameter: Tensor) -> None:
        if not self.blank_image:
            self._used.add(name)

    def agree(self) -> None:
        """Every rank must call this, after a step's passes and before its update."""
        idle = {name: p.grad for name, p in self._parameters.items() if name not in self._used}
        # A plugin may have written a gradient itself.
        unused = {name for name, gradient in idle.items() if gradient is None or not gradient.any()}
        self._used, self.names = set(), set()
        if self._grid.any(bool(unused))[0]:
            by_rank = self._grid.gather_objects((unused, self._parameters.keys() - unused))
            self.names = set().union(*(a for a, _ in by_rank)).difference(*(b for _, b in by_rank))

    def count_step(self) -> None:
        self.missed_steps.update(self.names)

    def guard(self, optimizer: torch.optim.Optimizer) -> None:
        """For an optimizer that keeps its state by flat buffer."""
        optimizer.register_step_pre_hook(self._set_aside)
        optimizer.register_step_post_hook(self._put_back)

    @torch.no_grad()
    def _set_aside(self, optimizer: Any, *_: Any) -> None:
        """Work out the right values for the shards that the common step would get wrong."""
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
            own = {key: shard.view_in(one).clone() for key, one in _by_element(state, master)}
            if name not in self.names:
                weight.grad = shard.view_in(master.grad).clone()
                own_state = state | own | {"step": state["step"] - self.missed_steps[name]}
                self._step_one(optimizer, groups[master], weight, own_state)
                own, weight.grad = {key: own_state[key] for key in own}, None
            self._results.append((shard, weight, own))

    def _step_one(self, optimizer: Any, group: Any, weight: Tensor, state: dict[str, Any]) -> None:
        before = optimizer.param_groups, optimizer.state
        optimizer.param_groups = [group | {"params": [weight]}]
        optimizer.state = defaultdict(dict, {weight: state})
        optimizer.step()
        optimizer.param_groups, optimizer.state = before

    @torch.no_grad()
    def _put_back(self, optimizer: Any, *_: Any) -> None:
        self._depth -= 1
        while self._results and not self._depth:
            shard, weight, own = self._results.pop()
            shard.view_in(shard.master).copy_(weight)
            for key, tensor in _by_element(optimizer.state.get(shard.master, {}), shard.master):
                shard.view_in(tensor)[:] = own.get(key, 0)


def _by_element(state: dict[str, Any], master: Tensor) -> list[tuple[str, Tensor]]:
    tensors = ((key, value) for key, value in state.items() if isinstance(value, Tensor))
    return [(key, one) for key, one in tensors if key != "step" and one.shape == master.shape]
