"""The model that stands in for the user's in a check."""

from collections.abc import Iterator
from dataclasses import replace

from isotrain.config.convert import flatten
from isotrain.config.merging import merged
from isotrain.config.schema import Config
from isotrain.data.settings import settle_seq_len
from isotrain.errors import UserError
from isotrain.models.description import ModelDescription, describe
from isotrain.models.miniature import miniature
from isotrain.models.overrides import Values
from isotrain.models.shrink import shorter_lengths
from isotrain.verify.variants import changed

_LARGEST_MODEL = 400_000_000  # parameters, after shrinking
_PERSISTENT = 500  # elements: the norms of a shrunken model, and none of its matrices
_THRESHOLD = "deepspeed.zero_optimization.stage3_param_persistence_threshold"


def with_shorter_lengths(
    config: Config, description: ModelDescription, row_tokens: int, notes: list[str]
) -> Config:
    """A window or a chunk that the real rows can pass must be shorter than the short ones too."""
    seq_len, _ = settle_seq_len(config.data, description.config, description.tokenizer)
    lengths = shorter_lengths(description.config, row_tokens // 4, below=seq_len)
    if seq_len <= row_tokens or not lengths:
        return config
    notes.append(f"lengths: {' '.join(_numbers(lengths))}, as the rows are shortened")
    changes = {"model.config": merged(config.model.config, lengths), "data.seq_len": seq_len}
    return changed(config, changes)


def with_smaller_model(config: Config, parameters: int, notes: list[str]) -> Config:
    description = describe(replace(config.model, pretrained=False), config.task)
    parallel = config.parallel
    # One layer more than there are stages makes them unequal.
    layers, tensor = parallel.pipeline + 1, parallel.tensor
    small = miniature(
        description, layers, tensor, vocabulary=None, short=False, most=_LARGEST_MODEL
    )
    if isinstance(small, str):
        raise UserError(
            f"No small copy of this model runs ({small}).",
            "Give it small sizes with model.config.* and model.pretrained=false, or add "
            "--full-size.",
        )
    changes = {"model.config": merged(config.model.config, small.sizes), "model.pretrained": False}
    if parallel.zero == 3:  # DeepSpeed would keep such small parameters whole on every rank
        changes[_THRESHOLD] = min(_PERSISTENT, flatten(config).get(_THRESHOLD, _PERSISTENT))
    left = sum(parameter.numel() for parameter in small.model.parameters())
    real = description.config.get_text_config().to_dict()
    sizes = small.sizes.get("text_config", small.sizes)
    shown = [f"{k}={v}" for k, v in sizes.items() if type(v) is int and v != real.get(k)]
    notes.append(
        f"model: {parameters / 1e6:,.1f}M parameters shrink to {left / 1e6:,.1f}M, with random "
        f"weights ({' '.join(shown)})"
    )
    return changed(config, changes)


def _numbers(lengths: Values) -> Iterator[str]:
    for key, value in lengths.items():
        if isinstance(value, dict):
            yield from _numbers(value)
        elif type(value) is int:
            yield f"{key}={value}"
