"""Whether the loss can be computed in chunks, without all the logits."""

from typing import Any

from isotrain.config.schema import Config
from isotrain.errors import UserError
from isotrain.hooks.manager import Plugins
from isotrain.models.description import ModelDescription


def choose_head(
    probe: Any, description: ModelDescription, config: Config, plugins: Plugins
) -> tuple[dict[str, float] | None, list[str]]:
    """How logits follow from the output layer (None: use the model's own loss), and notes."""
    if config.train.loss == "chunked":
        raise UserError("train.loss=chunked is not available. Use auto.")
    return None, []
