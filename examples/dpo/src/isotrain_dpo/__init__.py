"""Direct preference optimisation as a task: trains on pairs of a chosen and a rejected reply."""

from dataclasses import dataclass
from typing import Any, ClassVar

from isotrain import Encoder, Row, Scores, Shape, Task, UserError, option


def encode(record: dict[str, Any], encoder: Encoder) -> list[Row]:
    """Two examples, which stay together in one row."""
    examples = [encoder.pair(record["prompt"], record[side]) for side in ("chosen", "rejected")]
    if not all((example.labels[1 : encoder.seq_len] >= 0).any() for example in examples):
        raise UserError(f"a reply is empty, or the prompt fills data.seq_len={encoder.seq_len}.")
    return examples


@dataclass(frozen=True)
class Dpo(Task):
    beta: float = option(0.1, "How firmly the model is held to its initial weights.", above=0)

    examples_per_row = 2
    needs_reference = True
    keeps_dropout = False
    goals: ClassVar = {"reward_margin": "max", "reward_accuracy": "max"}

    def shapes(self) -> list[Shape]:
        return [Shape("preference", ("prompt", "chosen", "rejected"), encode)]

    def loss_from_scores(self, scores: Scores) -> dict[str, Any]:
        from torch.nn.functional import logsigmoid

        chosen, rejected = (scores.log_probs - scores.reference).unbind(1)
        margins = self.beta * (chosen - rejected)
        return {
            "loss": -logsigmoid(margins).sum(),
            "reward_margin": margins.sum(),
            "reward_accuracy": (margins > 0).sum(),
        }

    def denominator(self, rows: int, tokens: int) -> float:
        return rows
