"""Reads a layer's weights, provided that only transformers' and PEFT's code would run in it.

This is checked at every pass, since a plugin may add a hook or switch an adapter off at any time.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as every_module

from isotrain_plugins.fused_layers.applicability import MODEL_TYPES
from isotrain_plugins.fused_layers.kernels import Kernels
from isotrain_plugins.fused_layers.tape import Parts

_MODELS = tuple(f"transformers.models.{kind}.modeling_{kind}" for kind in MODEL_TYPES)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# Hooks that are defined in these Python modules only observe, and change no value.
_WATCHERS = ("isotrain.preflight.plan.", "isotrain.distributed.exact.update")


class Unfusable(Exception):
    """Why this pass is left to the layer's own code."""


def read_layer(layer: Any, kernels: Kernels) -> tuple[Parts, Parts]:
    """The attention half and the MLP half."""
    if any(getattr(every_module, f"_global{kind}") for kind in _HOOKS):
        raise Unfusable("a hook is set on all modules")
    if type(layer).__module__ not in _MODELS:
        raise Unfusable(f"{type(layer).__name__} is not one of transformers' own layers")
    attention, mlp = _stock(layer.self_attn, "Attention"), _stock(layer.mlp, "MLP")
    if attention.config._attn_implementation != "sdpa" or not attention.is_causal:
        raise Unfusable("the attention is not causal sdpa")
    if attention.attention_dropout:
        raise Unfusable("the attention has dropout")
    if type(_untouched(mlp.act_fn)).__name__ not in ("SiLU", "SiLUActivation"):
        raise Unfusable("the activation is not silu")
    halves = Parts(kernels, {}, {}), Parts(kernels, {}, {})
    _read_norm(halves[0], "norm", layer.input_layernorm)
    _read_norm(halves[1], "norm", layer.post_attention_layernorm)
    for name in ("q_proj", "k_proj", "v_proj", "o_proj"):
        _read_linear(halves[0], name, getattr(attention, name))
    if type(attention).__name__ == "Qwen3Attention":
        _read_norm(halves[0], "q_norm", attention.q_norm)
        _read_norm(halves[0], "k_norm", attention.k_norm)
    for name in ("gate_proj", "up_proj", "down_proj"):
        _read_linear(halves[1], name, getattr(mlp, name))
    if any(w.dtype != torch.float32 for half in halves for w in half.weights.values()):
        raise Unfusable("a weight is not in fp32")
    if not _sizes_agree(halves[0].weights, halves[1].weights, attention.head_dim):
        raise Unfusable("the sizes of a layer's parts do not fit together")
    return halves


def _sizes_agree(attention: dict[str, Any], mlp: dict[str, Any], head: int) -> bool:
    """PyTorch would check these sizes, but the kernels do not."""
    queries, keys, values = (attention[f"{name}_proj.weight"].shape[0] for name in "qkv")
    head_norms = (attention.get(f"{name}_norm.weight") for name in "qk")
    return (
        keys == values
        and queries % keys == 0
        and all(norm is None or norm.shape == (head,) for norm in head_norms)
        and attention["norm.weight"].shape == mlp["norm.weight"].shape
        and mlp["gate_proj.weight"].shape == mlp["up_proj.weight"].shape
    )


def _read_norm(parts: Parts, name: str, module: nn.Module) -> None:
    norm = _stock(module, "RMSNorm")
    parts.weights[f"{name}.weight"] = norm.weight
    parts.numbers[name] = float(norm.variance_epsilon)


def _read_linear(parts: Parts, name: str, module: Any) -> None:
    kind = type(module)
    if (kind.__module__, kind.__name__) == ("peft.tuners.lora.layer", "Linear"):
        _read_adapter(parts, name, _untouched(module))
        module = module.base_layer
    parts.weights[f"{name}.weight"] = _linear(module).weight
    if module.bias is not None:
        parts.weights[f"{name}.bias"] = module.bias


def _read_adapter(parts: Parts, name: str, module: Any) -> None:
    active = [adapter for adapter in module.active_adapters if adapter in module.lora_A]
    if module.disable_adapters or module.merged or module.lora_variant or len(active) != 1:
        raise Unfusable("an adapter is switched off, merged, one of several or not plain LoRA")
    a, b = _linear(module.lora_A[active[0]]), _linear(module.lora_B[active[0]])
    if type(_untouched(module.lora_dropout[active[0]])) is not nn.Identity or b.bias is not None:
        raise Unfusable("an adapter has dropout or a bias")
    parts.weights[f"{name}.a"], parts.weights[f"{name}.b"] = a.weight, b.weight
    parts.numbers[name] = float(module.scaling[active[0]])


def _linear(module: nn.Module) -> Any:
    if type(module) is not nn.Linear:
        raise Unfusable(f"{type(module).__name__} is not a plain linear layer")
    return _untouched(module)


def _stock(module: nn.Module, ending: str) -> Any:
    kind = type(module)
    if kind.__module__ not in _MODELS or not kind.__name__.endswith(ending):
        raise Unfusable(f"{kind.__name__} is not transformers' own {ending}")
    return _untouched(module)


def _untouched(module: nn.Module) -> Any:
    attributes = vars(module)
    hooks: list[Callable[..., Any]] = [h for kind in _HOOKS for h in attributes[kind].values()]
    replaced = "forward" in attributes and not hasattr(attributes["forward"], "is_equivalent")
    if replaced or not all(map(only_watches, hooks)):
        raise Unfusable(f"a {type(module).__name__} has a hook, or a forward method of its own")
    return module


def only_watches(hook: Callable[..., Any]) -> bool:
    return str(getattr(hook, "__module__", "")).startswith(_WATCHERS)
