"""The plain PyTorch loop. Each example runs alone: nothing is padded, packed, split or reduced.

It shares no loss, split or reduction code with the engine, and a test keeps it so.
"""

import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch.nn.functional import cross_entropy

from isotrain.batches.collate import MicroBatch
from isotrain.config.sections.task import Task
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
            measured = _measure(run, plugins, rows)
        norm = torch.nn.utils.clip_grad_norm_(trained, run.config.train.clip or float("inf"))
        optimizer.step()
        run.step, rate = step, run.config.optimizer.lr * decay
        with run.trained.updating():
            run.config.optimizer.after_update(rate, run)
            plugins.hook.after_update(rate=rate, run=run)
        metrics = {"step": step, **measured, "grad_norm": norm.item()}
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
    whole = _measure(run, plugins, [row for rows in sets.values() for row in rows])
    named = {f"loss/{n}": _measure(run, plugins, rows)["loss"] for n, rows in sets.items() if n}
    return {f"eval_{key}": value for key, value in (whole | named).items()}


def _measure(run: Run, plugins: Plugins, rows: Rows) -> dict[str, Any]:
    """The rows' loss, labelled tokens and metrics. Where gradients are on, it adds theirs up."""
    task, first = run.task, 1 if run.task.aligned else 0
    counts = [int((row.labels[first:] != IGNORE).sum()) for row in rows]
    chosen = plugins.hook.loss_denominator(rows=len(rows), tokens=sum(counts), run=run)
    denominator = (task.denominator(len(rows), sum(counts)) if chosen is None else chosen) or 1
    totals: Counter[str] = Counter()
    for row, count in zip(rows, counts, strict=True):
        batch = plugins.chain("transform_batch", "batch", batch=_alone(row, count, first), run=run)
        sums = _sums(run, plugins, batch.to(run.device), first)
        if sums["loss"].requires_grad:
            (sums["loss"] / denominator).backward()
        totals.update({name: torch.as_tensor(value).item() for name, value in sums.items()})
    loss = totals.pop("loss") / denominator
    metrics = task.metrics(totals, denominator) if task.has_own_loss else {}
    return metrics | {"loss": loss, "tokens": sum(counts)}


def _sums(run: Run, plugins: Plugins, batch: MicroBatch, first: int) -> Mapping[str, torch.Tensor]:
    logits = _logits(run.task, run.model, batch)
    if run.task.has_own_loss:
        return run.task.loss(logits, batch, run)
    loss = plugins.hook.compute_loss(logits=logits, batch=batch, run=run)
    if loss is None:
        targets = batch.labels[:, first:]
        scores = logits[:, : targets.shape[1]].flatten(0, 1)
        loss = cross_entropy(scores, targets.flatten(), reduction="sum")
    return {"loss": loss}


def _alone(row: Row, targets: int, first: int) -> MicroBatch:
    """One row, in the form in which hooks take it."""
    inputs = {"input_ids": torch.tensor(row.input_ids)[None]}
    lengths = row.segments or (len(row.input_ids),)
    if first == 0:
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    elif len(lengths) > 1:
        inputs["position_ids"] = torch.cat([torch.arange(length) for length in lengths])[None]
    return MicroBatch(inputs, torch.tensor(row.labels)[None], 1, targets, (lengths,))


def _logits(task: Task, model: Any, batch: MicroBatch) -> torch.Tensor:
    if len(lengths := list(batch.segments[0])) == 1:
        return task.logits(model, batch)
    parts = {key: value.split(lengths, dim=1) for key, value in batch.inputs.items()}
    examples = ({key: part[n] for key, part in parts.items()} for n in range(len(lengths)))
    return torch.cat([task.logits(model, replace(batch, inputs=one)) for one in examples], dim=1)
