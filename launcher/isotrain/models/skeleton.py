"""A model's structure without its weights."""

import copy
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode
from transformers.modeling_layers import GradientCheckpointingLayer

from isotrain.errors import UserError
from isotrain.models.description import ModelDescription

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_HUGE = 2**28  # elements: far more than any buffer has


def build_skeleton(description: ModelDescription, dtype: torch.dtype = torch.float32) -> Any:
    """The model with its parameters on the meta device and its buffers real."""
    options = description.options
    extra = {"attn_implementation": options.attention} if options.attention else {}
    with register_module_parameter_registration_hook(_without_values), _HugeOnMeta():
        try:
            model = description.auto_class.from_config(
                copy.deepcopy(description.config),
                dtype=dtype,
                trust_remote_code=options.trust_remote_code,
                **extra,
            )
        except (ValueError, TypeError, ImportError, AssertionError, RuntimeError) as error:
            raise UserError(
                f"The model cannot be built: {' '.join(str(error).split())}\n"
                "Check model.config and model.attention."
            ) from error
    return model.train()


class _HugeOnMeta(TorchFunctionMode):
    """A layer's stacked experts may be too large to allocate even for a moment."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.empty, torch.zeros):
            blank = func(*args, **kwargs | {"device": "meta"})
            if blank.numel() >= _HUGE:
                return blank
        return func(*args, **kwargs)


def _without_values(module: nn.Module, name: str, parameter: Any) -> Any:
    if parameter is None or parameter.is_meta:
        return None
    empty = nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)
    if parameter.dim() <= 1:
        # Some models give a norm or a gate its only initial value in the constructor.
        vars(empty)["constructed"] = parameter.detach()
    return empty


def layer_lists(model: nn.Module) -> list[nn.ModuleList]:
    """Each stack of transformer layers: one in a decoder, two in an encoder-decoder."""
    whole = {name for m in model.modules() for name in getattr(m, "_no_split_modules", None) or ()}
    found: list[nn.ModuleList] = []

    def search(module: nn.Module) -> None:
        if isinstance(module, nn.ModuleList) and any(
            isinstance(layer, GradientCheckpointingLayer) or type(layer).__name__ in whole
            for layer in module
        ):
            found.append(module)
        else:
            for child in module.children():
                search(child)

    search(model)
    return found


def transformer_layers(model: nn.Module) -> list[nn.Module]:
    """A model's transformer layers, in the order in which they run."""
    return [layer for layers in layer_lists(model) for layer in layers]
