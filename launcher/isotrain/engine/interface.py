"""What the loop asks of an engine."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from torch import nn

from isotrain.batches.collate import MicroBatch
from isotrain.engine.accumulation import GradientSums
from isotrain.engine.state import EngineState

StepContext = Callable[[], AbstractContextManager[Any]]


@dataclass(frozen=True)
class StepResult:
    loss_sum: float  # over this rank's rows; only ranks with `grid.counts_loss` need be right
    grad_norm: float  # of the whole model, before clipping; not finite if the step was left out


class Engine(Protocol):
    deepspeed: Any
    state: EngineState
    sums: GradientSums
    shared: list[nn.Parameter]  # trained on the first and on the last stage of a pipeline

    def train(self, batches: Sequence[MicroBatch], denominator: float) -> StepResult:
        """One optimizer step on the sum of all ranks' losses over `denominator`.

        A loss or gradient that is not finite leaves the weights and the optimizer as they were.
        """

    def evaluate(self, batches: Sequence[MicroBatch]) -> float:
        """The summed loss of this rank's rows."""
