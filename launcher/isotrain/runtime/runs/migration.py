"""Opens a run that began under Isotrain 0.1. docs/resume.md says what differs.

Nothing that the run stored is changed. Where today's defaults would build another model than the
one that it trained, or refuse its data, its config gets the keys that prevent that.
"""

import functools
from pathlib import Path
from typing import Any

import xxhash
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from isotrain.config.convert import changed, flattened, from_saved, to_dict
from isotrain.config.former_keys import had_first_rules
from isotrain.config.schema import Config
from isotrain.config.sections.model import ModelConfig
from isotrain.data.unread import REFUSED
from isotrain.model.config_overrides import ROPE_KEYS
from isotrain.model.description import ModelDescription
from isotrain.model.experts import expert_projections
from isotrain.model.hub import weight_files
from isotrain.model.identity import model_digest
from isotrain.model.skeleton import build_skeleton
from isotrain.runtime.runs.folder import former_values
from isotrain.runtime.runs.stored_description import stored_description, stored_model_config

_SAMPLES, _SAMPLE_BYTES = 1024, 4096
_ONCE_WARNED_OF = (
    "system",
    "history",
    "tools",
    "functions",
    "position_ids",
    "seq_lengths",
    "weight",
)
# The keys by which the plugins of that time leave a mixture's stacked experts alone.
_SPARING = {"lora": "model.freeze", "int8": "plugins.int8.skip", "nf4": "plugins.nf4.skip"}

NOTE = (
    "This run began under model.rules=1, and goes on under today's rules with the same model. "
    "From here on, dropout's masks and the experts' balance loss follow the example, 8-bit Adam's "
    "blocks follow the parameter, and a tower stays frozen."
)


def began_under_first_rules(folder: Path) -> bool:
    return had_first_rules(former_values(folder))


def may_be_settled(folder: Path, key: str) -> bool:
    """Whether the key says how to read data that is now refused without it."""
    section, _, name = key.partition(".")
    is_new = section == "task" and name not in {"name", *former_values(folder).get("task", ())}
    return is_new or key == "data.ignore_columns"


def migrated(folder: Path, config: Config) -> Config:
    """The config for this folder. A key whose value is not the run's own is left as it is."""
    if not (values := former_values(folder)):
        return config
    first = from_saved(values | {"plugins": _without_files(values)}, str(folder))
    kept = _read_as_begun(folder, first)
    if had_first_rules(values):
        kept |= _built_as_begun(folder, first)
    return changed(config, {key: new for key, new in kept.items() if _is_own(config, first, key)})


def _without_files(values: dict[str, Any]) -> dict[str, Any]:
    """A plugin's file may have been edited since, and has no bearing on the migration."""
    return {name: one for name, one in values.get("plugins", {}).items() if not one.get("file")}


def _read_as_begun(folder: Path, first: Config) -> dict[str, Any]:
    passed_over = set(REFUSED if began_under_first_rules(folder) else _ONCE_WARNED_OF)
    if first.task.shapes():  # Preference pairs have always read these.
        passed_over -= {"system", "history", "tools"}
    ignored = sorted({*first.data.ignore_columns, *passed_over})
    changes: dict[str, Any] = {"data.ignore_columns": ignored, "data.accept_dropped": True}
    if first.model.chat_template == "chatml" and stored_model_config(folder):  # It wrote no tools.
        changes["model.chat_template"] = stored_description(folder, first).tokenizer.chat_template
    return changes


def _is_own(config: Config, first: Config, key: str) -> bool:
    given, saved = _at(config, key), _at(first, key)
    if key != "model.config" or given.keys() != saved.keys():
        return bool(given == saved)
    # transformers filled its defaults into a rotary override, and they were saved with it.
    given, saved = flattened(given), flattened(saved)
    filled_in = {name: value for name, value in saved.items() if "rope_" in name}
    return bool(filled_in | given == saved)


def _at(config: Config, key: str) -> Any:
    return functools.reduce(lambda own, name: own.get(name, {}), key.split("."), to_dict(config))


def _built_as_begun(folder: Path, first: Config) -> dict[str, Any]:
    if not (stored := stored_model_config(folder)):  # It never began to train.
        return {}
    overrides = _with_stored_rotation(first.model.config, stored)
    text_only = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(stored["model_type"])
    if text_only and stored.get("text_config") and stored.get("architectures") != [text_only]:
        overrides["architectures"] = [text_only]  # That class may lack the tower.
    changes: dict[str, Any] = {"model.untie": [], "model.config": overrides}
    plugins = [name for name in _SPARING if name in first.plugins and first.plugins[name].enabled]
    if plugins:
        skeleton = build_skeleton(stored_description(folder, changed(first, changes)))
        endings = {".".join(name.split(".")[-2:]) for name in expert_projections(skeleton)}
        changes |= {_SPARING[one]: _at(first, _SPARING[one]) + sorted(endings) for one in plugins}
    return changes


def _with_stored_rotation(overrides: dict[str, Any], stored: dict[str, Any]) -> dict[str, Any]:
    """A rotary override could reset theta, or have no effect. What it gave is stored."""
    result = dict(overrides)
    if overrides.keys() & ROPE_KEYS and stored.get("rope_parameters"):
        result = {key: value for key, value in overrides.items() if key not in ROPE_KEYS}
        result["rope_parameters"] = stored["rope_parameters"]
    for key, value in overrides.items():
        if key not in ROPE_KEYS and isinstance(value, dict) and isinstance(stored.get(key), dict):
            result[key] = _with_stored_rotation(value, stored[key])
    return result


def first_model_digest(description: ModelDescription) -> str:
    """What the run's checkpoints hold, which covers only samples of the weights."""
    return model_digest(description, _sampled_digest)


def _sampled_digest(options: ModelConfig) -> str:
    digest = xxhash.xxh3_128()
    for path in weight_files(options):
        size = path.stat().st_size
        with path.open("rb") as file:
            for start in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                file.seek(start)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()
