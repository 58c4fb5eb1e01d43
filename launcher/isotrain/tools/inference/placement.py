"""Spreads a model that is larger than one device over all of them, host memory and the disk."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path

import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from torch import nn

from isotrain.config.schema import Config
from isotrain.model.description import ModelDescription
from isotrain.model.skeleton import build_skeleton, transformer_layers
from isotrain.model.spilling import Spill, spilling
from isotrain.runtime.plugin_manager import Plugins
from isotrain.runtime.run import Run
from isotrain.support.errors import RunFailed, disk_advice
from isotrain.support.machine import free_memory
from isotrain.support.quantities import format_size
from isotrain.support.user_cache import user_cache
from isotrain.training.stored_model import model_plugins, stored_run

_FOR_WEIGHTS = 0.8  # of a device's memory; the rest is for activations and the KV cache
_WITH_GAPS = 1.2

Budget = tuple[torch.device, int]  # a device, and its bytes for weights


def load_to_fit(
    folder: Path, config: Config, description: ModelDescription, load: Callable[[Spill | None], Run]
) -> Run:
    """`load` reads the model onto one device, or with a `Spill` into the host's memory."""
    empty = stored_run(folder, config, "use", description=description)
    needed = _bytes(build_skeleton(empty.description, empty.dtype))
    # Quantised layers are made on the device that they stay on.
    stays_whole = Plugins(config, model_plugins(config)).any_has_trait("SHRINKS_WEIGHTS")
    budgets = _budgets(empty.device, config.cluster.memory_gb, 0 if stays_whole else needed)
    if needed <= budgets[0][1] or stays_whole:
        return load(None)
    on_host = budgets[0][1] if empty.device.type == "cpu" else int(free_memory() * _FOR_WEIGHTS)
    try:
        user_cache().mkdir(parents=True, exist_ok=True)
        with spilling(user_cache(), on_host) as place:
            run = load(place)
    except OSError as error:
        raise RunFailed(
            f"The model needs {format_size(needed)}, and what memory cannot hold could not be "
            f"kept in {user_cache()}: {error}. {disk_advice(error)}."
        ) from error
    run.device = empty.device
    homes = ", ".join(f"{n} {where}" for where, n in _spread(run.model, budgets).items())
    run.note(f"The model's {format_size(needed)} are more than one device holds. Layers: {homes}.")
    return run


def _budgets(first: torch.device, memory_gb: float | None, needed: int) -> list[Budget]:
    """As many devices as the model needs. Asking a GPU for its memory opens a context there."""
    stated = int((memory_gb or 0) * 2**30)
    if first.type != "cuda":
        return [(first, int((stated or free_memory()) * _FOR_WEIGHTS))]
    budgets: list[Budget] = []
    for number in range(torch.cuda.device_count()):
        try:
            free = torch.cuda.mem_get_info(number)[0]
        except RuntimeError:  # Another program has filled it, or holds it for itself.
            continue
        budgets.append((torch.device("cuda", number), int((stated or free) * _FOR_WEIGHTS)))
        # Layers do not fill a device to the byte, so a spread model needs some more.
        if sum(size for _, size in budgets) >= needed * (1 if len(budgets) == 1 else _WITH_GAPS):
            break
    if not budgets:
        raise RunFailed('No GPU has any memory free. CUDA_VISIBLE_DEVICES="" uses the CPU.')
    torch.cuda.set_device(budgets[0][0])
    return budgets


def _bytes(module: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in module.parameters())


def _spread(model: nn.Module, budgets: list[Budget]) -> Counter[str]:
    """All but the layers goes to the first device, where the loss reads the output layer."""
    layers, left, (first, _) = transformer_layers(model), dict(budgets), budgets[0]
    inside = {module for layer in layers for module in layer.modules()}
    for module in model.modules():
        if module not in inside:
            module._apply(lambda tensor: tensor.to(first), recurse=False)
    sizes = list(map(_bytes, layers))
    # The first device also needs room for an offloaded layer while that layer runs.
    left[first] -= _bytes(model) - sum(sizes) + max(sizes, default=0)
    homes: Counter[str] = Counter()
    for layer, needed in zip(layers, sizes, strict=True):
        home = next((device for device, room in left.items() if room >= needed), None)
        if home:
            left[home] -= needed
        hook = AlignDevicesHook(
            home or first,
            offload=home is None,
            io_same_device=True,
            offload_buffers=True,
            place_submodules=True,
        )
        add_hook_to_module(layer, hook)
        homes[f"on {home}" if home else "fetched for each pass"] += 1
    return homes
