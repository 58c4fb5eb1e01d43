"""Joins a micro-batch's rows end to end, so that no arithmetic is spent on padding."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING, Any

from isotrain import hookimpl

if TYPE_CHECKING:
    from isotrain import Config, MicroBatch, ModelFacts, Run

API_VERSION = 1
ENABLED = "auto"
LAYOUT_ONLY = True
ORDER = 200  # after the plugins that work on whole rows

_LEAST_PADDING = 0.05  # below this share, attending example by example costs more than it saves
_LONGEST = 8192  # the model builds a mask of this many tokens squared


@hookimpl
def stand_down(config: Config, facts: ModelFacts) -> str | None:
    if facts.encoder_decoder or facts.keeps_examples_apart is False:
        return "this model does not keep the examples of one row apart"
    if facts.attention not in (None, "sdpa"):
        return f"it works with sdpa attention, not {facts.attention}"
    if config.parallel.sequence:
        return "parallel.sequence needs lengths that the tensor degree divides"
    if config.train.compile:
        return "train.compile would compile anew for each mix of lengths"
    if config.plugins.unpad.enabled is True:
        return None
    if facts.device != "cpu":
        return "its speed is unmeasured on a GPU"
    if config.parallel.tensor * config.parallel.pipeline > 1:
        return "its speed is unmeasured on a split model"
    if facts.third_party_changes:
        return f"{facts.third_party_changes[0]} may expect one row per example"
    return None


@hookimpl
def before_training(run: Run) -> None:
    from isotrain_plugins.unpad.attention import attend_by_example

    limit = getattr(run.description.config, "max_position_embeddings", None)
    state = run.state("unpad")
    state["longest"] = min(_LONGEST, limit or _LONGEST)
    state["counts"] = Counter()
    state["restore"] = attend_by_example()


@hookimpl
def transform_batch(batch: MicroBatch, run: Run) -> MicroBatch | None:
    from isotrain_plugins.unpad.joining import joined

    state = run.state("unpad")
    padded, real = batch.labels.numel(), sum(map(sum, batch.segments))
    packed = "position_ids" in batch.inputs
    worth_it = batch.rows > 1 and (packed or padded - real >= _LEAST_PADDING * padded)
    join = worth_it and real <= state["longest"]
    state["counts"].update(real=real, padded=padded, computed=real if join else padded)
    return joined(batch) if join else None


@hookimpl
def report(run: Run) -> dict[str, Any]:
    counts = run.state("unpad")["counts"]
    return {
        "real_tokens": counts["real"],
        "positions_computed": counts["computed"],
        "baseline": {
            "what": "each micro-batch padded to its longest row",
            "positions_computed": counts["padded"],
        },
    }


@hookimpl
def close(run: Run) -> None:
    if restore := run.state("unpad").pop("restore", None):
        restore()
