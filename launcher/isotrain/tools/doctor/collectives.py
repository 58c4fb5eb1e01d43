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


def examine(rank: int, ranks: int, device_type: str, meeting: Path) -> Check:
    os.environ.update(gloo_environment("127.0.0.1"), LOCAL_RANK=str(rank), RANK=str(rank))
    store = dist.FileStore(str(meeting), ranks)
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
    """Whether each collective gave what it must."""
    everyone = torch.arange(ranks * ranks * 64, dtype=torch.float32, device=device).view(ranks, -1)
    own, total = everyone[rank], everyone.sum(0)
    added, gathered, part = own.clone(), torch.empty_like(everyone), own.new_empty(64)
    dist.all_reduce(added)
    dist.all_gather(list(gathered), own)
    reduce_scatter(part, own.clone(), None)
    passed = everyone[0].clone() if rank == 0 else torch.empty_like(own)
    if rank > 0:
        dist.recv(passed, rank - 1)
    if rank < ranks - 1:
        dist.send(passed, rank + 1)
    return {
        "all-reduce": torch.equal(added, total),
        "all-gather": torch.equal(gathered, everyone),
        "reduce-scatter": torch.equal(part, total.chunk(ranks)[rank]),
        "send": torch.equal(passed, everyone[0]),
    }


def _gigabits(ranks: int, device: torch.device) -> float:
    values, times = torch.zeros(2**26 if has_room_for_8b(device) else 2**22, device=device), []
    for _ in range(_ROUNDS):
        started = time.perf_counter()
        dist.all_reduce(values)
        values[0].item()
        times.append(time.perf_counter() - started)
    return 8 * values.nbytes * 2 * (ranks - 1) / ranks / min(times) / 1e9
