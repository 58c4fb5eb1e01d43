"""Shards parameters for ZeRO-3 one at a time, so that no rank builds the whole model."""

from collections.abc import Callable
from typing import Any

import deepspeed
import torch
from torch import nn


def parameter_sharder(settings: dict[str, Any], dtype: torch.dtype) -> Callable[[Any], None] | None:
    """What to call on each filled parameter; None below stage 3."""
    if settings["zero_optimization"]["stage"] != 3:
        return None
    context = deepspeed.zero.Init(module=nn.Module(), config_dict_or_path=settings, dtype=dtype)

    def shard(parameter: Any) -> None:
        # Every rank has the same values already, so DeepSpeed's broadcast is left out.
        context._convert_to_deepspeed_param(parameter)
        parameter.partition()

    return shard
