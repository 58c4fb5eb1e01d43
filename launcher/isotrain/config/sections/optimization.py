"""What a member of the `optimizer` or the `schedule` group is. A `name` key selects one."""

from __future__ import annotations

from dataclasses import dataclass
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

    # What makes its result differ slightly between layouts, if anything does.
    rounding: ClassVar[str | None] = None
    # Whether `reference` rounds as it does, so that `verify` need not replace it.
    reference_rounds: ClassVar[bool] = False
    # `verify` trains at a rate in this range, where steps stand clear of rounding.
    verify_rates: ClassVar[tuple[float, float]] = (1e-4, 1e-3)

    def regroup(self, groups: list[dict[str, Any]], run: Any) -> list[dict[str, Any]]:
        """Divide the groups further, before `build`. ZeRO joins a group's parameters into one."""
        return groups

    def build(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        """It must work element by element, since ZeRO hands it flat shards."""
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
        kinds = (vars(kind) for kind in type(self).__mro__[:-1])
        own = next(kind for kind in kinds if "build" in kind or "update_exactly" in kind)
        return "update_exactly" in own and own["update_exactly"] is not Optimizer.update_exactly

    def after_update(self, rate: float, run: Any) -> None:
        """What needs whole matrices goes here, through `run.trained`. It is like the hook."""

    @property
    def moments(self) -> int:
        """How many numbers it keeps for each trained weight."""
        return 2

    @property
    def state_bytes(self) -> float:
        """The bytes of device memory that its state takes for each trained weight."""
        return 4 * self.moments

    def estimate(self, cost: Any, run: Any) -> None:
        """Add to a plan what `after_update` holds and sends. It is like the hook."""

    def unrounded(self) -> Optimizer:
        """What `verify` runs in its place, if `rounding` is set."""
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
        """The rate that a step (from 1) applies. With a warm-up, the first step's is its lowest."""
        done = step - 1
        if done < self.warmup_steps:
            return peak * done / self.warmup_steps
        return self.after_warmup(peak, done - self.warmup_steps)

    def after_warmup(self, peak: float, done: int) -> float:
        """The rate once `done` steps have followed the warm-up."""
        raise NotImplementedError(f"{type(self).__name__} has no after_warmup method")

    def settled(self, steps: int) -> Self:
        """With its open lengths fixed, so that extending the run later does not move the curve."""
        return self

    def stretched(self, steps: int) -> Self:
        """For a run that is extended to `steps`, and would learn nothing more as it stands."""
        return self
