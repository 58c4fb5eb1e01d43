"""Runs the plain loop beside a finished run, and measures how far apart they are."""

import hashlib
import json
import signal
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn, cast

import torch
import torch.distributed as dist
from torch.func import functional_call

from isotrain.config.convert import changed, saved_form
from isotrain.config.schema import Config
from isotrain.data.batches.order import RowOrder
from isotrain.model.description import describe
from isotrain.model.frozen import REFERENCE
from isotrain.model.parameter_shard import Shard, whole_parameters
from isotrain.model.skeleton import DTYPES
from isotrain.model.weights import initial_name
from isotrain.runtime.build import keyed_dropout, load_weights, transformed_skeleton
from isotrain.runtime.job import Job
from isotrain.runtime.plugin_manager import Plugins, plugins_with
from isotrain.runtime.run import Run
from isotrain.runtime.runs.metrics_log import plain, read_metrics
from isotrain.runtime.trained_weights import STATE_PREFIX, TrainedWeights
from isotrain.support.devices import configure_device
from isotrain.tools.verify.comparison import ADAM_8BIT, FP32, ROUNDED, Comparison, Tolerances
from isotrain.tools.verify.frozen_models import plain_frozen
from isotrain.tools.verify.plain_loop import plain_loop
from isotrain.tools.verify.result import PlainResult, export_gaps, rms, weight_gap
from isotrain.tools.verify.thresholds import watch_thresholds
from isotrain.tools.verify.variants import meaning_of
from isotrain.training.checkpoint.catalog import checkpoint_at
from isotrain.training.checkpoint.plugin_state import decode, encode
from isotrain.training.checkpoint.reader import CheckpointReader
from isotrain.training.checkpoint.snapshot import state_key
from isotrain.training.export.model_folder import export_model
from isotrain.training.rate_scales import rate_scales


def compare_with_plain_loop(job: Job, cache: Path) -> Comparison:
    """Runs in a worker. The plain loop's result is kept in `cache`, and shared by all layouts."""
    metrics = read_metrics(job.dir)
    config = meaning_of(job.config, job.agreement.plugins)
    if job.facts.device == "cuda" and job.config.model.attention == "eager":
        # A GPU's fused attention would draw dropout masks of its own.
        config = changed(config, {"model.attention": "eager"})
    plugins, meaning = Plugins(config), saved_form(config)
    meaning["plugins"] = {
        name: meaning["plugins"][name] | {"enabled": True} for name in plugins.names
    }
    rows = [job.data.train.row(index).input_ids.tolist() for index in range(len(job.data.train))]
    sample_files = sorted(job.samples_folder.glob("*.json")) if job.samples_folder else []
    samples = [file.read_text() for file in sample_files]
    key = json.dumps(
        [meaning, rows, samples, job.identity, job.config.train.precision, len(metrics)]
    )
    path = cache / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.pt"
    if not path.exists():
        torch.save(vars(_run(config, plugins, job, len(metrics), path.with_suffix(""))), path)
    result = PlainResult(**torch.load(path, weights_only=True))
    checkpoint = checkpoint_at(job.dir, len(metrics))
    reader = CheckpointReader(checkpoint)
    flipped = result.adopt_flipped_weights(reader)
    weights = weight_gap(result, reader)
    tolerances = _tolerances(job)
    comparison = Comparison(metrics, result.metrics, weights, tolerances, flipped=flipped)
    if comparison.problems:
        return comparison
    exported, plain_export = job.dir / "model", job.dir / "plain-model"
    if checkpoint.manifest["chosen_step"] not in (None, checkpoint.step):
        export_model(job.dir, job.config, checkpoint, exported)  # A plugin chose an earlier step.
    # The plain loop's export from before a resume is reused, unless it adopted weights of the run.
    if result.on_threshold or not plain_export.exists():
        in_precision = changed(config, {"train.precision": job.config.train.precision})
        as_reader = cast(CheckpointReader, result)
        export_model(job.dir, in_precision, checkpoint, plain_export, as_reader)
    gaps = export_gaps(exported, plain_export, max(result.moves.values()))
    return replace(comparison, export=gaps)


def _tolerances(job: Job) -> Tolerances:
    config = job.config
    plugins = set(plugins_with("ROUNDS", config)) & set(job.agreement.plugins)
    if config.train.precision != "fp32" or plugins:
        return ROUNDED
    if config.optimizer.rounding:
        return ADAM_8BIT if config.optimizer.reference_rounds else ROUNDED
    return FP32


def _run(config: Config, plugins: Plugins, job: Job, steps: int, folder: Path) -> PlainResult:
    folder.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(job.config.cluster.threads or torch.get_num_threads())
    # A plugin may call a collective whatever the number of ranks.
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    run = Run(
        config,
        folder,
        describe=lambda: describe(config.model, config.task),
        device=configure_device(torch.device(job.facts.device)),
        steps=job.agreement.steps,
        data=job.data,
        note=lambda text: None,
        plugins=plugins,
        samples_folder=job.samples_folder,
    )
    rows, sets, rounded_to = job.data.train, job.data.eval, DTYPES[job.config.train.precision]
    order = replace(RowOrder.for_training(job.data, config), shuffle=False)
    batches = [[rows.row(i) for i in order.step_rows(step)[1]] for step in range(1, steps + 1)]
    held_out = {name: [data.row(i) for i in range(len(data))] for name, data in sets.items()}

    signal.signal(signal.SIGALRM, _give_up)
    signal.setitimer(signal.ITIMER_REAL, config.cluster.timeout)
    try:
        model = transformed_skeleton(run)
        run.dropout = keyed_dropout(run)
        load_weights(run, whole_parameters(model))
        for parameter in model.parameters():  # start from the engine's own rounded weights
            if parameter.is_floating_point():
                parameter.data.copy_(parameter.data.to(rounded_to))
        plugins.hook.weights_loaded(model=model, run=run)
        for facts in job.frozen_models:
            if facts.role != REFERENCE:
                run.frozen_models[facts.role] = plain_frozen(facts, rounded_to, run.device)
        trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        start = {
            name: parameter.detach().to("cpu", copy=True) for name, parameter in trained.items()
        }
        if REFERENCE in run.task.frozen_models:
            initial = {name: parameter.detach().clone() for name, parameter in trained.items()}
            run.frozen_models[REFERENCE] = lambda **inputs: functional_call(
                model, initial, (), inputs
            )
        optimizer = _optimizer(run, plugins)
        marks = watch_thresholds(optimizer)
        shapes = {name: tuple(parameter.shape) for name, parameter in trained.items()}
        run.trained = TrainedWeights(shapes, _Unsharded(model, optimizer), run.device)
        plugins.hook.before_training(run=run)
        metrics = []
        for record in plain_loop(run, plugins, optimizer, batches, held_out):
            signal.setitimer(signal.ITIMER_REAL, config.cluster.timeout)
            metrics.append(plain(record))
            if run.stop_wanted:
                break
        tensors: dict[str, torch.Tensor] = {}
        saved = encode(plugins.by_plugin("save_state", run=run), "plugins", tensors)
    finally:
        plugins.hook.close(run=run)
        signal.setitimer(signal.ITIMER_REAL, 0)
    keys: dict[str | None, str | None] = {None: None}
    keys |= {STATE_PREFIX + key: key for key in run.trained.keys}
    return PlainResult(
        metrics,
        {n: {"shape": list(p.shape), "initial_name": initial_name(p)} for n, p in trained.items()},
        {
            state_key(name, stored): run.trained.whole(name, key).cpu()
            for name in trained
            for stored, key in keys.items()
        },
        run.trained.keys,
        {name: rms(trained[name].detach().cpu() - start[name]) for name in start},
        {name: marks[p] for name, p in trained.items() if p in marks},
        decode(saved, tensors.__getitem__),
        {name: buffer.cpu() for name, buffer in model.named_buffers() if name in run.own_buffers},
    )


class _Unsharded:
    """In one process, each parameter is its own master and its only shard."""

    def __init__(self, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
        trained = (local for local in whole_parameters(model) if local.parameter.requires_grad)
        self.shards = [Shard(part, 0, part.parameter.numel(), part.parameter) for part in trained]
        self.optimizer = optimizer

    def shards_to_save(self) -> list[Shard]:
        return self.shards

    def refresh_model(self) -> None:
        """The model computes with the masters themselves."""


def _give_up(*_: object) -> NoReturn:
    raise TimeoutError("the plain loop made no progress for cluster.timeout seconds")


def _optimizer(run: Run, plugins: Plugins) -> torch.optim.Optimizer:
    options, kinds = run.config.optimizer, defaultdict(list)
    scales = rate_scales(run.model, options)
    for name, parameter in run.model.named_parameters():
        if parameter.requires_grad:
            module = run.model.get_submodule(name.rpartition(".")[0])
            in_norm = type(module).__name__.endswith("Norm")
            decays = parameter.dim() > 1 and not in_norm and not name.endswith("bias")
            kinds[options.weight_decay if decays else 0.0, scales[name]].append(parameter)
    groups: list[dict[str, Any]] = [
        {"params": group, "weight_decay": decay}
        | ({} if scale == 1 else {"lr": options.lr * scale})
        for (decay, scale), group in kinds.items()
    ]
    from_plugin = plugins.hook.build_optimizer(groups=groups, run=run)
    return from_plugin or options.reference(options.regroup(groups, run))
