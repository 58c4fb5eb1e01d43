"""The built-in members of the `schedule` group, with the values of transformers' schedules."""

import math
from dataclasses import dataclass, replace
from typing import Self

from isotrain import Config, Schedule, option

_STRETCH = "Stretch the schedule over this many steps. Set when added steps would have a rate of 0."


@dataclass(frozen=True)
class Constant(Schedule):
    """Warm-up, then the peak rate."""

    def after_warmup(self, peak: float, done: int) -> float:
        return peak


@dataclass(frozen=True)
class Cosine(Schedule):
    """Warm-up, then half a cosine down to min_lr."""

    min_lr: float = option(0.0, "The learning rate at the end of the decay, and after.", minimum=0)
    decay_steps: int | None = option(
        None, "Steps until `min_lr`, warm-up included. Default: the run's first length.", minimum=1
    )
    stretch_steps: int | None = option(None, _STRETCH, minimum=1)

    def after_warmup(self, peak: float, done: int) -> float:
        progress = min(1.0, max(0.0, self._progress(done)))
        return self.min_lr + (peak - self.min_lr) * self._share_left(progress)

    def settled(self, steps: int) -> Self:
        return replace(self, decay_steps=self.decay_steps or steps)

    def stretched(self, steps: int) -> Self:
        return replace(self, stretch_steps=steps)

    def check(self, config: Config) -> list[str]:
        if self.min_lr <= config.optimizer.lr:
            return []
        return [
            f"schedule.min_lr={self.min_lr:g} is above optimizer.lr={config.optimizer.lr:g}, so the"
            " rate would rise. Lower schedule.min_lr."
        ]

    def _progress(self, done: int) -> float:
        return done / max(1, (self.stretch_steps or self.decay_steps or 1) - self.warmup_steps)

    def _share_left(self, progress: float) -> float:
        return (1 + math.cos(math.pi * progress)) / 2


@dataclass(frozen=True)
class Linear(Cosine):
    """Warm-up, then a straight line down to min_lr."""

    def _share_left(self, progress: float) -> float:
        return 1 - progress


@dataclass(frozen=True)
class WarmupStableDecay(Cosine):
    """Warm-up, a stable stretch at the peak, then a decay to min_lr."""

    decay_steps: int | None = option(
        None, "Length of the final decay. Default: a tenth of the run's first length.", minimum=1
    )
    stable_steps: int | None = option(
        None, "Steps at the peak. Default: the rest of the run's first length.", minimum=0
    )

    def rate(self, peak: float, step: int) -> float:
        if step <= self.warmup_steps:  # transformers starts this warm-up at the floor
            return self.min_lr + (peak - self.min_lr) * (step - 1) / self.warmup_steps
        return super().rate(peak, step)

    def settled(self, steps: int) -> Self:
        after_warmup, stable = steps - self.warmup_steps, self.stable_steps
        decay = self.decay_steps or max(1, steps // 10 if stable is None else after_warmup - stable)
        if stable is None:
            stable = max(0, after_warmup - decay)
        return replace(self, decay_steps=decay, stable_steps=stable)

    def _progress(self, done: int) -> float:
        length = self.decay_steps or 1
        stretched = (self.stretch_steps or 0) - self.warmup_steps - length
        return (done - max(self.stable_steps or 0, stretched)) / length
