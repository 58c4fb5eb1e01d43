"""Lets a plugin reduce gradients in DeepSpeed's place, at ZeRO stages 1 to 3."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from deepspeed.runtime.zero.stage_1_and_2 import GradPartitionBufferGroup
from torch import Tensor, nn

from isotrain.runtime.run import Run


@dataclass(frozen=True)
class Span:
    """Elements [start, stop) of a flattened parameter, which is given by its position."""

    parameter: int
    start: int
    stop: int


class GradientShards:
    """Switches DeepSpeed's reduction off for good. Make one in `before_training`.

    Backward passes then leave each parameter's whole local gradient in its `grad`. Before every
    optimizer step, the plugin clears those and writes this rank's `spans` through `filling`.
    Parameters at the positions in `shared` must keep their `grad` until `wrap_step` closes.
    A plugin that does so declares `REDUCES_GRADIENTS = True`.
    """

    def __init__(self, run: Run) -> None:
        engine, state = run.engine.deepspeed, run.engine.state
        self._optimizer, self._device = engine.optimizer, run.device
        self._stage = engine.zero_optimization_stage()
        if not hasattr(self._optimizer, "averaged_gradients"):
            raise ValueError("gradients are sharded only by ZeRO 1 to 3")
        self._groups = getattr(self._optimizer, "bit16_groups", None) or self._optimizer.fp16_groups
        self._masters, self._shards = state.masters, state.shards

        # The trained parameters, in the same order on every data-parallel rank.
        self.parameters: list[nn.Parameter] = [p for group in self._groups for p in group]
        position = {parameter: number for number, parameter in enumerate(self.parameters)}
        self.spans = [Span(position[s.local.parameter], s.start, s.stop) for s in self._shards]
        self.wire_dtype: torch.dtype = engine.communication_data_type
        # Tied parameters. A pipeline's first and last stage sum their gradients after the passes.
        shared = set(run.engine.shared)
        self.shared = {position[parameter] for parameter in shared}

        sums = run.engine.sums
        sums.parameters = [parameter for parameter in sums.parameters if parameter in shared]
        switch_off_reduction(engine)

    @contextmanager
    def filling(self) -> Iterator[list[Tensor]]:
        """Yields a flat fp32 tensor for each span, to hold the mean over the data-parallel ranks.

        In fp16, the gradients keep their loss scale.
        """
        flats = {m: torch.zeros(m.numel(), device=self._device) for m in self._masters}
        views = [shard.view_in(flats[shard.master]) for shard in self._shards]
        yield views
        optimizer = self._optimizer
        by_parameter = {s.local.parameter: v for s, v in zip(self._shards, views, strict=True)}
        offloaded = optimizer.offload_optimizer if self._stage == 3 else optimizer.cpu_offload
        if offloaded:
            for parameter, view in by_parameter.items():
                norm = torch.linalg.vector_norm(view, dtype=torch.float64)
                optimizer.norm_for_param_grads[optimizer.get_param_id(parameter)] = norm
            for master, flat in flats.items():
                master.grad.copy_(flat)
            return
        for group, flat in enumerate(flats.values()):
            optimizer.averaged_gradients[group] = self._as_list(group, flat, by_parameter)

    def _as_list(self, group: int, flat: Tensor, by_parameter: dict[Any, Tensor]) -> Any:
        """One gradient for each parameter of the group, as DeepSpeed needs them for the norm."""
        if self._stage == 3:
            return list(flat.split([p.partition_numel() for p in self._groups[group]]))
        owned = self._optimizer.params_in_partition[group]
        return GradPartitionBufferGroup([by_parameter.get(p, flat[:0]) for p in owned], flat)


def switch_off_reduction(engine: Any) -> None:
    """From now on, backward passes leave each parameter's whole local gradient in its `grad`."""
    optimizer = engine.optimizer
    engine.enable_backward_allreduce = engine.pipeline_enable_backward_allreduce = False
    for hook in getattr(optimizer, "_grad_acc_hooks", ()):
        hook.remove()
    if engine.zero_optimization_stage() < 3:
        return
    for hook in optimizer._leaf_module_hooks:
        hook.remove()
    # This method would take every parameter for unused, and zero its gradient.
    optimizer._fill_missing_grad_partitions = lambda: None
    for bucket in optimizer.ipg_buckets.values():
        bucket.buffer = None
    optimizer._DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition.clear()
    optimizer.grad_partitions_flat_buffers.clear()
    optimizer.grad_partitions_flat_buffer = None
