"""The evaluation loop, for training on any layout and for `isotrain eval`."""

from collections.abc import Mapping
from typing import Any

from isotrain.data.rows import Rollout, Rows, mean_metrics
from isotrain.runtime.feeds.choice import evaluation_feed
from isotrain.runtime.run import Run, StopSignalled
from isotrain.training.generation_metrics import generation_metrics


def evaluate(run: Run, sets: Mapping[str, Rows]) -> dict[str, Any]:
    """The loss over all the sets, and that of each named one. Every rank must call this."""
    grid, objective, named = run.grid, run.objective, {}
    all_loss = all_weight = 0.0
    all_tokens, rollouts = 0, []
    for name, rows in sets.items():
        feed = evaluation_feed(run, name, rows)
        loss = weight = 0.0
        for number in feed.steps:
            batch = feed.batch(number)
            run.phase(f"step {run.step}, evaluation batch {number}")
            local_loss = run.engine.evaluate(objective.prepare(feed, batch).micro_batches)
            added, stop = grid.add_up(local_loss if grid.counts_loss else 0, run.stop_signalled())
            if stop:
                raise StopSignalled
            loss, weight = loss + added, weight + objective.denominator(batch)
            all_tokens += batch.targets
            if batch.rollout:
                rollouts.append(Rollout([], metrics=batch.rollout.metrics))
        if name:
            named[f"eval_loss/{name}"] = loss / (weight or 1.0)
        all_loss, all_weight = all_loss + loss, all_weight + weight
    task_metrics = mean_metrics(rollouts) | objective.take_metrics(all_weight or 1.0)
    named |= {f"eval_{name}": value for name, value in task_metrics.items()}
    named |= generation_metrics(run, sets)
    return {"eval_loss": all_loss / (all_weight or 1.0), "eval_tokens": all_tokens, **named}
