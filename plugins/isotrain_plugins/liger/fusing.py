"""Finds what can be fused by what each module computes, whatever model it belongs to.

A fused module keeps its class, its parameters and its hooks, and still calls its linear layers. So
adapters, quantised layers, ZeRO and tensor parallelism treat it like an unfused module.
"""

import copy
import inspect
import operator
from collections.abc import Callable, Hashable
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, fx, nn

from isotrain import check_kernel, random_inputs
from isotrain_plugins.liger.kernels import PLAIN, Kernels

Forward = Callable[..., Any]

_CPU = torch.device("cpu")
_ROTATE = "apply_rotary_pos_emb"
_ACTIVATIONS = {"SiLU": "silu_gate", "SiLUActivation": "silu_gate", "GELUTanh": "gelu_gate"}
# Any other operation may depend on the training mode or a tensor's size, which a trace freezes.
_TRACEABLE = (operator.mul, operator.getitem, "chunk")


def fuse(model: nn.Module, kernels: Kernels) -> dict[str, int]:
    """Change the model in place, and count what was fused."""
    kinds = {"norms": _norm, "rotary_positions": _rotary, "gated_activations": _gated}
    counts = dict.fromkeys(kinds, 0)
    known: dict[Hashable, list[tuple[str, Forward]]] = {}
    for module in model.modules():
        if "forward" in vars(module) or not type(module).__module__.startswith("transformers"):
            continue
        if (key := _cache_key(module)) not in known:
            tried = ((kind, fused(module, kernels)) for kind, fused in kinds.items())
            known[key] = [(kind, forward) for kind, forward in tried if forward]
        if known[key]:
            kind, forward = known[key][0]
            # As a bound method, it follows a deep copy of the model to the copy's weights.
            module.forward = MethodType(forward, module)
            counts[kind] += 1
    return counts


def _cache_key(module: nn.Module) -> Hashable:
    """Modules with equal keys compute the same function, so only the first is examined."""
    settings = {k: v for k, v in vars(module).items() if isinstance(v, int | float | str | None)}
    settings.pop("layer_idx", None)
    shapes = [parameter.shape for parameter in module.parameters(recurse=False)]
    return type(module), *settings.items(), *map(type, module.children()), *shapes


def _takes_one_tensor(module: nn.Module) -> bool:
    return len(inspect.signature(type(module).forward).parameters) == 2


def _norm(module: Any, kernels: Kernels) -> Forward | None:
    stock = type(module).forward
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    only_weight = list(dict(module.named_parameters())) == ["weight"] and not module._modules
    if not (only_weight and _takes_one_tensor(module) and isinstance(eps, float)):
        return None

    def unfused(x: Tensor, weight: Tensor) -> Tensor:
        twin = copy.copy(module)
        twin._parameters = {"weight": weight}
        return stock(twin, x)

    # A tiny row exposes a different epsilon, and a huge row exposes clamping.
    x, weight = random_inputs(
        [(1, 3, module.weight.numel()), module.weight.shape], _CPU, torch.float32
    )
    x = x.detach() * torch.tensor([eps**0.5, 1.0, 1e4])[:, None]
    for offset in (0.0, 1.0):  # Gemma's norms add 1 to their weights.
        if _same(unfused, lambda x, w, offset=offset: PLAIN.norm(x, w, eps, offset), [x, weight]):
            break
    else:
        return None

    def forward(module: Any, x: Tensor) -> Tensor:
        if x.dtype != module.weight.dtype or x.shape[-1:] != module.weight.shape or not x.numel():
            return stock(module, x)
        return kernels.norm(x, module.weight, eps, offset)

    return forward


def _rotary(module: nn.Module, kernels: Kernels) -> Forward | None:
    """A copy of the attention's forward method, in which `apply_rotary_pos_emb` is fused."""
    forward = inspect.unwrap(type(module).forward)
    if _ROTATE not in forward.__code__.co_names:
        return None
    stock = forward.__globals__[_ROTATE]
    if not _same(stock, PLAIN.rotate, rotary_inputs((2, 1, 8), 5, _CPU, torch.float32)):
        return None

    def rotate(*given: Any, **options: Any) -> tuple[Tensor, Tensor]:
        if len(given) == 4 and not options and _whole_heads(*given):
            return kernels.rotate(*given)
        return stock(*given, **options)

    names = forward.__globals__ | {_ROTATE: rotate}
    fused = FunctionType(forward.__code__, names, None, forward.__defaults__, forward.__closure__)
    fused.__kwdefaults__ = forward.__kwdefaults__
    return fused


def _whole_heads(queries: Tensor, keys: Tensor, cos: Tensor, sin: Tensor) -> bool:
    """PyTorch would check these sizes, but the kernel does not."""
    return (
        queries.dim() == keys.dim() == 4
        and queries.shape[2:] == keys.shape[2:] == cos.shape[1:] == sin.shape[1:]
        and len(cos) in (1, len(queries))
        and queries.dtype == keys.dtype == cos.dtype
        and not cos.requires_grad
    )


def rotary_inputs(
    heads: tuple[int, int, int], tokens: int, device: torch.device, dtype: torch.dtype
) -> list[Tensor]:
    queries, keys, width = heads
    shapes = [(1, tokens, queries, width), (1, tokens, keys, width), (1, tokens, width // 2)]
    *by_token, half = random_inputs(shapes, device, dtype)
    angles = half.detach().repeat(1, 1, 2)
    return [*(tensor.transpose(1, 2) for tensor in by_token), angles.cos(), angles.sin()]


class _OneLevel(fx.Tracer):
    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return True


def _gated(module: nn.Module, kernels: Kernels) -> Forward | None:
    """The module's forward method, with each `activation(gate) * up` as one call."""
    gates = {name: _ACTIVATIONS.get(type(c).__name__) for name, c in module.named_children()}
    if not (any(gates.values()) and _takes_one_tensor(module)):
        return None
    try:
        graph = _OneLevel().trace(module)
    except Exception:  # it branches on a tensor, which a trace cannot follow
        return None
    others = [node for node in graph.nodes if node.op in ("call_function", "call_method")]
    if any(node.target not in _TRACEABLE for node in others):
        return None
    products = [node for node in others if node.target is operator.mul]
    fused = [_fuse_product(graph, product, gates, kernels) for product in products]
    if not any(fused):
        return None
    return type(fx.GraphModule(module, graph)).forward


def _fuse_product(graph: fx.Graph, product: Any, gates: dict[str, Any], kernels: Kernels) -> bool:
    for activated, up in (product.args, product.args[::-1]):
        if getattr(activated, "op", None) != "call_module":
            continue
        kind, nodes = gates.get(activated.target), (activated, up, *activated.args)
        # The backward pass overwrites both inputs, so nothing else may use them.
        if kind and all(len(getattr(node, "users", ())) == 1 for node in nodes):
            product.target, product.args = _on_equal_shapes(kind, kernels), (*activated.args, up)
            graph.erase_node(activated)
            return True
    return False


def _on_equal_shapes(kind: str, kernels: Kernels) -> Forward:
    def gate(gate: Tensor, up: Tensor) -> Tensor:
        fits = gate.shape == up.shape and gate.dtype == up.dtype and gate.numel()
        return getattr(kernels if fits else PLAIN, kind)(gate, up)

    return gate


def _same(first: Forward, second: Forward, inputs: list[Tensor]) -> bool:
    return check_kernel("", first, second, [tensor.detach() for tensor in inputs]).ok
