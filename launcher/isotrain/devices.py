"""Settings that every process that computes on a GPU shares."""

import torch


def ready(device: torch.device) -> torch.device:
    if device.type == "cuda":
        # Recent GPUs prefer cuDNN's attention, which builds a plan for each new length of a row.
        torch.backends.cuda.enable_cudnn_sdp(False)
    return device
