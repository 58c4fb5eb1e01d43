"""How rows become a rank's micro-batches and a loss's denominator, as the plugins have it."""

from isotrain.batches.loader import GlobalBatch, Loader
from isotrain.context.manager import Plugins
from isotrain.context.run import Run
from isotrain.data.rows import Rows


def loader(run: Run, plugins: Plugins, rows: Rows, micro_batch: int) -> Loader:
    return Loader(
        rows,
        run.grid,
        micro_batch,
        lambda rows: plugins.chain("transform_batch", "batch", batch=run.collator(rows), run=run),
        lambda lengths: plugins.hook.split_batch(lengths=lengths, run=run),
        run.micro_tokens,
        # With a mask, long rows stay apart.
        joined=plugins.declare("JOINS_ROWS") and run.attention != "mask",
    )


def denominator(run: Run, plugins: Plugins, batch: GlobalBatch) -> float:
    rows, tokens = len(batch.indices), batch.targets
    chosen = plugins.hook.loss_denominator(rows=rows, tokens=tokens, run=run)
    return float(run.task.denominator(rows, tokens) if chosen is None else chosen)
