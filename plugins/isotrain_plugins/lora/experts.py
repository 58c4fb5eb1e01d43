"""Adapters for a mixture's stacked experts, in the form that PEFT's `target_parameters` stores.

PEFT's own wrapper adds the change to all the experts' weights in each pass, and so needs them in
float. Here the rows pass through the two small matrices.
"""

from typing import Any

import torch
from torch import Tensor, nn

from isotrain import ExpertProjection, expert_product, expert_projections
from isotrain_plugins.lora import Options

_ALIGNED = 8  # The grouped product wants rows that are a multiple of 16 bytes.


class ExpertAdapter(nn.Module):
    def __init__(self, shape: torch.Size, rank: int, options: Options) -> None:
        super().__init__()
        self.count, outputs, inputs = shape
        self.rank, self.dropout = rank, nn.Dropout(options.dropout)
        alpha = options.expert_alpha or options.alpha or 2 * options.rank
        self.scale = scale_of(alpha, rank, options.rslora)
        self.lora_A = nn.Parameter(torch.empty(self.count * rank, inputs, device="meta"))
        self.lora_B = nn.Parameter(torch.empty(outputs, rank * self.count, device="meta"))
        self._local_experts = slice(None)

    def take_experts(self, start: int, stop: int) -> None:
        """PEFT interleaves the experts in `lora_B`, so both matrices stay whole."""
        self._local_experts = slice(start, stop)

    def forward(self, rows: Tensor, ends: Tensor) -> Tensor:
        a = self.lora_A.view(self.count, self.rank, -1)[self._local_experts]
        b = self.lora_B.view(-1, self.rank, self.count).permute(2, 0, 1)[self._local_experts]
        spare = -self.rank % _ALIGNED
        a, b = nn.functional.pad(a, (0, 0, 0, spare)), nn.functional.pad(b, (0, spare))
        low = expert_product(self.dropout(rows), ends, a) * self.scale
        return expert_product(low, ends, b.contiguous())


def scale_of(alpha: float, rank: int, rslora: bool) -> float:
    return alpha / (rank**0.5 if rslora else rank)


def expert_rank(model: Any, options: Options) -> int:
    """A token passes through several experts, whose ranks add up."""
    chosen = getattr(model.config.get_text_config(), "num_experts_per_tok", None)
    return options.expert_rank or max(1, options.rank // (chosen if type(chosen) is int else 1))


def attach(model: Any, chosen: dict[str, ExpertProjection], options: Options) -> None:
    for projection in chosen.values():
        shape = projection.by_output(projection.weight).shape
        projection.add(ExpertAdapter(shape, expert_rank(model, options), options))


def expert_adapters(model: nn.Module) -> dict[ExpertAdapter, str]:
    """Each adapter's name in PEFT, which nests a module's wrappers with the first innermost."""
    found: dict[ExpertAdapter, str] = {}
    for name, module in model.named_modules():
        adapters = [child for child in module.children() if isinstance(child, ExpertAdapter)]
        for depth, adapter in enumerate(reversed(adapters)):
            found[adapter] = name + ".base_layer" * depth
    return found


def detach(model: nn.Module) -> dict[str, Any]:
    """Remove the adapters from an unquantised model. Returns them by the adapted weight's name."""
    found = {}
    for name, projection in expert_projections(model).items():
        if isinstance(projection.addend, ExpertAdapter):
            found[name] = projection.addend
            projection.remove_addend()
    return found
