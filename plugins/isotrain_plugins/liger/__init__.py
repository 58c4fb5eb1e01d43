"""Fuses norms, rotary positions and gated activations on a GPU, with Liger's Triton kernels."""

from __future__ import annotations

import os
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from isotrain import NotNeeded, hookimpl

if TYPE_CHECKING:
    import torch
    from torch import nn

    from isotrain import Check, Config, ModelFacts, Run

API_VERSION = 1
ENABLED = "auto"
LAYOUT_ONLY = True
ORDER = 130  # after the plugins that replace modules, and inside a recomputed layer


def FUSES_LAYERS(options: Any) -> bool:
    """Under `auto` it fuses only on a GPU, where no other plugin fuses layers."""
    return options.enabled is True


def _unavailable(device: str, asked: bool) -> str | None:
    # Triton's interpreter is far slower than no fusing, so it needs enabled=true.
    if device != "cuda" and not (asked and os.environ.get("TRITON_INTERPRET") == "1"):
        return NotNeeded("its kernels are for GPUs")
    if find_spec("liger_kernel") is None:
        return "liger-kernel is missing, which Isotrain's gpu extra installs"
    return None


@hookimpl
def stand_down(config: Config, facts: ModelFacts, probe: nn.Module | None) -> str | None:
    asked = config.plugins.liger.enabled is True
    if reason := _unavailable(facts.device, asked):
        return reason
    if config.train.exact:
        return NotNeeded("train.exact needs the kernels that every layout has")
    if config.train.compile:
        return "train.compile fuses the layers its own way"
    if facts.third_party_changes and not asked:
        return f"{facts.third_party_changes[0]} may read tensors that the kernels overwrite"
    if facts.planning:
        return None
    from isotrain_plugins.liger.checks import fault_at_launch

    return fault_at_launch(probe, config, facts)


@hookimpl
def check_device(device: torch.device) -> list[Check]:
    from isotrain import Check

    if reason := _unavailable(device.type, asked=True):
        return [Check.skip("liger", reason)]
    from isotrain_plugins.liger.checks import check_machine

    return check_machine(device)


@hookimpl
def transform_model(model: nn.Module, run: Run) -> None:
    from isotrain_plugins.liger.fusing import fuse
    from isotrain_plugins.liger.kernels import liger_kernels
    from isotrain_plugins.liger.planning import STAND_INS

    computes = run.purpose != "plan" or run.device.type == "cuda"
    run.state("liger").update(fuse(model, liger_kernels() if computes else STAND_INS))


@hookimpl
def report(run: Run) -> dict[str, Any]:
    return dict(run.state("liger"))
