"""Direct preference optimisation: trains on pairs of a chosen and a rejected reply."""

from __future__ import annotations

import copy
from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from isotrain import UserError, hookimpl, option

if TYPE_CHECKING:
    import torch
    from torch import nn

    from isotrain import Config, Encoder, MicroBatch, RankCost, Row, Run, Shape

API_VERSION = 1
ORDER = 10  # copies the model before any other plugin changes it


@dataclass(frozen=True)
class Options:
    beta: float = option(0.1, "How firmly the model is held to its initial weights.", above=0)


@hookimpl
def check_config(config: Config) -> list[str]:
    packed = ["plugins.dpo keeps each pair in a row of its own. Set data.pack=false."]
    return packed if config.data.pack else []


@hookimpl
def data_shapes() -> list[Shape]:
    from isotrain import Shape

    return [Shape("preference", ("chosen", "rejected"), _encode, optional=("prompt",))]


def _encode(record: dict[str, Any], encoder: Encoder) -> list[Row]:
    """Two examples, which become the two segments of one row."""
    examples = []
    for side in ("chosen", "rejected"):
        prompt, reply = record["prompt"], record[side]
        if isinstance(reply, list) and len(reply) > 1 and not isinstance(prompt, list):
            prompt, reply = reply[:-1], reply[-1:]  # each side holds the whole conversation
        if prompt is None:
            raise UserError(f'"{side}" has no prompt. Add "prompt", or give the whole chat.')
        example = encoder.pair(prompt, reply)
        if not (example.labels[1 : encoder.seq_len] >= 0).any():
            raise UserError(
                f'"{side}" is empty, or its prompt fills data.seq_len={encoder.seq_len}. '
                "Remove the pair, or raise data.seq_len."
            )
        examples.append(example)
    return examples


@hookimpl
def transform_model(model: nn.Module, run: Run) -> None:
    """The reference is the initial model, so a resume rebuilds it and no checkpoint holds it."""
    from torch import nn

    state = run.state("dpo")
    state["reference_bytes"] = sum(p.numel() for p in model.parameters()) * run.dtype.itemsize
    if run.purpose in ("train", "use") and _computes_loss(run):
        # deepcopy takes what it finds in its memo in place of each empty parameter.
        filled: dict[int, Any] = {
            id(p): nn.Parameter(run.untrained_value(p).to(run.dtype), requires_grad=False)
            for p in model.parameters()
        }
        state["reference"] = copy.deepcopy(model, filled).to(run.device).eval()


def _computes_loss(run: Run) -> bool:
    return run.grid.stage == run.grid.stages - 1


@hookimpl
def estimate(cost: RankCost, run: Run) -> None:
    if _computes_loss(run):
        for memory in (cost.passes, cost.update):
            memory.weights += run.state("dpo")["reference_bytes"]


@hookimpl
def compute_loss(logits: torch.Tensor, batch: MicroBatch, run: Run) -> torch.Tensor:
    import torch

    if batch.rows == 0:
        return logits.sum() * 0
    if run.purpose == "plan":  # there is no reference, but its logits take room
        reference_logits = logits.detach().clone()
    elif "reference" not in run.state("dpo"):
        raise UserError("plugins.dpo builds its reference with a checkpoint. Restore checkpoints/.")
    elif any(len(lengths) != 2 for lengths in batch.segments):
        raise UserError('plugins.dpo needs "chosen" and "rejected" in every file. Check the data.')
    else:
        with torch.no_grad():
            reference_logits = run.state("dpo")["reference"](**batch.inputs, use_cache=False).logits
    gains = _log_probabilities(logits, batch) - _log_probabilities(reference_logits, batch)

    chosen_lengths = torch.tensor([lengths[0] for lengths in batch.segments], device=logits.device)
    in_chosen = torch.arange(1, logits.shape[1], device=logits.device) < chosen_lengths[:, None]
    margins = run.config.plugins.dpo.beta * torch.where(in_chosen, gains, -gains).sum(1)
    if run.purpose == "train":
        tally = _tally(run, "" if torch.is_grad_enabled() else "eval_")
        tally.update(pairs=batch.rows, margin=margins.sum().item(), won=int((margins > 0).sum()))
    return -torch.nn.functional.logsigmoid(margins).sum()


def _log_probabilities(logits: torch.Tensor, batch: MicroBatch) -> torch.Tensor:
    """Of each token after the first; zero where it is not trained."""
    from torch.nn.functional import cross_entropy

    scores, labels = logits[:, :-1].float().flatten(0, 1), batch.labels[:, 1:]
    return -cross_entropy(scores, labels.flatten(), reduction="none").view_as(labels)


@hookimpl
def loss_denominator(rows: int) -> float:
    return rows


@hookimpl
def after_step(metrics: dict[str, Any], run: Run) -> None:
    _add_rewards(metrics, run, "")


@hookimpl
def after_evaluation(metrics: dict[str, Any], run: Run) -> None:
    _add_rewards(metrics, run, "eval_")


def _add_rewards(metrics: dict[str, Any], run: Run, prefix: str) -> None:
    tally = _tally(run, prefix)
    pairs, margin, won = run.grid.add_up(tally["pairs"], tally["margin"], tally["won"])
    tally.clear()
    metrics[f"{prefix}reward_margin"] = margin / pairs
    metrics[f"{prefix}reward_accuracy"] = won / pairs


def _tally(run: Run, prefix: str) -> Any:
    return run.state("dpo").setdefault(f"{prefix}tally", Counter())


@hookimpl
def report(run: Run) -> dict[str, Any]:
    return {"reference_bytes": run.state("dpo")["reference_bytes"]}
