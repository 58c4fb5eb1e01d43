"""Settings that every process that computes on a GPU shares."""

from contextvars import ContextVar

import torch

# `plan` runs a model on fake CPU tensors, and sets this to the type of device that they stand for.
traced_device: ContextVar[str | None] = ContextVar("traced_device", default=None)


def kernel_device(device: torch.device) -> str:
    """Return the type of device for which kernels are chosen."""
    return traced_device.get() or device.type


def ready(device: torch.device) -> torch.device:
    if device.type == "cuda":
        # Recent GPUs prefer cuDNN's attention, which builds a plan for each new length of a row.
        # attention/backends.py turns it on where that pays.
        torch.backends.cuda.enable_cudnn_sdp(False)
    return device
