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
    def __init__(self, shape: torch.Size, rank: int, options: Options, stored_as: str) -> None:
        super().__init__()
        self.count, outputs, inputs = shape
        self.rank, self.stored_as, self.dropout = rank, stored_as, nn.Dropout(options.dropout)
        self.scale = (options.alpha or 2 * options.rank) / (rank**0.5 if options.rslora else rank)
        self.lora_A = nn.Parameter(torch.empty(self.count * rank, inputs, device="meta"))
        self.lora_B = nn.Parameter(torch.empty(outputs, rank * self.count, device="meta"))

    def forward(self, rows: Tensor, ends: Tensor) -> Tensor:
        a = self.lora_A.view(self.count, self.rank, -1)
        b = self.lora_B.view(-1, self.rank, self.count).permute(2, 0, 1)
        spare = -self.rank % _ALIGNED
        a, b = nn.functional.pad(a, (0, 0, 0, spare)), nn.functional.pad(b, (0, spare))
        low = expert_product(self.dropout(rows), ends, a) * self.scale
        return expert_product(low, ends, b.contiguous())


def expert_rank(model: Any, options: Options) -> int:
    """A token passes through several experts, whose ranks add up."""
    chosen = getattr(model.config.get_text_config(), "num_experts_per_tok", None)
    return options.expert_rank or max(1, options.rank // (chosen if type(chosen) is int else 1))


def attach(model: Any, chosen: dict[str, ExpertProjection], options: Options) -> None:
    for name, projection in chosen.items():
        # PEFT nests a wrapper for each of a module's parameters, the first being the innermost.
        own = [one.attribute for one in chosen.values() if one.experts is projection.experts]
        depth = own[::-1].index(projection.attribute)
        stored_as = name.rpartition(".")[0] + ".base_layer" * depth
        shape = projection.by_output(projection.weight).shape
        projection.add(ExpertAdapter(shape, expert_rank(model, options), options, stored_as))


def expert_adapters(model: nn.Module) -> list[ExpertAdapter]:
    return [module for module in model.modules() if isinstance(module, ExpertAdapter)]


def detach(model: nn.Module) -> dict[str, Any]:
    """Take the adapters out of a model in float. They are by their weights' names."""
    found = {}
    for name, projection in expert_projections(model).items():
        if isinstance(projection.addend, ExpertAdapter):
            found[name] = projection.addend
            projection.remove_addend()
    return found
