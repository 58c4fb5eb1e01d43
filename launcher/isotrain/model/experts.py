"""Lets plugins replace or adapt the stacked weight matrices of a mixture of experts."""

from collections.abc import Callable
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from isotrain.model.dropout.keyed import routed
from isotrain.model.grouped_product import check_triton_kernel, grouped_product, takes_own_kernel

_MARK = "_isotrain_experts"


@dataclass(frozen=True)
class ExpertProjection:
    """One projection of a layer's experts, such as `down_proj`.

    A module passed to `add` or `replace` is called with the rows, sorted by expert, and the index
    at which each expert's rows end. `expert_product` takes both.
    """

    experts: Any
    attribute: str

    @property
    def weight(self) -> nn.Parameter:
        return self.experts._parameters[self.attribute]

    def by_output(self, weight: Tensor) -> Tensor:
        """A tensor laid out like the weight, as [experts, outputs, inputs]."""
        return weight.mT if self.experts.is_transposed else weight

    def reader(self, run: Any) -> Callable[[], Tensor] | None:
        """A function that reads the initial weight, even after `replace`. None in a plan."""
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
    """Mark the expert modules that have the structure which transformers' kernels all expect."""
    for module in model.modules():
        if hasattr(module, "is_transposed") and hasattr(module, "_apply_gate"):
            vars(module)[_MARK] = True


def expert_projections(model: nn.Module) -> dict[str, ExpertProjection]:
    """The projections whose weight has not been replaced, by that weight's name."""
    return {
        f"{name}.{attribute}": ExpertProjection(module, attribute)
        for name, module in model.named_modules()
        if _MARK in vars(module)
        for attribute in _attributes(module)
        if attribute in module._parameters
    }


def expert_product(rows: Tensor, ends: Tensor, weight: Tensor | Callable[[], Tensor]) -> Tensor:
    """Each expert's rows times its matrix, of outputs by inputs.

    A frozen weight may be given as a function. The forward and the backward pass then each call
    it, so that the weight is not kept in between.
    """
    if isinstance(weight, Tensor):
        return grouped_product(rows, ends, weight)
    return _FrozenProduct.apply(rows, ends, weight)


def needed_experts(rows: Tensor, ends: Tensor) -> tuple[Tensor | slice, Tensor]:
    """Which experts a quantised weight must decode, and the `ends` that go with those.

    With fewer rows than experts, as for a generated token, each row gets its own expert's matrix.
    Finding the distinct experts would wait for the device.
    """
    if not 0 < len(rows) < len(ends):
        return slice(None), ends
    numbers = torch.arange(len(rows), dtype=ends.dtype, device=ends.device)
    return torch.searchsorted(ends, numbers, right=True), numbers + 1


def use_fastest_product(model: nn.Module, device: torch.device, dtype: torch.dtype) -> str | None:
    """Use `expert_product` for all experts where it is faster. Returns a note if it fails."""
    stacks = [module for module in model.modules() if _MARK in vars(module)]
    if not stacks:
        return None
    if takes_own_kernel(device, dtype):
        for experts in stacks:
            if "forward" not in vars(experts):
                experts.forward = MethodType(_forward, experts)
    elif not (check := check_triton_kernel(device, dtype)).ok:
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
        weight, projection = getattr(experts, attribute), ExpertProjection(experts, attribute)
        if isinstance(weight, nn.Module):  # A plugin has replaced the weight.
            output = weight(rows, ends)
        else:
            output = expert_product(rows, ends, projection.by_output(weight))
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
