"""Whether the loss can be computed in chunks, without all the logits."""

from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from isotrain.config.schema import Config
from isotrain.config.sections.task import Task
from isotrain.data.batches.collate import Collator, Loss, MicroBatch
from isotrain.data.rows import IGNORE, Row
from isotrain.model.skeleton import DTYPES
from isotrain.objectives.chunked import ChunkedLoss, chunks_refused, fallback_note, why_not_chunked
from isotrain.objectives.cross_entropy import Head, summed_cross_entropy
from isotrain.objectives.objective import model_loss
from isotrain.runtime.plugin_manager import Plugins
from isotrain.support.check import Check
from isotrain.support.comparison import check_kernel, random_inputs, relative_error
from isotrain.support.errors import UserError

_TINY, _HUGE = 2.0**-20, 2.0**30  # logits at which a soft cap is linear, and at which it is flat
_GAINS = (1.0, 200.0)  # only large logits reveal a soft cap, or a penalty on their size
_TOLERANCE = 1e-5


def choose_head(
    probe: Any, task: Task, config: Config, plugins: Plugins, device: torch.device | None = None
) -> tuple[dict[str, float] | None, list[str]]:
    """How logits follow from the output layer (None: use the model's own loss), and notes.

    With a `device`, the chunks' arithmetic is tried there too.
    """
    owners = [f"the plugin {name}" for name in plugins.implementers("compute_loss")]
    if task.has_own_loss and owners:
        raise UserError(f"task={task.name} and {owners[0]} both compute the loss. Drop one.")
    if config.train.loss == "model":
        return None, []
    if task.takes_logits or task.takes_batch:
        owners.append(f"task={task.name}")
    found = f"{owners[0]} computes the loss" if owners else proven_head(probe, task)
    if isinstance(found, Head) and device:
        check = check_chunks(device, DTYPES[config.train.precision])
        if not check.ok:
            found = f"the chunked loss fails on this device, where {check.detail}"
    if isinstance(found, Head):
        return asdict(found), []
    if config.train.loss == "chunked":
        raise chunks_refused(found)
    return None, [] if owners else [fallback_note(found)]


def check_chunks(
    device: torch.device,
    dtype: torch.dtype,
    sizes: tuple[int, int, int] = (24, 64, 32),
    rows: int | None = 5,
    timed: bool = False,
) -> Check:
    """`sizes` is (positions, vocabulary, hidden size), and `rows` the positions of a chunk."""
    positions, vocabulary, width = sizes
    targets = torch.arange(positions, device=device) * 7 % vocabulary
    targets[: positions // 4] = IGNORE

    def chunked(hidden: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        labelled = positions - positions // 4
        return summed_cross_entropy(hidden, weight, None, targets, labelled, Head(), rows=rows)

    def plain(hidden: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(F.linear(hidden, weight).float(), targets, reduction="sum")

    hidden, weight = random_inputs([(positions, width), (vocabulary, width)], device, dtype)
    return check_kernel("chunked loss", chunked, plain, [hidden, weight / width**0.5], timed=timed)


def proven_head(model: Any, task: Task) -> Head | str:
    """The head with which the chunked loss equals this small model's own, or why there is none."""
    if model is None:
        return "no small copy of the model could be built to compare the two on"
    if reason := why_not_chunked(model):
        return reason
    ids = np.arange(3, 12) % model.config.get_text_config().vocab_size
    labels = np.concatenate([[IGNORE, IGNORE], ids[2:]])
    batch = Collator(0, task).lines([Row(ids, labels), Row(ids[4:], ids[4:])])
    try:
        model.train()  # some terms of a loss count only in training
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            head = _infer_head(model, batch)
            if _agrees(ChunkedLoss(model, task, head), batch):
                return head
    except Exception as error:
        return f"the model's forward pass does not allow chunks ({type(error).__name__}: {error})"
    finally:
        model.eval()
    return "the model's loss is more than the cross-entropy of its output layer"


def _infer_head(model: Any, batch: MicroBatch) -> Head:
    """Make the output layer return two known values, and see how the model scales and caps them."""

    def known_values(module: Any, args: Any, output: torch.Tensor) -> torch.Tensor:
        output = torch.full_like(output, _TINY)
        output[..., 1] = _HUGE
        return output

    with model.get_output_embeddings().register_forward_hook(known_values):
        output = model(**batch.inputs, labels=batch.labels, use_cache=False)
    tiny, huge = output.logits[0, 0, :2].tolist()
    scale = tiny / _TINY
    head = Head(scale, cap=huge if huge < _HUGE * scale / 2 else 0.0)
    if torch.is_tensor(getattr(output, "aux_loss", None)):
        weight = getattr(model.config.get_text_config(), "router_aux_loss_coef", 0.0)
        return replace(head, auxiliary=float(weight))
    return head


def _agrees(in_chunks: ChunkedLoss, batch: MicroBatch) -> bool:
    model = in_chunks.model

    def value(loss: Loss, gain: float) -> torch.Tensor:
        torch.default_generator.manual_seed(0)  # the same dropout for both
        layer = model.get_output_embeddings()
        with layer.register_forward_pre_hook(lambda _, args: (args[0] * gain,)):
            return loss(model, batch)

    for gain in _GAINS:
        expected, chunked = value(model_loss, gain), value(in_chunks, gain)
        if not relative_error(chunked, expected) <= _TOLERANCE:
            return False
    return True
