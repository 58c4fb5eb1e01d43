"""A small model of the same architecture, for probes and for `verify`.

transformers has no common names for sizes, so a setting's kind is read from the words in its name.
A wrong guess shows when the small model is run, and overrides that shrink less are tried next.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from transformers.utils import flatten_dict

from isotrain.model.config_overrides import SPECIAL_IDS, Values, parts_of

LENGTH = 8  # shorter than the rows that a small model is given
_HEAD_SIZE, _EXPERTS, _TABLE = 16, 8, 1024

# A setting is of the first kind that its name fits.
_KINDS = {
    "fixed": r"token_(id|index)|patch|image_size|kernel|multiple|divisible|scal(ar|e_)|offset|^_",
    "table": r"vocab",
    "dense_layers": r"first_k_dense|dense_layers$|layer_start_index",
    "depth": r"^(n|num)_.*layers?(_per_stack)?$|coder_layers$|^depth$|^num_blocks$|layer_end_index",
    "length": r"(sliding|keep|attention|^)_?window(_size|_len)?$|chunk_(size|length)$|floor"
    r"|^local_attention$|original_max_position|^index(er)?_(topk|budget|pool_size|num_.*tokens)$",
    "chosen_experts": r"per_tok|^moe_(top_?)?k$|^(n|num_expert|o)_groups?$"
    r"|index_(compression|num_heads)",
    "chosen_groups": r"topk_group",
    "experts": r"experts$|expert_num$",
    "state_head_size": r"mamba_(d_head|head_?dim)",
    "head_size": r"head_(dim|size)|^d_(kv|head)$|dim_head|kv_channels|rotary_dim",
    "key_heads": r"(key_value|kv|kv_n)_heads|query_groups",
    "heads": r"heads(_per_layer)?$|^n_head$",
    "rank": r"rank$|d_state$|state_size$|per_layer_input$",
    "width": r"size(_mlp|_global)?$|dim$|width$|channels?$|ff$|^n_(embd|inner)$"
    r"|^d_(model|inner)$|d_ssm$",
}
_LAYER_NUMBERS = re.compile(r"(layers|layer_ids|idxs|indexes|indices)$")


@dataclass(frozen=True)
class _Target:
    layers: int | None  # the fewest to keep; None keeps them all
    tensor: int
    real_heads: bool  # whether heads keep their size
    vocabulary: int | None  # None keeps it


def shrunken_sizes(
    config: Any, layers: int, tensor: int, vocabulary: int | None
) -> Iterator[Values]:
    """Overrides of the config, the smallest first. Heads stay divisible by the tensor degree."""
    for fewest in (layers, None):
        for real_heads in (False, True):
            yield _sizes(config, _Target(fewest, tensor, real_heads, vocabulary))


def shorter_lengths(config: Any, most: int, below: float = float("inf")) -> Values:
    """Overrides that reduce to `most` each window, chunk or other length that is under `below`."""

    def shortened(values: Values) -> Values:
        found: Values = {}
        # Dynamic scaling begins at the model's last position, which is otherwise only a limit.
        dynamic = "'dynamic'" in str(values.get("rope_parameters"))
        for key, value in values.items():
            if key == "vision_config":  # Its windows are in pixels, and no image is made smaller.
                continue
            is_length = _kind(key) == "length" or (dynamic and key == "max_position_embeddings")
            if isinstance(value, dict) and (inner := shortened(value)):
                found[key] = inner if "model_type" in value else value | inner
            elif is_length and type(value) is int and most < value < below:
                found[key] = most
        return found

    return shortened(config.to_dict())


def shortest_length(config: Any) -> int | None:
    """The shortest of the lengths that shrinking a model reduces."""
    real, short = flatten_dict(config.to_dict()), flatten_dict(shorter_lengths(config, LENGTH))
    return min((real[key] for key in short if short[key] != real[key]), default=None)


def _kind(key: str) -> str | None:
    return next((kind for kind, words in _KINDS.items() if re.search(words, str(key))), None)


def _sizes(config: Any, target: _Target, outer: Values | None = None) -> Values:
    values, parts = config.to_dict(), parts_of(config)
    text = config.get_text_config()
    dims = _main_dims(config)
    if outer and "hidden_size" not in dims:
        dims = outer  # A sub-config without a width only groups the outer model's settings.
    dims = dims or _main_dims(text)
    # A tower's output is as wide as the language model.
    dims = dims | {"text_width": (outer or {}).get("hidden_size", 0)}
    layers = depth = dims.get("num_hidden_layers", 0)
    if target.layers is not None:
        layers = _fewest_layers(config, values, depth, target.layers)
    sizes = _scaled({k: v for k, v in values.items() if k not in parts}, dims, target, layers)
    for name, part in parts.items():
        tower = part is not text and text is not config and not config.is_encoder_decoder
        part_target = _Target(1, target.tensor, False, None) if tower else target
        sizes[name] = _sizes(part, part_target, dims)
    if by_layer := values.get("per_layer_config"):
        sizes["per_layer_config"] = {
            number: layer | _scaled(layer, dims | _heads_of(layer), target, layers)
            for number, layer in by_layer.items()
            if int(number) < layers
        }
    if values.get("num_kv_shared_layers") and layers < depth:
        sizes["num_kv_shared_layers"] = layers // 2
    if target.vocabulary and "vocab_size" in sizes:
        for key in (*SPECIAL_IDS, "decoder_start_token_id"):
            if values.get(key) is not None and np.max(values[key], initial=0) >= target.vocabulary:
                sizes[key] = 0
    return sizes


def _heads_of(layer: Values) -> Values:
    return {key: value for key, value in layer.items() if key == "num_attention_heads"}


def _main_dims(config: Any) -> Values:
    """The main sizes, under transformers' standard names."""
    values = config.to_dict()
    keys = ("hidden_size", "num_attention_heads", "num_hidden_layers", "head_dim", "vocab_size")
    found = {key: values.get(config.attribute_map.get(key, key)) for key in keys}
    found["num_hidden_layers"] = getattr(config, "num_hidden_layers", None)
    found["expand"] = values.get("mamba_expand", values.get("expand"))
    return {key: value for key, value in found.items() if type(value) is int}


def _fewest_layers(config: Any, values: Values, depth: int, least: int) -> int:
    """How many of the first layers it takes to include a layer of every kind."""
    lists = [getattr(config, key, None) for key in ("layer_types", "layers_block_type")]
    for key, value in values.items():
        if isinstance(value, list) and len(value) == depth and len(set(map(str, value))) < 5:
            lists.append(value)
        elif isinstance(value, list) and _LAYER_NUMBERS.search(key):
            lists.append([layer in value for layer in range(depth)])
    needed = max((kinds.index(kind) + 1 for kinds in lists if kinds for kind in kinds), default=1)
    if values.get("num_kv_shared_layers"):  # Each kind needs a second layer, to share its keys.
        needed *= 2
    return min(depth or least, max(least, needed))


def _scaled(values: Values, dims: Values, target: _Target, layers: int) -> Values:
    sizes: Values = {}
    depth = dims.get("num_hidden_layers", 0)
    for key, value in values.items():
        if type(value) is int and _kind(key) not in (None, "fixed", "length"):
            sizes[key] = _size(key, value, dims, target, layers)
        elif isinstance(value, list) and len(value) == depth and not key.endswith("token_id"):
            sizes[key] = [
                _size(key, item, dims, target, layers)
                if type(item) is int and _kind(key) in ("width", "heads")
                else item
                for item in value[:layers]
            ]
        elif isinstance(value, list) and _LAYER_NUMBERS.search(key):
            sizes[key] = [layer for layer in value if type(layer) is not int or layer < layers]
    if "axial_pos_embds_dim" in values:  # together, they are as wide as the model
        width = sizes["hidden_size"]
        sizes["axial_pos_embds_dim"] = [width // 2, width - width // 2]
    rope = values.get("rope_parameters") or {}
    if factor_keys := [key for key in ("short_factor", "long_factor") if key in rope]:
        step = _head_scale(dims, target)
        sizes["rope_parameters"] = {key: rope[key][::step] for key in factor_keys}
    if sections := rope.get("mrope_section"):
        others = [section // _head_scale(dims, target) for section in sections[1:]]
        first = sum(sections) // _head_scale(dims, target) - sum(others)
        sizes["rope_parameters"] = {"mrope_section": [first, *others]}
    return sizes


def _head_scale(dims: Values, target: _Target) -> int:
    """By how much every size of a head is divided, so that their proportions hold."""
    usual = dims.get("hidden_size", 0) // dims.get("num_attention_heads", 1)
    return 1 if target.real_heads else max(1, dims.get("head_dim", usual) // _HEAD_SIZE)


def _size(key: str, value: int, dims: Values, target: _Target, layers: int) -> int:
    kind, depth = _kind(key), dims.get("num_hidden_layers", 0)
    heads, width = dims.get("num_attention_heads", 0), dims.get("hidden_size", 0)
    few_heads = min(4 * target.tensor, heads or 4 * target.tensor)
    head_size = width // heads if target.real_heads and heads else _HEAD_SIZE
    narrow = few_heads * head_size
    if kind in ("heads", "key_heads", "head_size", "state_head_size") and 0 < width <= narrow:
        return value
    if kind == "state_head_size" or (kind == "head_size" and not heads and "expand" in dims):
        return head_size * dims.get("expand", 2)  # together, they are as wide as the mixer
    if kind == "head_size":
        return min(value, max(2, value // _head_scale(dims, target) // 2 * 2))
    if kind == "key_heads" and heads <= few_heads:
        return value
    if kind == "table":
        if value == dims.get("vocab_size") or "unpadded" in key or "per_layer" in key:
            return min(value, target.vocabulary or dims.get("vocab_size", value))
        return min(value, _TABLE)
    limits = {
        "depth": value if layers == depth else layers,
        "dense_layers": value if layers == depth else layers - 1,
        "chosen_experts": 2,
        "chosen_groups": 1,
        "experts": _EXPERTS,
        "heads": few_heads,
        "key_heads": few_heads if value >= heads else max(2, target.tensor),
        "rank": _HEAD_SIZE,
        "width": narrow if value in (width, dims.get("text_width")) else 2 * narrow,
    }
    return min(value, limits[str(kind)])
