"""Turns a config into the small, repeatable config that is checked, with a note on each change."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers.utils import flatten_dict

from isotrain.config.convert import changed, flatten
from isotrain.config.merging import merged
from isotrain.config.options import Mark
from isotrain.config.plugins import plugin_mark, plugin_of, to_plain
from isotrain.config.schema import Config
from isotrain.config.sections.cluster import ClusterConfig
from isotrain.config.sections.training import DEFAULT_MICRO_BATCH
from isotrain.data.settings import settle_seq_len
from isotrain.model.config_overrides import is_keyed, is_random
from isotrain.model.description import ModelDescription, describe
from isotrain.model.freezing import named_by
from isotrain.model.frozen import REFERENCE
from isotrain.model.miniature import miniature
from isotrain.model.moe_aux_loss import SWITCH, takes_aux_loss_by_example
from isotrain.model.shrink import shorter_lengths
from isotrain.model.survey import surveyed
from isotrain.preflight.checks import CheckedModel, try_model
from isotrain.preflight.host import device_type, with_micro_batch
from isotrain.preflight.plan.fitting import memory_choices, settings_of, with_choice
from isotrain.preflight.probes.row_isolation import check_rows_stay_apart
from isotrain.runtime.plugin_manager import Plugins, plugins_with
from isotrain.support.errors import UserError
from isotrain.tools.verify import no_dropout
from isotrain.tools.verify.frozen_models import with_smaller_frozen
from isotrain.tools.verify.request import Request, Scaled
from isotrain.tools.verify.sizes import (
    LARGEST_MODEL,
    SMALL_MODEL,
    Ranks,
    fewer_ranks,
    smaller_batch,
)
from isotrain.tools.verify.variants import enabled_plugins

_PERSISTENT = 500  # elements; more than a shrunken model's norms have, and less than its matrices
_THRESHOLD = "deepspeed.zero_optimization.stage3_param_persistence_threshold"
_ROW_TOKENS, _SHRUNKEN_ROW_TOKENS = 256, 64
_SECONDS, _COMPILING_SECONDS = 120.0, 600.0
_LOWEST_EPS = 1e-6  # above the rounding of an fp32 gradient


def scale(config: Config, request: Request, scratch: Path) -> Scaled:
    """Runs in a worker."""
    torch.set_num_threads(1)
    config = with_micro_batch(surveyed(config), device_type())
    description = describe(config.model, config.task)
    real = _checked_at_real_size(config, description)
    skeleton, parameters = real.skeleton, real.facts.parameters

    notes: list[str] = []
    by_tokens = config.train.micro_tokens or config.train.micro_batch == "auto"
    changes = _cluster(config, request, notes)
    config = changed(config, changes | _steps(config, request, notes))
    config = _with_leanest_choice(config, skeleton, notes)
    config = _without_layout_noise(config, description, request, notes)
    row_tokens = None
    if not request.full_size:
        shrink = parameters > SMALL_MODEL
        row_tokens = _SHRUNKEN_ROW_TOKENS if shrink else _ROW_TOKENS
        config = _with_shorter_lengths(config, description, row_tokens, notes)
        if shrink:
            config = _with_smaller_model(config, skeleton, parameters, notes)
        for role in sorted(set(config.task.frozen_models) - {REFERENCE}):
            config = with_smaller_frozen(config, role, scratch / role, notes)
    gpus, cluster = torch.cuda.device_count(), config.cluster
    hide_gpus = gpus > 0 and (cluster.devices > gpus or cluster.hosts > 1)
    if hide_gpus:
        notes.append("device: the CPU, since each rank and each host would need its own GPUs")
    if by_tokens and row_tokens and not description.task.encoder_decoder:
        tokens = 2 * min(row_tokens, config.data.seq_len or row_tokens)
        tokens = min(tokens, config.train.micro_tokens or tokens)
        config = changed(config, {"train.micro_tokens": tokens})
        notes.append(f"micro-batches: filled by tokens, up to {tokens}")
    return Scaled(config, row_tokens, hide_gpus, tuple(notes))


def _checked_at_real_size(config: Config, description: ModelDescription) -> CheckedModel:
    """A shrunken model would hide that the real one cannot be split or packed this way."""
    model = try_model(config, description, device_type(), planning=True)
    certain = [name for name, section in config.plugins.items() if section.enabled is True]
    problems = model.problems(Plugins(config, certain))
    if config.data.pack and description.task.aligned:
        seq_len, _ = settle_seq_len(config.data, description.config, description.tokenizer)
        problems += check_rows_stay_apart(model.probe, description.name, True, seq_len)
    if problems:
        raise UserError(*problems)
    return model


def _cluster(config: Config, request: Request, notes: list[str]) -> dict[str, Any]:
    train, real = config.train, Ranks(config.cluster.hosts, **config.degrees)
    small = fewer_ranks(real, request.ranks)
    if small != real:
        notes.append(f"cluster: {real} shrink to {small}")
    if small.hosts > 1 or config.cluster.name != "local":
        notes.append("hosts: all on this machine, over loopback")
    rows, micro_batch = train.global_batch, train.micro_batch
    if not request.full_size:
        given = micro_batch if isinstance(micro_batch, int) else DEFAULT_MICRO_BATCH
        rows, micro_batch = smaller_batch(rows, given, real, small)
    if (rows, micro_batch) != (train.global_batch, train.micro_batch):
        notes.append(
            f"batch: train.global_batch={rows} train.micro_batch={micro_batch}, "
            f"for {train.global_batch} and {train.micro_batch}"
        )
    timeout = config.cluster.timeout
    if timeout == ClusterConfig.timeout and not request.full_size:
        timeout = _COMPILING_SECONDS if train.compile else _SECONDS
    return {
        "cluster": {
            "hosts": small.hosts,
            "devices": small.count // small.hosts,
            # On a small model, more threads would mostly wait for each other.
            "threads": config.cluster.threads if request.full_size else 1,
            "memory_gb": config.cluster.memory_gb,
            "timeout": timeout,
        },
        "parallel.context": small.context,
        "parallel.expert": small.expert,
        "parallel.tensor": small.tensor,
        "parallel.pipeline": small.pipeline,
        "train.global_batch": rows,
        "train.micro_batch": micro_batch,
    }


def _steps(config: Config, request: Request, notes: list[str]) -> dict[str, Any]:
    """Every step must move the weights well past their rounding, and the rate must vary."""
    peak, steps = config.optimizer.lr, request.steps
    lowest, highest = config.optimizer.verify_rates
    rate = min(max(peak, lowest), highest)
    replaced = f" (for optimizer.lr={peak:g})" if rate != peak else ""
    notes.append(f"rate: falls from {rate:g}{replaced}, with no warm-up")
    changes = {
        "optimizer.lr": rate,
        "schedule": {"name": "linear", "decay_steps": 2 * steps},
        "train.steps": steps,
        "train.epochs": None,
        "train.tokens": None,
        "train.non_finite": "stop",
        # One evaluation falls between steps, which it must not disturb.
        "eval.every": (steps + 1) // 2 if config.data.eval else None,
        "eval.per_epoch": None,
        "eval.max_tokens": min(config.eval.max_tokens or 4, 4),
        "checkpoint": {"every": (steps + 1) // 2, "keep": steps},  # The check resumes from midway.
        "run": {"name": config.run.name, "tensorboard": False},
    }
    if getattr(config.optimizer, "eps", _LOWEST_EPS) < _LOWEST_EPS:
        changes["optimizer.eps"] = _LOWEST_EPS
        notes.append(f"epsilon: {_LOWEST_EPS:g}, so that Adam makes no steps out of rounding")
    for name, section in enabled_plugins(config).items():
        reason = plugin_of(section).declared("SKIP_VERIFY")
        if reason and plugin_mark(section) is Mark.NEITHER:
            changes[f"plugins.{name}.enabled"] = False
            notes.append(f"plugins: {name} is left out, because {reason}")
    return changes


def _with_leanest_choice(config: Config, skeleton: Any, notes: list[str]) -> Config:
    """A small model would fit with every saving off, and so leave the savings unchecked."""
    leanest = memory_choices(config, Plugins(config), skeleton)[-1]
    notes += [f"memory: {key}={value}, for auto" for key, value in settings_of(leanest).items()]
    return with_choice(config, leanest)


def _without_layout_noise(
    config: Config, description: ModelDescription, request: Request, notes: list[str]
) -> Config:
    """Turn off what is known to depend on the layout."""
    settings, prefix = _text_settings(description)
    heads = not description.task.generates
    # Dropout masks are keyed by token, and the positions of a vision tower are not tokens.
    keyed = not config.model.train_towers
    fused = device_type() == "cuda" and config.model.attention != "eager"
    changes: dict[str, Any] = {
        prefix + key: 0.0
        for key, value in settings.items()
        if is_random(key, value, heads) and not (keyed and is_keyed(key, fused))
    }
    if not keyed:
        for key, value in flatten(config).items():
            head, *path = key.split(".")
            if head == "plugins" and config.plugins[path[0]].enabled and is_random(path[-1], value):
                changes[key] = 0.0
    if changes:
        notes.append(f"dropout: off ({', '.join(changes)})")
    if settings.get(SWITCH) and not takes_aux_loss_by_example(description.config):
        changes[prefix + SWITCH] = False
        notes.append("experts: no balance loss, since it depends on the layout")
    # `no_dropout` is added only if a third party's plugin may add dropout layers. It transforms
    # the model, which may make other plugins stand down.
    names = Plugins(config).implementers("transform_model")
    transforms = (plugin_of(config.plugins[name]) for name in names)
    if not keyed and any(p.mark is Mark.MEANING and not p.source.built_in for p in transforms):
        changes[f"plugins.{no_dropout.NAME}.file"] = no_dropout.__file__
    if request.real_precision:
        if config.train.precision == "auto":
            notes.append("precision: what auto means here; set train.precision to check another")
        return changed(config, changes)
    changes["train.precision"] = "fp32"
    if config.train.precision not in ("fp32", "auto"):
        notes.append(f"precision: fp32, for {config.train.precision}; see --real-precision")
    optimizer = config.optimizer
    if not optimizer.reference_rounds and (unrounded := optimizer.unrounded()) != optimizer:
        changes["optimizer"] = to_plain(unrounded)
        notes.append(f"optimizer: {unrounded.name}, for {optimizer.name}; see --real-precision")
    if "flash" in (config.model.attention or ""):
        changes["model.attention"] = "sdpa"
        notes.append(f"attention: sdpa, since {config.model.attention} has no fp32")
    return changed(config, changes)


def _text_settings(description: ModelDescription) -> tuple[dict[str, Any], str]:
    """The language model's settings, and what their overrides start with."""
    whole = description.config
    text = whole.get_text_config()
    inner = [f"{key}." for key, value in vars(whole).items() if value is text]
    return text.to_dict(), "model.config." + "".join(inner[:1])


def _with_shorter_lengths(
    config: Config, description: ModelDescription, row_tokens: int, notes: list[str]
) -> Config:
    """Shorten each attention window or chunk that real rows exceed, so that short rows do too."""
    seq_len, _ = settle_seq_len(config.data, description.config, description.tokenizer)
    most = row_tokens // 4
    lengths = shorter_lengths(description.config, most, below=seq_len)
    if seq_len <= row_tokens or not lengths:
        return config
    cut = [f"{key}={most}" for key, value in flatten_dict(lengths).items() if value == most]
    notes.append(f"lengths: {' '.join(cut)}, as the rows are shortened")
    changes = {"model.config": merged(config.model.config, lengths), "data.seq_len": seq_len}
    return changed(config, changes)


def _with_smaller_model(config: Config, skeleton: Any, parameters: int, notes: list[str]) -> Config:
    description = describe(replace(config.model, pretrained=False), config.task)
    parallel = config.parallel
    # One layer more than there are stages makes them unequal.
    layers, tensor = parallel.pipeline + 1, parallel.tensor
    small = miniature(description, layers, tensor, vocabulary=None, short=False, most=LARGEST_MODEL)
    if isinstance(small, str):
        raise UserError(
            f"No small copy of this model runs ({small}).",
            "Give it small sizes with model.config.* and model.pretrained=false, or add "
            "--full-size.",
        )
    changes = {"model.config": merged(config.model.config, small.sizes), "model.pretrained": False}
    changes["model.freeze"] = [name for name in config.model.freeze if named_by(small.model, name)]
    # A pattern for a layer that the small model lacks would be refused.
    changes["optimizer.lr_scales"] = {
        pattern: factor
        for pattern, factor in config.optimizer.lr_scales.items()
        if named_by(small.model, pattern) or not named_by(skeleton, pattern)
    }
    for name in plugins_with("HAS_ADAPTER", config):
        if getattr(config.plugins[name], "adapter", None):
            changes[f"plugins.{name}.adapter"] = None
            notes.append("adapter: a new one, since the stored one fits only the real model")
    if parallel.zero == 3:  # DeepSpeed would keep such small parameters whole on every rank
        changes[_THRESHOLD] = min(_PERSISTENT, flatten(config).get(_THRESHOLD, _PERSISTENT))
    left = sum(parameter.numel() for parameter in small.model.parameters())
    real = description.config.get_text_config().to_dict()
    sizes = small.sizes.get("text_config", small.sizes)
    shown = [f"{k}={v}" for k, v in sizes.items() if type(v) is int and v != real.get(k)]
    notes.append(
        f"model: {parameters / 1e6:,.1f}M parameters shrink to {left / 1e6:,.1f}M, with random "
        f"weights ({' '.join(shown)})"
    )
    return changed(config, changes)
