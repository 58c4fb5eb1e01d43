"""A local plugin that measures each rank's peak tensor memory and the bytes that it receives."""

import contextlib
import ctypes
import os
import socket
import struct
import time
from dataclasses import dataclass
from pathlib import Path

from isotrain import Mark, hookimpl

MARK = Mark.NEITHER
ORDER = 0  # other plugins' transforms may make weights

_BYTES_RECEIVED = struct.Struct("128xQ")  # in Linux's `struct tcp_info`


@dataclass(frozen=True)
class Options:
    allocator: str = ""  # allocator.cpp, compiled


@hookimpl
def transform_model(run):
    if run.purpose == "train" and run.device.type == "cpu":
        library = run.state("meter")["library"] = ctypes.CDLL(run.config.plugins.meter.allocator)
        library.take_peak.restype = ctypes.c_int64
        library.start_counting()
        _wait_for_reduced_tensors()


@hookimpl
def weights_loaded(model, run):
    for parameter in model.parameters() if run.purpose == "train" else ():
        if parameter.is_contiguous():
            parameter.data = parameter.data.clone()  # numpy may own the original


@hookimpl
def before_training(run):
    run.state("meter").update(start=_take_peak(run), peaks=[], received=[])


@hookimpl
def after_step(run):
    state = run.state("meter")
    state["peaks"].append(_take_peak(run))
    state["received"].append(_received())


@hookimpl
def report(run):
    state = run.state("meter")
    received = state["received"]
    per_step = [
        (b - a) / (len(received) - 1) for a, b in zip(received[0], received[-1], strict=True)
    ]
    within, between = run.grid.add_up(*per_step)
    return {
        "peak_bytes": _largest(run, max(state["peaks"])),
        "peak_bytes_at_start": _largest(run, state["start"]),
        "wire_bytes_per_step": within + between,
        "wire_bytes_between_hosts": between,
    }


def _wait_for_reduced_tensors():
    """Makes a blocking all-reduce return only once gloo has let go of its tensor.

    gloo's thread wakes the caller first and drops the tensor afterwards. On a busy machine, the
    next bucket can be allocated in between, and the peak would then depend on the scheduler.
    """
    import torch.distributed

    all_reduce = torch.distributed.all_reduce

    def reduce_and_wait(tensor, *args, **options):
        holders = tensor._use_count()
        pending = all_reduce(tensor, *args, **options)
        while pending is None and tensor._use_count() > holders:
            time.sleep(0.0001)
        return pending

    torch.distributed.all_reduce = reduce_and_wait


def _largest(run, own):
    return max(run.grid.add_up(*(own * (rank == run.rank) for rank in range(run.world_size))))


def _take_peak(run):
    if run.device.type == "cpu":
        return run.state("meter")["library"].take_peak()
    import torch

    peak = torch.cuda.max_memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    return peak


def _received():
    """The kernel's counts for this process's TCP sockets: from its own address, and from others."""
    counts = [0, 0]
    for entry in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):  # closed by now, or not a connected TCP socket
            if str(entry.readlink()).startswith("socket:"):
                with socket.socket(fileno=os.dup(int(entry.name))) as link:
                    info = link.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 256)
                    far = link.getpeername()[0] != link.getsockname()[0]
                    counts[far] += _BYTES_RECEIVED.unpack_from(info)[0]
    return counts
