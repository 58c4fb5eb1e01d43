"""A task's frozen models under `verify`: shrinking them, and loading them for the plain loop."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from isotrain.config.convert import changed
from isotrain.config.schema import Config
from isotrain.config.text import read_path
from isotrain.model.frozen import describe_frozen, frozen_options
from isotrain.model.miniature import miniature
from isotrain.model.seeding import seeded_value
from isotrain.model.skeleton import build_skeleton
from isotrain.runtime.job import FrozenFacts
from isotrain.support.errors import UserError
from isotrain.tools.verify.sizes import LARGEST_MODEL, SMALL_MODEL


def with_smaller_frozen(config: Config, role: str, folder: Path, notes: list[str]) -> Config:
    """Replace a large frozen model by a small copy in `folder`, so no weights are downloaded."""
    frozen = describe_frozen(role, frozen_options(config, role), with_tokenizer=True)
    parameters = sum(parameter.numel() for parameter in build_skeleton(frozen).parameters())
    if parameters <= SMALL_MODEL:
        return config
    small = miniature(
        frozen,
        config.parallel.pipeline + 2,  # one more than a small student has
        config.parallel.tensor,
        vocabulary=None,
        short=False,
        most=LARGEST_MODEL,
        values=lambda model, local: seeded_value(model, local.name, config.train.seed + 1),
    )
    if isinstance(small, str):
        raise UserError(f"No small copy of the {role} runs ({small}). Add --full-size.")
    weights = {name: tensor.contiguous() for name, tensor in small.model.state_dict().items()}
    small.model.save_pretrained(folder, state_dict=weights)
    if frozen.tokenizer is not None:
        frozen.tokenizer.save_pretrained(folder)
    left = sum(parameter.numel() for parameter in small.model.parameters())
    notes.append(
        f"{role}: {parameters / 1e6:,.1f}M parameters shrink to {left / 1e6:,.1f}M, with random "
        "weights"
    )
    return changed(config, {f"task.{role}": str(folder)})


def plain_frozen(facts: FrozenFacts, rounded_to: torch.dtype, device: torch.device) -> Any:
    """The frozen model as transformers loads it: rounded to the run's precision, then in fp32."""
    options = replace(facts.options, attention=None)
    model = describe_frozen(facts.role, options).auto_class.from_pretrained(
        str(read_path(str(options.name))),
        revision=options.revision,
        dtype=rounded_to,
        trust_remote_code=options.trust_remote_code,
    )
    return model.requires_grad_(False).to(device, torch.float32)
