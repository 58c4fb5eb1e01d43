"""What turns a step's gradients into new weights."""

import math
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
    """Every rank creates an Update before it builds the model, and calls the same methods."""

    def __init__(self, run: Run, manifest: dict[str, Any]) -> None:
        """`manifest` is empty unless the run resumes."""
        self._run, self._manifest = run, manifest
        self.limit = math.inf  # A step whose gradient norm is above this changes nothing.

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
        """Called once the run is assembled, after the plugins' `before_training` hooks."""

    @abstractmethod
    def loss_weight(self, denominator: float) -> float:
        """What to multiply a micro-batch's summed loss by."""

    def before_passes(self) -> None:  # noqa: B027 (optional)
        """Called before a step's first forward pass, and again if the step is retried."""

    def after_pass(self) -> None:  # noqa: B027 (optional)
        """Called after each backward pass, except in a pipeline."""

    @abstractmethod
    def join_stages(self, shared: Sequence[nn.Parameter], tied_group: Any) -> None:
        """Sum the gradients of `shared` over `tied_group`: a pipeline's first and last stage."""

    @abstractmethod
    def finish(self, deepspeed_step: Callable[[], None]) -> tuple[float, bool]:
        """Update the weights. Returns the gradient's norm, and whether to retry the step."""

    def complete(self) -> set[str]:
        """Count a step that has moved the weights. Returns the parameters that it left alone."""
        if self._state.by_parameter:
            self._state.optimizer.finish_step()
        self.unused.missed_steps.update(self.unused.names)
        return self.unused.names

    def metrics(self) -> dict[str, Any]:
        return {}

    def state_dict(self) -> dict[str, Any]:
        """The fields that this update adds to a checkpoint's manifest."""
        return {"missed_steps": dict(self.unused.missed_steps)}

    def summary(self, last_metrics: dict[str, Any]) -> dict[str, Any]:
        return {}
