"""The plain PyTorch loop. Each example runs alone: nothing is padded, packed, split or reduced.

It shares no loss, split or reduction code with the engine, and a test keeps it so.
"""

import time
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch.nn.functional import cross_entropy

from isotrain.batches.collate import MicroBatch
from isotrain.context.manager import Plugins
from isotrain.context.run import Run
from isotrain.data.rows import IGNORE, Row

Rows = list[Row]


def plain_loop(
    run: Run, plugins: Plugins, optimizer: Any, batches: list[Rows], held_out: dict[str, Rows]
) -> Iterator[dict[str, Any]]:
    """Yields each step's metrics. The rate falls linearly, to half by the end of the run."""
    trained = [parameter for parameter in run.model.parameters() if parameter.requires_grad]
    peaks = [group["lr"] for group in optimizer.param_groups]
    for step, rows in enumerate(batches, 1):
        started, decay = time.perf_counter(), 1 - (step - 1) / (2 * run.steps)
        for group, peak in zip(optimizer.param_groups, peaks, strict=True):
            group["lr"] = peak * decay
        run.model.train()
        for parameter in trained:
            parameter.grad = torch.zeros_like(parameter)
        with ExitStack() as stack:
            for context in plugins.hook.wrap_step(run=run):
                stack.enter_context(context)
            loss, tokens = _mean_loss(run, plugins, rows)
        norm = torch.nn.utils.clip_grad_norm_(trained, run.config.train.clip or float("inf"))
        optimizer.step()
        run.step, rate = step, run.config.optimizer.lr * decay
        with run.trained.updating():
            run.config.optimizer.after_update(rate, run)
            plugins.hook.after_update(rate=rate, run=run)
        metrics = {"step": step, "loss": loss, "grad_norm": norm.item(), "tokens": tokens}
        metrics["lr"] = rate
        metrics["input_tokens"] = sum(len(row.input_ids) for row in rows)
        metrics["step_seconds"] = time.perf_counter() - started
        if held_out and (step % (run.config.eval.every or step) == 0 or step == len(batches)):
            metrics |= _evaluation(run, plugins, held_out)
            plugins.hook.after_evaluation(metrics=metrics, run=run)
        plugins.hook.after_step(metrics=metrics, run=run)
        plugins.hook.step_finished(metrics=metrics, run=run)
        yield metrics


@torch.no_grad()
def _evaluation(run: Run, plugins: Plugins, sets: dict[str, Rows]) -> dict[str, Any]:
    run.model.eval()
    loss, tokens = _mean_loss(run, plugins, [row for rows in sets.values() for row in rows])
    named = {f"eval_loss/{n}": _mean_loss(run, plugins, rows)[0] for n, rows in sets.items() if n}
    return {"eval_loss": loss, "eval_tokens": tokens, **named}


def _mean_loss(run: Run, plugins: Plugins, rows: Rows) -> tuple[float, int]:
    """The rows' loss and labelled tokens. Where gradients are on, it adds theirs up."""
    first = 0 if run.description.config.is_encoder_decoder else 1
    counts = [int((row.labels[first:] != IGNORE).sum()) for row in rows]
    chosen = plugins.hook.loss_denominator(rows=len(rows), tokens=sum(counts), run=run)
    denominator, total = (sum(counts) if chosen is None else chosen) or 1, 0.0
    for row, count in zip(rows, counts, strict=True):
        batch = plugins.chain("transform_batch", "batch", batch=_alone(row, count, first), run=run)
        batch = batch.to(run.device)
        logits = _logits(run.model, batch, first)
        loss = plugins.hook.compute_loss(logits=logits, batch=batch, run=run)
        if loss is None:
            targets = batch.labels[:, first:]
            scores = logits[:, : targets.shape[1]].flatten(0, 1)
            loss = cross_entropy(scores, targets.flatten(), reduction="sum")
        if loss.requires_grad:
            (loss / denominator).backward()
        total += loss.item()
    return total / denominator, sum(counts)


def _alone(row: Row, targets: int, first: int) -> MicroBatch:
    """One row, in the form in which hooks take it."""
    inputs = {"input_ids": torch.tensor(row.input_ids)[None]}
    lengths = row.segments or (len(row.input_ids),)
    if first == 0:
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    elif len(lengths) > 1:
        inputs["position_ids"] = torch.cat([torch.arange(length) for length in lengths])[None]
    return MicroBatch(inputs, torch.tensor(row.labels)[None], 1, targets, (lengths,))


def _logits(model: Any, batch: MicroBatch, first: int) -> torch.Tensor:
    if first == 0:  # an encoder-decoder makes its decoder's input from the labels
        return model(**batch.inputs, labels=batch.labels, use_cache=False).logits
    if len(lengths := list(batch.segments[0])) == 1:
        return model(**batch.inputs, use_cache=False).logits
    parts = {key: value.split(lengths, dim=1) for key, value in batch.inputs.items()}
    examples = ({key: part[n] for key, part in parts.items()} for n in range(len(lengths)))
    return torch.cat([model(**inputs, use_cache=False).logits for inputs in examples], dim=1)
