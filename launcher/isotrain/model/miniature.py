"""Builds a small copy of a model that is known to run."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers.utils import logging

from isotrain.config.merging import merged
from isotrain.config.sections.task import Task
from isotrain.data.rows import Row
from isotrain.model.config_overrides import Values, overridden
from isotrain.model.description import ModelDescription
from isotrain.model.parameter_shard import LocalParameter, whole_parameters
from isotrain.model.shrink import LENGTH, shorter_lengths, shrunken_sizes
from isotrain.model.skeleton import build_skeleton
from isotrain.model.towers import in_tower

VOCABULARY = 64
_MOST_PARAMETERS = 200_000_000


@dataclass(frozen=True)
class Miniature:
    model: Any  # in fp32 and evaluation mode, on the CPU
    sizes: Values  # the config overrides that shrink it, except for windows and other lengths


@contextmanager
def quietly() -> Iterator[None]:
    """Hides warnings about the copy, such as that it has no GPU, which are untrue of the model."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)


@quietly()
def miniature(
    description: ModelDescription,
    layers: int = 2,
    tensor: int = 1,
    *,
    vocabulary: int | None = VOCABULARY,
    short: bool = True,
    most: int = _MOST_PARAMETERS,
    values: Callable[[Any, LocalParameter], torch.Tensor] | None = None,
) -> Miniature | str:
    """The smallest copy that runs and has at most `most` parameters, or an error message.

    `short` also shortens windows and other lengths. Without `values`, the weights are zero.
    """
    config = description.config
    options = replace(description.options, train_towers=False, freeze=[])
    lengths = shorter_lengths(config, LENGTH) if short else {}
    causes = []
    for sizes in shrunken_sizes(config, layers, tensor, vocabulary):
        try:
            small = overridden(config, config.to_dict(), merged(lengths, sizes))
            model = build_skeleton(replace(description, options=options, config=small))
            if (count := sum(p.numel() for p in model.parameters() if p.requires_grad)) <= most:
                _fill_and_try(model, description.task, values or _zeros)
                return Miniature(model, sizes)
            causes.append(f"it still has {count / 1e6:,.0f}M parameters")
        except Exception as error:  # a model's own code may raise anything on sizes it dislikes
            cause = error.__cause__ or error
            causes.append(f"{type(cause).__name__}: {' '.join(str(cause).split())[:200]}")
    return causes[0]


def trial_inputs(task: Task, ids: torch.Tensor) -> dict[str, Any]:
    """Arguments with which a model returns its own loss on these rows of tokens."""
    labels = [torch.as_tensor(task.trial_row(Row(row, row)).labels) for row in ids.numpy()]
    return {"input_ids": ids, "labels": torch.stack(labels), "use_cache": False}


def _zeros(model: Any, local: LocalParameter) -> torch.Tensor:
    return torch.zeros(local.shape)


@torch.no_grad()
def _fill_and_try(
    model: Any, task: Task, values: Callable[[Any, LocalParameter], torch.Tensor]
) -> None:
    # Frozen tables, such as RoFormer's positions, are filled too. If they were zero, a probe could
    # not notice a layout that leaves them out.
    towers = {p for module in model.modules() if in_tower(module) for p in module.parameters()}
    used = [
        local
        for local in whole_parameters(model)
        if local.parameter.is_floating_point() and local.parameter not in towers
    ]
    for local, value in [(local, values(model, local)) for local in used]:
        local.fill(value, torch.device("cpu"))
    for parameter in model.parameters():
        if parameter.is_meta:
            # A tower may still be large, and these expanded zeros take the memory of one element.
            zeros = torch.nn.Parameter(torch.zeros(()).expand(parameter.shape), requires_grad=False)
            torch.utils.swap_tensors(parameter, zeros)
    if model.config._attn_implementation not in ("sdpa", "eager"):  # the others need a GPU
        model.set_attn_implementation("sdpa" if model._supports_sdpa else "eager")
    # Some models, such as BigBird, change themselves in their first pass.
    copy.deepcopy(model.eval())(**trial_inputs(task, torch.ones(1, 4, dtype=torch.long)))
