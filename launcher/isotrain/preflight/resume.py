"""Decides whether a config continues the run in its folder."""

import shlex
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from isotrain.config.content import RunInput, inputs_of
from isotrain.config.convert import flatten, load_saved, meaning_differences
from isotrain.config.schema import Config
from isotrain.data.shard_log import changed_shards
from isotrain.data.stream import Stream
from isotrain.model.description import ModelDescription
from isotrain.runtime.runs import migration
from isotrain.runtime.runs.folder import (
    CONFIG,
    FORMER_CONFIG,
    former_values,
    has_model,
    is_complete,
    read_summary,
)
from isotrain.runtime.runs.metrics_log import read_metrics
from isotrain.support.errors import OtherMeaning, UserError
from isotrain.support.quantities import first_of
from isotrain.training.checkpoint.catalog import CHECKPOINTS, Checkpoint
from isotrain.training.checkpoint.input_digests import describe_change, stored_digests

_LENGTH_KEYS = ("train.steps", "train.epochs", "train.tokens", "schedule.stretch_steps")
_SCHEDULE_LENGTHS = ("decay_steps", "stable_steps", "stretch_steps")


def earlier_config(folder: Path, config: Config, checkpoint: Checkpoint | None) -> Config | None:
    """The folder's config. A run that never finished a step has nothing to lose, and gives None."""
    if (folder / CONFIG).is_file() and (checkpoint or has_model(folder) or read_metrics(folder)):
        return migration.migrated(folder, load_saved(folder / CONFIG, flatten(config)))
    return None


def inherit(config: Config, earlier: Config) -> Config:
    """Fill the options that are unset or `auto` with their values from the run's first start."""

    def filled(section: Any, old: Any, *keys: str) -> Any:
        open_keys = [key for key in keys if getattr(section, key, "") in (None, "auto")]
        settled = {key: getattr(old, key) for key in open_keys if hasattr(old, key)}
        return replace(section, **settled)

    config = config.with_task(earlier.task.name)
    task_options = [field.name for field in fields(config.task) if field.name != "name"]
    lengths = _SCHEDULE_LENGTHS if config.schedule.name == earlier.schedule.name else ()
    schedule = filled(config.schedule, earlier.schedule, *lengths)
    if schedule.warmup_ratio and schedule.warmup_ratio == earlier.schedule.warmup_ratio:
        schedule = replace(schedule, warmup_steps=earlier.schedule.warmup_steps)
    return replace(
        config,
        task=filled(config.task, earlier.task, *task_options),
        model=filled(config.model, earlier.model, "untie"),
        train=filled(config.train, earlier.train, "precision"),
        data=filled(config.data, earlier.data, "seq_len"),
        run=filled(config.run, earlier.run, "branch_step", "branch_place"),
        schedule=schedule,
    )


def identity_as_stored(
    folder: Path,
    checkpoint: Checkpoint | None,
    identity: dict[str, str],
    models: dict[str, ModelDescription],
) -> dict[str, str]:
    """A run that last saved under `model.rules=1` has digests of another kind for its models."""
    if checkpoint:
        is_unmigrated = checkpoint.manifest["format_version"] == 1
    else:
        is_unmigrated = not (folder / FORMER_CONFIG).exists()
    if not (is_unmigrated and migration.began_under_first_rules(folder)):
        return identity
    return identity | {name: migration.first_model_digest(model) for name, model in models.items()}


def check_meaning(
    folder: Path,
    earlier: Config,
    config: Config,
    checkpoint: Checkpoint | None,
    identity: dict[str, str],
    steps: int,
) -> list[str]:
    """Refuse a config or an input that changes the run's meaning. Returns notes on a migration."""
    changed = meaning_differences(earlier, config)
    # Only an unfinished run may go on with other rows. A finished run would return its old model
    # as if that had been trained on the changed data.
    migrates = False
    if checkpoint and not _is_finished(checkpoint, steps):
        migrates = checkpoint.manifest["format_version"] == 1
    notes = [migration.NOTE] if migrates and migration.began_under_first_rules(folder) else []
    if migrates:
        changed = {
            k: v for k, v in changed.items() if not migration.may_change_on_resume(folder, k)
        }
    for key in _LENGTH_KEYS:
        changed.pop(key, None)
    contents, inputs = [], inputs_of(earlier) | inputs_of(config)
    stored = checkpoint.manifest["identity"] if checkpoint else stored_digests(folder)
    if stored and not former_values(folder):  # Isotrain 0.1 recorded only data and models.
        stored = dict.fromkeys(identity) | stored
    for name, digest in stored.items():
        run_input = inputs.get(name, RunInput(name, ()))
        changed_paths = [key for key in changed if key.startswith(run_input.keys)]
        if digest == identity.get(name):
            for key in changed_paths:
                del changed[key]  # the same content in another place
        elif migrates and name.endswith("data"):
            notes.append(
                f"Warning: the rows of the {name} differ from those that the run began with. "
                "Either today's rules read it otherwise, or its files have changed. The run goes "
                "on with today's rows, and refuses any later change."
            )
        elif not changed_paths and (run_input.keys or not changed):
            contents.append(describe_change(folder, config, run_input))
    if not changed and not contents:
        return notes
    lines = [f"  {key}: {old} -> {new}" for key, (old, new) in changed.items()] + contents
    advice = "Undo that to resume it, or give this run a new run.dir."
    if not checkpoint and has_model(folder):
        advice = f"That run is finished. Give this one a new run.dir.\n{_from_model(folder)}"
    if checkpoint:
        run = shlex.quote(str(folder))
        advice += (
            f"\nTo go on from step {checkpoint.step} with the change, add run.branch_from={run} "
            f"run.dir=NEW.\nTo start from its weights alone: isotrain export {run} WEIGHTS, then "
            "train with model.name=WEIGHTS model.pretrained=true run.dir=NEW."
        )
    raise OtherMeaning(f"{folder} holds a run with another meaning:", *lines, advice)


def check_shards(folder: Path, stream: Stream, checkpoint: Checkpoint) -> None:
    if changed := changed_shards(stream.sources, checkpoint.manifest.get("shards", {})):
        raise OtherMeaning(
            f"{folder} was made from other content:",
            f"  data.train: {first_of(changed)} is not as it was when the run listed it",
            "Put it back to resume the run, or give this run a new run.dir.",
        )


def _from_model(folder: Path) -> str:
    model = shlex.quote(str(folder / "model"))
    return f"To start from its weights: model.name={model} model.pretrained=true run.dir=NEW."


def finished_steps(folder: Path, earlier: Config, config: Config, steps: int) -> int:
    """The steps of a run with a model and no checkpoint. Refuses to train over that model."""
    summary = read_summary(folder) if is_complete(folder) else {}
    old, new = earlier.train, config.train
    length_changed = (old.steps, old.epochs, old.tokens) != (new.steps, new.epochs, new.tokens)
    if not summary or (length_changed and steps != summary["steps"]):
        raise OtherMeaning(
            f"{folder} holds a finished model, and no checkpoint to train on from. Put "
            f"checkpoints/ back, or use a new run.dir.\n{_from_model(folder)}"
        )
    return int(summary["steps"])


def refuse_broken_link(folder: Path) -> None:
    """An unmounted disk must not pass for a run that has never saved."""
    if (link := folder / CHECKPOINTS).is_symlink() and not link.is_dir():
        raise UserError(
            f"{link} leads to {link.readlink()}, which is not a folder. Mount or create it."
        )


def steps_done(folder: Path, checkpoint: Checkpoint | None, steps: int) -> int:
    if checkpoint is None:
        return 0
    if checkpoint.step > steps:
        raise OtherMeaning(
            f"{folder} has already trained {checkpoint.step} steps, and this config asks for "
            f"{steps}. Raise train.steps, or use a new run.dir."
        )
    return steps if _is_finished(checkpoint, steps) else checkpoint.step


def _is_finished(checkpoint: Checkpoint, steps: int) -> bool:
    """A run that a plugin ended early counts as done, until it is given more steps than before."""
    manifest = checkpoint.manifest
    ended = manifest["ended_early"] and steps <= manifest["planned_steps"]
    return bool(ended) or checkpoint.step >= steps
