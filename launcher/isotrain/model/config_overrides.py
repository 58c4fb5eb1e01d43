"""Applies the overrides in `model.config` to a model's own config."""

import json
import re
from typing import Any

from transformers import PretrainedConfig

from isotrain.config.suggest import did_you_mean
from isotrain.support.errors import UserError

SPECIAL_IDS = ("pad_token_id", "bos_token_id", "eos_token_id")
Values = dict[str, Any]

ROPE_KEYS = ("rope_parameters", "rope_scaling", "rope_theta")
# These describe the rotation itself, so they are kept when the type of scaling changes.
_ROTATION = ("rope_theta", "partial_rotary_factor", "mrope_")
_RANDOM = re.compile(r"dropout|pdrop|layerdrop|jitter")


def overridden(config: Any, stored: Values, overrides: Values) -> Any:
    """Build the config anew, so that what it derives (a head's size, say) follows the overrides."""
    values = _values(config, stored, overrides, "model.config")
    try:
        return type(config).from_dict(values)
    except Exception as error:
        raise UserError(f"model.config: {' '.join(str(error).split())}") from error


def parts_of(config: Any) -> Values:
    """The configs inside this one, such as a language model's and a vision tower's."""
    return {key: part for key, part in vars(config).items() if isinstance(part, PretrainedConfig)}


def is_random(key: str, value: Any, heads: bool = False) -> bool:
    """Whether this setting turns on dropout or other noise. `heads` counts a classifier's too."""
    if not heads and key.startswith(("summary_", "classifier_")):
        return False
    return isinstance(value, float) and value > 0 and bool(_RANDOM.search(key))


def is_keyed(key: str, fused_attention: bool) -> bool:
    """Whether this setting's noise can be seeded by the example, and so be equal on all layouts."""
    in_attention = "attn" in key or "attention" in key or key == "dropout_rate"  # T5 has one rate.
    if fused_attention and in_attention:
        return False
    return "layerdrop" not in key and "jitter" not in key


def layer_settings(config: Any, *keys: str) -> list[tuple[Any, ...]]:
    """The distinct combinations of these settings among the language model's layers."""
    text = config.get_text_config()
    layers = text.per_layer_config if text.is_heterogeneous else [text]
    found = [tuple(getattr(layer, key, None) for key in keys) for layer in layers]
    return [kind for number, kind in enumerate(found) if kind not in found[:number]]


def _values(config: Any, stored: Values, overrides: Values, where: str) -> Values:
    _refuse_unknown(config, overrides, where)
    values, parts = json.loads(json.dumps(stored, default=str)), parts_of(config)
    rope = {key: overrides[key] for key in ROPE_KEYS if key in overrides}
    changes_rope = bool(rope and getattr(config, "rope_parameters", None))
    for key, value in overrides.items():
        key = config.attribute_map.get(key, key)
        if key in parts and isinstance(value, dict):
            value = _part_values(config, key, values.get(key), value, where)
        elif isinstance(value, dict) and isinstance(values.get(key), dict):
            value = {**values[key], **value}
        values[key] = value
    if changes_rope:
        values = {key: value for key, value in values.items() if key not in ROPE_KEYS}
        values["rope_parameters"] = parameters = _rope(config.rope_parameters, rope, where)
        # Phi-3 also has this key at the top level, and that value takes precedence.
        key = "original_max_position_embeddings"
        if hasattr(config, key) and key in parameters and key not in overrides:
            values[key] = parameters[key]
    elif "rope_theta" in overrides and values.get("rope_parameters"):
        values["rope_parameters"]["rope_theta"] = values.pop("rope_theta")
    depth = values.get("num_hidden_layers")
    if (kinds := values.get("layer_types")) and "layer_types" not in overrides:
        values["layer_types"] = [kinds[i % len(kinds)] for i in range(depth or len(kinds))]
    if depth and (layers := values.get("per_layer_config")):
        values["per_layer_config"] = {n: layer for n, layer in layers.items() if int(n) < depth}
    return values


def _part_values(config: Any, key: str, stored: Values | None, given: Values, where: str) -> Values:
    part = getattr(config, key)
    if given.get("model_type", part.model_type) != part.model_type:
        return {**(stored or {}), **given}
    if stored is None and (default := (config.sub_configs_defaults or {}).get(key)):
        stored = default.init_kwargs
    return _values(part, stored or {}, given, f"{where}.{key}")


def _refuse_unknown(config: Any, overrides: Values, where: str) -> None:
    known = _known_keys(config)
    mistakes = []
    for key in overrides:
        if key in known:
            continue
        owners = [name for name, part in parts_of(config).items() if key in _known_keys(part)]
        if owners:
            owner = "text_config" if "text_config" in owners else owners[0]
            fix = f" Did you mean {where}.{owner}.{key}?"
        else:
            fix = did_you_mean(key, known)
        mistakes.append(f"{where}.{key} is not a setting of {config.model_type} models.{fix}")
    if mistakes:
        raise UserError(*mistakes)


def _known_keys(config: Any) -> list[str]:
    known = {*config.to_dict(), *config.attribute_map, "tie_word_embeddings", *SPECIAL_IDS}
    if "rope_parameters" in known:
        known.update(ROPE_KEYS)
    if config.is_encoder_decoder:
        known.add("decoder_start_token_id")
    return sorted(known)


def _rope(current: Values, overrides: Values, where: str) -> Values:
    """The model's rotary settings with the overrides, which may use any of `ROPE_KEYS`."""
    given: Values = {}
    for key, value in overrides.items():
        if key == "rope_theta":
            given[key] = value
        elif value is None:
            given["rope_type"] = "default"
        elif isinstance(value, dict):
            given |= value
        else:
            raise UserError(f"{where}.{key} takes a mapping, such as {{rope_type:yarn,factor:4}}.")
    if not any(isinstance(value, dict) for value in current.values()):
        return _rescaled(current, given)
    by_kind = {kind: value for kind, value in given.items() if kind in current}
    if shared := {key: value for key, value in given.items() if key not in current}:
        # As in transformers, a setting that names no kind of layer goes to full-attention layers.
        if "full_attention" not in current:
            kind, key = next(iter(current)), next(iter(shared))
            raise UserError(
                f"This model has rotary settings for each kind of layer ({', '.join(current)}). "
                f"Name one, as in {where}.rope_parameters.{kind}.{key}."
            )
        by_kind["full_attention"] = shared | by_kind.get("full_attention", {})
    changed = {kind: _rescaled(current[kind] or {}, value) for kind, value in by_kind.items()}
    return current | changed


def _rescaled(current: Values, given: Values) -> Values:
    kind = given.get("rope_type", given.get("type", current.get("rope_type")))
    if kind != current.get("rope_type"):
        current = {key: value for key, value in current.items() if key.startswith(_ROTATION)}
    return current | given | {"rope_type": kind}
