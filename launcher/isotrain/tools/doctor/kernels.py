"""Tries torch's device, then each fast path on it: the core's and every plugin's."""

from collections.abc import Iterator

import torch

from isotrain.config import plugin_catalog
from isotrain.model.dropout.applying import kernel_fault
from isotrain.model.grouped_product import check_triton_kernel
from isotrain.model.skeleton import DTYPES
from isotrain.preflight import host
from isotrain.preflight.probes.attention_route import check_attention
from isotrain.preflight.probes.head import check_chunks
from isotrain.runtime.plugin_manager import outside_a_run
from isotrain.support.check import Check
from isotrain.support.comparison import has_room_for_8b
from isotrain.support.devices import configure_device
from isotrain.support.errors import IsotrainError
from isotrain.support.machine import total_memory, usable_cores
from isotrain.support.quantities import format_size

# `heads` and `lengths` for `check_attention`, and `sizes` for `check_chunks`.
_8B = (32, 8, 128), (1500, 37, 900, 1, 1210, 448), (2048, 128256, 4096)
_SMALL = (8, 2, 64), (375, 9, 225, 1, 302, 112), (1024, 32768, 256)


def examine() -> tuple[int, list[Check]]:
    """The number of GPUs, and the checks, of which torch's own is the first."""
    kind = host.device_type()
    device, dtype = configure_device(torch.device(kind)), DTYPES[host.default_precision(kind)]
    torch.set_num_threads(usable_cores())
    heads, lengths, loss_sizes = _8B if has_room_for_8b(device) else _SMALL
    sizes = (device, dtype, heads, lengths)
    checks = [_torch(), check_attention("by_example", *sizes, timed=True)]
    if kind == "cuda" and torch.cuda.get_device_capability() >= (8, 0):
        checks.append(check_attention("varlen", *sizes, timed=True))
    else:
        checks.append(Check.skip("attention, varlen", "it needs a GPU of compute capability 8.0"))
    checks.append(check_chunks(device, dtype, loss_sizes, rows=None, timed=True))
    checks += [check_triton_kernel(device, dtype, timed=True), _dropout(device)]
    gpus = torch.cuda.device_count() if kind == "cuda" else 0
    return gpus, [*checks, *_plugins(device)]


def _torch() -> Check:
    if cause := host.unusable_gpu():
        return Check("torch", False, cause)
    machine = f"{usable_cores()} cores and {format_size(total_memory())}"
    if not torch.cuda.is_available():
        features = torch.backends.cpu.get_cpu_capability()
        return Check("torch", True, f"no GPU; {machine}, with {features}")
    gpu = torch.cuda.get_device_properties(0)
    gpus = f"{torch.cuda.device_count()} x {gpu.name} of {format_size(gpu.total_memory)}"
    return Check(
        "torch", True, f"{gpus}, sm_{gpu.major}{gpu.minor}, CUDA {torch.version.cuda}; {machine}"
    )


def _dropout(device: torch.device) -> Check:
    if device.type != "cuda":
        return Check.skip("dropout", "its kernel is for GPUs")
    fault = kernel_fault(device)
    return Check("dropout", fault is None, fault or "")


def _plugins(device: torch.device) -> Iterator[Check]:
    for name, (source, *_) in plugin_catalog.installed().items():
        try:
            plugins = outside_a_run(plugin_catalog.load(source))
            for checks in plugins.hook.check_device(device=device):
                yield from checks
        except IsotrainError as error:
            yield Check(name, False, str(error))
