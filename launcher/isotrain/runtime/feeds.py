"""How rows become a rank's micro-batches and a loss's denominator, as the plugins have it."""

import copy
from collections.abc import Callable, Sequence
from functools import partial

from isotrain.data.batches.collate import MicroBatch
from isotrain.data.batches.order import Order
from isotrain.data.rows import IGNORE, Rows
from isotrain.runtime.contracts import broken_contract
from isotrain.runtime.loader import GlobalBatch, Loader
from isotrain.runtime.run import Run
from isotrain.support.machine import usable_cores

_MOST_THREADS = 8  # Each holds a step's pixels.

# Runs micro-batches without gradients, and returns this rank's summed loss.
SummedLoss = Callable[[Sequence[MicroBatch]], float]


class Interrupted(Exception):
    """The run was asked to stop in the middle of a pass over some rows."""


def training_order(run: Run, rows: Rows) -> Order:
    train = run.config.train
    shuffle = run.config.data.shuffle and rows is not run.stream  # A stream shuffles itself.
    return Order(len(rows), train.global_batch, train.seed, shuffle)


def evaluation_order(run: Run, rows: Rows) -> Order:
    size = run.config.train.global_batch
    if not run.task.has_baseline:  # The size is then of no consequence, so no rank need idle.
        size = max(size, run.grid.by_rows.data_ranks)
    return Order(len(rows), size, seed=0, shuffle=False)


def loader(run: Run, rows: Rows, micro_batch: int) -> Loader:
    return Loader(
        rows,
        run.grid.by_rows,
        micro_batch,
        lambda rows: run.own_part(_transformed(run, run.collator(rows))),
        partial(_split, run),
        run.micro_tokens,
        # With a mask, long rows stay apart.
        joined=run.plugins.declare("JOINS_ROWS") and run.attention != "mask",
        examples_per_row=run.task.examples_per_row,
        threads=_threads(run),
        splitter=" or ".join(run.plugins.third_party_implementers("split_batch")),
    )


def _transformed(run: Run, batch: MicroBatch) -> MicroBatch:
    def check(plugin: str, result: MicroBatch) -> None:
        found = int((run.task.targets(result.labels) != IGNORE).sum())
        # The loss is divided by the stored count, unless a plugin gives a denominator.
        if found != batch.targets and not run.plugins.implementers("loss_denominator"):
            fault = (
                f"it must keep a batch's {batch.targets:,} labelled tokens, by which the loss is "
                f"divided, and left {found:,}. To choose the tokens that train, give a Shape in "
                "data_shapes"
            )
            raise broken_contract(plugin, "transform_batch", fault)

    return run.plugins.chain("transform_batch", "batch", check=check, batch=batch, run=run)


def _threads(run: Run) -> int:
    """One thread prepares far fewer images than a GPU trains on. Pillow lets go of the GIL."""
    # A third party may count on getting the batches one at a time, and in order.
    hooked = any(map(run.plugins.third_party_implementers, ("transform_batch", "split_batch")))
    if run.device.type != "cuda" or not (run.data and run.data.image_tokens) or hooked:
        return 1
    cores = usable_cores() // run.grid.devices
    return run.config.data.workers or max(1, min(cores, _MOST_THREADS))


def _split(run: Run, lengths: Sequence[int]) -> Sequence[int] | None:
    """A plugin deals the rows out by data rank, so it gets the grid in which those take rows."""
    if run.grid.by_rows is not run.grid:
        run = copy.copy(run)
        run.grid = run.grid.by_rows
    return run.hook.split_batch(lengths=lengths, run=run)


def denominator(run: Run, batch: GlobalBatch) -> float:
    rows, tokens = len(batch.indices), batch.targets
    chosen = run.hook.loss_denominator(rows=rows, tokens=tokens, run=run)
    return float(run.task.denominator(rows, tokens) if chosen is None else chosen)
