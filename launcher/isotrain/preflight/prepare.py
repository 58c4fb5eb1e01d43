"""Checks a config against its model, data, machine and folder, and makes the job for the ranks."""

import math
from dataclasses import replace
from pathlib import Path

import torch

from isotrain.config.content import file_digests, inputs_of
from isotrain.config.schema import Config
from isotrain.data.batches.order import Order
from isotrain.data.images.cache_stamp import image_problems
from isotrain.data.prepare import prepare_data
from isotrain.data.rows import PreparedData
from isotrain.data.survey import surveyed
from isotrain.distributed.deepspeed.settings import check_settings
from isotrain.model.description import ModelDescription, describe
from isotrain.model.hub import model_file
from isotrain.model.identity import model_digest
from isotrain.model.labels import shifts_labels
from isotrain.model.skeleton import build_skeleton
from isotrain.model.weights import InitialWeights
from isotrain.preflight import host, resume
from isotrain.preflight import notes as remarks
from isotrain.preflight.exact import exact_problems
from isotrain.preflight.facts import active_plugins, model_facts
from isotrain.preflight.frozen_models import try_teacher
from isotrain.preflight.plan.auto import plan_fit
from isotrain.preflight.probes.attention_route import choose_attention
from isotrain.preflight.probes.head import choose_head
from isotrain.preflight.probes.module_order import check_paths
from isotrain.preflight.probes.row_isolation import check_rows, keeps_examples_apart, probe_model
from isotrain.preflight.probes.splits import check_split
from isotrain.runtime.job import Agreement, Job
from isotrain.runtime.runs import migration
from isotrain.runtime.runs.folder import has_model
from isotrain.runtime.runs.stored_description import as_first_read, stored_commits
from isotrain.support.errors import UserError
from isotrain.training.checkpoint.catalog import newest_checkpoint
from isotrain.training.generation_metrics import check_scoring


def prepare(config: Config, folder: Path) -> Job:
    """Runs once per host. It writes nothing in the folder."""
    notes: list[str] = []
    checkpoint = earlier = None
    config = migration.migrated(folder, config)
    if config.cluster.host_rank == 0:
        checkpoint = newest_checkpoint(folder, notes.append)
        if earlier := resume.earlier_config(folder, config, checkpoint):
            config = resume.inherit(config, earlier)
    if config.train.exact:
        config = replace(config, train=replace(config.train, micro_batch=1, micro_tokens=None))
    device = host.device_type()
    config = host.with_micro_batch(config, device)
    if config.train.precision == "auto":
        precision = host.default_precision(device)
        config = replace(config, train=replace(config.train, precision=precision))

    problems = [*host.check_machine(config, device), *check_settings(config)]
    try:
        commits = stored_commits(folder) if earlier else {}
        config = surveyed(config, commits)
        options = as_first_read(folder, config.model) if earlier else config.model
        description = describe(options, config.task)
        skeleton, task = build_skeleton(description), description.task
        probe = probe_model(description)
        facts = model_facts(config, description, skeleton, device)
        attention = choose_attention(probe, description, config, facts)
        apart = task.aligned and keeps_examples_apart(probe) and attention.leak is None
        teacher = try_teacher(config, description, facts) if task.has_teacher else None
        apart = apart and (not teacher or teacher.keeps_examples_apart)
        facts = replace(facts, keeps_examples_apart=apart)
        plugins, stood_down = active_plugins(config, facts, problems, probe)
        problems += check_split(skeleton, description, config)
        for messages in plugins.hook.check_model(model=skeleton, config=config):
            problems += [messages] if isinstance(messages, str) else messages
        if config.run.sample is not None and description.tokenizer is None:
            problems.append(
                "run.sample needs a tokenizer. Set model.tokenizer, or run.sample=null."
            )
        if config.run.sample is not None and not task.generates:
            problems.append(f"task={task.name} writes no text. Set run.sample=null.")
        if config.train.micro_tokens and not task.aligned:
            problems.append(
                f"train.micro_tokens needs a label for each token, which task={task.name} does not "
                "have. Use train.micro_batch."
            )
        shapes = [s for found in plugins.hook.data_shapes(config=config) for s in found]
        data = prepare_data(
            config,
            description.tokenizer,
            description.config,
            shapes,
            description.vision,
            commits,
        )
        check_scoring(config, description, data.eval)
        problems += image_problems(config, bool(data.image_tokens))
        if data.image_tokens:  # Only the data tells, and some fast paths must now stand down.
            facts = replace(facts, images=True, keeps_examples_apart=False)
            attention = choose_attention(probe, description, config, facts)
            plugins, stood_down = active_plugins(config, facts, problems, probe)
        name = config.model.name or description.config.model_type
        if task.aligned:
            problems += check_rows(probe, name, config, data)
        problems += attention.problems(name, data.segmented)
        problems += teacher.problems(config, data, description) if teacher else []
        problems += exact_problems(config, plugins, description.config, facts)
        problems += check_paths(probe, description, config, plugins)
        head, head_notes = choose_head(probe, task, config, plugins, torch.device(device))
        problems += [] if earlier else _idle_adapter(config, description)
        if not problems:  # only now is it worth a download
            weights = InitialWeights(description, config.train.seed)
            if config.model.untie is None and (untie := weights.stored_apart()):
                return prepare(replace(config, model=replace(config.model, untie=untie)), folder)
            notes += weights.check()
            if teacher:
                teacher, teacher_notes = teacher.with_weights()
                notes += teacher_notes
    except UserError as error:
        problems += error.messages
    if problems:
        raise UserError(*dict.fromkeys(problems))

    config, steps = _settled(config, data)
    models = {"model": description} | ({"teacher": teacher.description} if teacher else {})
    identity = {"training data": data.fingerprint, "evaluation data": data.eval_fingerprint}
    identity |= {part: model_digest(one) for part, one in models.items()}
    identity |= file_digests(config)
    if data.stream and (digest := data.stream.digest):
        identity["corpus"] = digest
    as_stored = identity
    if earlier and resume.has_first_digests(folder, checkpoint):
        as_stored = identity | {n: migration.first_model_digest(one) for n, one in models.items()}
    if checkpoint and data.stream:
        resume.check_shards(folder, data.stream, checkpoint)
    if earlier:
        notes += resume.check_meaning(folder, earlier, config, checkpoint, as_stored, steps)
    done = resume.steps_done(folder, checkpoint, steps)
    if checkpoint:
        planned = checkpoint.manifest["planned_steps"]
        if steps > planned and config.schedule.rate(1.0, planned + 1) == 0:
            config = replace(config, schedule=config.schedule.stretched(steps))  # as Trainer does
    elif earlier and has_model(folder):
        steps = done = resume.finished_steps(folder, earlier, config, steps)
    elif config.cluster.host_rank == 0:
        resume.refuse_broken_link(folder)
    most_rows = math.ceil(config.train.global_batch / config.data_parallel)
    asked, tokens = config.train.micro_batch, config.train.micro_tokens
    asked = math.ceil(tokens / data.longest) if tokens else asked
    agreement = Agreement(
        steps=steps,
        micro_batch=min(asked, most_rows) if isinstance(asked, int) else most_rows,
        plugins=tuple(plugins.names),
        stood_down=stood_down,
        head=head,
        checkpoint=checkpoint.path.name if checkpoint else None,
        attention=attention.route,
        shift_labels=shifts_labels(probe),
    )
    if done < steps:
        notes += [*data.notes, *remarks.layout_notes(config, facts, agreement), *head_notes]
        notes += attention.notes(data.segmented)
        notes += remarks.exception_notes(config, description.config, facts)
        notes += host.device_notes(config, device)
        notes += host.disk_warning(config, folder, facts.parameters, _saves(config, data, steps))
        notes += remarks.resume_notes(checkpoint) if checkpoint else []
        notes += remarks.schedule_notes(config, steps, earlier)
        notes += remarks.precision_notes(skeleton, config)
    revision = description.options.revision
    job = Job(config, folder, data, facts, agreement, identity, done, tuple(notes), revision)
    job = replace(job, teacher=teacher.facts) if teacher else job
    return plan_fit(job, description, skeleton, plugins) if done < steps else job


def _idle_adapter(config: Config, description: ModelDescription) -> list[str]:
    """`from_pretrained` applies an adapter that lies beside the weights, which may be merged."""
    options, name = description.options, "adapter_config.json"
    if options.ignore_adapter or not (options.name and options.pretrained):
        return []
    is_read = any(
        file.name == name for one in inputs_of(config).values() for file in one.files or ()
    )
    if is_read or not model_file(options, name):
        return []
    return [
        f"model.name={options.name} holds both weights and an adapter. If the weights include "
        "the adapter, or you want them without it, set model.ignore_adapter=true. Otherwise merge "
        "it first."
    ]


def _saves(config: Config, data: PreparedData, steps: int) -> int:
    """About how many checkpoints the steps bring. Those by the clock are not known ahead."""
    options, epochs = config.checkpoint, steps * config.train.global_batch / len(data.train)
    return min(steps, steps // (options.every or steps) + int(epochs * (options.per_epoch or 0)))


def _settled(config: Config, data: PreparedData) -> tuple[Config, int]:
    train = config.train
    order = Order(len(data.train), train.global_batch, train.seed, config.data.shuffle)
    steps = train.steps or order.steps_for(train.epochs or 1)
    if train.tokens:
        counts = data.counts["train"]
        steps = math.ceil(train.tokens * counts["rows"] / counts["tokens"] / train.global_batch)
    settled_data = replace(config.data, seq_len=data.seq_len)
    schedule = config.schedule
    if schedule.warmup_ratio and not schedule.warmup_steps:  # A resume has inherited its steps.
        schedule = replace(schedule, warmup_steps=math.ceil(schedule.warmup_ratio * steps))
    config = config.with_task(data.task)
    return replace(config, data=settled_data, schedule=schedule.settled(steps)), steps
