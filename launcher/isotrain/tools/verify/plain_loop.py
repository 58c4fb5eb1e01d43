"""The plain PyTorch loop. Each example runs alone: nothing is padded, packed, split or reduced.

It shares no loss, split or reduction code with the engine, and a test keeps it so.
"""

import json
import math
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import accumulate, islice, pairwise
from typing import Any

import torch
from torch.nn.functional import cross_entropy, pad
from torch.nn.utils.rnn import pad_sequence

from isotrain.config.sections.task import Scores, Task, TokenScores
from isotrain.data.batches.collate import MicroBatch
from isotrain.data.rows import IGNORE, Rollout, Row, mean_metrics
from isotrain.model.frozen import REFERENCE
from isotrain.model.generation import Answer, Decoding
from isotrain.model.prompts import Prompt
from isotrain.runtime.plugin_manager import Plugins
from isotrain.runtime.policy import Policy
from isotrain.runtime.run import Run
from isotrain.training.generation_metrics import generation_metrics


@dataclass(frozen=True)
class _Batch:
    """A global batch, with the untrained model's log-probabilities if the task needs them."""

    rows: list[Row]
    reference: list[torch.Tensor]
    baseline_rows: list[Row]
    baseline_reference: list[torch.Tensor]
    rollout: Rollout | None = None
    set_name: str = ""  # of a held-out set


class _ReplayingPolicy(Policy):
    """Takes the samples that the checked run drew, since rounding may change a sampled token."""

    def _answers(self, prompts: list[Prompt], decoding: Decoding, sampler: Any) -> list[Answer]:
        assert self.run.samples_folder
        saved = json.loads(self._samples_file(self.run.samples_folder).read_text())
        return [Answer(**answer) for answer in saved]

    @torch.no_grad()
    def log_probs(self, rows: Sequence[Row], reference: bool = False) -> list[Any]:
        run, training = self.run, self.run.model.training
        model = run.frozen_models[REFERENCE] if reference else run.model
        run.model.eval()
        found = [_token_log_probs(run, model, row)[0].cpu().numpy() for row in rows]
        run.model.train(training)
        return found


def plain_loop(
    run: Run,
    plugins: Plugins,
    optimizer: Any,
    batches: list[list[Row]],
    held_out: dict[str, list[Row]],
) -> Iterator[dict[str, Any]]:
    """Yields each step's metrics. The rate falls linearly, to half by the end of the run."""
    trained = [parameter for parameter in run.model.parameters() if parameter.requires_grad]
    peaks = [group["lr"] for group in optimizer.param_groups]
    size = run.config.train.global_batch
    sets = {
        name: [
            replace(_with_reference(run, rows[at : at + size]), set_name=name)
            for at in range(0, len(rows), size)
        ]
        for name, rows in held_out.items()
    }
    for step, stored in enumerate([_with_reference(run, rows) for rows in batches], 1):
        started, decay = time.perf_counter(), 1 - (step - 1) / (2 * run.steps)
        for group, peak in zip(optimizer.param_groups, peaks, strict=True):
            group["lr"] = peak * decay
        if (step - 1) % run.task.steps_per_rollout == 0:
            batch = _rolled_out(run, stored, "train", step)
        run.model.train()
        optimizer.zero_grad()
        with ExitStack() as stack:
            for context in plugins.hook.wrap_step(run=run):
                stack.enter_context(context)
            measured = _measure(run, plugins, [batch])
        norm = torch.nn.utils.clip_grad_norm_(trained, run.config.train.clip or float("inf"))
        is_skipped = norm > min(plugins.hook.grad_norm_limit(run=run), default=math.inf)
        run.step, rate = step, run.config.optimizer.lr * decay
        metrics = {"step": step, **measured, "grad_norm": norm.item()}
        if is_skipped:
            metrics |= {"skipped": True, "skipped_rows": []}
        else:
            optimizer.step()
            unused = [name for name, weight in run.model.named_parameters() if weight.grad is None]
            with run.trained.updating(unused):
                run.config.optimizer.after_update(rate, run)
                plugins.hook.after_update(rate=rate, run=run)
        metrics["lr"] = rate
        batches_done = step / run.task.steps_per_rollout
        metrics["epoch"] = batches_done / math.ceil(len(run.data.train) / size) if run.data else 0.0
        metrics["input_tokens"] = sum(len(row.input_ids) for row in batch.rows)
        metrics["step_seconds"] = time.perf_counter() - started
        if held_out and (step % (run.config.eval.every or step) == 0 or step == len(batches)):
            metrics |= _evaluation(run, plugins, sets)
            metrics |= generation_metrics(run, run.data.eval if run.data else {})
            plugins.hook.after_evaluation(metrics=metrics, run=run)
        plugins.hook.after_step(metrics=metrics, run=run)
        plugins.hook.step_finished(metrics=metrics, run=run)
        yield metrics


@torch.no_grad()
def _evaluation(run: Run, plugins: Plugins, sets: dict[str, list[_Batch]]) -> dict[str, Any]:
    run.model.eval()
    sets = {
        name: [_rolled_out(run, batch, f"eval/{name}", n) for n, batch in enumerate(batches, 1)]
        for name, batches in sets.items()
    }
    metrics = _measure(run, plugins, [batch for batches in sets.values() for batch in batches])
    for name, batches in sets.items():
        if name:
            metrics[f"loss/{name}"] = _measure(run, plugins, batches)["loss"]
    return {f"eval_{key}": value for key, value in metrics.items()}


def _measure(run: Run, plugins: Plugins, batches: list[_Batch]) -> dict[str, Any]:
    """The rows' loss, labelled tokens and metrics. Also accumulates gradients, if they are on."""
    task, rows = run.task, [row for batch in batches for row in batch.rows]
    tokens = sum(_targets(task, row) for row in rows)
    chosen = plugins.hook.loss_denominator(rows=len(rows), tokens=tokens, run=run)
    rollouts = [batch.rollout for batch in batches if batch.rollout]
    if chosen is None and rollouts and rollouts[0].denominator is not None:
        chosen = sum(rollout.denominator or 0 for rollout in rollouts)
    denominator = (task.denominator(len(rows), tokens) if chosen is None else chosen) or 1
    totals: dict[str, Any] = defaultdict(float)
    each_row: Iterable[Mapping[str, torch.Tensor]]
    if task.takes_batch:
        each_row = _batch_sums(run, batches)
    elif task.takes_scores:
        each_row = (sums for batch in batches for sums in _scored_sums(run, batch))
    elif task.takes_tokens:
        each_row = (_token_sums(run, row, number) for number, row in enumerate(rows))
    else:
        each_row = (_sums(run, plugins, row, number) for number, row in enumerate(rows))
    for sums in each_row:
        if sums["loss"].requires_grad:
            (sums["loss"] / denominator).backward()
        for name, value in sums.items():
            value = torch.as_tensor(value).detach().double().cpu()
            totals[name] += value if value.dim() else value.item()
    loss = totals.pop("loss") / denominator
    metrics = task.metrics(totals, denominator) if task.has_own_loss else {}
    return mean_metrics(rollouts) | metrics | {"loss": loss, "tokens": tokens}


def _sums(run: Run, plugins: Plugins, row: Row, number: int) -> Mapping[str, torch.Tensor]:
    batch, aux_losses = _as_micro_batch(run, row, number), []
    with run.model.register_forward_hook(
        lambda module, args, output: aux_losses.append(getattr(output, "aux_loss", None))
    ):
        logits = _logits(run, run.model, batch, row)
    if run.task.takes_logits:
        return run.task.loss(logits, batch, run)
    if run.task.has_teacher:
        labels = batch.labels[:, 1:]
        teacher_logits = _logits(run, run.frozen_models["teacher"], batch, row)[:, :-1]
        kept = labels != IGNORE
        return run.task.loss_from_teacher(logits[:, :-1][kept], teacher_logits[kept], labels[kept])
    loss = plugins.hook.compute_loss(logits=logits, batch=batch, run=run)
    if loss is None:
        first = 1 if run.task.aligned else 0
        targets = batch.labels[:, first:]
        scores = logits[:, : targets.shape[1]].flatten(0, 1)
        loss = cross_entropy(scores, targets.flatten(), reduction="sum")
        weight = getattr(run.description.config.get_text_config(), "router_aux_loss_coef", 0.0)
        for example, aux_loss in zip(row.examples(), aux_losses, strict=False):
            if aux_loss is not None:
                loss = loss + weight * aux_loss * _targets(run.task, example)
    return {"loss": loss}


def _batch_sums(run: Run, batches: list[_Batch]) -> Iterator[Mapping[str, torch.Tensor]]:
    """One graph holds the whole global batch, so no gradient is cached."""
    sets = defaultdict(list)
    for batch in batches:
        outputs = torch.cat([_outputs(run, row, number) for number, row in enumerate(batch.rows)])
        sums = run.task.loss_from_batch(outputs, batch.rows)
        yield {**sums, "loss": sums["loss"].sum()}
        if not run.model.training:
            sets[batch.set_name].append((outputs, batch.rows))
    for parts in sets.values():
        whole = torch.cat([outputs for outputs, _ in parts])
        sums = run.task.sums_over_set(whole, [row for _, rows in parts for row in rows])
        yield {**sums, "loss": torch.zeros(())}


def _outputs(run: Run, row: Row, number: int) -> torch.Tensor:
    examples, outputs = row.examples(), []
    for place, example in enumerate(examples):
        count = len(row.values) // len(examples)
        example = replace(example, values=row.values[place * count : (place + 1) * count])
        batch = replace(_as_micro_batch(run, example, number), examples=((number, place),))
        outputs.append(_logits(run, run.model, batch, example).float())
    return torch.cat(outputs)


def _scored_sums(run: Run, batch: _Batch) -> Iterator[Mapping[str, torch.Tensor]]:
    now = _scored_in_eval_mode(run, batch.baseline_rows)
    gains = [(a - b).item() for a, b in zip(now, batch.baseline_reference, strict=True)]
    baseline = sum(gains) / max(1, len(gains))
    for number, row in enumerate(batch.rows):
        log_probs, lengths = _scored(run, row, number)
        reference = batch.reference[number] if batch.reference else torch.zeros_like(lengths)
        values = lengths.new_tensor([row.values])
        yield run.task.loss_from_scores(Scores(log_probs, lengths, reference, values, baseline))


def _rolled_out(run: Run, batch: _Batch, feed: str, step: int) -> _Batch:
    if not run.task.has_rollout:
        return batch
    policy = _ReplayingPolicy(run, feed, step, ["a row"] * len(batch.rows))
    rollout = policy.rollout(batch.rows)
    return replace(batch, rows=list(rollout.rows), rollout=rollout)


def _token_sums(run: Run, row: Row, number: int) -> Mapping[str, torch.Tensor]:
    log_probs = _token_log_probs(run, run.model, row, number)
    mask = log_probs.new_tensor([False, *(row.labels[1:] != IGNORE).tolist()])[None]
    by_token = [[]] * len(row.labels) if row.token_values is None else row.token_values.tolist()
    given = log_probs.new_tensor([by_token]), log_probs.new_tensor([row.values])
    return run.task.loss_from_tokens(TokenScores(log_probs, mask, *given))


def _token_log_probs(run: Run, model: Any, row: Row, number: int = 0) -> torch.Tensor:
    batch = _as_micro_batch(run, row, number)
    logits = _logits(run, model, batch, row)[:, :-1] / run.task.logit_temperature
    return -pad(cross_entropy(logits.mT, batch.labels[:, 1:], reduction="none").double(), (1, 0))


def _with_reference(run: Run, rows: list[Row]) -> _Batch:
    """Add the reference log-probabilities. The model must still have its initial weights."""
    task, others = run.task, []
    if task.has_baseline and run.data:
        for number, row in enumerate(rows):
            other, limit = task.baseline_row(row, rows[number - 1]), run.data.seq_len
            others.append(Row(other.input_ids[:limit], other.labels[:limit]))
    reference = _scored_in_eval_mode(run, rows if task.needs_reference else [])
    return _Batch(rows, reference, others, _scored_in_eval_mode(run, others))


@torch.no_grad()
def _scored_in_eval_mode(run: Run, rows: list[Row]) -> list[torch.Tensor]:
    training = run.model.training
    run.model.eval()
    found = [_scored(run, row)[0] for row in rows]
    run.model.train(training)
    return found


def _scored(run: Run, row: Row, number: int = 0) -> tuple[torch.Tensor, torch.Tensor]:
    """The log-probability of each of the row's examples, and how many targets each has."""
    batch = _as_micro_batch(run, row, number)
    logits, labels = _logits(run, run.model, batch, row)[:, :-1], batch.labels[:, 1:]
    losses = cross_entropy(logits.mT, labels, reduction="none")
    return -losses.double().sum(1)[None], (labels != IGNORE).double().sum(1)[None]


def _targets(task: Task, row: Row) -> int:
    return int((row.labels[1 if task.aligned else 0 :] != IGNORE).sum())


def _as_micro_batch(run: Run, row: Row, number: int) -> MicroBatch:
    """A row as the micro-batch that hooks and the task take. `number` is its index in the step."""
    lines = row.examples() if run.task.examples_per_row > 1 else [row]
    segments = tuple(line.segments or (len(line.input_ids),) for line in lines)
    ids = [torch.tensor(line.input_ids) for line in lines]
    inputs = {"input_ids": pad_sequence(ids, batch_first=True)}
    if not run.task.aligned:
        inputs["attention_mask"] = pad_sequence(list(map(torch.ones_like, ids)), batch_first=True)
        if (separator := run.pair_separator) is not None:
            marks = (inputs["input_ids"] == separator).long()
            inputs["token_type_ids"] = (marks.cumsum(1) > marks) * inputs["attention_mask"]
    elif len(segments[0]) > 1:
        inputs["position_ids"] = torch.cat([torch.arange(length) for length in segments[0]])[None]
    if len(lines) == 1:
        inputs |= _image_inputs(run, row.images, inputs["input_ids"])
    labels = pad_sequence([torch.tensor(line.labels) for line in lines], True, IGNORE)
    batch = MicroBatch(inputs, labels, len(lines), _targets(run.task, row), segments, row.values)
    batch = run.plugins.chain("transform_batch", "batch", batch=batch, run=run)
    examples = tuple((number, place) for place in range(len(row.segments) or 1))
    return replace(batch, examples=examples).to(run.device)


def _image_inputs(run: Run, images: Any, ids: torch.Tensor) -> dict[str, torch.Tensor]:
    found = vision.inputs(images, ids) if (vision := run.description.vision) else {}
    return {key: value.to(ids.device) for key, value in found.items()}


def _logits(run: Run, model: Any, batch: MicroBatch, row: Row) -> torch.Tensor:
    """The model sees one example at a time, without the padding of its line."""
    if len(batch.segments) == len(batch.segments[0]) == 1:
        run.key_dropout(batch)
        return run.task.logits(model, batch)
    lines, examples = [], iter(batch.examples)
    for line, lengths in enumerate(batch.segments):
        logits = []
        for start, stop in pairwise(accumulate(lengths, initial=0)):
            inputs = {key: value[line, None, start:stop] for key, value in batch.inputs.items()}
            inputs |= _image_inputs(run, row.images[line : line + 1], inputs["input_ids"])
            single = MicroBatch(inputs, batch.labels, 1, 0, ((stop - start,),))
            run.key_dropout(replace(single, examples=tuple(islice(examples, 1))))
            logits.append(run.task.logits(model, replace(batch, inputs=inputs))[0])
        lines.append(torch.cat(logits))
    return pad_sequence(lines, batch_first=True)
