"""The base classes of the `optimizer` and `schedule` groups. A `name` key selects a member."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

from isotrain.config.options import Member, option

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Optimizer(Member):
    """A subclass is a frozen dataclass, whose fields become `optimizer.*`."""

    name: str = option("adamw", "Which optimizer.")
    lr: float = option(5e-5, "Peak learning rate.", minimum=0)
    weight_decay: float = option(0.0, "Weight decay. Biases and norms do not decay.", minimum=0)
    _: KW_ONLY
    lr_scales: dict[str, float] = option(
        {}, "Factors on `lr`, by patterns as in `model.freeze`. The last that matches wins."
    )
    layer_decay: float = option(
        1.0, "Each layer's rate is this times that of the layer after it.", above=0, maximum=1
    )

    # What makes its result differ slightly between layouts, if anything does.
    rounding: ClassVar[str | None] = None
    # Whether `reference` rounds as this optimizer does, so that `verify` need not use `unrounded`.
    reference_rounds: ClassVar[bool] = False
    # `verify` trains at a learning rate in this range, where updates are well above rounding.
    verify_rates: ClassVar[tuple[float, float]] = (1e-4, 1e-3)

    def regroup(self, groups: list[dict[str, Any]], run: Any) -> list[dict[str, Any]]:
        """Divide the parameter groups further, before `build`. ZeRO flattens each to one tensor."""
        return groups

    def build(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        """The optimizer must work element by element, since ZeRO hands it flat shards."""
        raise NotImplementedError(f"{type(self).__name__} has no build method")

    def update_exactly(
        self, weight: Any, gradient: Any, state: Any, step: int, rate: float, decay: float
    ) -> None:
        """For `train.exact`: update a flat piece in place, with one rounding in each operation.

        `state[key]` is a piece of the same size that starts at zero. `gradient` may be changed.
        """
        raise NotImplementedError(f"{type(self).__name__} has no update_exactly method")

    @property
    def can_be_exact(self) -> bool:
        """A subclass that builds another optimizer must not inherit this one's update."""
        namespaces = (vars(kind) for kind in type(self).__mro__[:-1])
        nearest = next(ns for ns in namespaces if "build" in ns or "update_exactly" in ns)
        if "update_exactly" not in nearest:
            return False
        return nearest["update_exactly"] is not Optimizer.update_exactly

    def after_update(self, rate: float, run: Any) -> None:
        """Like the hook of this name. Update whole matrices here, through `run.trained`."""

    @property
    def moments(self) -> int:
        """How many numbers it keeps for each trained weight."""
        return 2

    @property
    def state_bytes(self) -> float:
        """The bytes of device memory that its state takes for each trained weight."""
        return 4 * self.moments

    def estimate(self, cost: Any, run: Any) -> None:
        """Like the hook of this name. Add the memory and traffic of `after_update` to a plan."""

    def unrounded(self) -> Optimizer:
        """The optimizer that `verify` runs in place of this one, if `rounding` is set."""
        return self

    def reference(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        """The optimizer of `verify`'s plain loop."""
        return self.build(groups)

    def notes(self, config: Any, device: str) -> list[str]:
        """Lines to show at the start."""
        return []


@dataclass(frozen=True)
class Schedule(Member):
    """A subclass is a frozen dataclass, whose fields become `schedule.*`."""

    name: str = option("cosine", "Which learning-rate schedule.")
    warmup_steps: int = option(0, "Steps of linear warm-up from 0.", minimum=0)
    warmup_ratio: float | None = option(
        None,
        "The warm-up as a share of the run's first length. The last of the two keys wins.",
        minimum=0,
        maximum=1,
    )

    def rate(self, peak: float, step: int) -> float:
        """The learning rate of a step, counted from 1. A warm-up starts at its lowest rate."""
        done = step - 1
        if done < self.warmup_steps:
            return peak * done / self.warmup_steps
        return self.after_warmup(peak, done - self.warmup_steps)

    def after_warmup(self, peak: float, done: int) -> float:
        """The rate once `done` steps have followed the warm-up."""
        raise NotImplementedError(f"{type(self).__name__} has no after_warmup method")

    def settled(self, steps: int) -> Self:
        """A copy with unset lengths fixed, so that extending the run does not move the curve."""
        return self

    def stretched(self, steps: int) -> Self:
        """The schedule for a run extended to `steps`, if this one's rate has decayed to 0."""
        return self
