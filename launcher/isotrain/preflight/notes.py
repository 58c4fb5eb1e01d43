"""What a run says about itself before it starts."""

from collections.abc import Iterator
from typing import Any

from isotrain.config.schema import Config
from isotrain.distributed.splits.moe_aux_loss import is_balanced
from isotrain.model.config_overrides import is_keyed, is_random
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


def random_exceptions(config: Config, model_config: Any, facts: ModelFacts) -> list[str]:
    """The noise in this run that does not follow the example."""
    settings = model_config.get_text_config().to_dict()
    heads = not config.task.generates
    dropout = [key for key, value in settings.items() if is_random(key, value, heads)]
    reasons, fused = [], facts.device == "cuda" and facts.attention != "eager"
    if noise := [key for key in dropout if not is_keyed(key, False)]:
        reasons.append(f"random masks (model.config: {', '.join(noise)})")
    if any(key not in noise and not is_keyed(key, fused) for key in dropout):
        reasons.append("the masks that fused attention draws (model.attention=eager avoids it)")
    return reasons


def exception_notes(config: Config, model_config: Any, facts: ModelFacts) -> list[str]:
    """The parts of this run whose result does depend on the layout."""
    if config.train.exact:
        return []
    reasons = random_exceptions(config, model_config, facts)
    balance = getattr(model_config.get_text_config(), "output_router_logits", False)
    if balance and not is_balanced(model_config):
        reasons.append("the experts' balance loss")
    if config.optimizer.rounding:
        reasons.append(config.optimizer.rounding)
    if config.train.precision != "fp32":
        reasons.append(f"{config.train.precision} rounding")
    return [f"Another layout would differ slightly, through {'; '.join(reasons)}."] * bool(reasons)


def precision_notes(skeleton: Any, config: Config) -> list[str]:
    precision, names = config.train.precision, (name for name, _ in skeleton.named_parameters())
    return [
        f"transformers keeps some weights of this model in fp32, such as {name}. Here all are used "
        f"in {precision}; train.precision=fp32 avoids that."
        for name in kept_in_fp32(skeleton, names, DTYPES[precision])[:1]
    ]
