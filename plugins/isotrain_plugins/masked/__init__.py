"""The task that goes on pretraining an encoder. Loading it imports no torch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from isotrain import Task, UserError

if TYPE_CHECKING:
    from isotrain import Config, Shape


@dataclass(frozen=True)
class Masked(Task):
    """An encoder learns a text's hidden tokens. `data.noise_density` is their share."""

    aligned = False
    corrupts = True

    def check(self, config: Config) -> list[str]:
        if config.data.noise_span != type(config.data)().noise_span:
            return ["task=masked hides single tokens. Remove data.noise_span."]
        return []

    def model_class(self) -> Any:
        from transformers import AutoModelForMaskedLM

        return AutoModelForMaskedLM

    def check_shape(self, shape: Shape, file: str) -> None:
        if tuple(shape.columns) != ("text",):
            raise UserError(
                f"{file} has the shape {shape.name}, and task=masked needs plain text. Choose one "
                "column with data.columns.text=NAME."
            )

    def noise(self, data: Any, tokenizer: Any, frame: tuple[list[int], list[int]]) -> Any:
        from isotrain_plugins.masked.masking import Masking

        if tokenizer.mask_token_id is None:
            raise UserError("task=masked needs a tokenizer with a mask token, such as BERT's.")
        special = tuple(sorted(set(tokenizer.all_special_ids)))
        return Masking(data.noise_density, tokenizer.mask_token_id, len(tokenizer), special, frame)
