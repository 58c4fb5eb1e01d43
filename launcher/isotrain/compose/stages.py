"""A recipe's `stages`: runs in one folder, each starting from the model of the one before."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from isotrain.compose.compose import checked, draft, draft_of, sweep_settings
from isotrain.compose.gather import gather
from isotrain.compose.layers import Layers, Setting, leaves
from isotrain.config.convert import escape
from isotrain.config.merging import merged
from isotrain.config.sections.model import ModelConfig
from isotrain.config.stage_folders import REPLACED
from isotrain.config.suggest import one_of
from isotrain.config.text import read_path
from isotrain.config.yaml_file import KeyPath
from isotrain.launch.stages import Stage
from isotrain.runtime.runs.folder import is_complete
from isotrain.runtime.runs.naming import staged_run_dir
from isotrain.support.errors import UserError

# The model of the stage before already has these.
_INHERITED = {"name", "revision", "pretrained", "config", "untie"}
_INHERITED |= {"tokenizer", "chat_template", "add_tokens", "pad_token", "eos_token"}


def compose_stages(arguments: list[str], sweep_job: Path | None = None) -> list[Stage]:
    """A recipe without stages gives one that has no name. `sweep_job` is such a job's folder."""
    base = draft(arguments)
    mistakes = [] if sweep_job else list(sweep_settings(arguments))
    if not base.layers.stages:
        base.messages.extend(mistakes)
        config = checked(base)
        if sweep_job:
            config = replace(config, run=replace(config.run, dir=str(sweep_job)))
        return [Stage("", config, config)]
    layers, stages = gather(arguments, mistakes), list[Stage]()
    folder = sweep_job or read_path(base.config.run.dir or str(staged_run_dir(base.config)))
    last = list(layers.stages)[-1]
    before: Path | None = None
    for name in layers.stages:
        try:
            own = _layers_of(name, layers, before, is_last=name == last)
            config = checked(draft_of(own, []))
        except UserError as error:
            mistakes += [f"Stage {name}: {message}" for message in error.messages]
        else:
            run = replace(config.run, dir=str(folder / name), name=f"{config.run.name}-{name}")
            config = stand_in = replace(config, run=run)
            if stages and config.model.name == str(before):
                stand_in = replace(config, model=_on_top(config.model, stages[-1].stand_in.model))
            stages.append(Stage(name, config, stand_in))
        before = folder / name / "model"
    if mistakes:
        raise UserError(*dict.fromkeys(mistakes))
    return stages


def stages_to_show(arguments: list[str], name: str | None, only_one: bool = False) -> list[Stage]:
    """For a command that trains nothing. Until a stage's model exists, its stand-in is used."""
    stages = compose_stages(arguments)
    names = [stage.name for stage in stages]
    if name is not None and name not in names:
        known = f"Use {one_of(names)}." if any(names) else "This recipe has none."
        raise UserError(f"--stage {name} is not a stage. {known}")
    if name is None and only_one and len(stages) > 1:
        raise UserError(f"This recipe has the stages {one_of(names, 'and')}. Add --stage NAME.")
    return [
        stage if _has_model(stage) else replace(stage, config=stage.stand_in)
        for stage in stages
        if name in (None, stage.name)
    ]


def _has_model(stage: Stage) -> bool:
    return is_complete(read_path(stage.config.model.name or "").parent)


def _layers_of(name: str, base: Layers, before: Path | None, is_last: bool) -> Layers:
    """The recipe, its stage, the command line, and last the command line's keys for the stage."""
    if not re.fullmatch(r"\w[\w-]*", name) or name == REPLACED:
        raise UserError(f"it names a folder, so use letters, digits, _ and -, and not {REPLACED}.")
    own, shared = list(_settings(base.stages[name])), list(base.by_path.items())
    follows = before is not None and ("model", "name") not in dict(own)
    if follows:
        shared = [(path, setting) for path, setting in shared if not _is_for_first_stage(path)]
        shared.append((("model", "name"), Setting(escape(str(before)), "", "default")))
    if not is_last:
        if ("run", "export") in dict(own):
            raise UserError("the next stage needs its whole model. Remove its run.export.")
        shared = [(path, setting) for path, setting in shared if path != ("run", "export")]
    layers = replace(base, by_path={}, stages={}, references=set(base.references))
    for typed in (False, True):
        for settings in (shared, own):
            layers.add([pair for pair in settings if (pair[1].by == "command line") == typed])
    return layers


def _settings(given: Sequence[tuple[KeyPath, Setting]]) -> Iterator[tuple[KeyPath, Setting]]:
    """Read a stage's keys again as a recipe's, whose sections are known."""
    for path, setting in given:
        value: Any = setting.value
        if not path and value not in (None, {}):
            raise UserError(f"it takes settings, as a recipe does, and is {value}.")
        for name in reversed(path):
            value = {name: value}
        for key, _, leaf in leaves((), value or {}):
            if key[0] in ("stages", "defaults", "recipe") or key == ("run", "dir"):
                raise UserError(f"{'.'.join(key)} belongs at the top of the recipe.")
            yield key, replace(setting, value=leaf)


def _is_for_first_stage(path: KeyPath) -> bool:
    is_adapter = path[0] == "plugins" and path[2:] == ("adapter",)
    is_branch = path[0] == "run" and path[-1].startswith("branch_")
    return is_adapter or is_branch or (path[0] == "model" and "".join(path[1:2]) in _INHERITED)


def _on_top(own: ModelConfig, before: ModelConfig) -> ModelConfig:
    """The first stage's model, with what the stages so far do to its config and its tokenizer."""
    plain = ModelConfig()
    changes = {
        field.name: getattr(own, field.name)
        for field in fields(own)
        if field.name not in _INHERITED or getattr(own, field.name) != getattr(plain, field.name)
    }
    changes["name"], changes["config"] = before.name, merged(before.config, own.config)
    changes["add_tokens"] = list(dict.fromkeys([*before.add_tokens, *own.add_tokens]))
    return replace(before, **changes)
