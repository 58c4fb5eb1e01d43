"""The task that learns from single replies, marked good or bad. Loading it imports no torch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar

from isotrain import Task, option

if TYPE_CHECKING:
    from torch import Tensor

    from isotrain import Config, Row, Scores, Shape


@dataclass(frozen=True)
class Kto(Task):
    """Kahneman-Tversky optimisation (Ethayarajh et al., 2024)."""

    beta: float = option(0.1, "How firmly the model is held to its initial weights.", above=0)
    desirable_weight: float = option(1.0, "The weight of the good replies' loss.", minimum=0)
    undesirable_weight: float = option(1.0, "The weight of the bad replies' loss.", minimum=0)

    needs_reference = True
    keeps_dropout = False
    goals: ClassVar = dict.fromkeys(("reward_margin", "reward_accuracy", "reward_chosen"), "max")

    def check(self, config: Config) -> list[str]:
        if config.train.global_batch == 1:
            return [
                "task=kto takes its baseline from the other rows of a batch. "
                "Set train.global_batch to 2 or more."
            ]
        return []

    def shapes(self) -> Sequence[Shape]:
        from isotrain_plugins.preferences.shapes import JUDGED

        return JUDGED

    def trial_row(self, row: Row) -> Row:
        return replace(row, values=(1.0,))

    def baseline_row(self, row: Row, neighbour: Row) -> Row:
        """This row's prompt with another row's reply, from which KTO estimates the KL baseline."""
        import numpy as np

        from isotrain_plugins.preferences.shapes import prompt_length

        prompt_end, reply_start = prompt_length(row), prompt_length(neighbour)
        input_ids = np.concatenate([row.input_ids[:prompt_end], neighbour.input_ids[reply_start:]])
        labels = np.concatenate([row.labels[:prompt_end], neighbour.labels[reply_start:]])
        return replace(row, input_ids=input_ids, labels=labels)

    def loss_from_scores(self, scores: Scores) -> dict[str, Tensor]:
        gains, good = (scores.log_probs - scores.reference)[:, 0], scores.values[:, 0]
        kl, bad = max(0.0, scores.baseline), 1 - good
        leads = self.beta * (gains - kl) * (good - bad)
        weights = self.desirable_weight * good + self.undesirable_weight * bad
        return {
            "loss": (weights * (-leads).sigmoid()).sum(),
            "right": (leads > 0).sum(),
            "kl": kl * (good + bad).sum(),
            "good": good.sum(),
            "good_rewards": self.beta * (gains * good).sum(),
            "bad_rewards": self.beta * (gains * bad).sum(),
        }

    def denominator(self, rows: int, tokens: int) -> float:
        return rows

    def metrics(self, sums: Mapping[str, float], denominator: float) -> dict[str, float]:
        found = {"kl": sums["kl"] / denominator, "reward_accuracy": sums["right"] / denominator}
        good, bad = sums["good"], denominator - sums["good"]
        if good and bad:
            found["reward_margin"] = sums["good_rewards"] / good - sums["bad_rewards"] / bad
        return found
