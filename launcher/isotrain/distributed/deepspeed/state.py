"""Reads and sets an engine's weights and optimizer state by parameter, at every ZeRO stage."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from isotrain.model.parameter_shard import LocalParameter, Shard
from isotrain.runtime.grid import Grid


class EngineState:
    def __init__(self, engine: Any, local_parameters: Sequence[LocalParameter], grid: Grid) -> None:
        self._engine, self._grid = engine, grid
        self._stage = engine.zero_optimization_stage()
        self._wrapper = engine.optimizer
        self.optimizer: Any = engine.basic_optimizer
        # Without ZeRO in 16 bits, DeepSpeed has already counted one step on zero gradients.
        self.optimizer.state.clear()
        self._replicated = not self._stage and not hasattr(self._wrapper, "bf16_groups")
        trainable = {
            local.parameter: local for local in local_parameters if local.parameter.requires_grad
        }
        self.shards = [s for s in self._find_shards(trainable) if s.stop > s.start]
        # An optimizer with `take_shards` keeps its state by parameter, and not by master tensor.
        self.by_parameter = hasattr(self.optimizer, "take_shards")
        if self.by_parameter:
            self.optimizer.take_shards(self.shards, grid)

    @property
    def masters(self) -> list[torch.Tensor]:
        if self._stage == 3:
            return list(self._wrapper.fp32_partitioned_groups_flat)
        return [master for group in self.optimizer.param_groups for master in group["params"]]

    def group_of(self, master: torch.Tensor) -> dict[str, Any]:
        groups: list[dict[str, Any]] = self.optimizer.param_groups
        if self._stage == 3:  # ZeRO-3 empties the groups' parameter lists between steps.
            number = next(n for n, tensor in enumerate(self.masters) if tensor is master)
            return groups[self._wrapper.sub_group_to_group_id[number]]
        return next(group for group in groups if any(p is master for p in group["params"]))

    def shards_to_save(self) -> Iterator[Shard]:
        """Over all ranks, these cover each trainable element once."""
        rank, ranks = self._grid.data_rank, self._grid.data_ranks
        for shard in self.shards:
            if not shard.local.primary:
                continue
            if self._replicated:
                start, stop = shard.stop * rank // ranks, shard.stop * (rank + 1) // ranks
                shard = Shard(shard.local, start, stop, shard.master, start)
            if shard.stop > shard.start:
                yield shard

    def set_learning_rate(self, rate: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = rate * group.get("lr_scale", 1.0)

    @property
    def loss_scaler(self) -> Any:
        """What holds fp16's `cur_scale`; None in other precisions."""
        if not self._engine.fp16_enabled():
            return None
        return self._wrapper.loss_scaler if self._stage else self._wrapper.loss_scale_config

    @property
    def loss_scale_can_fall(self) -> bool:
        """Whether another try at a step that overflowed would use a smaller scale."""
        scaler = self.loss_scaler
        if scaler is None or not self._engine.dynamic_loss_scale():
            return False
        floor = getattr(scaler, "min_scale", None) or getattr(scaler, "min_loss_scale", 1)
        return bool(scaler.cur_scale > floor)

    def release_weights(self) -> None:
        """Under ZeRO-3, free every gathered weight."""
        self._wrapper._partition_all_parameters()

    @torch.no_grad()
    def refresh_model(self) -> None:
        """Copy the masters into the weights that the model computes with. All ranks call it."""
        wrapper = self._wrapper
        if self._stage == 3:
            self.release_weights()
            for group in range(len(wrapper.fp16_groups)):
                wrapper._reassign_or_swap_out_partitioned_parameters(group)
            if persistent := wrapper.persistent_parameters:
                persistent[0].all_gather(persistent)
        elif self._replicated:
            for shard in self.shards:
                shard.local.parameter.copy_(shard.master)
        else:
            wrapper.update_lp_params()

    def _find_shards(self, trainable: dict[Any, LocalParameter]) -> Iterator[Shard]:
        wrapper, masters = self._wrapper, self.masters
        if self._stage == 3:
            for parameter, local in trainable.items():
                group, offset, size = wrapper.grad_position[wrapper.get_param_id(parameter)]
                start = size * dist.get_rank(parameter.ds_process_group)
                stop = min(start + size, parameter.ds_numel)
                yield Shard(local, start, stop, masters[group], offset)
        elif self._replicated:
            groups = getattr(wrapper, "fp16_groups", [masters])
            parameters = [parameter for group in groups for parameter in group]
            for parameter, master in zip(parameters, masters, strict=True):
                if parameter in trainable:
                    yield Shard(trainable[parameter], 0, master.numel(), master)
        else:
            groups = getattr(wrapper, "bit16_groups", None) or wrapper.bf16_groups
            for group, master in zip(groups, masters, strict=True):
                for parameter in group:
                    if parameter in trainable and (mapping := parameter._hp_mapping) is not None:
                        span = mapping.lp_fragment_address
                        offset = mapping.hp_fragment_address.start
                        stop = span.start + span.numel
                        yield Shard(trainable[parameter], span.start, stop, master, offset)
