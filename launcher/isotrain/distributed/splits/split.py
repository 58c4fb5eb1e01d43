"""Applies the run's split on each rank."""

from torch import nn

from isotrain.distributed.splits.collectives import RankGroup
from isotrain.distributed.splits.cut import Split, cut_model
from isotrain.distributed.splits.pipeline_partition import stage_ranges
from isotrain.distributed.splits.size_checks import size_problems
from isotrain.model.parameter_shard import whole_parameters
from isotrain.model.weights import initial_name
from isotrain.runtime.run import Run
from isotrain.support.errors import UserError


def split_model(model: nn.Module, run: Run) -> Split:
    """Change the model in place, and return what this rank holds of it."""
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UserError("Every parameter is frozen, so there is nothing to train.")
    grid = run.grid
    if grid.stages * grid.split_ranks == 1:
        return Split(whole_parameters(model), None)
    if problems := size_problems(model, grid.tensor_ranks, grid.stages):
        raise UserError(*problems)  # a plugin has changed the model since the check
    whole = sum(parameter.numel() for parameter in model.parameters())
    ranges = stage_ranges(model, grid.stages) if grid.stages > 1 else None
    split = cut_model(
        model,
        RankGroup.of(grid),
        run.config.parallel.sequence,
        own_layers=ranges[grid.stage] if ranges else None,
        added={parameter for parameter in model.parameters() if not initial_name(parameter)},
        value_of=lambda name, parameter: run.weights.value_in(model, name, parameter),
        experts=grid.expert_ranks > 1,
    )
    _describe(run, split, whole, ranges)
    return split


def _describe(run: Run, split: Split, whole: int, ranges: list[range] | None) -> None:
    grid = run.grid
    largest = max(grid.gather(sum(local.parameter.numel() for local in split.local_parameters)))
    stages = f"The stages have {', '.join(str(len(r)) for r in ranges)} layers. " if ranges else ""
    run.note_once(f"{stages}A rank holds at most {largest / whole:.0%} of the parameters.")
    if grid.devices % grid.tensor_ranks:
        run.note_once(
            "Tensor groups span hosts, so every layer waits for the network. Make cluster.devices "
            "a multiple of parallel.tensor, and cross hosts with parallel.pipeline."
        )
