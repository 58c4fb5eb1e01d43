"""A small model of the same architecture, for probes and for `verify`."""

import copy
import dataclasses
from typing import Any

from isotrain.models.description import ModelDescription

_DEPTHS = ("num_hidden_layers", "num_decoder_layers", "decoder_layers")
_KEY_HEADS = ("num_key_value_heads", "num_kv_heads")
_HEAD_SIZES = ("head_dim", "d_kv")
_WIDTHS = (
    "intermediate_size",
    "n_inner",
    "d_ff",
    "ffn_dim",
    "ffn_hidden_size",
    "encoder_ffn_dim",
    "decoder_ffn_dim",
    "moe_intermediate_size",
    "shared_expert_intermediate_size",
)
_HEAD_SIZE = 16
_WINDOW = 16  # shorter than the rows that a small model is given


def shrunken_sizes(config: Any, layers: int = 2, tensor: int = 1) -> dict[str, Any]:
    """Overrides that shrink depth and width, and keep heads divisible by the tensor degree."""
    sizes: dict[str, Any] = {}

    def limit(key: str, most: int) -> None:
        value = getattr(config, key, None)
        settable = not isinstance(getattr(type(config), key, None), property)
        if isinstance(value, int) and value > most and settable:
            sizes[config.attribute_map.get(key, key)] = most

    if kinds := getattr(config, "layer_types", None):
        # Keep a layer of every kind.
        layers = max(layers, max(kinds.index(kind) for kind in kinds) + 1)
        if len(kinds) > layers and "layer_types" in config.to_dict():
            sizes["layer_types"] = list(kinds[:layers])
    for key in _DEPTHS:
        limit(key, layers)

    heads = getattr(config, "num_attention_heads", None)
    width = getattr(config, "hidden_size", None)
    few_heads = min(4 * tensor, heads) if isinstance(heads, int) else 4 * tensor
    if isinstance(heads, int) and width and width > few_heads * _HEAD_SIZE:
        if heads > few_heads:
            limit("num_attention_heads", few_heads)
            limit("decoder_attention_heads", few_heads)
            for key in _KEY_HEADS:
                grouped = (getattr(config, key, None) or heads) < heads
                limit(key, max(2, tensor) if grouped else few_heads)
        limit("hidden_size", few_heads * _HEAD_SIZE)
        limit("word_embed_proj_dim", few_heads * _HEAD_SIZE)
        limit("rotary_dim", _HEAD_SIZE // 2)
        for key in _HEAD_SIZES:
            limit(key, _HEAD_SIZE)
    for key in _WIDTHS:
        limit(key, 2 * few_heads * _HEAD_SIZE)
    limit("sliding_window", _WINDOW)
    limit("first_k_dense_replace", layers - 1)  # leaves a layer of experts
    return sizes


def shrunken(description: ModelDescription, vocabulary: int, layers: int = 2) -> ModelDescription:
    """The same architecture, small, with random weights and at most this vocabulary."""
    config = copy.deepcopy(description.config)
    text = config.get_text_config()
    for key, value in shrunken_sizes(text, layers).items():
        setattr(text, key, value)
    text.vocab_size = min(text.vocab_size, vocabulary)
    for key in ("pad_token_id", "decoder_start_token_id"):
        if (getattr(text, key, None) or 0) >= text.vocab_size:
            setattr(text, key, 0)
    options = dataclasses.replace(description.options, pretrained=False)
    return ModelDescription(options, config, description.tokenizer)
