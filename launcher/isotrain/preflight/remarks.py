"""What a run says about itself before it starts."""

from typing import Any

from isotrain.checkpoint.catalog import Checkpoint
from isotrain.config.schema import Config
from isotrain.job import Agreement, ModelFacts


def layout_notes(config: Config, facts: ModelFacts, agreement: Agreement) -> list[str]:
    parallel, ranks = config.parallel, config.cluster.world_size
    splits = {
        "data": config.data_parallel,
        "tensor": parallel.tensor,
        "pipeline": parallel.pipeline,
    }
    split = " x ".join(f"{name} {degree}" for name, degree in splits.items() if degree > 1)
    where = f"{ranks} {facts.device} rank{'s' * (ranks > 1)}" + (f" ({split})" if split else "")
    return [
        f"Training {facts.parameters / 1e6:,.1f}M parameters in {config.train.precision} for "
        f"{agreement.steps:,} steps of {config.train.global_batch} rows, on {where} with "
        f"ZeRO-{parallel.zero}.",
        f"Plugins, in order: {', '.join(agreement.plugins) or 'none'}.",
        *(f"{name} stands down: {reason}" for name, reason in agreement.stood_down.items()),
    ]


def resume_notes(checkpoint: Checkpoint | None) -> list[str]:
    if checkpoint is None:
        return []
    notes = [f"Resuming after step {checkpoint.step}."]
    if chosen := checkpoint.manifest["chosen_step"]:
        notes.append(
            f"A plugin chose step {chosen} for model/, which holds unless one chooses again. "
            "`isotrain export --step` gives any other."
        )
    return notes


def exception_notes(config: Config, model_config: Any) -> list[str]:
    """The parts of this run whose result does depend on the layout."""
    settings = model_config.get_text_config().to_dict()
    dropout = [
        key
        for key, value in settings.items()
        if ("dropout" in key or key.endswith("pdrop"))
        and not key.startswith(("summary_", "classifier_"))
        and isinstance(value, float)
        and value > 0
    ]
    reasons = []
    if dropout:
        reasons.append(f"dropout masks (model.config: {', '.join(dropout)})")
    if settings.get("output_router_logits"):
        reasons.append("the experts' balance loss")
    if config.optimizer.name == "adamw_8bit":
        reasons.append("8-bit Adam's blocks")
    if config.train.precision != "fp32":
        reasons.append(f"{config.train.precision} rounding")
    return [f"Another layout would differ slightly, through {'; '.join(reasons)}."] * bool(reasons)
