"""Adds up 16-bit gradients in fp32, where DeepSpeed has no setting for it.

In bf16 itself the sum of 256 micro-batches is off by over 1%, so it would depend on the layout.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import nn


class GradientSums:
    """Accumulates a step's gradients in fp32 under ZeRO 0 and 1, which keep them in `grad`."""

    def __init__(self, engine: Any, parameters: Iterable[nn.Parameter]) -> None:
        already_fp32 = (
            hasattr(engine.optimizer, "bf16_groups") or engine.get_data_types()[1].itemsize > 2
        )
        applies = engine.zero_optimization_stage() < 2 and not already_fp32
        self.parameters = [p for p in parameters if p.requires_grad] if applies else []

    def widen(self) -> None:
        for parameter in self.parameters:
            gradient, parameter.grad = parameter.grad, None
            parameter.grad_dtype = torch.float32
            parameter.grad = None if gradient is None else gradient.float()

    def narrow(self) -> None:
        """Round each sum once, since DeepSpeed takes gradients in the model's type."""
        for parameter in self.parameters:
            total, parameter.grad = parameter.grad, None
            parameter.grad_dtype = parameter.dtype
            parameter.grad = None if total is None else total.to(parameter.dtype)


def add_up_on_the_host(engine: Any) -> None:
    """Keep offloaded ZeRO-2's fp32 sums on the host. DeepSpeed's would stay on the device."""
    optimizer = engine.optimizer
    offloaded = engine.zero_optimization_stage() == 2 and optimizer.cpu_offload
    if offloaded and engine.get_data_types()[1].itemsize == 2:
        masters = optimizer.single_partition_of_fp32_groups
        optimizer.accumulated_grads_in_cpu = [master.grad for master in masters]
        optimizer.async_accumulate_grad_in_cpu_via_gpu = partial(_add_to_host, optimizer)


def _add_to_host(optimizer: Any, parameter: Any) -> None:
    """As in DeepSpeed's own method, the parameter's gradient is left holding the sum so far."""
    number = optimizer.get_param_id(parameter)
    optimizer._wait_for_offload_copies()
    _, start, _, size = optimizer.grad_position[number]
    gradient = parameter.grad.view(-1).narrow(0, start, size)
    host_sum, total = optimizer._get_cpu_offload_accumulator_slice(parameter), gradient.float()
    if number in optimizer._offload_accumulated_param_ids:
        total += host_sum.to(total.device, non_blocking=True)
    gradient.copy_(total)
    host_sum.copy_(total, non_blocking=True)
    optimizer._offload_partition_only_param_ids.discard(number)
    optimizer._record_offload_copy()
