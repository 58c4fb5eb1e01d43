"""Reads from transformers' own plan which parts of a model split across tensor ranks."""

import re
from dataclasses import dataclass
from typing import Any

from torch import nn

from isotrain.model.skeleton import layer_lists

# A column layer splits its output features; True where the model needs them joined again.
COLUMNS = {"colwise": False, "colwise_gather_output": True}
# A row layer splits its input features; True where they arrive whole.
ROWS = {"rowwise": False, "rowwise_split_input": True}
_WHOLE = ("replicated_with_grad_allreduce", "mla_kv_a_proj")


@dataclass(frozen=True)
class Region:
    """A module, such as attention or an MLP, whose output is a sum of one term per rank."""

    name: str
    module: nn.Module
    styles: dict[str, str]  # of its column and row layers, by their attribute

    @property
    def splits_heads(self) -> bool:
        """Whether each rank attends with its own heads, which must then divide evenly."""
        by_feature = any(style == "colwise" for style in self.styles.values())
        return by_feature and "attention" in type(self.module).__name__.lower()


def decoder_layers(model: Any) -> nn.ModuleList | None:
    """The one stack of layers that text passes through; None if there is no such stack."""
    stacks = layer_lists(model)
    if len(stacks) > 1 and not model.config.is_encoder_decoder:
        stacks = layer_lists(model.get_decoder())  # the others read images or sound
    return stacks[0] if len(stacks) == 1 else None


def find_regions(model: Any) -> list[Region]:
    """What the plan leaves out, or splits in a way that is unknown here, stays whole."""
    layers = decoder_layers(model)
    plan = model.config.get_text_config().base_model_tp_plan or {}
    # Names are taken from the layer down, since a plugin may have wrapped the model.
    within_layer = {key.partition(".*.")[2]: style for key, style in plan.items() if ".*." in key}
    full_names = {module: name for name, module in model.named_modules()}
    regions: list[Region] = []

    def search(module: nn.Module, path: str) -> None:
        for attribute, child in module.named_children():
            prefix = path + re.sub(r"^\d+$", "*", attribute) + "."
            if styles := _styles(child, prefix, within_layer):
                regions.append(Region(full_names[child], child, styles))
            else:
                search(child, prefix)

    for layer in layers or ():
        search(layer, "")
    return regions


def _styles(module: nn.Module, prefix: str, plan: dict[str, str]) -> dict[str, str]:
    """The plan's style for each of the module's split layers; empty if it is not a region."""
    children = dict(module.named_children())
    planned = {
        name: plan[prefix + name]
        for name in (*children, *dict(module.named_parameters(recurse=False)))
        if prefix + name in plan and plan[prefix + name] not in _WHOLE
    }
    kinds = set(planned.values())
    known = kinds <= {*COLUMNS, *ROWS} and planned.keys() <= children.keys()
    return planned if known and kinds & COLUMNS.keys() and kinds & ROWS.keys() else {}
