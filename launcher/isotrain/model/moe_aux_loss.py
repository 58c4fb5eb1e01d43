"""Whether a mixture of experts adds its auxiliary loss, which balances the experts' loads."""

from typing import Any

SWITCH = "output_router_logits"  # the setting by which a model asks for that loss


def asks_for_aux_loss(model_config: Any) -> bool:
    return bool(getattr(model_config.get_text_config(), SWITCH, False))


def takes_aux_loss_by_example(model_config: Any) -> bool:
    """An encoder-decoder keeps transformers' balance loss, which is over a whole micro-batch."""
    return asks_for_aux_loss(model_config) and not model_config.is_encoder_decoder


def set_aux_loss(model_config: Any, on: bool) -> None:
    if hasattr(text_config := model_config.get_text_config(), SWITCH):
        setattr(text_config, SWITCH, on)
