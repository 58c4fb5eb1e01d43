"""The order in which a rank puts its run together."""

import math

from isotrain.distributed.deepspeed.engine import Engine
from isotrain.distributed.deepspeed.pipeline import PipelineEngine
from isotrain.distributed.deepspeed.plain import PlainEngine
from isotrain.distributed.deepspeed.settings import engine_settings
from isotrain.distributed.deepspeed.zero3 import Sharder
from isotrain.distributed.exact.update import ExactOptimizer, fix_order_of_sums
from isotrain.distributed.splits.collectives import Peers
from isotrain.distributed.splits.cut import add_up_partial_gradients
from isotrain.distributed.splits.split import split_model
from isotrain.model.authorship import reader_of_masks
from isotrain.model.experts import use_fastest_product
from isotrain.model.labels import shift_labels
from isotrain.model.skeleton import transformer_layers
from isotrain.objectives.choice import build_loss
from isotrain.objectives.frozen_model import Teacher
from isotrain.objectives.reference_file import ReferenceFile
from isotrain.objectives.reference_logprobs import compute_missing, references
from isotrain.runtime.build import keyed_dropout, load_initial_weights, transformed_skeleton
from isotrain.runtime.job import Job, Link
from isotrain.runtime.run import Run
from isotrain.runtime.trained_weights import TrainedWeights
from isotrain.support.errors import UserError
from isotrain.support.quantities import millions
from isotrain.training.checkpoint.reader import load_plugin_states
from isotrain.training.checkpoint.restore import Restorer
from isotrain.training.layout_guards import check_optimizer
from isotrain.training.optimizers.groups import parameter_groups


def assemble(run: Run, job: Job, link: Link, restorer: Restorer | None) -> Engine:
    """Raises Interrupted if a stop is requested while the reference is computed."""
    config = run.config
    if restorer:
        load_plugin_states(run, restorer.plugin_states)
        run.reference = restorer.reference
    reference_file = ReferenceFile(run, job.identity) if run.task.needs_reference else None
    if reference_file:
        reference_file.load()
    model = transformed_skeleton(run)
    if job.agreement.shift_labels:
        shift_labels(model)
    if (fault := use_fastest_product(model, run.device, run.dtype)) and run.rank == 0:
        run.note(fault)
    trained = {name: tuple(p.shape) for name, p in model.named_parameters() if p.requires_grad}
    if run.rank == 0:
        share = millions(sum(map(math.prod, trained.values())))
        run.note(f"{share} parameters train. The model has {millions(job.facts.parameters)}.")
    run.dropout = keyed_dropout(run)
    split = split_model(model, run)
    local_parameters = split.local_parameters

    settings = engine_settings(config, job.agreement.micro_batch, job.facts.parameters)
    run.hook.configure_deepspeed(settings=settings, run=run)

    # Even a resume needs the initial weights for rows that lack their reference, and a third
    # party's `weights_loaded` may want them.
    sets = references(run, job.data.train, job.data.eval, job.agreement.micro_batch)
    unscored = any(len(rows) for one in sets for rows in one.missing())
    wanted = job.facts.third_party_changes or run.plugins.third_party_implementers("weights_loaded")
    stored = restorer.manifest["parameters"] if restorer and not (wanted or unscored) else ()
    shards_weights = settings["zero_optimization"]["stage"] == 3
    sharder = Sharder(settings, run.dtype, run.grid) if shards_weights else None
    load_initial_weights(run, local_parameters, sharder, stored)
    run.hook.weights_loaded(model=model, run=run)
    if job.teacher:
        run.teacher = Teacher(run, job.teacher, sharder)
    if config.train.compile:
        for layer in transformer_layers(model):
            layer.compile()

    groups = parameter_groups(model, local_parameters, config.optimizer.weight_decay)
    optimizer = run.hook.build_optimizer(groups=groups, run=run)
    if config.train.exact:
        fix_order_of_sums(model)
        optimizer = ExactOptimizer(groups, config.optimizer.lr)
    optimizer = optimizer or config.optimizer.build(config.optimizer.regroup(groups, run))
    check_optimizer(optimizer, config)
    for group in optimizer.param_groups:
        # Each step sets its own rate, and a step that DeepSpeed takes on start must move nothing.
        if config.optimizer.lr:
            group["lr_scale"] = group["lr"] / config.optimizer.lr
        group["lr"] = 0.0

    loss = build_loss(run, job.agreement.head)
    add_up_partial_gradients(local_parameters, Peers.of(run.grid))
    if split.stage:
        run.engine = PipelineEngine(run, split.stage, local_parameters, optimizer, settings, loss)
    else:
        run.engine = PlainEngine(run, local_parameters, optimizer, settings, loss)
    run.trained = TrainedWeights(trained, run.engine.state, run.device)
    if unscored:
        _keep_masks_for_third_parties(run)
        compute_missing(run, sets, run.engine.evaluate, lambda: link.stop_requested, reference_file)
    if restorer:
        restorer.restore(local_parameters, run.engine.state)
        run.engine.unused.missed_steps.update(restorer.manifest.get("missed_steps", {}))
    if restorer and config.train.exact:
        run.engine.exact.sums.restore(restorer.manifest["exact"]["exponents"])
    run.hook.before_training(run=run)
    _keep_masks_for_third_parties(run)
    return run.engine


def _keep_masks_for_third_parties(run: Run) -> None:
    """A plugin may have been written for masks that are tensors. All ranks must agree."""
    if run.config.train.packed_attention != "auto" or run.attention in ("flash", "mask"):
        return
    reader = reader_of_masks(run.model)
    if run.grid.add_up(reader is not None)[0]:
        if run.grid.context_ranks > 1:
            raise UserError(
                f"parallel.context builds no masks, which a plugin's code in "
                f"{reader or 'a later stage'} may read. If it does not, and mixes no positions, "
                f"set train.packed_attention={run.attention}."
            )
        fast, run.attention = run.attention, "mask"
        if run.rank == 0:
            run.note(
                f"Attention keeps its masks, which a plugin's code in {reader or 'a later stage'} "
                f"may read. If it does not, train.packed_attention={fast} is faster."
            )
