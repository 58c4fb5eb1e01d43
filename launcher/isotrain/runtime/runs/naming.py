"""Names the folder of a run that has no `run.dir`. This module imports no torch."""

import contextlib
import hashlib
import json
import re
from pathlib import Path
from typing import Any

from isotrain.config import convert
from isotrain.config.merging import merged
from isotrain.config.options import Mark
from isotrain.config.schema import Config
from isotrain.config.user_files import without_inputs_folder
from isotrain.runtime.runs.folder import former_values
from isotrain.runtime.runs.trust import code_in
from isotrain.support.errors import UserError

_RUNS = Path("runs")
_FORMER_DEFAULTS = {
    ("train", "micro_batch"): 2,
    ("eval", "generation_batch"): 8,
    ("eval", "max_tokens"): 128,
}


def default_run_dir(config: Config, ending: str = "") -> Path:
    """runs/NAME-HASH. The hash is of the meaning, so the same job resumes on another layout.

    The hash leaves out default values, so adding a key to Isotrain does not rename the folder.
    """
    name = _name(config)
    meaning = convert.map_text(convert.chosen_meaning(config), without_inputs_folder)
    folder = _RUNS / f"{name}-{_hash(meaning)}{ending}"
    if folder.exists():
        return folder
    if (same_command := _RUNS / f"{name}-{_former_hash(config)}{ending}").exists():
        return same_command
    if ending:
        return folder
    others = sorted(_RUNS.glob(f"{name}-{'[0-9a-f]' * 8}"))
    return next((other for other in others if _held_this_meaning(other, config)), folder)


def staged_run_dir(config: Config) -> Path:
    """It has no hash, since the same folder must be found after an edit to one stage."""
    return _RUNS / f"{_name(config)}-stages"


def _name(config: Config) -> str:
    return re.sub(r"[^\w.+-]+", "-", convert.run_name(config)).strip("-.")[:80] or "run"


def _hash(values: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:8]


def _former_hash(config: Config) -> str:
    """Isotrain 0.1 hashed the layout too, and had some other keys and defaults."""
    values = convert.shared_values(config, without_defaults=True)
    for (section, key), default in _FORMER_DEFAULTS.items():
        if values.get(section, {}).get(key) == default:
            del values[section][key]
    if config.task.name != "auto":
        values["data"] = values.get("data", {}) | {"task": config.task.name}
        values["task"] = values["task"] if len(values["task"]) > 1 else {}
    return _hash({section: keys for section, keys in values.items() if keys})


def _held_this_meaning(folder: Path, config: Config) -> bool:
    """Whether 0.1 would have chosen this folder for this meaning, on the folder's own layout.

    Comparing with the saved config would not do, since a launch fills in the keys left open.
    """
    with contextlib.suppress(UserError):  # A folder that cannot be read is not taken over.
        # Loading its config imports its plugins' files, which must be this command's own.
        saved = former_values(folder)
        if saved and set(code_in(saved)) <= set(code_in(convert.to_dict(config))):
            stored = convert.from_saved(saved, str(folder))
            others = {
                key: value
                for key, value in convert.flatten(stored).items()
                if convert.mark_of(stored, key) is not Mark.MEANING
            }
            values = convert.to_dict(convert.changed(config, others))
            named = convert.from_dict(merged(values, saved["run"].get("formerly") or {}))
            return folder.name.endswith(_former_hash(named))
    return False
