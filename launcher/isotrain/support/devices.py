"""Settings that every process that computes on a GPU shares."""

from contextvars import ContextVar

import torch

from isotrain.support.machine import free_memory

# `plan` runs a model on fake CPU tensors, and sets this to the type of device that they stand for.
traced_device: ContextVar[str | None] = ContextVar("traced_device", default=None)


def kernel_device(device: torch.device) -> str:
    """Return the type of device for which kernels are chosen."""
    return traced_device.get() or device.type


def free_bytes(device: torch.device, ranks_on_host: int) -> int:
    """The bytes that a rank can still allocate, including those in torch's allocator cache."""
    if device.type != "cuda":
        return free_memory() // ranks_on_host
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def configure_device(device: torch.device) -> torch.device:
    if device.type == "cuda":
        # Recent GPUs prefer cuDNN's attention, which builds a plan for each new sequence length.
        # model/attention/backends.py turns it back on where it is faster.
        torch.backends.cuda.enable_cudnn_sdp(False)
    return device
