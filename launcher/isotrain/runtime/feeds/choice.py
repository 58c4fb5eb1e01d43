"""Chooses the feed for a set of rows."""

from typing import Any

from isotrain.data.batches.order import RowOrder
from isotrain.data.rows import PreparedData, Rows
from isotrain.runtime.feeds.feed import Feed
from isotrain.runtime.feeds.rollout_feed import RolloutFeed
from isotrain.runtime.feeds.stream_feed import StreamFeed
from isotrain.runtime.run import Run


def training_feed(run: Run, data: PreparedData, manifest: dict[str, Any]) -> Feed:
    """The feed of the steps that are left. `manifest` is empty unless the run resumes."""
    steps = range(run.step + 1, run.steps + 1)
    if data.stream:
        return StreamFeed(run, data, steps, manifest)
    order = RowOrder.for_training(data, run.config)
    if run.task.has_rollout:
        return RolloutFeed(run, "train", data.train, order, steps, manifest.get("rollout"))
    return Feed(run, "train", data.train, order, steps)


def evaluation_feed(run: Run, name: str, rows: Rows) -> Feed:
    """One pass over a held-out set, in its own order."""
    size = run.config.train.global_batch
    if not (run.task.has_baseline or run.task.has_rollout or run.task.takes_batch):
        # No row depends on the others of its batch, so the batch can give every rank some.
        size = max(size, run.grid.by_rows.data_ranks)
    order = RowOrder(len(rows), size, seed=0, shuffle=False)
    kind = RolloutFeed if run.task.has_rollout else Feed
    return kind(run, f"eval/{name}", rows, order, range(1, order.steps_per_epoch + 1))
