"""The model that is traced: transformed and split as in a run, but without weights."""

import copy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from isotrain.config.schema import Config
from isotrain.distributed.splits.collectives import RankGroup
from isotrain.distributed.splits.cut import cut_model
from isotrain.model.skeleton import layer_lists
from isotrain.model.weights import initial_name
from isotrain.preflight.plan.counting_group import CountingGroup
from isotrain.preflight.plan.sampled_layers import representatives
from isotrain.preflight.plan.trace import Weight
from isotrain.preflight.plan.workload import Layout, Workload
from isotrain.runtime.build import transformed_skeleton
from isotrain.runtime.grid import Grid
from isotrain.runtime.plugin_manager import Plugins
from isotrain.runtime.run import Run
from isotrain.support.errors import PluginError, UserError
from isotrain.training.parameter_groups import parameter_groups


@dataclass(eq=False)
class PlannedRun(Run):
    """What hooks see while planning."""

    planned_for: str = "cpu"
    left_out: dict[str, str] = field(default_factory=dict)  # plugin -> its transform's error

    @property
    def device_type(self) -> str:
        return self.planned_for

    def initial_value(self, parameter: Tensor) -> Tensor:
        raise RuntimeError("a plan has no weights to read")

    untrained_value = initial_value


def planned_run(
    workload: Workload, config: Config, plugins: Plugins, grid: Grid, device: torch.device
) -> PlannedRun:
    """A run with the whole model, as the plugins leave it. A transform that fails is left out."""
    left_out: dict[str, str] = {}
    run = PlannedRun(
        config,
        Path(config.run.dir or "."),
        describe=lambda: workload.description,
        device=device,
        purpose="plan",
        grid=grid,
        note=lambda text: None,
        plugins=plugins,
        attention=workload.attention,
        planned_for=workload.facts.device,
        left_out=left_out,
    )
    while True:  # a transform may fail half done, so each try starts from a new model
        try:
            transformed_skeleton(run, copy.deepcopy(workload.skeleton), skip=left_out)
            break
        except PluginError as error:
            if error.plugin is None or error.plugin in left_out:
                raise
            left_out[error.plugin] = str(error)
    if not any(parameter.requires_grad for parameter in run.model.parameters()):
        raise UserError("Every parameter is frozen, so there is nothing to train.")
    return run


class TracedModel:
    """One tensor-parallel rank's part of the model, with the layers of all stages."""

    def __init__(self, workload: Workload, layout: Layout, device: torch.device, rank: int) -> None:
        config = replace(layout.config, train=replace(layout.config.train, compile=False))
        gloo, axes = workload.facts.device == "cpu", ("tensor", "context", "expert")
        self.groups = {axis: CountingGroup(config.degrees[axis], gloo) for axis in axes}
        groups: Any = {f"{axis}_group": group for axis, group in self.groups.items()}
        grid = replace(Grid.of(config, rank), **groups)
        self.run = planned_run(workload, config, layout.plugins, grid, device)
        self.model = model = self.run.model
        if workload.role:
            model.requires_grad_(False).eval()
        tied = _untie(model) if config.parallel.pipeline > 1 else []
        self.peers = RankGroup.of(grid)
        added = {p for p in model.parameters() if not initial_name(p) and p not in tied}
        sequence = config.parallel.sequence
        split = cut_model(model, self.peers, sequence, added=added, experts=grid.expert_ranks > 1)
        self.local_parameters = split.local_parameters

        self.stacks = layer_lists(model)
        self.layers = [layer for stack in self.stacks for layer in stack]
        if not self.layers:
            raise UserError(
                f"Isotrain finds no transformer layers in {type(model).__name__}, so it cannot "
                "plan for it. Name their class in the model's _no_split_modules."
            )
        self.representatives = representatives(self.stacks)
        by_decay = parameter_groups(model, self.local_parameters, config.optimizer, {})
        group_of = {p: number for number, group in enumerate(by_decay) for p in group["params"]}
        self.weights = {
            p: Weight(p.numel(), p.nbytes, p.requires_grad, group_of.get(p, 0), p in tied)
            for p in model.parameters()
        }


def ties_embeddings(model: Any) -> bool:
    weight = getattr(model.get_output_embeddings(), "weight", None)
    return weight is not None and weight is getattr(model.get_input_embeddings(), "weight", None)


def _untie(model: Any) -> set[nn.Parameter]:
    """Give the last stage its own copy of a tied embedding, and return both."""
    if not ties_embeddings(model):
        return set()
    head = model.get_output_embeddings()
    weight = head.weight
    untied = nn.Parameter(torch.empty_like(weight), weight.requires_grad)
    for module in head.modules():  # an adapter may have wrapped the layer that holds it
        if module._parameters.get("weight") is weight:
            module.weight = untied
    return {weight, untied}
