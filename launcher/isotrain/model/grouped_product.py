"""Multiplies each expert's rows by its matrix, with the fastest kernel that works on the device.

torch has a kernel only for bf16 on Hopper and Blackwell. On other GPUs it waits for the device,
and then launches one product for each expert.
"""

import functools

import torch
from torch import Tensor
from transformers.integrations.moe import _grouped_linear

from isotrain.support.check import Check
from isotrain.support.comparison import check_kernel, random_inputs

_NAME = "experts' product"


def grouped_product(rows: Tensor, ends: Tensor, weight: Tensor) -> Tensor:
    if takes_own_kernel(weight.device, weight.dtype):
        return _with_own_kernel(rows.to(weight.dtype), ends, weight)
    return _grouped_linear(rows, weight, ends)


@torch.compiler.assume_constant_result
def takes_own_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    check = check_triton_kernel(device, dtype)
    return check.ok and not check.skipped


@functools.cache
def check_triton_kernel(device: torch.device, dtype: torch.dtype, timed: bool = False) -> Check:
    if device.type != "cuda":
        return Check.skip(_NAME, "its kernel is for GPUs")
    if dtype == torch.bfloat16 and torch.cuda.get_device_capability(device)[0] in (9, 10):
        return Check.skip(_NAME, "torch has a kernel for this GPU")
    loads = [70, 0, 1, 64, 9]  # rows for each expert
    if timed:
        loads *= 25
    shapes = [(sum(loads), 200), (len(loads), 136, 200)]
    ends = torch.tensor(loads).cumsum(0).to(device, torch.int32)

    def plain(rows: Tensor, weight: Tensor) -> Tensor:
        pairs = zip(rows.split(loads), weight, strict=True)
        return torch.cat([expert_rows @ matrix.T for expert_rows, matrix in pairs])

    def fast(rows: Tensor, weight: Tensor) -> Tensor:
        return _with_own_kernel(rows, ends, weight)

    return check_kernel(_NAME, fast, plain, random_inputs(shapes, device, dtype), timed=timed)


@torch.compiler.disable
def _with_own_kernel(rows: Tensor, ends: Tensor, weight: Tensor) -> Tensor:
    from isotrain.model.grouped_kernels import GroupedProduct

    with torch.cuda.device(rows.device):  # Triton launches on the thread's current device.
        return GroupedProduct.apply(rows, ends, weight)
