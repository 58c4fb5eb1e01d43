"""The evaluation loop, for training on any layout and for `isotrain eval`."""

from collections.abc import Callable, Mapping
from typing import Any

from isotrain.data.rows import Rows
from isotrain.objectives.reference_logprobs import Reference
from isotrain.objectives.task_loss import take_metrics
from isotrain.runtime.feeds import (
    Interrupted,
    SummedLoss,
    denominator,
    evaluation_order,
    loader,
)
from isotrain.runtime.run import Run
from isotrain.training.generation_metrics import scores


def evaluate(
    run: Run,
    sets: Mapping[str, Rows],
    micro_batch: int,
    summed_loss: SummedLoss,
    stop_requested: Callable[[], bool] = lambda: False,
) -> dict[str, Any]:
    """The loss over all the sets, and that of each named one. Every rank must call this."""
    grid, named = run.grid, {}
    all_loss = all_weight = 0.0
    all_tokens = 0
    for name, rows in sets.items():
        reference = Reference.for_evaluation(run, name, rows, micro_batch)
        order = evaluation_order(run, rows)
        requests = map(order.step_rows, range(1, order.steps_per_epoch + 1))
        loss = weight = 0.0
        for number, batch in enumerate(loader(run, rows, micro_batch).ahead(requests), 1):
            run.phase(f"step {run.step}, evaluation batch {number}")
            own = summed_loss(reference.attached(batch, summed_loss).micro_batches)
            added, stop = grid.add_up(own if grid.counts_loss else 0, stop_requested())
            if stop:
                raise Interrupted
            loss, weight = loss + added, weight + denominator(run, batch)
            all_tokens += batch.targets
        if name:
            named[f"eval_loss/{name}"] = loss / (weight or 1.0)
        all_loss, all_weight = all_loss + loss, all_weight + weight
    named |= take_metrics(run, all_weight or 1.0, "eval_")
    named |= scores(run, sets, stop_requested)
    return {"eval_loss": all_loss / (all_weight or 1.0), "eval_tokens": all_tokens, **named}
