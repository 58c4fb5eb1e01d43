"""Chooses layers, and wraps them in PEFT's adapters with seeded values."""

import copy
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import peft
import torch
from peft.import_utils import is_bnb_4bit_available, is_bnb_available
from peft.tuners.tuners_utils import _check_lora_target_modules_mamba
from torch import nn
from transformers.pytorch_utils import Conv1D

from isotrain import (
    ExpertProjection,
    Run,
    expert_projections,
    name_matches,
    seeded_uniform,
    stays_frozen,
    task_head,
)
from isotrain_plugins.lora import Options, experts

ADAPTER = "default"  # PEFT's name for it, which is part of the checkpoint's keys


def _linear_layers(model: Any) -> dict[str, nn.Module]:
    outside = {module for part in task_head(model).values() for module in part.modules()}
    outside.add(model.get_output_embeddings())
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D)
        and module not in outside
        and not stays_frozen(module)
        and _acts_as_linear(module)
    }


def _acts_as_linear(layer: Any) -> bool:
    """A router may be a subclass that returns its choices, to which no adapter's output adds."""
    if type(layer).forward in (nn.Linear.forward, Conv1D.forward):
        return True
    try:
        inputs = layer.weight.new_empty(2, layer.in_features)
        return bool(layer.forward(inputs).shape == (2, layer.out_features))
    except Exception:
        return False


def _peft_takes(model: Any, name: str) -> bool:
    """Mamba's kernels read some layers' weights, and would bypass their adapters."""
    try:
        _check_lora_target_modules_mamba(peft.LoraConfig(), model, name.rpartition(".")[2])
    except ValueError:
        return False
    return True


def whole_modules(model: Any, options: Options) -> dict[str, nn.Module]:
    """The modules that train in full: a task's head, `also_train`, and modules tied to those."""
    found = task_head(model)
    for name, module in model.named_modules():
        inside = any(name.startswith(f"{outer}.") for outer in found)
        if not inside and any(name_matches(name, pattern) for pattern in options.also_train):
            found[name] = module
    weights = {parameter for module in found.values() for parameter in module.parameters()}
    within = {inner for module in found.values() for inner in module.modules()}
    for name, module in model.named_modules():
        if module not in within and module._parameters.get("weight") in weights:
            found[name] = module
    return found


def _within_whole(model: Any, options: Options) -> set[nn.Module]:
    return {inner for outer in whole_modules(model, options).values() for inner in outer.modules()}


def chosen_experts(model: Any, options: Options) -> dict[str, ExpertProjection]:
    whole = _within_whole(model, options)
    return {
        name: projection
        for name, projection in expert_projections(model).items()
        if any(name_matches(name, pattern) for pattern in options.targets)
        and projection.weight.requires_grad
        and projection.experts not in whole
    }


def peft_config(model: Any, options: Options) -> Any:
    whole = _within_whole(model, options)
    layers = {
        name: layer
        for name, layer in _linear_layers(model).items()
        if any(name_matches(name, pattern) for pattern in options.targets)
        and (options.targets != Options().targets or _peft_takes(model, name))
        and layer not in whole
    }
    return peft.LoraConfig(
        task_type="SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM",
        r=options.rank,
        lora_alpha=options.alpha or 2 * options.rank,
        lora_dropout=options.dropout,
        use_dora=options.dora,
        use_rslora=options.rslora,
        target_modules=list(layers),
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in layers.values()),
    )


def _mistakes_in_also_train(model: nn.Module, options: Options) -> Iterator[str]:
    for pattern in options.also_train:
        named = [module for name, module in model.named_modules() if name_matches(name, pattern)]
        if not any(list(module.parameters()) for module in named):
            yield f"plugins.lora.also_train: {pattern!r} matches no module that has weights."
        elif any(stays_frozen(inner) for module in named for inner in module.modules()):
            yield f"plugins.lora.also_train: {pattern!r} matches a frozen part. Remove one."


def mistakes(model: nn.Module, options: Options) -> list[str]:
    names = [*_linear_layers(model), *expert_projections(model)]
    endings = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in names))
    if options.adapter and not Path(options.adapter).expanduser().is_dir():
        return [f"plugins.lora.adapter={options.adapter} is not a folder. Download it first."]
    if found := list(_mistakes_in_also_train(model, options)):
        return found
    stacked = chosen_experts(model, options)
    if stacked and options.dora:
        return ["plugins.lora.dora=true cannot adapt stacked experts. Name other targets."]
    if options.expert_rank and not stacked:
        return ["plugins.lora.expert_rank has no effect, since no expert is adapted. Remove it."]
    if not options.targets:
        return [f"plugins.lora.targets is empty. Use '*', or some of {endings}."]
    if found := [
        f"plugins.lora.targets: {pattern!r} matches no linear layer. Their names end in {endings}."
        for pattern in options.targets
        if not any(name_matches(name, pattern) for name in names)
    ]:
        return found
    try:
        with warnings.catch_warnings(action="ignore"):
            inject(copy.deepcopy(model), options)
    except (ValueError, TypeError) as error:
        cause = " ".join(str(error).split())
        return [f"plugins.lora.targets: PEFT cannot adapt these layers ({cause}). Name others."]
    return []


def inject(model: nn.Module, options: Options) -> dict[str, Any]:
    """Freeze all but the modules that train whole, and add adapters that have no values yet."""
    whole = whole_modules(model, options).values()
    trained = [p for module in whole for p in module.parameters() if p.requires_grad]
    stacked = chosen_experts(model, options)
    with without_bitsandbytes():
        config = peft_config(model, options)
        if config.target_modules or not stacked:
            peft.inject_adapter_in_model(config, model, ADAPTER, low_cpu_mem_usage=True)
        else:
            vars(model.requires_grad_(False))["peft_config"] = {}
    experts.attach(model, stacked, options)
    for parameter in trained:
        parameter.requires_grad_(True)
    return adapted_layers(model)


@contextmanager
def without_bitsandbytes() -> Iterator[None]:
    """PEFT spends seconds importing bitsandbytes to look for its layers, which cannot exist yet."""
    if "bitsandbytes" in sys.modules:
        yield
        return
    modules: dict[str, Any] = sys.modules
    modules["bitsandbytes"] = None  # Python's own way to say that a module is absent
    is_bnb_available.cache_clear()
    try:
        yield
    finally:
        del modules["bitsandbytes"]
        is_bnb_available.cache_clear()
        is_bnb_4bit_available.cache_clear()


def initialise(model: nn.Module, run: Run) -> None:
    """As PEFT does, A uniform and B zero, but from the seed and the layer's name alone."""

    def seeded_a(shape: torch.Size, name: str) -> nn.Parameter:
        uniform = seeded_uniform(shape, run.config.train.seed, f"{name}.lora_A")
        return nn.Parameter((2 * uniform - 1) * shape[1] ** -0.5)

    for adapter, name in experts.expert_adapters(model).items():
        adapter.lora_A = seeded_a(adapter.lora_A.shape, name)
        adapter.lora_B = nn.Parameter(torch.zeros(adapter.lora_B.shape))
    for name, layer in adapted_layers(model).items():
        a, b = layer.lora_A[ADAPTER], layer.lora_B[ADAPTER]
        a.weight = seeded_a(a.weight.shape, name)
        b.weight = nn.Parameter(torch.zeros(b.weight.shape))
        for lengths in layer.lora_magnitude_vector.values():
            weight = run.initial_value(layer.base_layer.weight).to(run.dtype).double()
            lengths.weight = nn.Parameter(weight.norm(dim=0 if layer.fan_in_fan_out else 1).float())


def adapted_layers(model: nn.Module) -> dict[str, Any]:
    kind = peft.tuners.lora.LoraLayer
    return {name: module for name, module in model.named_modules() if isinstance(module, kind)}
