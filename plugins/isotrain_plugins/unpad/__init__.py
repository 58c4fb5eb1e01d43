"""Joins a micro-batch's rows end to end, so that no arithmetic is spent on padding."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING, Any

from isotrain import NotNeeded, hookimpl

if TYPE_CHECKING:
    from torch import nn

    from isotrain import Config, MicroBatch, ModelFacts, Run

API_VERSION = 1
ENABLED = "auto"
LAYOUT_ONLY = True
ORDER = 200  # after the plugins that work on whole rows
JOINS_ROWS = True

_LEAST_PADDING = 0.05  # below this share, attending example by example costs more than it saves
_LONGEST_MASKED = 8192  # tokens, for a model that builds a full length x length attention mask


@hookimpl
def stand_down(config: Config, facts: ModelFacts, probe: Any) -> str | None:
    if facts.encoder_decoder:
        return NotNeeded("an encoder-decoder does not keep the examples of one row apart")
    if not config.task.aligned:
        return _why_layers_stay_padded(config, facts, probe)
    if config.task.takes_logits:
        return NotNeeded(f"the loss of task={config.task.name} takes the rows as they are")
    if facts.images:
        return NotNeeded("an image's mask and positions need a whole row")
    if facts.keeps_examples_apart is False:
        return "this model does not keep the examples of one row apart"
    if facts.attention not in (None, "sdpa", "eager") and "flash" not in str(facts.attention):
        return f"it works with sdpa, eager and flash attention, not {facts.attention}"
    if config.train.compile:
        return "train.compile would compile anew for each mix of lengths"
    if config.plugins.unpad.enabled is not True and facts.third_party_changes:
        return f"{facts.third_party_changes[0]} may expect one row per example"
    return None


def _why_layers_stay_padded(config: Config, facts: ModelFacts, probe: Any) -> str | None:
    from isotrain_plugins.unpad.layers import check_layers

    if facts.attention not in (None, "sdpa", "eager"):
        return NotNeeded(f"it joins an encoder's lines for sdpa and eager, not {facts.attention}")
    if config.train.compile or config.parallel.sequence:
        return NotNeeded("train.compile and parallel.sequence need the padded shapes")
    if facts.model_config.get("output_router_logits"):
        return NotNeeded("the experts' balance loss needs the padded shapes")
    if config.plugins.unpad.enabled is not True and facts.third_party_changes:
        return f"{facts.third_party_changes[0]} may expect one row per example"
    if probe is None:
        return None if facts.planning else NotNeeded("no small copy of the model can be tried")
    check = check_layers(probe)
    return None if check.ok else NotNeeded(f"this model needs its padding: {check.detail}")


@hookimpl
def transform_model(model: nn.Module, run: Run) -> None:
    # A plan keeps the padding, since the costliest micro-batch has none to remove.
    if run.purpose == "train" and not run.task.aligned:
        from isotrain_plugins.unpad.layers import unpad_layers

        unpad_layers(model, _counts(run))


@hookimpl
def transform_batch(batch: MicroBatch, run: Run) -> MicroBatch | None:
    from isotrain_plugins.unpad.joining import joined

    if not run.task.aligned:
        return None
    padded, real = batch.labels.numel(), sum(map(sum, batch.segments))
    result = joined(batch, run) if _worth_joining(batch, padded, real, run) else batch
    _counts(run).update(real=real, padded=padded, computed=result.labels.numel())
    return result


def _worth_joining(batch: MicroBatch, padded: int, real: int, run: Run) -> bool:
    if batch.rows < 2 or real == padded:
        return False
    if run.attention == "mask":
        limit = getattr(run.description.config, "max_position_embeddings", None)
        if real > min(_LONGEST_MASKED, limit or _LONGEST_MASKED):
            return False
    by_example = run.attention in ("by_example", "mask") and "position_ids" not in batch.inputs
    # With `micro_tokens`, a micro-batch is sized by its real tokens, and has no room for padding.
    return not by_example or bool(run.micro_tokens) or padded - real >= _LEAST_PADDING * padded


@hookimpl
def report(run: Run) -> dict[str, Any]:
    counts = _counts(run)
    return {
        "real_tokens": counts["real"],
        "positions_computed": counts["computed"],
        "baseline": {
            "what": "each micro-batch padded to its longest row",
            "positions_computed": counts["padded"],
        },
    }


def _counts(run: Run) -> Counter[str]:
    counts: Counter[str] = run.state("unpad").setdefault("counts", Counter())
    return counts
