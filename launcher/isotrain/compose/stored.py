"""A run's saved config, with the overrides that make sense after training. It imports no torch."""

import dataclasses
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from isotrain.compose.overrides import parse_override, texts_of
from isotrain.compose.recipe_text import compose_recipe, write_recipe
from isotrain.config.convert import changed, load_saved, saved_form
from isotrain.config.metrics import SCORING_KEYS
from isotrain.config.options import Mark
from isotrain.config.plugins import plugin_mark
from isotrain.config.schema import Config
from isotrain.config.stage_folders import STAGES
from isotrain.config.suggest import one_of
from isotrain.config.text import read_path
from isotrain.config.yaml_file import dump_yaml
from isotrain.runtime.plugin_manager import serves_model
from isotrain.runtime.runs import trust
from isotrain.runtime.runs.folder import NO_RUN
from isotrain.support.errors import UserError
from isotrain.training.checkpoint.catalog import Damaged, checkpoint_paths, read_checkpoint
from isotrain.training.checkpoint.input_digests import check_files

MODEL_KEYS = ("plugins.*", "train.precision", "model.name", "model.attention", "cluster.memory_gb")
EVAL_KEYS = ("data.*", "train.micro_batch", "task.*", "eval.metrics", *SCORING_KEYS, *MODEL_KEYS)
_TRAINING_ONLY = ("cluster", "parallel", "deepspeed", "deepspeed_file")


def run_folder(typed: str) -> Path:
    folder = read_path(typed)
    if (folder / "config.yaml").is_file():
        return folder
    if (folder / STAGES).is_file():  # It stands for its last stage.
        return run_folder(str(folder / json.loads((folder / STAGES).read_bytes())["stages"][-1]))
    if (folder.parent / "config.yaml").is_file() and folder.exists():
        raise UserError(f"{typed} is inside a run. Give the run's own folder, {folder.parent}.")
    if "=" in typed and not folder.exists():
        raise UserError(f"{typed} is not a run folder. Give the folder first, then the settings.")
    problem = "it has no config.yaml" if folder.is_dir() else "there is no such folder"
    raise UserError(f"{typed} is not a run folder: {problem}. Give the run.dir of a trained run.")


def open_target(
    typed: str, overrides: Sequence[str], allowed: Sequence[str], trusted: bool
) -> tuple[Path, Config]:
    """The folder and the config of a run. For any other model, the folder is `NO_RUN`."""
    if not _is_model(typed):
        folder = run_folder(typed)
        trust.check(folder / "config.yaml", trusted)
        return folder, config_for_use(folder, overrides, allowed)
    _refuse_idle(overrides, [*allowed, "model.*", "data.prefix", "data.prompt_format"])
    values: dict[str, Any] = {"model": {"name": typed}}
    config = compose_recipe(write_recipe(values), overrides)
    if config.data.train is None and config.data.eval:  # A task finds its labels there.
        sets: Any = config.data.eval
        items = list(sets.values()) if isinstance(sets, dict) and "path" not in sets else [sets]
        if any(isinstance(item, float) for item in items):
            raise UserError("data.eval is a share of data.train, which is not set. Name a file.")
        items = [part for item in items for part in (item if isinstance(item, list) else [item])]
        config = dataclasses.replace(config, data=dataclasses.replace(config.data, train=items))
    return NO_RUN, config


def _is_model(typed: str) -> bool:
    folder = read_path(typed)
    if folder.exists():
        has_model = any((folder / f"{kind}config.json").is_file() for kind in ("", "adapter_"))
        return has_model and not (folder / "config.yaml").is_file()
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", typed):
        return False
    if "/" in typed:  # Beside a folder such as runs/, it is more likely a run's mistyped name.
        return not folder.parent.exists()
    from huggingface_hub import hf_hub_download

    with suppress(Exception):  # The Hub's client also raises its HTTP library's exceptions.
        return bool(hf_hub_download(typed, "config.json"))
    return False


def _refuse_idle(overrides: Sequence[str], allowed: Sequence[str]) -> None:
    """`allowed` lists the keys that have an effect; `section.*` stands for a whole section."""
    starts = [key.removesuffix("*").rstrip(".") + "." for key in allowed]
    keys = [parse_override(word).key for word in overrides]
    if idle := [key for key in keys if not f"{key}.".startswith(tuple(starts))]:
        raise UserError(
            *(f"{key} has no effect here. This command takes {one_of(allowed)}." for key in idle)
        )


def _check_task(saved: Config, config: Config, keys: Sequence[str]) -> None:
    """A head was trained for its task's options, but a language model suits other tasks too."""
    changed_keys = [key for key in keys if key.partition(".")[0] == "task"]
    if changed_keys and not (saved.task.generates and config.task.generates):
        raise UserError(
            f"{changed_keys[0]} does not suit this run's model, which is for "
            f"task={saved.task.name}. Give its model/ folder in place of the run."
        )


def config_for_use(folder: Path, overrides: Sequence[str], allowed: Sequence[str]) -> Config:
    _refuse_idle(overrides, allowed)
    keys = [parse_override(word).key for word in overrides]
    saved = load_saved(folder / "config.yaml", texts_of(overrides))
    values = {k: v for k, v in saved_form(saved).items() if k not in _TRAINING_ONLY}
    # These keys bring checks that only training needs, such as that the adapter stays on.
    del values["run"]["export"], values["train"]["exact"]
    values["plugins"] = {
        name: options
        for name, options in values["plugins"].items()
        if serves_model(saved.plugins[name])
    }
    config = compose_recipe(dump_yaml(values), overrides)
    _check_task(saved, config, keys)

    named = {key.split(".")[1] for key in keys if key.startswith("plugins.")}
    named &= set(config.plugins)  # A plugin that is off has no section if it lacks a value.
    if idle := sorted(n for n in named if not serves_model(config.plugins[n])):
        raise UserError(*(f"plugins.{n} serves training alone. Remove its settings." for n in idle))
    check_files(folder, config)
    cluster = dataclasses.replace(Config().cluster, memory_gb=config.cluster.memory_gb)
    return dataclasses.replace(config, cluster=cluster)


def config_for_replay(folder: Path, overrides: Sequence[str]) -> Config:
    """The run's meaning, on one device and a row at a time. The checks refuse another meaning."""
    saved = load_saved(folder / "config.yaml", texts_of(overrides))
    values = {k: v for k, v in saved_form(saved).items() if k not in _TRAINING_ONLY}
    for name, options in list(values["plugins"].items()):
        mark = plugin_mark(saved.plugins[name])
        if mark is Mark.NEITHER:
            del values["plugins"][name]
        elif mark is Mark.LAYOUT and options["enabled"]:
            options["enabled"] = "auto"  # It may need several ranks.
    values["run"] |= {"tensorboard": False, "sample": None}
    fixed = ["train.micro_batch=1", "train.non_finite=skip"]
    config = compose_recipe(dump_yaml(values), [*_same_threads(folder), *overrides, *fixed])
    if config.cluster.world_size > 1:
        raise UserError("replay runs on one device. Remove cluster.devices and cluster.hosts.")
    return config


def _same_threads(folder: Path) -> list[str]:
    """The bits of a repeatable run depend on its threads, which only its checkpoints record."""
    for path in checkpoint_paths(folder):
        with suppress(Damaged, KeyError):
            threads = read_checkpoint(path).manifest["exact"]["conditions"]["threads"]
            return [f"cluster.threads={threads}"]
    return []


def relocated(folder: Path, config: Config, overrides: Sequence[str]) -> Config:
    """The run's own config, with overrides that only say where its model and plugins are now."""
    places = texts_of(overrides)
    local_plugins = [name for name, section in config.plugins.items() if section.file]
    allowed = ["model.name", *(f"plugins.{name}.file" for name in local_plugins)]
    if idle := [key for key in places if key not in allowed]:
        raise UserError(f"{idle[0]} has no effect here. This command takes {one_of(allowed)}.")
    config = changed(config, places) if places else config
    check_files(folder, config)
    return config
