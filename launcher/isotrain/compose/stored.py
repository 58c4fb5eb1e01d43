"""A run's saved config, with the overrides that make sense after training. It imports no torch."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from isotrain.compose.overrides import parse_override, texts_of
from isotrain.compose.recipe_text import compose_recipe
from isotrain.config.convert import changed, load_saved, saved_form
from isotrain.config.schema import Config
from isotrain.config.suggest import one_of
from isotrain.config.text import read_path
from isotrain.config.yaml_file import dump_yaml
from isotrain.runtime.plugin_manager import serves_model
from isotrain.support.errors import UserError
from isotrain.training.checkpoint.input_digests import check_files

MODEL_KEYS = ("plugins.*", "train.precision", "model.name", "model.attention", "cluster.memory_gb")
_TRAINING_ONLY = ("cluster", "parallel", "deepspeed", "deepspeed_file")


def run_folder(typed: str) -> Path:
    folder = read_path(typed)
    if (folder / "config.yaml").is_file():
        return folder
    if (folder.parent / "config.yaml").is_file() and folder.exists():
        raise UserError(f"{typed} is inside a run. Give the run's own folder, {folder.parent}.")
    if "=" in typed and not folder.exists():
        raise UserError(f"{typed} is not a run folder. Give the folder first, then the settings.")
    problem = "it has no config.yaml" if folder.is_dir() else "there is no such folder"
    raise UserError(f"{typed} is not a run folder: {problem}. Give the run.dir of a trained run.")


def config_for_use(folder: Path, overrides: Sequence[str], allowed: Sequence[str]) -> Config:
    """`allowed` lists the keys that have an effect; `section.*` stands for a whole section."""
    starts = [key.removesuffix("*").rstrip(".") + "." for key in allowed]
    keys = [parse_override(word).key for word in overrides]
    if idle := [key for key in keys if not f"{key}.".startswith(tuple(starts))]:
        raise UserError(
            *(f"{key} has no effect here. This command takes {one_of(allowed)}." for key in idle)
        )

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

    named = {key.split(".")[1] for key in keys if key.startswith("plugins.")}
    named &= set(config.plugins)  # A plugin that is off has no section if it lacks a value.
    if idle := sorted(n for n in named if not serves_model(config.plugins[n])):
        raise UserError(*(f"plugins.{n} serves training alone. Remove its settings." for n in idle))
    check_files(folder, config)
    cluster = dataclasses.replace(Config().cluster, memory_gb=config.cluster.memory_gb)
    return dataclasses.replace(config, cluster=cluster)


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
