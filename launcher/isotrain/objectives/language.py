"""The tasks that predict tokens. Composing a config loads them, so numpy is imported late."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from isotrain.config.sections.task import Task
from isotrain.support.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

    from isotrain.data.rows import Row
    from isotrain.data.shapes import Shape


@dataclass(frozen=True)
class Auto(Task):
    """Chooses one of the three tasks below, from the model and the first file."""

    def settled(self, model_config: Any, starts_with_text: Callable[[], bool]) -> Task:
        if not getattr(model_config, "is_encoder_decoder", False):
            return Causal("causal")
        return SpanCorruption("span_corruption") if starts_with_text() else Seq2Seq("seq2seq")


@dataclass(frozen=True)
class Causal(Task):
    """A decoder learns each labelled token from those before it."""

    takes_images = True


@dataclass(frozen=True)
class Seq2Seq(Task):
    """An encoder-decoder learns a target from its source."""

    aligned = False
    encoder_decoder = True

    def settled(self, model_config: Any, starts_with_text: Callable[[], bool]) -> Task:
        if not getattr(model_config, "is_encoder_decoder", False):
            raise UserError(
                f"task={self.name} needs an encoder-decoder such as T5, and this model is a "
                "decoder. Use task=causal, which also trains on source and target."
            )
        return self

    def model_class(self) -> Any:
        from transformers import AutoModelForSeq2SeqLM

        return AutoModelForSeq2SeqLM

    def check_shape(self, shape: Shape, file: str) -> None:
        from isotrain.data.builtin_shapes import TEXT

        if shape is TEXT:
            raise UserError(
                f'{file} is plain text, and sequence to sequence needs "source" and "target". '
                "task=span_corruption trains on plain text."
            )

    def logits(self, forward: Callable[..., Any], batch: Any) -> Tensor:
        # The model makes its decoder's input from the labels.
        return forward(**batch.inputs, labels=batch.labels, use_cache=False).logits


@dataclass(frozen=True)
class SpanCorruption(Seq2Seq):
    """An encoder-decoder learns the spans that are cut out of a text."""

    corrupts = True

    def check_shape(self, shape: Shape, file: str) -> None:
        from isotrain.data.builtin_shapes import TEXT, TOKEN_IDS

        if shape is not TEXT and shape is not TOKEN_IDS:
            raise UserError(
                f"{file} has the shape {shape.name}, and span corruption needs plain text. "
                "Use task=seq2seq, or choose one column with data.columns.text=NAME."
            )

    def check_example(self, example: Row) -> None:
        if example.labels.tolist() != example.input_ids.tolist():
            raise UserError('span corruption makes its own "labels". Use task=seq2seq.')
