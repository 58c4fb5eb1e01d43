"""Joins the process group and readies DeepSpeed, without a compiler."""

import logging
from typing import Any

import deepspeed
import torch
import torch.distributed as dist

from isotrain.job import Place


def join(place: Place, device_type: str, store: Any) -> torch.device:
    """Connect this rank to the others, and return its device."""
    deepspeed.utils.logger.setLevel(logging.WARNING)
    # Otherwise DeepSpeed compiles a shared-memory op that only inference uses.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    device = torch.device("cpu")
    if device_type == "cuda":
        device = torch.device("cuda", place.local_rank)
        torch.cuda.set_device(device)
    backend = "nccl" if device_type == "cuda" else "gloo"
    dist.init_process_group(
        backend,
        store=store,
        rank=place.rank,
        world_size=place.world_size,
        timeout=store.timeout,  # longer than the launcher's watch, which can name the hung rank
        device_id=device if device_type == "cuda" else None,
    )
    deepspeed.init_distributed(backend, auto_mpi_discovery=False)
    return device
