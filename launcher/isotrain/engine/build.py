"""Chooses the engine for a layout."""

from collections.abc import Sequence
from typing import Any

import torch

from isotrain.context.manager import Plugins
from isotrain.context.run import Run
from isotrain.engine.interface import Engine, StepContext
from isotrain.engine.pipeline import PipelineEngine
from isotrain.engine.plain import PlainEngine
from isotrain.loss.choice import Loss
from isotrain.models.local import LocalParameter
from isotrain.parallel.cut import add_up_partial_gradients, peers_of
from isotrain.parallel.split import stage_of


def build_engine(
    run: Run,
    plugins: Plugins,
    local_parameters: Sequence[LocalParameter],
    optimizer: torch.optim.Optimizer,
    settings: dict[str, Any],
    loss: Loss,
    around_step: StepContext,
) -> Engine:
    add_up_partial_gradients(local_parameters, peers_of(run.grid))
    if stage := stage_of(run.model):
        transfer = plugins.hook.stage_transfer(run=run)
        return PipelineEngine(
            run, stage, local_parameters, optimizer, settings, loss, around_step, transfer
        )
    return PlainEngine(run, local_parameters, optimizer, settings, loss, around_step)
