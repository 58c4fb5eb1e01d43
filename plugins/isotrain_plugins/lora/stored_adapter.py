"""Reads a PEFT adapter's settings into the config. It imports no torch."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from isotrain import UserError

if TYPE_CHECKING:
    from isotrain import Config

SETTINGS, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PREFIX = "base_model.model."  # of each stored weight's name

# These change what the stored weights mean, in ways that this plugin lacks.
_OTHER_KINDS = ("layer_replication", "alora_invocation_tokens")
# The values of `init_lora_weights` that leave the base model's weights unchanged.
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")


def settings_from(config: Config) -> dict[str, Any]:
    """Copy the adapter's settings into the run's config, so that export needs no adapter folder."""
    options, model, found = config.plugins.lora, config.model, dict[str, Any]()
    folder = Path(model.name or "").expanduser()
    if model.name and (folder / SETTINGS).is_file() and not (folder / "config.json").is_file():
        if options.adapter:
            raise UserError("model.name and plugins.lora.adapter are both adapters. Give one.")
        stored = read_settings(folder)
        if not stored.get("base_model_name_or_path"):
            raise UserError(
                f"{folder} does not name its base. Give that as model.name, and set "
                f"plugins.lora.adapter={folder}."
            )
        found = {
            "plugins.lora.adapter": model.name,
            "model.name": stored["base_model_name_or_path"],
        }
        found["model.revision"] = model.revision or stored.get("revision")
        if not model.tokenizer and (folder / "tokenizer_config.json").is_file():
            found["model.tokenizer"] = model.name
    elif options.adapter and (folder := Path(options.adapter).expanduser()).is_dir():
        stored = read_settings(folder)
    else:
        return {}
    if not model.add_tokens and (tokens := _trained_tokens(folder, stored)):
        found["model.add_tokens"] = tokens
    for key, value in _shape(folder, stored).items():
        given, default = getattr(options, key), getattr(type(options)(), key)
        if given not in (value, default):
            raise UserError(
                f"plugins.lora.{key}={given} contradicts the adapter in {folder}, which has "
                f"{value}. Remove it."
            )
        found[f"plugins.lora.{key}"] = value
    return found


def trained_token_ids(stored: dict[str, Any]) -> list[int]:
    """PEFT gives them as one list, or as a list for each layer."""
    ids = stored.get("trainable_token_indices") or []
    return list(ids if isinstance(ids, list) else next(iter(ids.values())))


def _trained_tokens(folder: Path, stored: dict[str, Any]) -> list[str]:
    """The added tokens whose rows the adapter holds, as the tokenizer beside it spells them."""
    if not (ids := trained_token_ids(stored)) or not (folder / "tokenizer.json").is_file():
        return []
    added = json.loads((folder / "tokenizer.json").read_bytes()).get("added_tokens", ())
    return [token["content"] for token in added if token["id"] in ids]


def read_settings(folder: Path) -> dict[str, Any]:
    try:
        stored = {"init_lora_weights": True} | json.loads((folder / SETTINGS).read_bytes())
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"{folder / SETTINGS} is not a PEFT adapter's config: {error}.") from error
    if key := _unsupported_key(stored):
        raise UserError(
            f"plugins.lora cannot go on from {folder}, which has {key}={stored.get(key)}. "
            "Merge it with PEFT, and give the result as model.name."
        )
    return stored


def _unsupported_key(stored: dict[str, Any]) -> str | None:
    for key in _OTHER_KINDS:
        if stored.get(key):
            return key
    if stored.get("rank_pattern") and not _expert_rank(stored):
        return "rank_pattern"
    if stored.get("alpha_pattern") and not _expert_alpha(stored):
        return "alpha_pattern"
    if stored.get("peft_type") != "LORA":
        return "peft_type"
    if stored["init_lora_weights"] not in _PLAIN_INITS:
        return "init_lora_weights"
    return None


def _expert_rank(stored: dict[str, Any]) -> int | None:
    """None unless the stacked experts share a rank. Loading catches a wrong rank elsewhere."""
    ranks = set((stored.get("rank_pattern") or {}).values()) or {stored.get("r", 8)}
    return ranks.pop() if stored.get("target_parameters") and len(ranks) == 1 else None


def _expert_alpha(stored: dict[str, Any]) -> float | None:
    """None unless the pattern gives one alpha to all the stacked experts, and to nothing else."""
    pattern, stacked = stored.get("alpha_pattern") or {}, stored.get("target_parameters") or ()
    covered = all(any(name.endswith(ending) for ending in pattern) for name in stacked)
    alone = all(any(name.endswith(ending) for name in stacked) for ending in pattern)
    alphas = set(pattern.values())
    return alphas.pop() if covered and alone and len(alphas) == 1 else None


def _shape(folder: Path, stored: dict[str, Any]) -> dict[str, Any]:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(folder / WEIGHTS, "numpy") as file:
            names = [key.removeprefix(PREFIX) for key in file.offset_keys()]
    except (OSError, SafetensorError) as error:
        raise UserError(f"{folder / WEIGHTS} cannot be read: {error}.") from error
    targets = stored.get("target_modules")
    narrowed = stored.get("layers_to_transform") or stored.get("exclude_modules")
    if narrowed or not isinstance(targets, list):
        targets = [name.partition(".lora_A")[0] for name in names if ".lora_A" in name]
        targets = [name for name in targets if not name.endswith((".experts", ".base_layer"))]

    def present(modules: list[str] | None) -> list[str]:
        """PEFT lists the names that several architectures use, and ignores the absent ones."""
        listed = set(modules or ())
        return sorted(part for part in listed if any(f".{part}." in f".{name}" for name in names))

    return {
        "rank": stored.get("r", 8),
        "alpha": stored.get("lora_alpha", 8),
        "targets": [*present(targets), *sorted(stored.get("target_parameters") or ())],
        "expert_rank": _expert_rank(stored),
        "expert_alpha": _expert_alpha(stored),
        "also_train": present(stored.get("modules_to_save")),
        "dora": bool(stored.get("use_dora")),
        "rslora": bool(stored.get("use_rslora")),
    }
