"""The `optimizer` and `schedule` groups. A `name` key selects the member."""

from dataclasses import dataclass

from isotrain.config.options import option


@dataclass(frozen=True)
class OptimizerConfig:
    name: str = option("adamw", "Which optimizer.")
    lr: float = option(5e-5, "Peak learning rate.", minimum=0)
    weight_decay: float = option(0.0, "Weight decay. Biases and norms do not decay.", minimum=0)


@dataclass(frozen=True)
class AdamWConfig(OptimizerConfig):
    betas: tuple[float, float] = option((0.9, 0.999), "Adam's decay rates.", minimum=0, below=1)
    eps: float = option(1e-8, "Adam's epsilon.", above=0)


@dataclass(frozen=True)
class SgdConfig(OptimizerConfig):
    momentum: float = option(0.0, "SGD's momentum.", minimum=0, below=1)


@dataclass(frozen=True)
class ScheduleConfig:
    name: str = option("cosine", "Which learning-rate schedule.")
    warmup_steps: int = option(0, "Steps of linear warm-up from 0.", minimum=0)


_STRETCH = "Stretch the schedule over this many steps. Set when added steps would have a rate of 0."


@dataclass(frozen=True)
class DecayConfig(ScheduleConfig):
    min_lr: float = option(0.0, "The learning rate at the end of the decay, and after.", minimum=0)
    decay_steps: int | None = option(
        None, "Steps until `min_lr`, warm-up included. Default: the run's first length.", minimum=1
    )
    stretch_steps: int | None = option(None, _STRETCH, minimum=1)


@dataclass(frozen=True)
class WsdConfig(ScheduleConfig):
    min_lr: float = option(0.0, "The learning rate at the end of the decay, and after.", minimum=0)
    decay_steps: int | None = option(
        None, "Length of the final decay. Default: a tenth of the run's first length.", minimum=1
    )
    stable_steps: int | None = option(
        None, "Steps at the peak. Default: the rest of the run's first length.", minimum=0
    )
    stretch_steps: int | None = option(None, _STRETCH, minimum=1)


OPTIMIZERS: dict[str, type[OptimizerConfig]] = {
    "adamw": AdamWConfig,
    "adamw_8bit": AdamWConfig,
    "sgd": SgdConfig,
}
SCHEDULES: dict[str, type[ScheduleConfig]] = {
    "cosine": DecayConfig,
    "linear": DecayConfig,
    "constant": ScheduleConfig,
    "wsd": WsdConfig,
}
