"""The `model` section."""

from dataclasses import dataclass
from typing import Any

from isotrain.config.options import Mark, option


@dataclass(frozen=True)
class ModelConfig:
    name: str | None = option(
        None,
        "Hugging Face id or folder. Without one, `model.config.model_type` names the model.",
        part_of="model",
    )
    revision: str | None = option(None, "Branch, tag or commit on the Hub.", part_of="model")
    pretrained: bool = option(True, "False starts from seeded random weights.")
    config: dict[str, Any] = option({}, "Overrides of the model's own config.")
    tokenizer: str | None = option(
        None,
        "Id or folder of another tokenizer, or `bytes` for the built-in byte tokenizer.",
        part_of="model",
    )
    chat_template: str | None = option(
        None,
        "`chatml`, Jinja text or a file of it, or a model whose template to use.",
        part_of="model",
    )
    add_tokens: list[str] = option(
        [], "Special tokens to add; `<id_{0..99}>` stands for a hundred of them."
    )
    pad_token: str | None = option(None, "The token that pads, in `model/` too.")
    eos_token: str | None = option(None, "The token that ends a text or a turn, in `model/` too.")
    freeze: list[str] = option(
        [], "Patterns of parameters that do not train. One that starts with `!` makes an exception."
    )
    train_towers: bool = option(False, "Also train the vision tower and its projector.")
    image_processor: dict[str, Any] = option({}, "Overrides of the model's image processor.")
    untie: list[str] | None = option(
        None,
        "Parameters that the config ties, to keep apart. Default: those stored with own values.",
    )
    ignore_adapter: bool = option(
        False, "Start from the weights alone where an adapter lies beside them.", mark=Mark.NEITHER
    )
    attention: str | None = option(
        None,
        "Attention implementation, such as `sdpa` or `eager`. Default: the model's own choice.",
        mark=Mark.LAYOUT,
    )
    trust_remote_code: bool = option(
        False, "Run code that ships with the model.", mark=Mark.NEITHER
    )
