"""A model's loss on held-out rows, counted as training counts it."""

import dataclasses
import gc
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from isotrain.config.content import inputs_of
from isotrain.config.convert import flatten
from isotrain.config.schema import Config
from isotrain.config.sections.data import DataConfig
from isotrain.config.sections.training import USUAL_ROWS, AttentionRoute
from isotrain.data import cache
from isotrain.data.batches.collate import MicroBatch
from isotrain.data.prepare import prepare_data
from isotrain.data.rows import PreparedData
from isotrain.data.sources import held_out_fraction
from isotrain.model.authorship import reader_of_masks
from isotrain.model.description import ModelDescription
from isotrain.model.identity import model_digest
from isotrain.model.labels import shift_labels, shifts_labels
from isotrain.model.skeleton import build_skeleton
from isotrain.objectives.choice import build_loss
from isotrain.objectives.frozen_model import Teacher
from isotrain.objectives.reference_logprobs import compute_missing, references
from isotrain.preflight.facts import model_facts
from isotrain.preflight.frozen_models import try_teacher
from isotrain.preflight.host import device_type
from isotrain.preflight.probes.attention_route import choose_attention
from isotrain.preflight.probes.head import choose_head
from isotrain.preflight.probes.row_isolation import check_rows_stay_apart, probe_model
from isotrain.runtime.feeds import SummedLoss
from isotrain.runtime.plugin_manager import Plugins
from isotrain.runtime.run import Run, to_stderr
from isotrain.runtime.runs.folder import former_values
from isotrain.runtime.runs.migration import first_model_digest, migrated
from isotrain.runtime.runs.stored_description import stored_commits, stored_description
from isotrain.support.errors import UserError
from isotrain.tools.inference.loading import open_run
from isotrain.tools.inference.placement import fitted
from isotrain.training import evaluation
from isotrain.training.checkpoint.input_digests import check_files, refuse_changes, stored_digests
from isotrain.training.generation_metrics import check_scoring
from isotrain.training.stored_model import model_plugins, saved_config, untrained_model

# Each must reach some source, which may be a training file.
_FOR_SOME_SOURCES = ("columns", "prefix", "prompt_format", "input_separator")


@cache.in_use()
def evaluate(folder: Path, config: Config, step: int | None) -> dict[str, Any]:
    """The keys of an evaluating step in metrics.jsonl, and the perplexity."""
    config = migrated(folder, config)
    check_files(folder, config, untrained=config.task.needs_reference)
    plugins = Plugins(config, model_plugins(config))
    description = stored_description(folder, config)
    data = _held_out_data(config, description, plugins, stored_commits(folder))
    _check_split(folder, config, data)
    check_scoring(config, description, data.eval)
    for note in dict.fromkeys(data.notes):
        to_stderr(note)
    asked = config.train.micro_batch
    micro_batch = asked if isinstance(asked, int) else USUAL_ROWS
    reference = _reference(folder, config, data, micro_batch) if config.task.needs_reference else {}
    run = open_run(folder, config, step)
    run.data, run.plugins, run.reference = data, plugins, reference
    run.teacher = _teacher(run, data) if run.task.has_teacher else None
    metrics = evaluation.evaluate(run, data.eval, micro_batch, _summed_loss(run, data))
    results = {"step": run.step, **metrics}
    changed = plugins.implementers("compute_loss") or plugins.implementers("loss_denominator")
    if run.task.has_perplexity and not changed:
        mean = metrics["eval_loss"]
        results["perplexity"] = math.inf if mean > 700 else math.exp(mean)
    return results


def _summed_loss(run: Run, data: PreparedData) -> SummedLoss:
    probe = probe_model(run.description)
    if shifts_labels(probe):
        shift_labels(run.model)
    loss = build_loss(run, choose_head(probe, run.task, run.config, run.plugins)[0])
    if data.segmented:
        run.attention = _packed_attention(run, probe, data.seq_len)

    @torch.no_grad()
    def summed_loss(batches: Sequence[MicroBatch]) -> float:
        return sum(float(loss(run.model, batch.to(run.device))) for batch in batches)

    return summed_loss


def _reference(folder: Path, config: Config, data: PreparedData, rows: int) -> dict[str, Any]:
    """The rows may be new ones. The untrained model is gone before the trained one is loaded."""
    run = fitted(folder, config, lambda place: untrained_model(folder, config, data, place))
    compute_missing(run, references(run, None, data.eval, rows), _summed_loss(run, data))
    tables = run.reference
    del run
    gc.collect()
    return tables


def _teacher(run: Run, data: PreparedData) -> Teacher:
    config, student = run.config, run.description
    facts = model_facts(config, student, build_skeleton(student), device_type())
    tried = try_teacher(config, student, facts)
    if problems := tried.problems(config, data, student):
        raise UserError(*problems)
    tried = tried.with_weights()[0]
    if stored := stored_digests(run.dir).get("teacher"):
        digests = (digest(tried.description) for digest in (model_digest, first_model_digest))
        if stored not in digests:
            refuse_changes(run.dir, config, [inputs_of(config)["teacher"]])
    return Teacher(run, tried.facts)


def _check_split(folder: Path, config: Config, data: PreparedData) -> None:
    """A fraction of changed training files could hold rows that the run has trained on."""
    is_own = config.data == saved_config(folder, flatten(config)).data and not former_values(folder)
    stored = stored_digests(folder).get("evaluation data", data.eval_fingerprint)
    if is_own and held_out_fraction(config.data.eval) and stored != data.eval_fingerprint:
        refuse_changes(folder, config, [inputs_of(config)["training data"]])


def _held_out_data(
    config: Config, description: ModelDescription, plugins: Plugins, commits: dict[str, str]
) -> PreparedData:
    """The evaluation sets. The training files are read only where they bear on them."""
    shapes = [shape for some in plugins.hook.data_shapes(config=config) for shape in some]

    def prepared(config: Config) -> PreparedData:
        return prepare_data(
            config, description.tokenizer, description.config, shapes, description.vision, commits
        )

    def alone(sources: Any) -> PreparedData:
        data = dataclasses.replace(config.data, train=sources, eval=None, limit=None, stream=False)
        train = dataclasses.replace(config.train, seed=0)  # as for held-out noise in training
        try:
            return prepared(dataclasses.replace(config, data=data, train=train))
        except UserError as error:
            renamed = (message.replace("data.train", "data.eval") for message in error.messages)
            raise UserError(*renamed) from error

    wanted, plain = config.data.eval, DataConfig()
    reshaped = any(getattr(config.data, key) != getattr(plain, key) for key in _FOR_SOME_SOURCES)
    if held_out_fraction(wanted) is not None or reshaped:
        return prepared(config)
    named = wanted if isinstance(wanted, Mapping) and "path" not in wanted else {"": wanted}
    sets = {str(name): alone(sources) for name, sources in named.items()}
    return dataclasses.replace(
        next(iter(sets.values())),
        eval={name: one.train for name, one in sets.items()},
        segmented=any(one.segmented for one in sets.values()),
        notes=tuple(note for one in sets.values() for note in one.notes),
    )


def _packed_attention(run: Run, probe: Any, seq_len: int) -> AttentionRoute:
    """The route that keeps a row's examples apart. A model that cannot do so is refused."""
    description = run.description
    if leaks := check_rows_stay_apart(probe, description.name, True, seq_len):
        raise UserError(*leaks)
    facts = model_facts(run.config, description, build_skeleton(description), device_type())
    chosen = choose_attention(probe, description, run.config, facts)
    if problems := chosen.problems(description.name, segmented=True):
        raise UserError(*problems)
    return "mask" if chosen.route != "flash" and reader_of_masks(run.model) else chosen.route
