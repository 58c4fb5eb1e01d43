"""One rank's part in trying the collectives that training uses, among this host's devices."""

import os
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from isotrain.distributed.deepspeed.backend import join
from isotrain.distributed.splits.collectives import reduce_scatter
from isotrain.launch.network import gloo_environment
from isotrain.runtime.job import RankInfo
from isotrain.support.check import Check
from isotrain.support.comparison import has_room_for_8b
from isotrain.support.quantities import counted

_ROUNDS = 5


def examine(rank: int, ranks: int, device_type: str, store_file: Path) -> Check:
    os.environ.update(gloo_environment("127.0.0.1"), LOCAL_RANK=str(rank), RANK=str(rank))
    store = dist.FileStore(str(store_file), ranks)
    store.set_timeout(timedelta(seconds=40))
    torch.set_num_threads(1)
    device = join(RankInfo(rank, ranks, rank), device_type, store)
    if wrong := [name for name, right in _results(rank, ranks, device).items() if not right]:
        return Check("collectives", False, f"{', '.join(wrong)} gave rank {rank} wrong values")
    detail = f"{dist.get_backend()} among {counted(ranks, 'rank')}"
    if ranks > 1:
        detail += f"; each sends {_gigabits(ranks, device):.3g} Gbit/s in an all-reduce"
    dist.destroy_process_group()
    return Check("collectives", True, detail)


def _results(rank: int, ranks: int, device: torch.device) -> dict[str, bool]:
    """Whether each collective gave the right values."""
    inputs = torch.arange(ranks * ranks * 64, dtype=torch.float32, device=device).view(ranks, -1)
    local, total = inputs[rank], inputs.sum(0)
    added, gathered, part = local.clone(), torch.empty_like(inputs), local.new_empty(64)
    dist.all_reduce(added)
    dist.all_gather(list(gathered), local)
    reduce_scatter(part, local.clone(), None)
    passed = inputs[0].clone() if rank == 0 else torch.empty_like(local)
    if rank > 0:
        dist.recv(passed, rank - 1)
    if rank < ranks - 1:
        dist.send(passed, rank + 1)
    return {
        "all-reduce": torch.equal(added, total),
        "all-gather": torch.equal(gathered, inputs),
        "reduce-scatter": torch.equal(part, total.chunk(ranks)[rank]),
        "send": torch.equal(passed, inputs[0]),
    }


def _gigabits(ranks: int, device: torch.device) -> float:
    values, times = torch.zeros(2**26 if has_room_for_8b(device) else 2**22, device=device), []
    for _ in range(_ROUNDS):
        started = time.perf_counter()
        dist.all_reduce(values)
        values[0].item()  # This waits for the device.
        times.append(time.perf_counter() - started)
    return 8 * values.nbytes * 2 * (ranks - 1) / ranks / min(times) / 1e9
