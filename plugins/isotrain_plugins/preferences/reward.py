"""The task that learns to score replies. Loading it imports no torch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

from isotrain import Task, option

if TYPE_CHECKING:
    from torch import Tensor

    from isotrain import MicroBatch, Row, Run, Shape


@dataclass(frozen=True)
class Reward(Task):
    """A head gives a text one number, which should be higher for the chosen reply."""

    centering: float = option(0.0, "Adds this times the square of a pair's sum.", minimum=0)

    aligned = False
    examples_per_row = 2
    keeps_dropout = False
    goals: ClassVar = dict.fromkeys(("reward_margin", "reward_accuracy", "reward_chosen"), "max")

    def model_class(self) -> Any:
        from transformers import AutoModelForSequenceClassification

        return AutoModelForSequenceClassification

    def configure_model(self, model_config: Any, pad_id: int) -> None:
        model_config.id2label, model_config.label2id = {0: "reward"}, {"reward": 0}
        model_config.problem_type = "regression"  # transformers' pipeline then applies no sigmoid.
        # A decoder's head reads the last token before the padding.
        model_config.get_text_config().pad_token_id = pad_id

    def describe_labels(self, row: Row) -> list[str]:
        return ["chosen", "rejected"]

    def shapes(self) -> Sequence[Shape]:
        from isotrain_plugins.preferences.shapes import WHOLE_PAIRS

        return [WHOLE_PAIRS]

    def trial_row(self, row: Row) -> Row:
        return replace(row, labels=row.labels[:1].astype("float32"))

    def loss(self, logits: Tensor, batch: MicroBatch, run: Run) -> dict[str, Tensor]:
        from torch.nn.functional import logsigmoid

        chosen, rejected = logits.float().view(-1, 2).unbind(1)
        losses = -logsigmoid(chosen - rejected) + self.centering * (chosen + rejected).square()
        return {
            "loss": losses.sum(),
            "reward_margin": (chosen - rejected).sum(),
            "reward_accuracy": (chosen > rejected).sum(),
            "reward_chosen": chosen.sum(),
        }

    def denominator(self, rows: int, tokens: int) -> float:
        return rows
