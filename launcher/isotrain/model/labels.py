"""Shifts the labels for the few decoders, such as BART's, whose own loss does not."""

from typing import Any

import torch
import torch.nn.functional as F

from isotrain.data.rows import IGNORE

_MARK = "_isotrain_shifts_labels"


@torch.no_grad()
def needs_shifted_labels(model: Any) -> bool:
    """Whether a small decoder's own loss would teach it to repeat its input."""
    ids = torch.arange(3, 10)[None] % model.config.get_text_config().vocab_size
    output = model(input_ids=ids, labels=ids, use_cache=False)
    return bool(torch.isclose(output.loss, F.cross_entropy(output.logits[0], ids[0]), rtol=1e-5))


def shift_labels(model: Any) -> None:
    """Make the model shift its labels itself, as other decoders do."""
    model.register_forward_pre_hook(_shift, with_kwargs=True)
    vars(model)[_MARK] = True


def shifts_labels(model: Any) -> bool:
    return model is not None and _MARK in vars(model)


def _shift(model: Any, args: Any, inputs: dict[str, Any]) -> Any:
    if inputs.get("labels") is None:
        return None
    return args, inputs | {"labels": F.pad(inputs["labels"][:, 1:], (0, 1), value=IGNORE)}
