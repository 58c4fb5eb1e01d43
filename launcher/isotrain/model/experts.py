"""Lets plugins replace or adapt the matrices that a mixture keeps stacked for all its experts."""

from collections.abc import Callable
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from isotrain.model.dropout.keyed import routed
from isotrain.model.grouped_product import check_own_kernel, grouped_product, takes_own_kernel

_MARK = "_isotrain_experts"


@dataclass(frozen=True)
class ExpertProjection:
    """One projection of a layer's experts, such as `down_proj`.

    A module that is given to it is called with the rows, sorted by expert, and with where each
    expert's rows end. `expert_product` takes both.
    """

    experts: Any
    attribute: str

    @property
    def weight(self) -> nn.Parameter:
        return self.experts._parameters[self.attribute]

    def by_output(self, weight: Tensor) -> Tensor:
        """A value of its weight, with the dimensions expert, output and input."""
        return weight.mT if self.experts.is_transposed else weight

    def reader(self, run: Any) -> Callable[[], Tensor] | None:
        """Reads its initial value by output, even after `replace`. A plan has none to read."""
        if run.purpose == "plan":
            return None
        weight = self.weight
        return lambda: self.by_output(run.initial_value(weight).to(run.device))

    @property
    def addend(self) -> nn.Module | None:
        return getattr(self.experts, f"{self.attribute}_addend", None)

    def add(self, module: nn.Module) -> None:
        """Add this module's output to the product."""
        self.experts.add_module(f"{self.attribute}_addend", module)
        self.experts.forward = MethodType(_forward, self.experts)

    def remove_addend(self) -> None:
        delattr(self.experts, f"{self.attribute}_addend")

    def replace(self, module: nn.Module) -> None:
        """Drop the weight, and let this module make the product."""
        delattr(self.experts, self.attribute)
        self.experts.add_module(self.attribute, module)
        self.experts.forward = MethodType(_forward, self.experts)


def mark_experts(model: nn.Module) -> None:
    """Those that transformers can run with any of its kernels all have one structure."""
    for module in model.modules():
        if hasattr(module, "is_transposed") and hasattr(module, "_apply_gate"):
            vars(module)[_MARK] = True


def expert_projections(model: nn.Module) -> dict[str, ExpertProjection]:
    """Those that still have their weight, by that weight's name."""
    return {
        f"{name}.{attribute}": ExpertProjection(module, attribute)
        for name, module in model.named_modules()
        if _MARK in vars(module)
        for attribute in _attributes(module)
        if attribute in module._parameters
    }


def expert_product(rows: Tensor, ends: Tensor, weight: Tensor | Callable[[], Tensor]) -> Tensor:
    """Each expert's rows times its matrix, of outputs by inputs.

    A frozen weight may be a function. Each direction then calls it, and keeps nothing of it.
    """
    if isinstance(weight, Tensor):
        return grouped_product(rows, ends, weight)
    return _FrozenProduct.apply(rows, ends, weight)


def needed_experts(rows: Tensor, ends: Tensor) -> tuple[Tensor | slice, Tensor]:
    """Which experts a quantised weight must decode, and the `ends` that go with those.

    With fewer rows than experts, as for a generated token, each row gets its own expert's matrix.
    Finding the distinct ones would wait for the device.
    """
    if not 0 < len(rows) < len(ends):
        return slice(None), ends
    numbers = torch.arange(len(rows), dtype=ends.dtype, device=ends.device)
    return torch.searchsorted(ends, numbers, right=True), numbers + 1


def use_fastest_product(model: nn.Module, device: torch.device, dtype: torch.dtype) -> str | None:
    """Send all the experts through `expert_product` where that is faster. Returns any fault."""
    stacks = [module for module in model.modules() if _MARK in vars(module)]
    if stacks and takes_own_kernel(device, dtype):
        for experts in (experts for experts in stacks if "forward" not in vars(experts)):
            experts.forward = MethodType(_forward, experts)
    elif stacks and not (check := check_own_kernel(device, dtype)).ok:
        return f"Experts are multiplied one by one, since their fused kernel fails: {check.detail}"
    return None


class _FrozenProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, ends: Tensor, weight: Callable[[], Tensor]) -> Tensor:
        ctx.ends, ctx.weight = ends, weight
        return grouped_product(rows, ends, weight())

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return grouped_product(gradient.contiguous(), ctx.ends, ctx.weight().mT), None, None


def _attributes(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def _forward(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Any:
    """Every rank calls each module once, whichever experts its tokens choose, as ZeRO-3 needs."""
    tokens, choices = top_k_index.shape
    chosen, order = top_k_index.flatten().sort(stable=True)
    numbers = torch.arange(experts.num_experts, device=chosen.device)
    ends = torch.searchsorted(chosen, numbers, right=True, out_int32=True)

    def project(attribute: str, rows: Tensor) -> Tensor:
        own, projection = getattr(experts, attribute), ExpertProjection(experts, attribute)
        if isinstance(own, nn.Module):
            output = own(rows, ends)
        else:
            output = expert_product(rows, ends, projection.by_output(own))
        if experts.has_bias:
            output = output + getattr(experts, f"{attribute}_bias")[chosen]
        if projection.addend is None:
            return output
        with routed(order // choices, chosen):
            return output + projection.addend(rows, ends)

    up, down = _attributes(experts)
    rows = project(up, hidden_states[order // choices])
    rows = project(down, experts._apply_gate(rows) if experts.has_gate else experts.act_fn(rows))
    if experts.has_post_expert_norm:
        rows = experts._apply_post_expert_norm(rows, chosen)
    by_token = rows[order.argsort()].view(tokens, choices, -1)
    return (by_token * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)
