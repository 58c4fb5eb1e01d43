"""Shards parameters for ZeRO-3 one at a time, so that no rank builds the whole model."""

import math
from typing import Any

import deepspeed
import torch
from deepspeed.runtime.zero.leaf_module_config import DEFAULT_LEAF_MODULE_CLASSES
from torch import nn

from isotrain.distributed.deepspeed.plain import groups_of
from isotrain.model.parameter_shard import Cut
from isotrain.runtime.grid import Grid


def is_gathered_whole(module: nn.Module) -> bool:
    """Whether ZeRO-3 gathers this module's children along with it, whichever of them run."""
    kind = type(module)
    return f"{kind.__module__}.{kind.__qualname__}" in DEFAULT_LEAF_MODULE_CLASSES


class Sharder:
    def __init__(self, settings: dict[str, Any], dtype: torch.dtype, grid: Grid) -> None:
        self._settings, self._grid = settings, grid
        group = grid.data_group if grid.split_ranks > 1 else None
        self._context = deepspeed.zero.Init(
            module=nn.Module(), data_parallel_group=group, config_dict_or_path=settings, dtype=dtype
        )
        self._uses_hpz = settings["zero_optimization"].get("zero_hpz_partition_size", 1) > 1

    def rows_kept(self, shape: tuple[int, ...]) -> Cut | None:
        """The rows of a parameter that reach into this rank's shard; None for all of them."""
        ranks = self._grid.data_ranks
        if ranks == 1 or len(shape) < 2 or 0 in shape or self._uses_hpz:
            return None
        size, width = math.ceil(math.prod(shape) / ranks), math.prod(shape[1:])
        start = size * self._grid.data_rank
        first_row = min(start // width, shape[0] - 1)
        stop_row = min(math.ceil((start + size) / width), shape[0])
        return Cut(0, first_row, stop_row)

    def __call__(self, parameter: Any) -> None:
        # Every rank has its own values already, so DeepSpeed's broadcast is left out.
        self._context._convert_to_deepspeed_param(parameter)
        parameter.partition()

    def frozen_engine(self, model: nn.Module) -> Any:
        """An engine without an optimizer, which gathers this model's shards as it runs."""
        zero = self._settings["zero_optimization"] | {"offload_optimizer": None}
        settings = self._settings | {"zero_optimization": zero}
        return deepspeed.initialize(model=model, config=settings, mpu=groups_of(self._grid))[0]
