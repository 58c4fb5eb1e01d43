"""The learning rate of each step, with the values of transformers' schedules."""

import dataclasses
import math

from isotrain.config.sections.optimization import DecayConfig, ScheduleConfig, WsdConfig


def settled(schedule: ScheduleConfig, steps: int) -> ScheduleConfig:
    """Fix the open lengths, so that extending the run later does not move the curve."""
    if isinstance(schedule, DecayConfig):
        return dataclasses.replace(schedule, decay_steps=schedule.decay_steps or steps)
    if isinstance(schedule, WsdConfig):
        after_warmup, stable = steps - schedule.warmup_steps, schedule.stable_steps
        decay = schedule.decay_steps or max(
            1, steps // 10 if stable is None else after_warmup - stable
        )
        if stable is None:
            stable = max(0, after_warmup - decay)
        return dataclasses.replace(schedule, decay_steps=decay, stable_steps=stable)
    return schedule


def extended(schedule: ScheduleConfig, planned: int, steps: int) -> ScheduleConfig:
    """Stretched over the new length, as Trainer would, if no added step would learn otherwise."""
    spent = steps > planned and learning_rate(schedule, 1.0, planned + 1) == 0
    if spent and isinstance(schedule, DecayConfig | WsdConfig):
        return dataclasses.replace(schedule, stretch_steps=steps)
    return schedule


def learning_rate(schedule: ScheduleConfig, peak: float, step: int) -> float:
    """The rate that a step (from 1) applies. With a warm-up, the first step's is its lowest."""
    done, warmup = step - 1, schedule.warmup_steps
    if isinstance(schedule, WsdConfig):
        floor = schedule.min_lr
        if done < warmup:
            return floor + (peak - floor) * done / warmup
        start, length = warmup + (schedule.stable_steps or 0), schedule.decay_steps or 1
        start = max(start, (schedule.stretch_steps or 0) - length)
    elif done < warmup:
        return peak * done / warmup
    elif isinstance(schedule, DecayConfig):
        floor, start = schedule.min_lr, warmup
        length = max(1, (schedule.stretch_steps or schedule.decay_steps or 1) - warmup)
    else:
        return peak
    progress = min(1.0, max(0.0, (done - start) / length))
    left = 1 - progress if schedule.name == "linear" else (1 + math.cos(math.pi * progress)) / 2
    return floor + (peak - floor) * left
