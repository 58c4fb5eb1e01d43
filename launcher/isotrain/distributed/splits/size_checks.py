"""Checks a split against a model's structure and sizes, without running the model."""

from collections.abc import Iterator
from typing import Any

from isotrain.config.suggest import one_of
from isotrain.distributed.splits.regions import decoder_layers, find_regions
from isotrain.model.config_overrides import layer_settings
from isotrain.model.skeleton import layer_lists

_HEADS = {"num_attention_heads": "attention heads", "num_key_value_heads": "key-value heads"}


def size_problems(model: Any, tensor: int = 1, pipeline: int = 1) -> list[str]:
    if tensor == pipeline == 1:
        return []
    asked = {"tensor": tensor, "pipeline": pipeline}
    split = one_of((f"parallel.{key}={n}" for key, n in asked.items() if n > 1), "and")
    if (layers := decoder_layers(model)) is None:
        stacks = len(layer_lists(model)) or "none that transformers marks as such"
        what = "is an encoder-decoder" if model.config.is_encoder_decoder else f"has {stacks}"
        return [
            f"{split} can split a decoder with one stack of layers, and this "
            f"{model.config.model_type} model {what}. Use degree 1, and parallel.zero to save "
            "memory."
        ]
    problems = list(_tensor_problems(model, tensor)) if tensor > 1 else []
    if pipeline > 1:
        problems += _pipeline_problems(model.config.get_text_config(), len(layers), pipeline)
    return problems


def _tensor_problems(model: Any, degree: int) -> Iterator[str]:
    config, regions = model.config.get_text_config(), find_regions(model)
    if not regions:
        yield (
            f"parallel.tensor={degree} needs transformers' plan for splitting a layer, and "
            f"{config.model_type} models have none that applies. Use parallel.tensor=1, and "
            "parallel.zero to save memory."
        )
    if not any(region.splits_heads for region in regions):
        return
    counts = [
        (what, n) for key, what in _HEADS.items() for (n,) in layer_settings(config, key) if n
    ]
    fitting = [
        str(candidate)
        for candidate in range(1, min((count for _, count in counts), default=1) + 1)
        if not any(count % candidate for _, count in counts)
    ]
    for what, count in counts:
        if count % degree:
            yield (
                f"parallel.tensor={degree} does not divide this model's {count} {what}. "
                f"Use {one_of(fitting)}."
            )
            return


def _pipeline_problems(config: Any, layers: int, degree: int) -> Iterator[str]:
    if degree > layers:
        yield (
            f"parallel.pipeline={degree} needs a layer for each stage, and this model has "
            f"{layers}. Use at most {layers}."
        )
    if getattr(config, "layerdrop", 0):
        yield (
            f"parallel.pipeline={degree} cannot skip layers at random. Use parallel.pipeline=1, "
            "or model.config.layerdrop=0."
        )
