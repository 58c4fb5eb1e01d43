"""The order in which a rank puts its run together."""

import math
from typing import Any

import torch
from torch import nn

from isotrain.distributed.deepspeed.engine import Engine
from isotrain.distributed.deepspeed.guarded_update import GuardedUpdate
from isotrain.distributed.deepspeed.pipeline import PipelineEngine
from isotrain.distributed.deepspeed.plain import PlainEngine
from isotrain.distributed.deepspeed.settings import engine_settings
from isotrain.distributed.deepspeed.zero3 import Sharder
from isotrain.distributed.exact.update import ExactUpdate
from isotrain.distributed.splits.collectives import RankGroup
from isotrain.distributed.splits.cut import add_up_partial_gradients
from isotrain.distributed.splits.split import split_model
from isotrain.distributed.update import Update
from isotrain.model.authorship import third_party_mask_reader
from isotrain.model.experts import use_fastest_product
from isotrain.model.labels import shift_labels
from isotrain.model.parameter_shard import LocalParameter
from isotrain.model.skeleton import transformer_layers
from isotrain.objectives.choice import objective_for
from isotrain.objectives.frozen_model import FrozenModel
from isotrain.runtime.build import keyed_dropout, load_weights, transformed_skeleton
from isotrain.runtime.feeds.choice import evaluation_feed
from isotrain.runtime.feeds.feed import Feed
from isotrain.runtime.job import Job
from isotrain.runtime.run import Run
from isotrain.runtime.trained_weights import TrainedWeights
from isotrain.support.errors import UserError
from isotrain.support.quantities import millions
from isotrain.training.checkpoint.reader import load_plugin_states
from isotrain.training.checkpoint.restore import Restorer
from isotrain.training.layout_guards import check_optimizer
from isotrain.training.parameter_groups import parameter_groups
from isotrain.training.rate_scales import rate_scales


def assemble(run: Run, job: Job, feed: Feed, restorer: Restorer | None) -> Engine:
    """Raises StopSignalled if the run is stopped while its objective prepares itself."""
    config, manifest = run.config, restorer.manifest if restorer else {}
    update = ExactUpdate(run, manifest) if config.train.exact else GuardedUpdate(run, manifest)
    run.objective = objective = objective_for(run)
    objective.load_state_dict(restorer.objective_state if restorer else {}, job.identity)
    if restorer:
        load_plugin_states(run, restorer.plugin_states)

    model = _whole_model(run, job)
    trained = {name: tuple(p.shape) for name, p in model.named_parameters() if p.requires_grad}
    count = millions(sum(map(math.prod, trained.values())))
    run.note_once(f"{count} parameters train. The model has {millions(job.facts.parameters)}.")
    scales = rate_scales(model, config.optimizer)
    split = split_model(model, run)
    local_parameters = split.local_parameters
    settings = update.configure_deepspeed(
        engine_settings(config, run.micro_batch, job.facts.parameters)
    )
    run.hook.configure_deepspeed(settings=settings, run=run)

    feeds = [feed, *(evaluation_feed(run, name, rows) for name, rows in job.data.eval.items())]
    objective_needs_weights = objective.needs_initial_weights(feeds)
    # A resume skips the initial weights, unless the objective or a third party may need them.
    readers = run.plugins.third_party_implementers("weights_loaded")
    needs_weights = objective_needs_weights or job.facts.third_party_changes or readers
    skipped = () if needs_weights else manifest.get("parameters", ())

    def zeros_if_skipped(local: LocalParameter) -> torch.Tensor | None:
        if local.name not in skipped:
            return None
        return torch.zeros_like(local.parameter, device=run.device)

    shards_weights = settings["zero_optimization"]["stage"] == 3
    sharder = Sharder(settings, run.dtype, run.grid) if shards_weights else None
    load_weights(run, local_parameters, zeros_if_skipped, sharder)
    run.hook.weights_loaded(model=model, run=run)
    run.frozen_models = {
        facts.role: FrozenModel(run, facts, sharder) for facts in job.frozen_models
    }
    if config.train.compile:
        for layer in transformer_layers(model):
            layer.compile()

    groups = parameter_groups(run.model, local_parameters, config.optimizer, scales)
    optimizer = _optimizer(run, update, groups)
    parts = local_parameters, optimizer, settings, objective.build_loss(job.agreement.head), update
    add_up_partial_gradients(local_parameters, RankGroup.of(run.grid))
    run.engine = (
        PipelineEngine(run, split.stage, *parts) if split.stage else PlainEngine(run, *parts)
    )
    run.trained = TrainedWeights(trained, run.engine.state, run.device)
    if objective_needs_weights:
        _keep_masks_for_third_parties(run)
        run.defer_stops()
        objective.before_training(feeds)
    if restorer:
        restorer.restore(local_parameters, run.engine.state)
    run.hook.before_training(run=run)
    _keep_masks_for_third_parties(run)
    update.before_training()
    return run.engine


def _whole_model(run: Run, job: Job) -> nn.Module:
    """The model as the plugins leave it, before it is split and has weights."""
    model = transformed_skeleton(run)
    if job.agreement.shift_labels:
        shift_labels(model)
    if warning := use_fastest_product(model, run.device, run.dtype):
        run.note_once(warning)
    run.dropout = keyed_dropout(run)
    return model


def _optimizer(run: Run, update: Update, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
    options = run.config.optimizer
    optimizer = update.build_optimizer(groups)
    check_optimizer(optimizer, run.config)
    for group in optimizer.param_groups:
        # Every step sets its rate. It starts at 0, since DeepSpeed may take a step as it starts.
        if options.lr:
            group["lr_scale"] = group["lr"] / options.lr
        group["lr"] = 0.0
    return optimizer


def _keep_masks_for_third_parties(run: Run) -> None:
    """Fall back to attention masks if a plugin's code may read them. Every rank must call this."""
    if run.config.train.packed_attention != "auto" or run.attention in ("flash", "mask"):
        return
    reader = third_party_mask_reader(run.model)
    if run.grid.any(reader is not None)[0]:
        if run.grid.context_ranks > 1:
            raise UserError(
                f"parallel.context builds no masks, which a plugin's code in "
                f"{reader or 'a later stage'} may read. If it does not, and mixes no positions, "
                f"set train.packed_attention={run.attention}."
            )
        fast, run.attention = run.attention, "mask"
        run.note_once(
            f"Attention keeps its masks, which a plugin's code in {reader or 'a later stage'} "
            f"may read. If it does not, train.packed_attention={fast} is faster."
        )
