"""Joins the process group and readies DeepSpeed, without a compiler."""

import logging
from importlib import import_module
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.runtime import compiler

from isotrain.runtime.job import RankInfo
from isotrain.support.devices import configure_device


def join(place: RankInfo, device_type: str, store: Any) -> torch.device:
    """Connect this rank to the others, and return its device."""
    deepspeed.utils.logger.setLevel(logging.WARNING)
    _skip_unused_compilation()
    device = torch.device("cpu")
    if device_type == "cuda":
        device = configure_device(torch.device("cuda", place.local_rank))
        torch.cuda.set_device(device)
    backend = "nccl" if device_type == "cuda" else "gloo"
    # Later process groups inherit these. NCCL's default timeout would end a run after 10 minutes.
    vars(dist.distributed_c10d).update(
        default_pg_timeout=store.timeout, default_pg_nccl_timeout=store.timeout
    )
    dist.init_process_group(
        backend,
        store=store,
        rank=place.rank,
        world_size=place.world_size,
        timeout=store.timeout,  # longer than the launcher's, since only it can name a hung rank
        device_id=device if device_type == "cuda" else None,
    )
    deepspeed.init_distributed(backend, auto_mpi_discovery=False)
    return device


def _skip_unused_compilation() -> None:
    # DeepSpeed would spend a second probing which ops it can compile, only to learn whether to
    # spend a minute on a shared-memory op that serves inference.
    deepspeed.ops.__compatible_ops__ = {}
    # ZeRO imports Muon only to check the optimizer's class, and Muon's torch.compile decorators
    # load the whole compiler, which takes two more seconds.
    decorator, compiler.compile = compiler.compile, lambda: lambda function: function
    try:
        import_module("deepspeed.runtime.zero.muon.muon_optimizer")
    finally:
        compiler.compile = decorator


def collectives_started() -> dict[str, int]:
    """For each of this rank's process groups, how many collectives the rank has started in it."""
    groups: list[Any] = list(dist.distributed_c10d._world.pg_map)
    return {group.group_name: group._get_sequence_number_for_group() for group in groups}
