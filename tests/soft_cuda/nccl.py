"""NCCL, as a gloo group that is registered for CUDA alone and so refuses host tensors."""

import functools

import torch
import torch.distributed as dist

_CUDA_ONLY = "cuda:gloo"


def install():
    def get_backend(group=None, real=dist.distributed_c10d.get_backend):
        return "nccl" if (name := real(group)) == _CUDA_ONLY else name

    def collectives_started(group):
        return group._get_backend(group._device_types[0])._get_sequence_number_for_group()

    dist.init_process_group = _with_gloo(dist.init_process_group)
    dist.new_group = _with_gloo(dist.new_group)
    dist.get_backend, dist.is_nccl_available = get_backend, lambda: True
    dist.ProcessGroup._get_sequence_number_for_group = collectives_started
    torch.cuda.nccl.version = lambda: (2, 28, 0)


def _with_gloo(function):
    def renamed(value):
        return _CUDA_ONLY if isinstance(value, str) and value == "nccl" else value

    @functools.wraps(function)
    def call(*args, device_id=None, **options):
        return function(*map(renamed, args), **{k: renamed(v) for k, v in options.items()})

    return call
