"""An output layer and its cross-entropy, a chunk of positions at a time."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from isotrain.data.rows import IGNORE
from isotrain.distributed.splits.shares import LayerShare
from isotrain.objectives.products import products_for
from isotrain.runtime.hooks import MatrixProduct
from isotrain.support.devices import kernel_device

_CHUNK_LOGITS = {"cpu": 2**23, "cuda": 2**26}
_FEWEST_ROWS = 128  # below this, reading the weight costs more than multiplying by it
_MOST_ROUNDINGS = 16  # each chunk rounds a 16-bit weight gradient once more
_WORTH_A_PLUGIN = 2**19  # with more logits, a plugin's faster product outweighs chunking's overhead
_WORTH_SELECTING = 0.9  # the labelled share below which a CPU gains by leaving positions out


@dataclass(frozen=True)
class Head:
    """How a model's logits and loss follow from its output layer's result z."""

    scale: float = 1.0
    cap: float = 0.0  # if not 0, the logits are cap * tanh(scale * z / cap)
    auxiliary: float = 0.0  # the weight of the output's `aux_loss`

    def logits(self, raw: Tensor) -> Tensor:
        if self.cap:
            return torch.tanh(raw * (self.scale / self.cap)) * self.cap
        return raw if self.scale == 1 else raw * self.scale

    def at_temperature(self, temperature: float) -> "Head":
        return Head(self.scale / temperature, self.cap / temperature, self.auxiliary)


@dataclass(frozen=True)
class LossInputs:
    """The inputs of the loss that need no gradient."""

    targets: Tensor
    head: Head
    rows: int  # per chunk
    shard: LayerShare | None  # the rank's part of the vocabulary; None for all of it
    multiply: MatrixProduct | None
    summed: bool = True  # if not, each position's loss is returned, and gets its own gradient
    criterion: "Criterion | None" = None


# Replaces the cross-entropy of a chunk. It has the same contract as `_losses_in_place`.
Criterion = Callable[[Tensor, slice, LossInputs, Tensor | None], Tensor]


def summed_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    labelled: int,
    head: Head,
    shard: LayerShare | None = None,
    multiply: MatrixProduct | None = None,
    rows: int | None = None,
    criterion: Criterion | None = None,
) -> Tensor:
    """In fp32. `labelled` counts the targets that are not IGNORE; passing it avoids a GPU sync."""
    hidden, targets = hidden.reshape(-1, hidden.shape[-1]), targets.reshape(-1)
    rows = rows or chunk_rows(labelled, weight, shard)
    at_once = shard is None and labelled <= rows and not criterion
    if multiply and labelled * len(weight) > _WORTH_A_PLUGIN:
        at_once = False
    nearly_all = hidden.is_cpu and labelled >= _WORTH_SELECTING * len(targets)
    keeps_unlabelled = at_once and len(targets) <= rows and nearly_all
    if not keeps_unlabelled:
        positions = torch.nonzero_static(targets != IGNORE, size=labelled).squeeze(1)
        hidden, targets = hidden.index_select(0, positions), targets.index_select(0, positions)
    if at_once:
        logits = head.logits(F.linear(hidden, weight, bias).float())
        return F.cross_entropy(logits, targets, ignore_index=IGNORE, reduction="sum")
    inputs = LossInputs(targets, head, _evened(rows, labelled), shard, multiply, True, criterion)
    return _in_chunks(hidden, weight, bias, inputs)


def cross_entropies(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    labelled: int,
    head: Head,
    shard: LayerShare | None = None,
    multiply: MatrixProduct | None = None,
) -> Tensor:
    """Each position's loss, flattened. It is 0 where the target is IGNORE."""
    hidden, targets = hidden.reshape(-1, hidden.shape[-1]), targets.reshape(-1)
    positions = torch.nonzero_static(targets != IGNORE, size=labelled).squeeze(1)
    rows = _evened(chunk_rows(labelled, weight, shard), labelled)
    chosen = targets.index_select(0, positions)
    inputs = LossInputs(chosen, head, rows, shard, multiply, summed=False)
    losses = _in_chunks(hidden.index_select(0, positions), weight, bias, inputs)
    return losses.new_zeros(len(targets)).index_copy(0, positions, losses)


def _evened(rows: int, labelled: int) -> int:
    """The chunk size that spreads the positions evenly over the same number of chunks."""
    return math.ceil(labelled / math.ceil(labelled / rows)) if labelled else 1


def _in_chunks(hidden: Tensor, weight: Tensor, bias: Tensor | None, inputs: LossInputs) -> Tensor:
    if not torch.is_grad_enabled():
        return _sweep(hidden, weight, bias, inputs, (False, False, False))[0]
    return _Chunked.apply(hidden, weight, bias, inputs)


def chunk_logits(device: torch.device) -> int:
    return _CHUNK_LOGITS[kernel_device(device)]


def chunk_rows(labelled: int, weight: Tensor, shard: LayerShare | None = None) -> int:
    # Shards may differ in size, and their ranks must still agree on the chunks.
    by_size = 0 if shard else chunk_logits(weight.device) // len(weight)
    rounded = weight.requires_grad and weight.dtype != torch.float32
    by_rounding = math.ceil(labelled / _MOST_ROUNDINGS) if rounded or shard else 0
    return max(_FEWEST_ROWS, by_size, by_rounding)


class _Chunked(torch.autograd.Function):
    """Takes the gradients while each chunk's logits are at hand, so none is computed twice.

    Two cases recompute the logits in the backward pass instead. In fp16, the gradients would
    underflow without the loss scale, which arrives only then. With a loss for each position, the
    layer's gradients need each position's incoming gradient.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, inputs: LossInputs
    ) -> Tensor:
        ctx.inputs, ctx.gradients = inputs, None
        if weight.dtype == torch.float16 or (not inputs.summed and any(ctx.needs_input_grad[1:3])):
            ctx.save_for_backward(hidden, weight, bias)
            return _sweep(hidden, weight, bias, inputs, (False, False, False))[0]
        loss, ctx.gradients = _sweep(hidden, weight, bias, inputs, ctx.needs_input_grad[:3])
        return loss

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.gradients
        del ctx.gradients  # autograd copies a gradient that anything else refers to
        factor = factor if ctx.inputs.summed else factor[:, None]
        if gradients is None:
            hidden, weight, bias = ctx.saved_tensors
            wanted = ctx.needs_input_grad[:3]
            return *_sweep(hidden, weight, bias, ctx.inputs, wanted, factor)[1], None
        return *(None if grad is None else grad.mul_(factor) for grad in gradients), None


def _sweep(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    inputs: LossInputs,
    wanted: tuple[bool, ...],
    factor: Tensor | None = None,
) -> tuple[Tensor, list[Tensor | None]]:
    """The loss, and the wanted gradients of `factor` times it, for hidden, weight and bias."""
    # The first chunk overwrites the weight's gradient, so it needs zeros only if there is no chunk.
    allocate = torch.empty_like if len(hidden) else torch.zeros_like
    grad_hidden = torch.empty_like(hidden) if wanted[0] else None
    grad_weight = allocate(weight) if wanted[1] else None
    grad_bias = hidden.new_zeros(len(weight), dtype=torch.float32) if wanted[2] else None
    loss = hidden.new_zeros(() if inputs.summed else len(hidden), dtype=torch.float32)
    products = products_for(weight, inputs.rows, inputs.multiply)
    for start in range(0, len(hidden), inputs.rows):
        part = slice(start, start + inputs.rows)
        raw = products.scores(hidden[part])
        if bias is not None:
            raw.add_(bias)
        # A gradient that is still to be scaled or added up stays in fp32 until then.
        grad_raw = products.gradient_buffer(raw) if factor is None and grad_bias is None else raw
        criterion = inputs.criterion or _losses_in_place
        losses = criterion(raw, part, inputs, grad_raw if any(wanted) else None)
        if inputs.summed:
            loss += losses.sum()
        else:
            loss[part] = losses[:, 0]
        if not any(wanted):
            continue
        if factor is not None:
            grad_raw.mul_(factor if inputs.summed else factor[part])
        grad_states = None if grad_hidden is None else grad_hidden[part]
        products.gradients(grad_raw, hidden[part], grad_states, grad_weight, first=start == 0)
        if grad_bias is not None:
            grad_bias += grad_raw.sum(0)
    return loss, [grad_hidden, grad_weight, grad_bias]


def _losses_in_place(
    raw: Tensor, part: slice, inputs: LossInputs, gradient: Tensor | None
) -> Tensor:
    """A chunk's losses, as a column. It overwrites `raw`, and `gradient` may alias `raw`."""
    head, shard, targets = inputs.head, inputs.shard, inputs.targets[part]
    slope: Tensor | float = head.scale
    if head.cap:
        raw.mul_(head.scale / head.cap).tanh_()
        if gradient is not None:
            slope = raw.square().neg_().add_(1).mul_(head.scale)
        raw.mul_(head.cap)
    elif head.scale != 1:
        raw.mul_(head.scale)

    columns = (targets - shard.start if shard else targets)[:, None]
    in_shard = ((columns >= 0) & (columns < raw.shape[1])).float()
    columns = columns.clamp(0, raw.shape[1] - 1)
    log_probs = _log_softmax_in_place(raw, shard)
    picked = log_probs.gather(1, columns)
    if gradient is not None:
        # The target's probability may be so near 1 that only fp32 holds the difference.
        at_target = (picked.exp() - in_shard).to(gradient.dtype)
        torch.exp(log_probs, out=gradient).scatter_(1, columns, at_target)
        if head.cap or head.scale != 1:
            gradient.mul_(slope)
    return -(shard.peers.sum(picked * in_shard) if shard else picked)


def _log_softmax_in_place(logits: Tensor, shard: LayerShare | None) -> Tensor:
    if shard is None:
        return torch.log_softmax(logits, 1, out=logits)
    # This finds the shard's log-sum-exp without a second tensor of its size.
    largest = logits.amax(1, keepdim=True)
    shard_lse = largest - torch.log_softmax(logits, 1, out=logits).amax(1, keepdim=True)
    return logits.add_(shard_lse - torch.stack(shard.peers.all(shard_lse)).logsumexp(0))
