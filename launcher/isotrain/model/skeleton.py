"""A model's structure without its weights."""

import copy
import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode
from transformers.modeling_layers import GradientCheckpointingLayer

from isotrain.model.description import ModelDescription
from isotrain.model.experts import mark_experts
from isotrain.model.freezing import freeze
from isotrain.model.rotary import rotate_by_example
from isotrain.model.towers import in_tower, mark_towers
from isotrain.support.errors import UserError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_HUGE = 2**28  # elements: far more than any buffer has
_DRAWS = ("normal_", "uniform_", "kaiming_uniform_")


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
        except Exception as error:  # a model's own code may raise anything on its config
            raise UserError(
                f"The model cannot be built: {' '.join(str(error).split())}\n"
                "Check model.config and model.attention."
            ) from error
    rotate_by_example(model)
    mark_towers(model, options.train_towers)
    mark_experts(model)
    _untie(model, options.untie or [])
    narrow = {name: buffer for name, buffer in model.named_buffers() if buffer.dtype == dtype}
    for name in kept_in_fp32(model, narrow, dtype):
        narrow[name].data = narrow[name].float()
    freeze(model, options.freeze)
    drop_weak_references(model)
    return model.train()


def drop_weak_references(model: nn.Module) -> None:
    """`swap_tensors` refuses a parameter to which a recurrent layer holds a weak reference."""
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            module._flat_weight_refs = [None] * len(module._flat_weights)


def kept_in_fp32(model: Any, names: Iterable[str], dtype: torch.dtype) -> list[str]:
    """The names of the tensors that `from_pretrained` keeps in fp32 when it loads this dtype."""
    patterns = model._get_dtype_plan(dtype)
    return [name for name in names if any(re.search(pattern, name) for pattern in patterns)]


def _untie(model: Any, names: list[str]) -> None:
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for name in names:
        tied = parameters.get(name)
        if sum(parameter is tied for parameter in parameters.values()) < 2:
            raise UserError(f"model.untie: {name} is not a tied parameter. Remove it.")
        owner, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(owner), leaf, copy.deepcopy(tied))
        model.all_tied_weights_keys.pop(name, None)


class _HugeOnMeta(TorchFunctionMode):
    """A layer's stacked experts may be too large to allocate even for a moment."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") in _DRAWS:  # slow, even where there are no values
            target = args[0] if args else kwargs["tensor"]
            if target.is_meta:
                return target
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
    """Each stack of transformer layers: one in a decoder, two in an encoder-decoder.

    A tower's layers are left out, since text never passes through them.
    """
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
                if not in_tower(child):
                    search(child)

    search(model)
    return found


def task_head(model: Any) -> dict[str, nn.Module]:
    """The modules on top of a base model that writes no tokens, such as a classifier, by name."""
    if model.get_output_embeddings() is not None or model.base_model is model:
        return {}
    others = ((name, part) for name, part in model.named_children() if part is not model.base_model)
    return {name: part for name, part in others if any(True for _ in part.parameters())}


def transformer_layers(model: nn.Module) -> list[nn.Module]:
    """A model's transformer layers, in the order in which they run."""
    return [layer for layers in layer_lists(model) for layer in layers]


def trained_tower_layers(model: nn.Module) -> list[nn.Module]:
    """The towers' layers that train under `model.train_towers`, and so keep activations."""
    layers = (
        m for m in model.modules() if isinstance(m, GradientCheckpointingLayer) and in_tower(m)
    )
    return [layer for layer in layers if any(p.requires_grad for p in layer.parameters())]
