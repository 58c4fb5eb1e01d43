"""Checks a config against its model, data, machine and folder, and makes the job for the ranks."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from isotrain.config.content import file_digests, inputs_of
from isotrain.config.schema import Config
from isotrain.data.batches.order import RowOrder
from isotrain.data.rows import PreparedData
from isotrain.distributed.deepspeed.settings import check_settings
from isotrain.model.description import ModelDescription, describe
from isotrain.model.frozen import REFERENCE
from isotrain.model.hub import model_file
from isotrain.model.identity import model_digest
from isotrain.model.labels import shifts_labels
from isotrain.model.survey import surveyed
from isotrain.model.weights import InitialWeights
from isotrain.preflight import host, resume
from isotrain.preflight.branch import Parent
from isotrain.preflight.checks import CheckedModel, check_frozen_weights, try_model
from isotrain.preflight.facts import active_plugins
from isotrain.preflight.notes import layout_notes, precision_notes, resume_notes, schedule_notes
from isotrain.preflight.plan.auto import plan_fit
from isotrain.preflight.probes.head import choose_head
from isotrain.preflight.probes.row_isolation import check_lengths
from isotrain.preflight.repeatability import layout_dependence_notes
from isotrain.runtime.job import Agreement, Job
from isotrain.runtime.plugin_manager import Plugins
from isotrain.runtime.runs import migration
from isotrain.runtime.runs.folder import has_model
from isotrain.runtime.runs.stored_description import pinned_to_commit, stored_commits
from isotrain.support.errors import UserError
from isotrain.training.checkpoint.catalog import Checkpoint, newest_checkpoint
from isotrain.training.generation_metrics import check_generation_metrics


@dataclass(frozen=True)
class _Earlier:
    """What the run's folder already holds. It is empty on every host but host 0."""

    config: Config | None = None
    checkpoint: Checkpoint | None = None


@dataclass(frozen=True)
class _Checked:
    model: CheckedModel
    plugins: Plugins
    stood_down: dict[str, str]
    data: PreparedData
    head: dict[str, float] | None
    head_notes: list[str]


def prepare(config: Config, folder: Path) -> Job:
    """Runs once per host. It writes nothing in the folder."""
    notes: list[str] = []
    config, earlier, parent = migration.migrated(folder, config), _Earlier(), None
    if config.cluster.host_rank == 0:
        checkpoint = newest_checkpoint(folder, notes.append)
        earlier = _Earlier(resume.earlier_config(folder, config, checkpoint), checkpoint)
        config = resume.inherit(config, earlier.config) if earlier.config else config
        if config.run.branch_from and not (checkpoint or has_model(folder)):
            parent = Parent.of(config, notes)
            config = parent.inherited_by(config)
    device = host.device_type()
    config = host.with_precision(host.with_micro_batch(config, device), device)

    resumes = bool(parent or earlier.config)
    checked = _check(config, parent.folder if parent else folder, device, resumes)
    model, data = checked.model, checked.data
    # The weights are downloaded only after the checks have passed.
    weights = InitialWeights(model.description, config.train.seed)
    if config.model.untie is None and (untie := weights.untied_in_files()):
        return prepare(replace(config, model=replace(config.model, untie=untie)), folder)
    notes += weights.check()
    if not resumes:  # A stored run goes on from the weights that it began with.
        weights.check_complete()
    frozen = []
    for other in model.frozen:
        frozen_model, frozen_notes = check_frozen_weights(other, new_run=not resumes)
        frozen.append(frozen_model)
        notes += frozen_notes

    config = parent.placed(model.config, data) if parent else model.config
    config, steps = _settle_steps(config, data)
    models = {"model": model.description}
    models |= {other.role: other.description for other in frozen if other.role != REFERENCE}
    identity = _identity(config, data, models)
    if earlier.checkpoint and data.stream:
        resume.check_shards(folder, data.stream, earlier.checkpoint)
    if earlier.config:
        as_stored = resume.identity_as_stored(folder, earlier.checkpoint, identity, models)
        notes += resume.check_meaning(
            folder, earlier.config, config, earlier.checkpoint, as_stored, steps
        )
    inherited = parent.checkpoints_for(config, identity, model.description, steps) if parent else []
    if parent:
        earlier = _Earlier(parent.config, inherited[-1])
        if data.stream:
            resume.check_shards(parent.folder, data.stream, inherited[-1])
        notes.append(f"This run is a branch of {parent.folder}.")
    config, steps, done = _progress(config, folder, earlier, steps)
    agreement = Agreement(
        steps=steps,
        micro_batch=_micro_batch(config, data),
        plugins=checked.plugins.names,
        stood_down=checked.stood_down,
        head=checked.head,
        checkpoint=earlier.checkpoint.path.name if earlier.checkpoint else None,
        attention=model.attention.route,
        shift_labels=shifts_labels(model.probe),
    )
    if done < steps:
        notes += _starting_notes(config, folder, checked, agreement, earlier)
    job = Job(
        config,
        folder,
        data,
        model.facts,
        agreement,
        identity,
        done,
        tuple(notes),
        model.description.options.revision,
        tuple(frozen_model.frozen_facts for frozen_model in frozen),
        inherited=tuple(inherited),
    )
    if done < steps:
        job = plan_fit(job, model.description, model.skeleton, checked.plugins)
    return job


def check_ahead(config: Config) -> None:
    """For a run that starts later. If it trains elsewhere, only its model and data are checked."""
    if config.cluster.name == "local":
        device = host.device_type()
        config = host.with_precision(host.with_micro_batch(config, device), device)
        _check(config, Path(), device, resumes=False)
    else:
        config = surveyed(config)
        describe(config.model, config.task).prepare_data(
            config, Plugins(config).data_shapes(config)
        )


def _check(config: Config, folder: Path, device: host.Device, resumes: bool) -> _Checked:
    """Reports all mistakes together, except those after a mistake that stops the checks."""
    problems = [*host.check_machine(config, device), *check_settings(config)]
    try:
        commits = stored_commits(folder) if resumes else {}
        options = pinned_to_commit(folder, config.model) if resumes else config.model
        config = surveyed(config, commits, options)
        description = describe(options, config.task)
        model = try_model(config, description, device)
        plugins, stood_down = active_plugins(config, model.facts, problems, model.probe)
        problems += model.problems(plugins)
        problems += _sample_problems(config, description)
        if not resumes:
            problems += _adapter_problems(config, description)
        data = description.prepare_data(config, plugins.data_shapes(config), commits)
        check_generation_metrics(config, description, data.eval)
        if data.image_tokens:
            model = model.with_images()
            plugins, stood_down = active_plugins(config, model.facts, problems, model.probe)
        problems += model.row_problems(data)
        if description.task.aligned:
            problems += check_lengths(model.probe, description.name, data)
        head, notes = choose_head(
            model.probe, description.task, config, plugins, torch.device(device)
        )
    except UserError as error:
        problems += error.messages
    if problems:
        raise UserError(*dict.fromkeys(problems))
    return _Checked(model, plugins, stood_down, data, head, notes)


def _identity(
    config: Config, data: PreparedData, models: dict[str, ModelDescription]
) -> dict[str, str]:
    identity = {"training data": data.fingerprint, "evaluation data": data.eval_fingerprint}
    identity |= {name: model_digest(description) for name, description in models.items()}
    identity |= file_digests(config)
    if data.stream and (digest := data.stream.digest):
        identity["corpus"] = digest
    return identity


def _progress(
    config: Config, folder: Path, earlier: _Earlier, steps: int
) -> tuple[Config, int, int]:
    """The config for the steps that are left, the run's steps, and the steps already done."""
    done = resume.steps_done(folder, earlier.checkpoint, steps)
    if earlier.checkpoint:
        planned = earlier.checkpoint.manifest["planned_steps"]
        if steps > planned and config.schedule.rate(1.0, planned + 1) == 0:
            config = replace(config, schedule=config.schedule.stretched(steps))  # as Trainer does
    elif earlier.config and has_model(folder):
        steps = done = resume.finished_steps(folder, earlier.config, config, steps)
    elif config.cluster.host_rank == 0:
        resume.refuse_broken_link(folder)
    return config, steps, done


def _micro_batch(config: Config, data: PreparedData) -> int:
    """The most rows in a micro-batch. `plan_fit` may lower that to fit the memory."""
    asked, tokens = config.train.micro_batch, config.train.micro_tokens
    if tokens:
        asked = math.ceil(tokens / data.longest)
    return min(asked, config.rows_per_rank) if isinstance(asked, int) else config.rows_per_rank


def _starting_notes(
    config: Config, folder: Path, checked: _Checked, agreement: Agreement, earlier: _Earlier
) -> Iterator[str]:
    model, data, steps = checked.model, checked.data, agreement.steps
    yield from data.notes
    yield from layout_notes(config, model.facts, agreement)
    yield from checked.head_notes
    yield from model.attention.notes(data.segmented)
    yield from layout_dependence_notes(config, model.description.config, model.facts)
    yield from host.device_notes(config, model.facts.device)
    saves = _checkpoint_count(config, data, steps)
    yield from host.disk_warning(config, folder, model.facts.parameters, saves)
    if earlier.checkpoint:
        yield from resume_notes(earlier.checkpoint)
    yield from schedule_notes(config, steps, earlier.config)
    yield from precision_notes(model.skeleton, config)


def _sample_problems(config: Config, description: ModelDescription) -> Iterator[str]:
    if config.run.sample is None:
        return
    if description.tokenizer is None:
        yield "run.sample needs a tokenizer. Set model.tokenizer, or run.sample=null."
    if not description.task.generates:
        yield f"task={description.task.name} writes no text. Set run.sample=null."


def _adapter_problems(config: Config, description: ModelDescription) -> list[str]:
    """`from_pretrained` applies an adapter found beside the weights, even if they include it."""
    options, name = description.options, "adapter_config.json"
    if options.ignore_adapter or not (options.name and options.pretrained):
        return []
    files = [file for run_input in inputs_of(config).values() for file in run_input.files or ()]
    if any(file.name == name for file in files) or not model_file(options, name):
        return []
    return [
        f"model.name={options.name} holds both weights and an adapter. If the weights include "
        "the adapter, or you want them without it, set model.ignore_adapter=true. Otherwise merge "
        "it first."
    ]


def _checkpoint_count(config: Config, data: PreparedData, steps: int) -> int:
    """About how many checkpoints the run writes. Saves on a timer cannot be counted ahead."""
    options, epochs = config.checkpoint, steps * config.train.global_batch / len(data.train)
    return min(steps, steps // (options.every or steps) + int(epochs * (options.per_epoch or 0)))


def _settle_steps(config: Config, data: PreparedData) -> tuple[Config, int]:
    train = config.train
    order = RowOrder.for_training(data, config)
    steps = train.steps or order.steps_for(train.epochs or 1)
    if train.tokens:
        counts = data.counts["train"]
        rows, (first_step, first_row) = (
            train.tokens * counts["rows"] / counts["tokens"],
            order.start,
        )
        steps = first_step + math.ceil((rows - first_row) / train.global_batch)
    settled_data = replace(config.data, seq_len=data.seq_len)
    schedule = config.schedule
    if schedule.warmup_ratio and not schedule.warmup_steps:  # A resume inherits warmup_steps.
        schedule = replace(schedule, warmup_steps=math.ceil(schedule.warmup_ratio * steps))
    config = config.with_task(data.task)
    return replace(config, data=settled_data, schedule=schedule.settled(steps)), steps
