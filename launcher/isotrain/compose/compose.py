"""From a command line to a checked Config."""

import dataclasses
import os
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from isotrain.compose.deepspeed_settings import Translation
from isotrain.compose.gather import gather
from isotrain.compose.interpolated_keys import check_growth, reaches
from isotrain.compose.layers import Layers, Setting
from isotrain.config.checks import check_combinations
from isotrain.config.convert import flatten, run_name, to_dict
from isotrain.config.keys import build_config, explain, meant_key
from isotrain.config.merging import merged
from isotrain.config.metrics import SCORING_KEYS
from isotrain.config.schema import Config
from isotrain.config.suggest import children, nearest
from isotrain.config.text import read_path
from isotrain.config.validate import Problem, show, types_of
from isotrain.launch.nodes import sized
from isotrain.runtime.plugin_manager import check_plugins, with_plugin_values
from isotrain.support.credentials import is_secret
from isotrain.support.errors import UserError

# These settings of Hydra's would have no effect, so they are refused with this advice.
_IGNORED_HYDRA_KEYS = {
    "hydra.run.dir": "Use run.dir.",
    "hydra.mode": "Use -m.",
    "hydra.callbacks": "Write a plugin.",
    "hydra.job.env": "Set the variables in the shell.",
}
# These keys together mark a file of axolotl or LLaMA-Factory.
_OTHER_TOOLS = (
    {"base_model", "datasets"},
    {"base_model", "pretraining_dataset"},
    {"model_name_or_path", "dataset"},
    {"model", "train_dataset"},
)
_NO_TARGET = "cannot be used: a config names no code. Choose by `name`, or write a plugin."


@dataclass(frozen=True)
class Draft:
    """A config with a default in place of each wrong value."""

    config: Config
    layers: Layers
    messages: list[str]
    doubtful: set[str]  # the sections that may not be what the user meant
    sweep: dict[str, Any]  # `hydra.sweep`, resolved; empty where it is not set


def compose(arguments: list[str]) -> Config:
    """Merge defaults, the recipe and overrides. A UserError holds all the mistakes found."""
    result = draft(arguments)
    result.messages.extend(sweep_settings(arguments))
    return checked(result)


def sweep_settings(arguments: list[str]) -> Iterator[str]:
    for word in arguments:
        key = word.lstrip("+").partition("=")[0]
        if key.startswith(("hydra.sweep.", "hydra.launcher", "hydra/launcher")):
            yield f"{key} has an effect only on a sweep. Add -m, or remove it."


def checked(result: Draft) -> Config:
    if result.layers.stages:
        raise UserError("This recipe has stages, and only a single run's will do here.")
    if not result.messages and (result.config.deepspeed or result.config.deepspeed_file):
        result = _with_deepspeed(result)
    config, settings = result.config, result.layers.settings
    if not result.messages:
        config = with_plugin_values(config)
    messages = [
        *result.messages,
        *_ineffective_options(result),
        *_ignored_by_hydra(result.layers),
        *_clock_readings(config, settings),
        *_secret_readings(settings),
        *_unloaded_weights(config, settings),
        *check_combinations(config, result.doubtful),
    ]
    if not result.doubtful:
        messages += check_plugins(config)
    if messages:
        raise UserError(*dict.fromkeys(messages))
    return config


def draft(arguments: list[str]) -> Draft:
    messages: list[str] = []
    layers = gather(arguments, messages)
    result = draft_of(layers, messages)
    keys = {path[0] for path, setting in layers.by_path.items() if setting.by == "recipe"}
    if result.messages and layers.recipe and any(keys >= marks for marks in _OTHER_TOOLS):
        raise UserError(
            f"{layers.recipe} is another tool's config. Convert it: "
            f"isotrain import {shlex.quote(str(layers.recipe))} > recipe.yaml"
        )
    return result


def with_defaults(layers: Layers) -> dict[str, Any]:
    """Return the layers' values over every default, since an interpolation may name any key."""
    check_growth({key: setting.value for key, setting in layers.settings.items()})
    values = {key: value for key, value in layers.values.items() if key != "hydra"}
    return merged(to_dict(build_config(values, [])), layers.values)


def draft_of(layers: Layers, messages: list[str]) -> Draft:
    settings, values = layers.settings, layers.values
    problems: list[Problem] = []
    if layers.hydra or "hydra" in values or "${" in show(values):
        from isotrain.compose.hydra.interpolation import resolve

        values = resolve(layers, with_defaults(layers), problems)
    sweep = values.pop("hydra", {})
    config = build_config(values, problems)
    problems = list(_without_helpers(problems, layers, config))
    doubtful = {field.name for field in dataclasses.fields(Config)} if messages else set()
    for problem in problems:
        keys = [problem.key, meant_key(problem, config) or problem.key]
        doubtful |= {key.partition(".")[0] for key in keys}
    name = config.run.name or (layers.recipe.stem if layers.recipe else run_name(config))
    config = dataclasses.replace(config, run=dataclasses.replace(config.run, name=name))
    found = [_where(problem, settings) + explain(problem, config) for problem in problems]
    if "cluster" not in doubtful:
        given = layers.set_by("recipe", "command line")
        try:
            config = sized(
                config,
                hosts_given="cluster.hosts" in given,
                devices_given="cluster.devices" in given,
            )
        except UserError as error:
            found += error.messages
            doubtful.add("cluster")
    return Draft(config, layers, messages + found, doubtful, sweep)


def _without_helpers(problems: list[Problem], layers: Layers, config: Config) -> Iterator[Problem]:
    """Drop the problems of helper keys: unknown keys that an interpolation names."""
    known = [f"{key}." for key in flatten(config)] if problems else []
    named = [start for start in layers.references if not any(k.startswith(start) for k in known)]
    helper_keys = [start.rstrip(".") for start in named]
    for problem in problems:
        key, setting = problem.key, layers.settings.get(problem.key)
        top = key.partition(".")[0]
        parent, _, name = key.rpartition(".")
        siblings = children(parent, helper_keys)
        meant = nearest(name, siblings, cutoff=0.8)
        in_schema = top in (*types_of(Config), "hydra")
        # A file's section of helpers, such as `paths`, may hold more than this run needs.
        is_spare = not in_schema and any(start.startswith(f"{top}.") for start in named)
        if key.endswith("_target_") and problem.text is None:
            yield Problem(key, f"{key} {_NO_TARGET}")
        elif problem.text is not None and in_schema:
            yield problem
        elif any(reaches(start, key) for start in named):
            continue
        elif meant:
            yield Problem(key, f"{key} is not a key. Did you mean {siblings[meant]}?")
        elif not is_spare or (setting and setting.by == "command line"):
            yield problem


def _with_deepspeed(before: Draft) -> Draft:
    """Build again, with the translated DeepSpeed settings as the last layer."""
    layers = before.layers
    chosen = layers.set_by("recipe", "command line")
    if before.config.train.precision == "auto":
        chosen.pop("train.precision", None)
    found = Translation(before.config, chosen)
    layers.add([(tuple(key.split(".")), setting) for key, setting in found.moved.items()])
    after = draft_of(layers, found.refusals)
    old, new = flatten(before.config), flatten(after.config)
    for key in chosen:
        if key not in old or after.doubtful:
            continue
        source = found.moved.get(key) or found.moved.get(f"{key.partition('.')[0]}.name")
        if source and old[key] != new.get(key):
            where = f" ({chosen[key].where})" if chosen[key].where else ""
            after.messages.append(
                f"{source.where} contradicts {key.removesuffix('.name')}={show(old[key])}{where}."
                ' Remove one, or set DeepSpeed\'s to "auto".'
            )
    config = dataclasses.replace(after.config, deepspeed=found.settings, deepspeed_file=None)
    return dataclasses.replace(after, config=config)


def _where(problem: Problem, settings: dict[str, Setting]) -> str:
    for key, setting in reversed(settings.items()):
        if reaches(f"{problem.key}.", key):
            return f"{setting.where}: " if setting.where else ""
    return ""


def _ineffective_options(result: Draft) -> Iterator[str]:
    """Refuse a command line that sets an option of something that is off."""
    config, typed = result.config, result.layers.set_by("command line")
    for key in typed:
        if key in SCORING_KEYS and not config.eval.metrics and "eval" not in result.doubtful:
            yield f"{key} has no effect without eval.metrics. Add eval.metrics=[bleu]."
    plugin_keys = [key for key in typed if key.startswith("plugins.") and key.count(".") > 1]
    for key in plugin_keys:
        name, option = key.split(".")[1:3]
        section, switch = config.plugins.get(name), f"plugins.{name}.enabled"
        # Without a section and without a mistake, a plugin is off and lacks a required option.
        off = not section.enabled if hasattr(section, option) else "plugins" not in result.doubtful
        if off and switch not in typed:
            yield f"{key} has no effect, because {name} is off. Add {switch}=true."


def _ignored_by_hydra(layers: Layers) -> Iterator[str]:
    values = {key: show(setting.value) for key, setting in layers.settings.items()}
    for word in layers.hydra:
        key, _, value = word.lstrip("+~").partition("=")
        values[key] = value
    for key, value in values.items():
        if key == "hydra.job.chdir" and value.lower() != "false":
            yield f"{key} cannot be used: the working directory never changes. Remove it."
        for start, fix in _IGNORED_HYDRA_KEYS.items():
            if key.replace("/", ".").startswith(start):
                yield f"{key} cannot be used. {fix}"


def _clock_readings(config: Config, settings: dict[str, Setting]) -> Iterator[str]:
    if config.cluster.hosts > 1 and config.cluster.name == "local":
        for key, setting in settings.items():
            if "${now:" in show(setting.value):
                yield (
                    f"{key} reads the clock, so each of the {config.cluster.hosts} hosts would get"
                    " its own value. Give the same fixed value on every host."
                )


def _secret_readings(settings: dict[str, Setting]) -> Iterator[str]:
    """A short secret cannot be told from other text once it is filled in."""
    for key, setting in settings.items():
        for name in re.findall(r"\$\{oc\.env:\s*(\w+)", show(setting.value)):
            if is_secret(name, os.getenv(name, "")):
                yield (
                    f"{key} holds the value of ${name}, which would be saved in the run's folder. "
                    "Leave it out, and let the library that needs it read the variable."
                )


def _unloaded_weights(config: Config, settings: dict[str, Setting]) -> Iterator[str]:
    """A recipe that starts from scratch must not silently ignore weights that the command names."""
    name, choice = settings.get("model.name"), settings.get("model.pretrained")
    if config.model.pretrained or not (name and choice and config.model.name):
        return
    has_weights = any(read_path(config.model.name).glob("*.safetensors"))
    if name.by == "command line" and choice.by != "command line" and has_weights:
        yield (
            f"model.name={config.model.name} has weights, and {choice.where} says to start from "
            "random ones. Add model.pretrained=true to load them, or model.pretrained=false."
        )
