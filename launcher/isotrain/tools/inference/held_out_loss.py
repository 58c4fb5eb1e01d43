"""A model's loss on held-out rows, counted as training counts it."""

import dataclasses
import gc
import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch

from isotrain.config.content import inputs_of
from isotrain.config.convert import flatten
from isotrain.config.schema import Config
from isotrain.config.sections.data import DataConfig
from isotrain.config.sections.training import DEFAULT_MICRO_BATCH
from isotrain.data import cache
from isotrain.data.batches.collate import Loss, MicroBatch
from isotrain.data.rows import PreparedData
from isotrain.data.sources import held_out_fraction
from isotrain.model.attention.dispatch import without_flash
from isotrain.model.authorship import third_party_mask_reader
from isotrain.model.description import ModelDescription
from isotrain.model.identity import model_digest
from isotrain.model.labels import shift_labels, shifts_labels
from isotrain.objectives.choice import objective_for
from isotrain.objectives.frozen_model import FrozenModel
from isotrain.preflight.checks import CheckedModel, check_frozen_weights, try_model
from isotrain.preflight.host import device_type
from isotrain.preflight.probes.head import choose_head
from isotrain.runtime.feeds.choice import evaluation_feed
from isotrain.runtime.job import FrozenFacts
from isotrain.runtime.plugin_manager import Plugins
from isotrain.runtime.run import Run, to_stderr
from isotrain.runtime.runs.folder import NO_RUN, former_values
from isotrain.runtime.runs.migration import first_model_digest
from isotrain.runtime.runs.stored_description import stored_commits, stored_description
from isotrain.support.errors import UserError
from isotrain.tools.inference.loading import open_model, settled_for_use
from isotrain.tools.inference.placement import load_to_fit
from isotrain.training import evaluation
from isotrain.training.checkpoint.input_digests import check_files, refuse_changes, stored_digests
from isotrain.training.generation_metrics import check_generation_metrics
from isotrain.training.stored_model import model_plugins, saved_config, untrained_model

# Each of these `data` options must apply to some source, and that may be a training file.
_RESHAPING_OPTIONS = ("columns", "prefix", "prompt_format", "input_separator")


@cache.in_use()
def evaluate(folder: Path, config: Config, step: int | None) -> dict[str, Any]:
    """The keys of an evaluating step in metrics.jsonl, and the perplexity."""
    config = settled_for_use(folder, config if device_type() == "cuda" else without_flash(config))
    check_files(folder, config, untrained=config.task.needs_reference)
    plugins = Plugins(config, model_plugins(config))
    description = stored_description(folder, config)
    data = _held_out_data(config, description, plugins, stored_commits(folder))
    _check_split(folder, config, data)
    check_generation_metrics(config, description, data.eval)
    model = try_model(config, description, device_type())
    model = model.with_images() if data.image_tokens else model
    if problems := model.problems(plugins) + model.row_problems(data):
        raise UserError(*problems)
    frozen = [_same_as_trained(folder, check_frozen_weights(other)[0]) for other in model.frozen]
    for note in dict.fromkeys(data.notes):
        to_stderr(note)

    prepared = _reference_state(folder, model, data) if config.task.needs_reference else {}
    run = open_model(folder, config, step, description)
    run.plugins = plugins
    run.frozen_models = {facts.role: FrozenModel(run, facts) for facts in frozen}
    _make_ready(run, model, data)
    run.objective.load_state_dict(prepared, identity={})
    metrics = evaluation.evaluate(run, data.eval)
    results = {"step": run.step, **metrics}
    changed = plugins.implementers("compute_loss") or plugins.implementers("loss_denominator")
    if run.task.has_perplexity and not changed:
        mean = metrics["eval_loss"]
        results["perplexity"] = math.inf if mean > 700 else math.exp(mean)
    return results


class _LocalEngine:
    """What evaluating asks of an engine, for a model that one process holds whole."""

    weights_resident = staticmethod(nullcontext)

    def __init__(self, run: Run, loss: Loss) -> None:
        self._run, self._loss = run, loss

    @torch.no_grad()
    def evaluate(self, batches: Sequence[MicroBatch], dropout: bool = False) -> float:
        run = self._run
        return sum(float(self._loss(run.model, batch.to(run.device))) for batch in batches)


def _make_ready(run: Run, model: CheckedModel, data: PreparedData) -> None:
    asked, route = run.config.train.micro_batch, model.attention.route
    run.data = data
    run.micro_batch = asked if isinstance(asked, int) else DEFAULT_MICRO_BATCH
    if shifts_labels(model.probe):
        shift_labels(run.model)
    if data.segmented and (route == "flash" or not third_party_mask_reader(run.model)):
        run.attention = route
    head, _ = choose_head(model.probe, run.task, run.config, run.plugins)
    run.objective = objective_for(run)
    run.engine = _LocalEngine(run, run.objective.build_loss(head))


def _reference_state(folder: Path, model: CheckedModel, data: PreparedData) -> dict[str, Any]:
    """The objective's state for these rows. It frees the untrained model that computes it."""
    load = partial(untrained_model, folder, model.config, data, model.description)
    run = load_to_fit(folder, model.config, model.description, load)
    _make_ready(run, model, data)
    feeds = [evaluation_feed(run, name, rows) for name, rows in data.eval.items()]
    run.objective.before_training(feeds)
    state = run.objective.state_dict()
    del run, feeds
    gc.collect()
    return state


def _same_as_trained(folder: Path, frozen: CheckedModel) -> FrozenFacts:
    if stored := stored_digests(folder).get(frozen.role):
        digests = (digest(frozen.description) for digest in (model_digest, first_model_digest))
        if stored not in digests:
            refuse_changes(folder, frozen.config, [inputs_of(frozen.config)[frozen.role]])
    return frozen.frozen_facts


def _check_split(folder: Path, config: Config, data: PreparedData) -> None:
    """If the training files changed, their held-out fraction may hold rows that were trained on."""
    if folder == NO_RUN:
        return
    saved = saved_config(folder, flatten(config))
    is_runs_data = (config.data, config.task) == (saved.data, saved.task)
    is_runs_data = is_runs_data and not former_values(folder)
    stored = stored_digests(folder).get("evaluation data", data.eval_fingerprint)
    if is_runs_data and held_out_fraction(config.data.eval) and stored != data.eval_fingerprint:
        refuse_changes(folder, config, [inputs_of(config)["training data"]])


def _held_out_data(
    config: Config, description: ModelDescription, plugins: Plugins, commits: dict[str, str]
) -> PreparedData:
    """The evaluation sets. The training files are read only if the sets depend on them."""
    prepared = partial(
        description.prepare_data, shapes=plugins.data_shapes(config), commits=commits
    )

    def alone(sources: Any) -> PreparedData:
        data = dataclasses.replace(
            config.data, train=sources, eval=None, limit=None, stream=False, skip=[]
        )
        train = dataclasses.replace(config.train, seed=0)  # as for held-out noise in training
        try:
            return prepared(dataclasses.replace(config, data=data, train=train))
        except UserError as error:
            renamed = (message.replace("data.train", "data.eval") for message in error.messages)
            raise UserError(*renamed) from error

    wanted, plain = config.data.eval, DataConfig()
    reshaped = any(getattr(config.data, key) != getattr(plain, key) for key in _RESHAPING_OPTIONS)
    if held_out_fraction(wanted) is not None or reshaped:
        return prepared(config)
    named = wanted if isinstance(wanted, Mapping) and "path" not in wanted else {"": wanted}
    sets = {str(name): alone(sources) for name, sources in named.items()}
    return dataclasses.replace(
        next(iter(sets.values())),
        eval={name: data.train for name, data in sets.items()},
        segmented=any(data.segmented for data in sets.values()),
        notes=tuple(note for data in sets.values() for note in data.notes),
    )
