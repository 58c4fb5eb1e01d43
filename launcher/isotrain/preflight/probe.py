"""Tries on a small copy of the model what could silently fail on its architecture."""

from typing import Any

import numpy as np
import torch

from isotrain.attention.routing import is_flash
from isotrain.batches.collate import Collator
from isotrain.data.rows import Ints, Row
from isotrain.models.description import ModelDescription
from isotrain.models.holding import hold_whole
from isotrain.models.seeding import seeded_normal, seeded_value
from isotrain.models.shrink import shrunken
from isotrain.models.skeleton import build_skeleton

PROBE_VOCABULARY = 64
_MOST_PARAMETERS = 200_000_000
_TOLERANCE = 1e-4


def probe_model(description: ModelDescription) -> Any:
    """The same architecture, small, in fp32 and evaluation mode; None if none can be built."""
    try:
        model = build_skeleton(shrunken(description, PROBE_VOCABULARY))
        if sum(parameter.numel() for parameter in model.parameters()) > _MOST_PARAMETERS:
            return None
        holdings = hold_whole(model)
        values = [seeded_value(model, holding.name, seed=0) for holding in holdings]
        for holding, value in zip(holdings, values, strict=True):
            # Noise on top keeps a branch that starts at zero from hiding a fault.
            noise = 0.05 * seeded_normal(holding.shape, 1, holding.name)
            holding.fill(value + noise, torch.device("cpu"))
        if is_flash(model.config._attn_implementation):  # the probe runs on the CPU
            model.set_attn_implementation("sdpa" if model._supports_sdpa else "eager")
        model.eval()
        ids = torch.ones(1, 4, dtype=torch.long)
        with torch.no_grad():
            model(input_ids=ids, labels=ids, use_cache=False)
    except Exception:
        return None  # its sizes are not ones that we know how to shrink
    return model


def check_rows_stay_apart(model: Any, name: str, segmented: bool) -> list[str]:
    """Refuse a decoder in which padding, or one example of a row, changes another example."""
    if model is None:
        unproven = (
            f"Isotrain could not build a small {name} to prove that it keeps the examples of one "
            "row apart. Set data.pack=false."
        )
        return [unproven] if segmented else []
    if model.config.is_encoder_decoder:
        return []
    first, _, both = _examples(model)
    if not _same(_logits(model, Row(both, both))[: len(first)], _logits(model, Row(first, first))):
        return [
            f"In {name}, a token sees the ones after it, so there is nothing to predict. "
            "Use a causal model (for BERT's family, model.config.is_decoder=true)."
        ]
    if segmented and not keeps_examples_apart(model):
        return [f"In {name}, the examples of one row would see each other. Set data.pack=false."]
    return []


def keeps_examples_apart(model: Any) -> bool:
    """Whether an example gives the same logits after another in a packed row as it does alone."""
    if model is None or model.config.is_encoder_decoder:
        return False
    first, second, both = _examples(model)
    try:
        packed = _logits(model, Row(both, both, (len(first), len(second))))[len(first) :]
    except (TypeError, ValueError, RuntimeError):
        return False  # it takes no positions
    return _same(packed, _logits(model, Row(second, second)))


def _examples(model: Any) -> tuple[Ints, Ints, Ints]:
    size = model.config.get_text_config().vocab_size
    first, second = np.arange(3, 8) % size, np.arange(20, 27) % size
    return first, second, np.concatenate([first, second])


@torch.no_grad()
def _logits(model: Any, row: Row) -> torch.Tensor:
    return model(**Collator(pad_id=0)([row]).inputs, use_cache=False).logits[0]


def _same(left: torch.Tensor, right: torch.Tensor) -> bool:
    return bool((left - right).abs().max() <= _TOLERANCE * right.abs().max())
