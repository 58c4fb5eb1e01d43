"""What turns a step's gradients into new weights."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from isotrain.distributed.deepspeed.state import EngineState
from isotrain.distributed.deepspeed.unused import UnusedParameters
from isotrain.model.parameter_shard import LocalParameter
from isotrain.runtime.run import Run


class Update(ABC):
    """Every rank makes one before it builds the model, and makes the same calls."""

    def __init__(self, run: Run, manifest: dict[str, Any]) -> None:
        """`manifest` is empty unless the run resumes."""
        self._run, self._manifest = run, manifest

    def configure_deepspeed(self, settings: dict[str, Any]) -> dict[str, Any]:
        return settings

    @abstractmethod
    def build_optimizer(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer: ...

    def attach(self, engine: Any, local_parameters: Sequence[LocalParameter]) -> None:
        """Take over the `Engine`'s step."""
        self._state: EngineState = engine.state
        self.unused = UnusedParameters(
            self._run.model, local_parameters, engine.state, self._run.grid
        )
        self.unused.missed_steps.update(self._manifest.get("missed_steps", {}))

    def before_training(self) -> None:  # noqa: B027 (optional)
        """The run is put together, and the plugins have had their say."""

    @abstractmethod
    def loss_weight(self, denominator: float) -> float:
        """What to multiply a micro-batch's summed loss by."""

    def before_passes(self) -> None:  # noqa: B027 (optional)
        """A step begins, or is taken again."""

    def after_pass(self) -> None:  # noqa: B027 (optional)
        """A backward pass has ended, outside a pipeline."""

    @abstractmethod
    def join_stages(self, shared: Sequence[nn.Parameter], ends: Any) -> None:
        """The two ends of a pipeline, in the group `ends`, both have gradients for `shared`."""

    @abstractmethod
    def finish(self, deepspeed_step: Callable[[], None]) -> tuple[float, bool]:
        """Move the weights. Returns the gradient's norm, and whether to run the passes again."""

    def complete(self) -> set[str]:
        """Count a step that has moved the weights. Returns the parameters that it left alone."""
        if self._state.by_parameter:
            self._state.optimizer.finish_step()
        self.unused.count_step()
        return self.unused.names

    def metrics(self) -> dict[str, Any]:
        return {}

    def state_dict(self) -> dict[str, Any]:
        """Its fields in a checkpoint's manifest."""
        return {"missed_steps": dict(self.unused.missed_steps)}

    def summary(self, last_metrics: dict[str, Any]) -> dict[str, Any]:
        return {}
