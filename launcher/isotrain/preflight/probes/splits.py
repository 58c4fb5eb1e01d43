"""Checks before launch that the model can be split as the config asks."""

import copy
from dataclasses import replace
from typing import Any

from torch import nn

from isotrain.config.schema import Config
from isotrain.distributed.splits.expert_parallel import planned_experts
from isotrain.distributed.splits.pipeline_partition import stage_ranges
from isotrain.distributed.splits.size_checks import size_problems
from isotrain.model.description import ModelDescription
from isotrain.model.moe_aux_loss import asks_for_aux_loss, set_aux_loss
from isotrain.preflight.probes.context_parallel import context_problems
from isotrain.preflight.probes.split_trial import split_fault, whole_model

_DEEP_PROBE = 20_000_000  # parameters; a larger copy would hold up the launch


def check_split(model: nn.Module, description: ModelDescription, config: Config) -> list[str]:
    """Why this model cannot be split as the config asks."""
    parallel = config.parallel
    if (
        description.task.takes_batch
        and max(parallel.tensor, parallel.pipeline, parallel.expert) > 1
    ):
        return [
            f"task={description.task.name} needs each rank to run the whole model. Use "
            "parallel.zero to save memory, and 1 for parallel.tensor, pipeline and expert."
        ]
    if problems := size_problems(model, parallel.tensor, parallel.pipeline):
        return problems
    if parallel.pipeline > 1:
        problems += _pipeline_settings(config.deepspeed)
        problems += _prove_pipeline(model, description, parallel.pipeline)
    if parallel.tensor > 1:
        problems += _prove_tensor(description, parallel.tensor, parallel.sequence)
    if parallel.expert > 1:
        problems += _prove_experts(model, description, parallel.expert)
    return problems + context_problems(description, config)


def _pipeline_settings(settings: dict[str, Any]) -> list[str]:
    problems = []
    if "pipeline" in settings:
        problems.append(
            "deepspeed.pipeline cannot be used: Isotrain cuts the stages and packs what crosses "
            "them itself. Remove it."
        )
    zero = settings.get("zero_optimization")
    if isinstance(zero, dict) and zero.get("overlap_comm"):
        problems.append(
            "deepspeed.zero_optimization.overlap_comm would reduce a stage's gradients before "
            "they are complete. Remove it, or use parallel.pipeline=1."
        )
    return problems


def _without_balance_loss(description: ModelDescription) -> ModelDescription:
    """The balance loss needs the router logits of all ranks, which a trial does not gather."""
    config = copy.deepcopy(description.config)
    set_aux_loss(config, False)
    return replace(description, config=config)


def _prove_pipeline(model: nn.Module, description: ModelDescription, stages: int) -> list[str]:
    """Try a copy of the real depth, since any two layers may share state.

    If that copy is too large, try a shallow copy with a stage for each layer.
    """
    ranges = stage_ranges(model, stages)
    if asks_for_aux_loss(description.config):
        records_router_logits = any(
            "router_logits" in (getattr(m, "_can_record_outputs", None) or ())
            for m in model.modules()
        )
        if not records_router_logits:
            return [
                f"parallel.pipeline={stages} cannot compute the experts' balance loss, with "
                "this model. Use parallel.pipeline=1, or model.config.output_router_logits=false."
            ]
        description = _without_balance_loss(description)
    probe = whole_model(description, ranges[-1].stop, most=_DEEP_PROBE)
    if probe is None and (probe := whole_model(description, 2)):
        depth = probe.model.config.get_text_config().num_hidden_layers
        ranges = [range(layer, layer + 1) for layer in range(depth)]
    fault = split_fault(probe, ranges=ranges)
    if fault is None:
        return []
    return [
        f"parallel.pipeline={stages} needs layers that pass on nothing but the hidden state, and "
        "a model that does not reach into them. "
        f"A trial on this {description.config.model_type} model failed ({fault}). "
        "Use parallel.pipeline=1, and parallel.zero to save memory."
    ]


def _prove_experts(model: nn.Module, description: ModelDescription, degree: int) -> list[str]:
    asked, kind = f"parallel.expert={degree}", description.config.model_type
    counts = [experts.num_experts for experts in planned_experts(model)]
    if not counts:
        return [f"{asked} needs transformers' plan for experts, and this {kind} model has none."]
    if degree > min(counts):
        return [f"{asked} needs an expert for each rank. Use at most {min(counts)}."]
    if fault := split_fault(whole_model(description, 2), 2, experts=True):
        return [
            f"{asked} follows transformers' plan for this {kind} model, and a trial of it failed "
            f"({fault}). Use parallel.expert=1, and parallel.zero to save memory."
        ]
    return []


def _prove_tensor(description: ModelDescription, degree: int, sequence: bool) -> list[str]:
    ranks = next(factor for factor in range(2, degree + 1) if degree % factor == 0)
    if sequence:
        description = _without_balance_loss(description)
    probe = whole_model(description, 2, ranks)
    fault = split_fault(probe, ranks, sequence)
    if fault is None:
        return []
    model = f"this {description.config.model_type} model"
    if probe and sequence and split_fault(probe, ranks) is None:
        return [
            f"parallel.sequence=true needs layers that mix positions only where they are split, "
            f"and a trial on {model} failed ({fault}). Set parallel.sequence=false."
        ]
    return [
        f"parallel.tensor={degree} follows transformers' plan for {model}, and a trial of it "
        f"failed ({fault}). Use parallel.tensor=1, and parallel.zero to save memory."
    ]
