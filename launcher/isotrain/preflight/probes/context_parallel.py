"""Checks `parallel.context` before launch."""

import copy
from collections.abc import Iterator

import numpy as np
import torch

from isotrain.config.schema import Config
from isotrain.data.batches.collate import Collator
from isotrain.data.batches.context_slices import context_slice
from isotrain.data.rows import Row
from isotrain.distributed.splits.collectives import RankGroup
from isotrain.model.attention.dispatch import is_flash, with_boundaries
from isotrain.model.description import ModelDescription
from isotrain.model.moe_aux_loss import asks_for_aux_loss
from isotrain.model.rotary import switch_length
from isotrain.preflight.probes.probe import NO_SMALL_COPY, small_copy, unit_scale_values
from isotrain.preflight.probes.split_trial import in_threads
from isotrain.runtime.plugin_manager import Plugins
from isotrain.support.comparison import relative_error
from isotrain.support.threads import one_thread

# The longest example crosses every border between ranks, and exceeds a small model's window.
_SEGMENTS = [(3, 29, 5), (19, 2)]
_TOLERANCE = 1e-3


def context_problems(description: ModelDescription, config: Config) -> list[str]:
    ranks = config.parallel.context
    if ranks == 1:
        return []
    causes = list(_obstacles(description, config))
    if not causes and (fault := _trial_fault(description, min(ranks, 3))):
        causes.append(
            "needs layers that mix positions only in transformers' attention functions, and a "
            f"trial on this {description.config.model_type} model failed ({fault}). Use "
            "parallel.context=1"
        )
    return [f"parallel.context={ranks} {cause}." for cause in causes]


def _obstacles(description: ModelDescription, config: Config) -> Iterator[str]:
    task, attention = description.task, config.model.attention
    loss_plugins = Plugins(config).implementers("compute_loss")
    if not task.aligned or task.takes_logits or task.takes_tokens:
        yield f"cannot part the rows of task={task.name}. Use parallel.context=1"
    elif loss_plugins:
        yield f"cannot give the loss of plugins.{loss_plugins[0]} whole rows. Remove one of them"
    if is_flash(attention):
        yield f"cannot run with {attention}. Use model.attention=sdpa, which has a flash kernel too"
    if config.train.packed_attention == "mask":
        yield "builds no masks. Use train.packed_attention=auto"
    if asks_for_aux_loss(description.config):
        yield "cannot take the experts' balance loss. Set model.config.output_router_logits=false"
    if switch_length(description.config):
        yield "cannot choose rotary frequencies by a row's length. Use a fixed scaling"


@one_thread()
def _trial_fault(description: ModelDescription, ranks: int) -> str | None:
    if (probe := small_copy(description, values=unit_scale_values)) is None:
        return NO_SMALL_COPY
    size = probe.config.get_text_config().vocab_size
    ids = [(3 + 7 * np.arange(sum(lengths))) % size for lengths in _SEGMENTS]
    rows = [Row(tokens, tokens, lengths) for tokens, lengths in zip(ids, _SEGMENTS, strict=True)]
    batch = Collator(0)(rows)

    @torch.no_grad()
    def run(peers: RankGroup) -> str | None:
        def swap(outgoing: torch.Tensor) -> torch.Tensor:
            return torch.stack([sent[peers.rank] for sent in peers.all(outgoing)])

        model, part = copy.deepcopy(probe), context_slice(batch, peers.rank, ranks)
        whole = model(**batch.inputs, use_cache=False).logits
        forward = with_boundaries(model, part, "by_example", swap)
        logits = peers.join_positions(forward(**part.inputs, use_cache=False).logits)
        error = relative_error(logits[:, : whole.shape[1]] - whole.mean(), whole - whole.mean())
        return None if error <= _TOLERANCE else "its logits change"

    return in_threads(ranks, run)
