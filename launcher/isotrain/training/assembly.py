"""The order in which a rank puts its run together."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from isotrain.checkpoint.restore import Restorer
from isotrain.config.plugins import plugin_of
from isotrain.context.manager import Plugins
from isotrain.context.run import Run
from isotrain.context.trained import TrainedWeights
from isotrain.engine.build import build_engine
from isotrain.engine.interface import Engine
from isotrain.engine.settings import engine_settings
from isotrain.engine.zero3 import parameter_sharder
from isotrain.job import Job
from isotrain.loss.choice import build_loss
from isotrain.models.authorship import reader_of_masks
from isotrain.models.labels import shift_labels
from isotrain.models.skeleton import transformer_layers
from isotrain.parallel.split import split_model
from isotrain.training.layout_guards import check_optimizer
from isotrain.training.model import load_initial_weights, transformed_skeleton
from isotrain.training.optimizer import parameter_groups


def assemble(run: Run, plugins: Plugins, job: Job, restorer: Restorer | None) -> Engine:
    config = run.config
    if restorer:
        restorer.restore_plugins(run, plugins)
    model = transformed_skeleton(run, plugins)
    if job.agreement.shift_labels:
        shift_labels(model)
    trained = {name: tuple(p.shape) for name, p in model.named_parameters() if p.requires_grad}
    local_parameters = split_model(model, run)

    settings = engine_settings(config, job.agreement.micro_batch, job.facts.parameters)
    plugins.hook.configure_deepspeed(settings=settings, run=run)

    # A third party's `weights_loaded` may want the initial weights, also on resume.
    readers = [plugin_of(config.plugins[n]).source for n in plugins.implementers("weights_loaded")]
    wanted = job.facts.third_party_changes or not all(source.built_in for source in readers)
    stored = restorer.manifest["parameters"] if restorer and not wanted else ()
    load_initial_weights(run, local_parameters, parameter_sharder(settings, run.dtype), stored)
    plugins.hook.weights_loaded(model=model, run=run)
    if config.train.compile:
        for layer in transformer_layers(model):
            layer.compile()

    groups = parameter_groups(model, local_parameters, config.optimizer.weight_decay)
    optimizer = plugins.hook.build_optimizer(groups=groups, run=run)
    optimizer = optimizer or config.optimizer.build(groups)
    check_optimizer(optimizer, config)
    for group in optimizer.param_groups:
        # Each step sets its own rate, and a step that DeepSpeed takes on start must move nothing.
        if config.optimizer.lr:
            group["lr_scale"] = group["lr"] / config.optimizer.lr
        group["lr"] = 0.0

    @contextmanager
    def around_step() -> Iterator[None]:
        with ExitStack() as stack:
            for context in plugins.hook.wrap_step(run=run):
                stack.enter_context(context)
            yield

    loss = build_loss(run, plugins, job.agreement.head)
    run.engine = build_engine(
        run, plugins, local_parameters, optimizer, settings, loss, around_step
    )
    run.trained = TrainedWeights(trained, run.engine.state, run.device)
    if restorer:
        restorer.restore_engine(run, local_parameters, run.engine.state)
    plugins.hook.before_training(run=run)
    _keep_masks_for_third_parties(run)
    return run.engine


def _keep_masks_for_third_parties(run: Run) -> None:
    """A plugin may have been written for masks that are tensors. All ranks must agree."""
    if run.config.train.packed_attention != "auto" or run.attention in ("flash", "mask"):
        return
    reader = reader_of_masks(run.model)
    if run.grid.add_up(reader is not None)[0]:
        fast, run.attention = run.attention, "mask"
        if run.rank == 0:
            run.note(
                f"Attention keeps its masks, which a plugin's code in {reader or 'a later stage'} "
                f"may read. If it does not, train.packed_attention={fast} is faster."
            )
