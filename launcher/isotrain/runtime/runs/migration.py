"""Opens a run that began under Isotrain 0.1. docs/resume.md says what differs.

Nothing that the run stored is changed. Where today's defaults would build another model than the
one that it trained, or refuse its data, its config gets the keys that prevent that.
"""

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
# The columns that Isotrain 0.1 ignored with a warning, in a run that is not under model.rules=1.
_ONCE_WARNED_OF = (
    "system",
    "history",
    "tools",
    "functions",
    "position_ids",
    "seq_lengths",
    "weight",
)
# Under model.rules=1 these plugins left stacked experts alone. These keys make them do so now.
_SKIP_KEYS = {"lora": "model.freeze", "int8": "plugins.int8.skip", "nf4": "plugins.nf4.skip"}

NOTE = (
    "This run began under model.rules=1, and goes on under today's rules with the same model. "
    "From here on, dropout's masks and the experts' balance loss follow the example, 8-bit Adam's "
    "blocks follow the parameter, and a tower stays frozen."
)


def began_under_first_rules(folder: Path) -> bool:
    return had_first_rules(former_values(folder))


def may_change_on_resume(folder: Path, key: str) -> bool:
    """Whether a resume may change this key, because the run's data may now need it."""
    section, _, name = key.partition(".")
    is_new = section == "task" and name not in {"name", *former_values(folder).get("task", ())}
    return is_new or key == "data.ignore_columns"


def migrated(folder: Path, config: Config) -> Config:
    """The config with the keys that a run from 0.1 needs. A key that the user changed is kept."""
    if not (values := former_values(folder)):
        return config
    original = from_saved(values | {"plugins": _without_files(values)}, str(folder))
    changes = _data_changes(folder, original)
    if had_first_rules(values):
        changes |= _model_changes(folder, original)
    changes = {key: new for key, new in changes.items() if _is_unchanged(config, original, key)}
    return changed(config, changes)


def _without_files(values: dict[str, Any]) -> dict[str, Any]:
    """A plugin's file may have been edited since, and has no bearing on the migration."""
    plugins = values.get("plugins", {})
    return {name: options for name, options in plugins.items() if not options.get("file")}


def _data_changes(folder: Path, original: Config) -> dict[str, Any]:
    passed_over = set(REFUSED if began_under_first_rules(folder) else _ONCE_WARNED_OF)
    if original.task.shapes():  # Preference pairs have always read these.
        passed_over -= {"system", "history", "tools"}
    ignored = sorted({*original.data.ignore_columns, *passed_over})
    changes: dict[str, Any] = {"data.ignore_columns": ignored, "data.accept_dropped": True}
    # The built-in chatml template of 0.1 rendered no tools, so the run keeps its stored template.
    if original.model.chat_template == "chatml" and stored_model_config(folder):
        tokenizer = stored_description(folder, original).tokenizer
        changes["model.chat_template"] = tokenizer.chat_template
    return changes


def _is_unchanged(config: Config, original: Config, key: str) -> bool:
    given, saved = _value_at(config, key), _value_at(original, key)
    if key != "model.config" or given.keys() != saved.keys():
        return bool(given == saved)
    # transformers filled its defaults into a rotary override, and they were saved with it.
    given, saved = flattened(given), flattened(saved)
    filled_in = {name: value for name, value in saved.items() if "rope_" in name}
    return bool(filled_in | given == saved)


def _value_at(config: Config, key: str) -> Any:
    value = to_dict(config)
    for name in key.split("."):
        value = value.get(name, {})
    return value


def _model_changes(folder: Path, original: Config) -> dict[str, Any]:
    if not (stored := stored_model_config(folder)):  # The run never began to train.
        return {}
    overrides = _with_stored_rope(original.model.config, stored)
    text_only = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(stored["model_type"])
    if text_only and stored.get("text_config") and stored.get("architectures") != [text_only]:
        overrides["architectures"] = [text_only]  # That class may lack the tower.
    changes: dict[str, Any] = {"model.untie": [], "model.config": overrides}
    enabled = {name for name, options in original.plugins.items() if options.enabled}
    skip_keys = [key for name, key in _SKIP_KEYS.items() if name in enabled]
    if skip_keys:
        skeleton = build_skeleton(stored_description(folder, changed(original, changes)))
        endings = {".".join(name.split(".")[-2:]) for name in expert_projections(skeleton)}
        changes |= {key: _value_at(original, key) + sorted(endings) for key in skip_keys}
    return changes


def _with_stored_rope(overrides: dict[str, Any], stored: dict[str, Any]) -> dict[str, Any]:
    """Use the stored RoPE parameters, since in 0.1 an override could reset theta or do nothing."""
    result = dict(overrides)
    if overrides.keys() & ROPE_KEYS and stored.get("rope_parameters"):
        result = {key: value for key, value in overrides.items() if key not in ROPE_KEYS}
        result["rope_parameters"] = stored["rope_parameters"]
    for key, value in overrides.items():
        if key not in ROPE_KEYS and isinstance(value, dict) and isinstance(stored.get(key), dict):
            result[key] = _with_stored_rope(value, stored[key])
    return result


def first_model_digest(description: ModelDescription) -> str:
    """The model digest in the checkpoints of 0.1, which hashes only samples of the weights."""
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
