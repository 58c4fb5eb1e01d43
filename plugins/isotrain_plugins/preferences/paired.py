"""The tasks that learn from a chosen and a rejected reply. Loading them imports no torch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal

from isotrain import Task, option

if TYPE_CHECKING:
    from torch import Tensor

    from isotrain import Config, Scores, Shape

_SMOOTHING = "The share of pairs that are taken to be labelled the wrong way round."
_MAX_LOG_PROB = -1e-12  # just below 0, so that the odds stay finite


@dataclass(frozen=True)
class _Paired(Task):
    examples_per_row = 2
    keeps_dropout = False
    takes_images = True
    goals: ClassVar = dict.fromkeys(("reward_margin", "reward_accuracy", "reward_chosen"), "max")

    def shapes(self) -> Sequence[Shape]:
        from isotrain_plugins.preferences.shapes import PAIRS

        return [PAIRS]

    def denominator(self, rows: int, tokens: int) -> float:
        return rows


@dataclass(frozen=True)
class Dpo(_Paired):
    """Direct preference optimisation (Rafailov et al., 2023), and IPO (Azar et al., 2023)."""

    beta: float = option(0.1, "How firmly the model is held to its initial weights.", above=0)
    loss_type: Literal["sigmoid", "ipo"] = option("sigmoid", "`ipo` aims at a bounded margin.")
    label_smoothing: float = option(0.0, _SMOOTHING, minimum=0, below=0.5)
    sft_weight: float = option(0.0, "Adds the chosen reply's mean cross-entropy.", minimum=0)

    needs_reference = True

    def check(self, config: Config) -> list[str]:
        if self.loss_type == "ipo" and self.label_smoothing:
            return ["task.label_smoothing is for task.loss_type=sigmoid, and not ipo. Remove one."]
        return []

    def loss_from_scores(self, scores: Scores) -> dict[str, Tensor]:
        gains = scores.log_probs - scores.reference
        rewards = self.beta * gains
        if self.loss_type == "ipo":
            losses = (_margins(gains / scores.lengths) - 1 / (2 * self.beta)).square()
        else:
            losses = _logistic(_margins(rewards), self.label_smoothing)
        supervised = -scores.log_probs[:, 0] / scores.lengths[:, 0]
        return _sums(losses + self.sft_weight * supervised, rewards)


@dataclass(frozen=True)
class Orpo(_Paired):
    """Odds ratio preference optimisation (Hong et al., 2024)."""

    beta: float = option(0.1, "The weight of the odds ratio beside the cross-entropy.", above=0)

    examples_per_row = 3  # the chosen reply, the rejected reply and the prompt
    takes_images = False  # Its loss covers the prompt, and an image's tokens cannot be predicted.

    def shapes(self) -> Sequence[Shape]:
        from isotrain_plugins.preferences.shapes import PAIRS_AND_PROMPTS

        return [PAIRS_AND_PROMPTS]

    def loss_from_scores(self, scores: Scores) -> dict[str, Tensor]:
        means = scores.log_probs[:, :2] / scores.lengths[:, :2]
        log_odds = means - (-means.clamp_max(_MAX_LOG_PROB).expm1()).log()
        # As in TRL, the cross-entropy covers the prompt as well as the chosen reply.
        supervised = -scores.log_probs[:, ::2].sum(1) / scores.lengths[:, ::2].sum(1)
        return _sums(supervised + self.beta * _logistic(_margins(log_odds)), self.beta * means)


@dataclass(frozen=True)
class Simpo(_Paired):
    """Simple preference optimisation (Meng et al., 2024)."""

    beta: float = option(2.0, "A reward is this times a reply's mean log-probability.", above=0)
    gamma: float = option(0.5, "The margin by which the chosen reply should win.", minimum=0)
    label_smoothing: float = option(0.0, _SMOOTHING, minimum=0, below=0.5)

    def loss_from_scores(self, scores: Scores) -> dict[str, Tensor]:
        rewards = self.beta * scores.log_probs / scores.lengths
        return _sums(_logistic(_margins(rewards) - self.gamma, self.label_smoothing), rewards)


def _margins(pairs: Tensor) -> Tensor:
    return pairs[:, 0] - pairs[:, 1]


def _logistic(margins: Tensor, smoothing: float = 0.0) -> Tensor:
    from torch.nn.functional import logsigmoid

    return -(1 - smoothing) * logsigmoid(margins) - smoothing * logsigmoid(-margins)


def _sums(losses: Tensor, rewards: Tensor) -> dict[str, Tensor]:
    return {
        "loss": losses.sum(),
        "reward_margin": _margins(rewards).sum(),
        "reward_accuracy": (_margins(rewards) > 0).sum(),
        "reward_chosen": rewards[:, 0].sum(),
    }
