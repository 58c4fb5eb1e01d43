"""How rows become a rank's micro-batches and a loss's denominator, as the plugins have it."""

from functools import partial

from isotrain.batches.loader import GlobalBatch, Loader
from isotrain.context.run import Run
from isotrain.data.rows import Rows


def loader(run: Run, rows: Rows, micro_batch: int) -> Loader:
    transform = partial(run.plugins.chain, "transform_batch", "batch", run=run)
    return Loader(
        rows,
        run.grid,
        micro_batch,
        lambda rows: transform(batch=run.collator(rows)),
        lambda lengths: run.hook.split_batch(lengths=lengths, run=run),
        run.micro_tokens,
        # With a mask, long rows stay apart.
        joined=run.plugins.declare("JOINS_ROWS") and run.attention != "mask",
    )


def denominator(run: Run, batch: GlobalBatch) -> float:
    rows, tokens = len(batch.indices), batch.targets
    chosen = run.hook.loss_denominator(rows=rows, tokens=tokens, run=run)
    return float(run.task.denominator(rows, tokens) if chosen is None else chosen)
