"""The notes that are printed before a run starts."""

from collections.abc import Iterator
from typing import Any

from isotrain.config.schema import Config
from isotrain.model.skeleton import DTYPES, kept_in_fp32
from isotrain.runtime.job import Agreement, ModelFacts, NotNeeded
from isotrain.support.quantities import counted
from isotrain.training.checkpoint.catalog import Checkpoint


def layout_notes(config: Config, facts: ModelFacts, agreement: Agreement) -> list[str]:
    parallel, ranks = config.parallel, config.cluster.world_size
    split = " x ".join(f"{name} {degree}" for name, degree in config.degrees.items() if degree > 1)
    where = counted(ranks, f"{facts.device} rank") + (f" ({split})" if split else "")
    return [
        f"Training in {config.train.precision} for "
        f"{counted(agreement.steps, 'step')} of {counted(config.train.global_batch, 'row')}, "
        f"on {where} with ZeRO-{parallel.zero}.",
        f"Plugins, in order: {', '.join(agreement.plugins) or 'none'}.",
        *stand_down_notes(agreement),
    ]


def stand_down_notes(agreement: Agreement) -> list[str]:
    return [
        f"{name} stands down: {reason}"
        for name, reason in agreement.stood_down.items()
        if not isinstance(reason, NotNeeded)
    ]


def schedule_notes(config: Config, steps: int, earlier: Config | None) -> Iterator[str]:
    stretch, warmup = getattr(config.schedule, "stretch_steps", None), config.schedule.warmup_steps
    if earlier and stretch and stretch != getattr(earlier.schedule, "stretch_steps", None):
        yield (
            "The added steps would have a learning rate of 0, so the schedule is stretched over "
            f"{stretch:,} steps."
        )
    if warmup >= steps:
        yield (
            f"Warning: schedule.warmup_steps={warmup} outlasts the run's {steps:,} "
            f"steps, so the rate never reaches optimizer.lr={config.optimizer.lr:g}."
        )


def resume_notes(checkpoint: Checkpoint) -> Iterator[str]:
    yield f"Resuming after step {checkpoint.step}."
    if chosen := checkpoint.manifest["chosen_step"]:
        yield (
            f"A plugin chose step {chosen} for model/, which holds unless one chooses again. "
            "`isotrain export --step` gives any other."
        )


def precision_notes(skeleton: Any, config: Config) -> list[str]:
    precision, names = config.train.precision, (name for name, _ in skeleton.named_parameters())
    return [
        f"transformers keeps some weights of this model in fp32, such as {name}. Here all are used "
        f"in {precision}; train.precision=fp32 avoids that."
        for name in kept_in_fp32(skeleton, names, DTYPES[precision])[:1]
    ]
