"""Multiplies a CPU's linear layers with oneDNN, on processors where PyTorch's default is slow."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from isotrain import NotNeeded, hookimpl

if TYPE_CHECKING:
    import torch
    from torch import nn

    from isotrain import Check, Config, MatrixProduct, ModelFacts, Run

API_VERSION = 1
ENABLED = "auto"
LAYOUT_ONLY = SERVES_INFERENCE = True
ORDER = 150  # after the plugins that replace or fuse linear layers

_FEWEST_PARAMETERS = 2_000_000


@hookimpl
def stand_down(config: Config, facts: ModelFacts) -> str | None:
    from isotrain_plugins.onednn.products import check_linear

    if reason := _obstacle(config, facts.device, config.train.precision == "fp32"):
        return NotNeeded(reason)
    if config.plugins.onednn.enabled == "auto":
        if facts.parameters < _FEWEST_PARAMETERS:
            return NotNeeded("the model is too small to gain")
        if facts.third_party_changes:
            return NotNeeded(f"{facts.third_party_changes[0]} may expect plain linear layers")
    check = check_linear()
    return None if check.ok else f"it fails on this processor: {check.detail}"


@hookimpl
def check_device(device: torch.device) -> list[Check]:
    from isotrain_plugins.onednn.products import check_linear, is_faster

    return [check_linear(timed=True)] if device.type == "cpu" and is_faster() else []


@hookimpl
def transform_model(model: nn.Module, run: Run) -> None:
    import torch

    from isotrain_plugins.onednn.products import check_linear, use_in

    if run.purpose == "train":
        # Each number of tokens gets kernels of its own, and both caches would keep 1,024 of them.
        for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
            os.environ.setdefault(variable, "64")
    # `stand_down` is not asked when a stored run is used.
    is_unsuited = _obstacle(run.config, run.device_type, run.dtype == torch.float32)
    if run.purpose in ("train", "use") and not is_unsuited and check_linear().ok:
        use_in(model)


@hookimpl
def matrix_product(run: Run) -> MatrixProduct | None:
    import torch

    from isotrain_plugins.onednn.products import multiply

    is_unsuited = _obstacle(run.config, run.device_type, run.dtype == torch.float32)
    return None if run.purpose == "plan" or is_unsuited else multiply


def _obstacle(config: Config, device: str, in_fp32: bool) -> str | None:
    from isotrain_plugins.onednn.products import is_faster

    if device != "cpu" or not in_fp32:
        return "it is for fp32 on a CPU"
    if config.train.exact:
        return "train.exact needs the same kernels on every processor"
    if config.train.compile:
        return "train.compile chooses its own kernels"
    if config.plugins.onednn.enabled == "auto" and not is_faster():
        return "PyTorch's default suits this processor"
    return None
