"""Runs the plain loop beside a finished run, and measures how far apart they are."""

import hashlib
import json
import math
import signal
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from isotrain.batches.order import Order
from isotrain.checkpoint.catalog import checkpoint_at
from isotrain.checkpoint.reader import CheckpointReader
from isotrain.config.convert import saved_form
from isotrain.config.schema import Config
from isotrain.context.manager import Plugins
from isotrain.context.run import Run
from isotrain.devices import ready
from isotrain.job import Job
from isotrain.models.description import describe
from isotrain.models.holding import hold_whole
from isotrain.models.skeleton import DTYPES
from isotrain.runs.metrics import plain, read_metrics
from isotrain.training.model import load_initial_weights, transformed_skeleton
from isotrain.verify.comparison import Comparison, WeightGap, tolerances_for
from isotrain.verify.plain_loop import plain_loop
from isotrain.verify.variants import meaning_of


@dataclass(frozen=True)
class _Reference:
    metrics: list[dict[str, Any]]
    weights: dict[str, torch.Tensor]  # the trained ones, at the end
    moves: dict[str, float]  # the root mean square of each one's change


def compare_with_plain_loop(job: Job, shelf: Path) -> Comparison:
    """Runs in a worker. Layouts of one meaning share one plain loop, which is kept in `shelf`."""
    metrics = read_metrics(job.dir)
    config = meaning_of(job.config, job.agreement.plugins)
    plugins, meaning = Plugins(config), saved_form(config)
    meaning["plugins"] = {
        name: meaning["plugins"][name] | {"enabled": True} for name in plugins.names
    }
    rows = [job.data.train.row(index).input_ids.tolist() for index in range(len(job.data.train))]
    key = json.dumps([meaning, rows, job.config.train.precision, len(metrics)])
    path = shelf / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.pt"
    if not path.exists():
        torch.save(vars(_run(config, plugins, job, len(metrics), path.with_suffix(""))), path)
    reference = _Reference(**torch.load(path, weights_only=True))
    reader = CheckpointReader(checkpoint_at(job.dir, len(metrics)))
    gap = _weight_gap(reference, reader)
    return Comparison(metrics, reference.metrics, gap, tolerances_for(job))


def _run(config: Config, plugins: Plugins, job: Job, steps: int, folder: Path) -> _Reference:
    folder.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(job.config.cluster.threads or torch.get_num_threads())
    # A plugin may call a collective whatever the number of ranks.
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    run = Run(
        config,
        folder,
        describe=lambda: describe(config.model),
        device=ready(torch.device(job.facts.device)),
        steps=job.agreement.steps,
        data=job.data,
        note=lambda text: None,
        hook=plugins.hook,
    )
    rows, sets = job.data.train, job.data.eval
    order = Order(len(rows), config.train.global_batch, config.train.seed, shuffle=False)
    batches = [[rows.row(i) for i in order.step_rows(step)[1]] for step in range(1, steps + 1)]
    held_out = {name: [one.row(index) for index in range(len(one))] for name, one in sets.items()}

    signal.signal(signal.SIGALRM, _give_up)
    signal.setitimer(signal.ITIMER_REAL, config.cluster.timeout)
    try:
        model = transformed_skeleton(run, plugins)
        load_initial_weights(run, hold_whole(model))
        for parameter in model.parameters():  # start from the engine's own rounded weights
            if parameter.is_floating_point():
                parameter.data.copy_(parameter.data.to(DTYPES[job.config.train.precision]))
        plugins.hook.weights_loaded(model=model, run=run)
        trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        start = {
            name: parameter.detach().to("cpu", copy=True) for name, parameter in trained.items()
        }
        optimizer = _optimizer(run, plugins)
        plugins.hook.before_training(run=run)
        metrics = []
        for record in plain_loop(run, plugins, optimizer, batches, held_out):
            signal.setitimer(signal.ITIMER_REAL, config.cluster.timeout)
            metrics.append(plain(record))
            if run.stop_wanted:
                break
    finally:
        plugins.hook.close(run=run)
        signal.setitimer(signal.ITIMER_REAL, 0)
    weights = {name: parameter.detach().cpu() for name, parameter in trained.items()}
    return _Reference(metrics, weights, {name: _rms(weights[name] - start[name]) for name in start})


def _give_up(*_: object) -> NoReturn:
    raise TimeoutError("the plain loop made no progress for cluster.timeout seconds")


def _optimizer(run: Run, plugins: Plugins) -> torch.optim.Optimizer:
    options = run.config.optimizer
    decaying: list[torch.Tensor] = []
    exempt: list[torch.Tensor] = []
    for name, parameter in run.model.named_parameters():
        if parameter.requires_grad:
            in_norm = type(run.model.get_submodule(name.rpartition(".")[0])).__name__[-4:] == "Norm"
            decays = parameter.dim() > 1 and not in_norm and not name.endswith("bias")
            (decaying if decays else exempt).append(parameter)
    groups: list[dict[str, Any]] = [
        {"params": group, "weight_decay": decay}
        for group, decay in ((decaying, options.weight_decay), (exempt, 0.0))
        if group
    ]
    return plugins.hook.build_optimizer(groups=groups, run=run) or options.reference(groups)


def _weight_gap(reference: _Reference, reader: CheckpointReader) -> WeightGap:
    shapes = {name: list(weight.shape) for name, weight in reference.weights.items()}
    stored = {name: entry["shape"] for name, entry in reader.parameters.items()}
    unpaired = tuple(name for name in shapes | stored if shapes.get(name) != stored.get(name))
    sizes = {name: math.prod(shape) for name, shape in shapes.items()}
    squares = sum(sizes[name] * move**2 for name, move in reference.moves.items())
    moved = math.sqrt(squares / sum(sizes.values()))
    largest, worst, worst_name, norms = 0.0, -1.0, "", (0.0, 0.0)
    for name in (name for name in shapes if name not in unpaired and sizes[name]):
        ours, theirs = reader.whole(name).float(), reference.weights[name]
        difference = (ours - theirs).nan_to_num(math.inf)
        largest = max(largest, difference.abs().max().item())
        # A tensor that barely moves, such as a key's bias, is held to the model's usual move.
        share = _rms(difference) / (max(reference.moves[name], moved) or math.ulp(1.0))
        if share > worst:
            worst, worst_name, norms = share, name, (ours.norm().item(), theirs.norm().item())
    return WeightGap(moved, largest, max(worst, 0.0), worst_name, norms, unpaired)


def _rms(values: torch.Tensor) -> float:
    return values.double().square().mean().sqrt().item() if values.numel() else 0.0
